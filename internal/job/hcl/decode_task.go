package hcl

import (
	"muster/internal/job"
	"muster/pb"
)

// decodeTask reads all of a task but its rules and its services, which the spec
// keeps in the group. So it leaves done to the caller.
func (d decoder) decodeTask(group decoder, t *pb.Task, defaults groupDefaults) {
	t.Env = d.textMap("env", nil)
	t.Meta = d.textMap("meta", defaults.meta)
	for _, restart := range d.inherited("restart", defaults.restart, d.optional("restart")) {
		restart.ignore("render_templates", "templates are rendered again whenever their inputs change")
		restart.readAll()
	}

	t.Resources = &pb.Resources{}
	if b := d.optional("resources"); b != nil {
		d.child(b, "resources", t.Resources).decodeResources(group, t)
	}
	d.decodeDriver(group.group(), t)
	d.read("user", "leader", "kill_timeout", "kill_signal", "shutdown_delay")
	if b := d.optional("lifecycle"); b != nil {
		t.Lifecycle = &pb.Lifecycle{}
		d.child(b, "lifecycle", t.Lifecycle).readAll()
	}

	for _, b := range d.limited("artifacts", d.unlabelled("artifact")) {
		a := &pb.Artifact{}
		d.element(b, "artifacts", a).decodeArtifact(a)
	}
	for _, b := range d.limited("templates", d.unlabelled("template")) {
		template := &pb.Template{}
		d.element(b, "templates", template).decodeTemplate(template)
	}
	for _, b := range d.limited("volume_mounts", d.unlabelled("volume_mount")) {
		d.element(b, "volume_mounts", &pb.VolumeMount{}).readAll()
	}
	d.ignoreConsul()

	if b := d.optional("dispatch_payload"); b != nil {
		d.from(b).derive("file", "payload_file", job.NoValue)
		d.from(b).readAs("file", "payload_file")
		b.require("file")
		b.done()
	}
	if b := d.optional("logs"); b != nil {
		t.Logs = &pb.Logs{}
		d.child(b, "logs", t.Logs).decodeLogs(t.Logs)
	}
}

func (d decoder) decodeResources(group decoder, t *pb.Task) {
	d.read("cpu", "memory", "cores")
	d.raiseMemoryMax("memory_max", t.Resources)
	d.ignore("disk", "disk is reserved by the group's ephemeral_disk")
	d.ignore("iops", "it is not scheduled")
	if network := d.optional("network"); network != nil {
		network.ignore("mode", "it counts only in a group's network block")
		group.decodePorts(network, t.Name)
	}
	d.done()
}

// raiseMemoryMax reads one of the settings that limit a task's memory. The highest
// of them holds, and -1 is no limit.
func (b *block) raiseMemoryMax(name string, r *pb.Resources) {
	if b.isMinusOne(name) {
		r.MemoryMax = job.MaxResource
		return
	}
	limit, ok := b.number(name, job.LimitOf(fieldOf(r, "memory_max")))
	if ok && b.check(b.rangeOf(name), job.CheckMemoryMax(r, name, uint32(limit))) {
		r.MemoryMax = max(r.MemoryMax, uint32(limit))
	}
}

func (d decoder) decodeLogs(logs *pb.Logs) {
	d.read("max_files", "max_file_size", "disabled")
	// This older setting is not offered as a suggestion, so it is asked for only if it is there.
	if d.has("enabled") {
		if enabled, ok := d.boolean("enabled"); ok {
			logs.Disabled = !enabled
		}
	}
	d.done()
}

func (d decoder) decodeTemplate(t *pb.Template) {
	d.read("data", "source", "destination", "left_delimiter", "right_delimiter", "env", "error_on_missing_key", "once", "perms")
	t.Uid, t.Gid = d.decodeOwner("uid"), d.decodeOwner("gid")
	d.ignore("vault_grace", "Muster does not have Vault")

	d.read("change_mode", "change_signal", "splay")
	script := d.optional("change_script")
	wantsScript := d.hasEffect("change_script", script)
	if wantsScript && script != nil {
		t.ChangeScript = &pb.ChangeScript{}
		d.child(script, "change_script", t.ChangeScript).readAll()
	}

	if b := d.optional("wait"); b != nil {
		wait := d.from(b)
		// Even an empty block asks for the default waits.
		wait.derive("min", "wait_min", job.NoValue)
		wait.derive("max", "wait_max", job.NoValue)
		wait.readAs("min", "wait_min")
		wait.readAs("max", "wait_max")
		b.done()
	}
	d.done()
}

// decodeOwner reads a template's uid or gid. It returns nil for the task's own, which -1 also means.
func (d decoder) decodeOwner(field string) *uint32 {
	if d.isMinusOne(field) {
		return nil
	}
	id, ok := d.number(field, job.LimitOf(fieldOf(d.message, field)))
	if !ok {
		return nil
	}
	return new(uint32(id))
}
