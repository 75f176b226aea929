package hcl

import (
	"strings"

	"muster/internal/job"
	"muster/pb"
)

// groupDefaults is what a group block hands down to its tasks.
type groupDefaults struct {
	meta    map[string]string
	restart *block
}

func (d decoder) decodeGroup(g *pb.Group, fromJob jobDefaults) {
	d.read("count", "shutdown_delay")
	d.ignoreConsul()
	d.decodeStorage(g)
	if b := d.optional("network"); b != nil {
		d.decodeNetwork(b, g)
	}

	defaults := groupDefaults{meta: d.textMap("meta", fromJob.meta), restart: d.optional("restart")}
	tasks := d.limited("tasks", d.labelled("task"))
	d.addRules(fromJob.rules)
	d.addRules(d.decodeRules())
	for _, b := range tasks {
		t := &pb.Task{Name: b.label}
		d.element(b, "tasks", t).decodeTask(d, t, defaults)
		d.addRules(b.decodeRules())
	}

	d.decodePolicies(fromJob)
	d.decodeDisconnect(g)
	d.decodeServices(d.block, "")
	for _, b := range tasks {
		d.decodeServices(b, b.label)
		b.done()
	}
	d.doneOrIncomplete()
}

// group returns the message of a decoder that reads a group.
func (d decoder) group() *pb.Group { return d.message.(*pb.Group) }

func (d decoder) decodeStorage(g *pb.Group) {
	if b := d.optional("ephemeral_disk"); b != nil {
		g.EphemeralDisk = &pb.EphemeralDisk{}
		d.child(b, "ephemeral_disk", g.EphemeralDisk).read("size", "sticky")
		if migrate, _ := b.boolean("migrate"); migrate {
			g.EphemeralDisk.Sticky = true
			b.warnf(b.rangeOf("migrate"),
				"migrate copies nothing between nodes: the disk is sticky, and an alloc that has to move starts with an empty one")
		}
		b.done()
	}

	for _, b := range d.limited("volumes", d.labelled("volume")) {
		v := &pb.Volume{Name: b.label}
		d.element(b, "volumes", v).decodeVolume(v)
	}
}

func (d decoder) decodeVolume(v *pb.Volume) {
	before := len(d.errors)
	d.oneOf("type", "host")
	if len(d.errors) > before {
		// Its other settings are those of another type.
		d.markIncomplete(d.path)
		return
	}

	d.read("source", "read_only")
	mode, _ := d.oneOf("access_mode", "single-node-reader-only", "single-node-writer", "single-node-multi-writer")
	if mode == "single-node-reader-only" {
		v.ReadOnly = true
	}
	d.oneOf("attachment_mode", "file-system")
	d.ignore("sticky", "a group that writes to a host volume stays on its node anyway")
	d.refuseTrue("per_alloc", "give each copy a group of its own, with a dynamic block")
	d.done()
}

// decodeNetwork reads a group's network block, whose ports the spec keeps in the group.
func (d decoder) decodeNetwork(b *block, g *pb.Group) {
	g.Network = &pb.Network{}
	network := d.child(b, "network", g.Network)
	if mode, _ := b.text("mode"); strings.HasPrefix(mode, "cni/") {
		b.errorf(b.rangeOf("mode"), `Muster does not have CNI networks; use mode = "bridge", or network_mode in a container's config`)
	} else if mode != "" {
		network.read("bridge")
	}

	network.read("hostname", "peers")
	if outbound, ok := b.boolean("outbound"); ok {
		g.Network.NoOutbound = !outbound
		network.derive("outbound", "no_outbound", job.Given)
	}
	if dns := b.optional("dns"); dns != nil {
		g.Network.Dns = &pb.Dns{}
		network.child(dns, "dns", g.Network.Dns).readAll()
	}
	d.decodePorts(b, "")
}

// decodePorts adds the ports of a network block to the group, and is then done with
// the block. task is empty for the group's own block, and else names the task that
// has the older network block in its resources.
func (d decoder) decodePorts(network *block, task string) {
	network.ignore("mbits", "bandwidth is not scheduled")
	for _, b := range network.atMost(job.MaxPorts, network.labelled("port")) {
		p := &pb.Port{Name: b.label}
		if task != "" {
			p.Task, p.Label = task, b.label
			if job.FindPort(d.group().Ports, "", p.Name) != nil {
				p.Name = task + "_" + p.Label
			}
		}

		port := d.element(b, "ports", p)
		port.read("static", "host_network", "cluster")
		// A `to` of -1 means the same number as on the host, which is the default.
		if !b.isMinusOne("to") {
			port.read("to")
		}
		b.done()
	}
	network.done()
}

// decodePolicies reads the blocks that a group inherits from its job, setting by setting.
func (d decoder) decodePolicies(fromJob jobDefaults) {
	if d.spec.Batch() {
		d.read("max_run_duration")
	} else if d.attribute("max_run_duration") != nil {
		d.record("max_run_duration", "max_run_duration", false) // Package job refuses it, whatever its value.
	}

	update, migrate, reschedule := d.optional("update"), d.optional("migrate"), d.optional("reschedule")
	if d.hasEffect("update", fromJob.update, update) {
		for _, policy := range d.inherited("update", fromJob.update, update) {
			policy.readAll()
		}
	}
	if d.hasEffect("migrate", fromJob.migrate, migrate) {
		for _, policy := range d.inherited("migrate", fromJob.migrate, migrate) {
			policy.readAll()
		}
	}
	if d.hasEffect("reschedule", fromJob.reschedule, reschedule) {
		for _, policy := range d.inherited("reschedule", fromJob.reschedule, reschedule) {
			policy.decodeReschedule()
		}
	}
}

func (d decoder) decodeReschedule() {
	// An outer block that counts attempts has turned unlimited off, and a null does not turn it on again.
	turnedOff := d.presence("attempts") != job.Absent && d.presence("unlimited") == job.Absent
	d.readAll()
	if turnedOff && d.presence("unlimited") == job.Null {
		d.derive("unlimited", "unlimited", job.Given)
	}
}

// decodeDisconnect reads a group's disconnect block, and the three older settings that say the same.
func (d decoder) decodeDisconnect(g *pb.Group) {
	g.Disconnect = &pb.Disconnect{}
	disconnect := d.child(d.block, "disconnect", g.Disconnect)
	disconnect.readAs("max_client_disconnect", "lost_after")
	disconnect.readAs("stop_after_client_disconnect", "stop_on_client_after")
	if disconnect.readAs("prevent_reschedule_on_lost", "replace") {
		g.Disconnect.Replace = !g.Disconnect.Replace
	}

	b := d.optional("disconnect")
	if b == nil {
		return
	}
	for _, field := range []string{"lost_after", "stop_on_client_after", "replace"} {
		if older := d.origins.Setting(disconnect.path.Field(field)); older.Presence != job.Absent && b.has(field) {
			d.errorf(b.rangeOf(field), "%s says the same as the older setting on line %d; keep only this one", field, older.Line)
		}
	}
	disconnect.from(b).readAll()
}
