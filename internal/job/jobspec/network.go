package jobspec

import (
	"net/netip"
	"slices"
	"strings"

	"github.com/zclconf/go-cty/cty"
	"google.golang.org/protobuf/proto"

	"muster/pb"
)

// network reads a group's network block.
func (b *block) network(g *pb.Group) {
	n := &pb.Network{}
	var mode string
	if b.text("mode", &mode) && strings.HasPrefix(mode, "cni/") {
		b.fail(b.where("mode"), `Muster does not have CNI networks; use mode = "bridge", or network_mode in a container's config`)
	} else if mode != "" {
		choice(b, "mode", &n.Bridge, map[string]bool{"host": false, "bridge": true})
	}
	if b.text("hostname", &n.Hostname) && !n.Bridge {
		b.fail(b.where("hostname"), `hostname is for a group with mode = "bridge"; a container's own goes in its config`)
	}
	if dns := b.one("dns"); dns != nil {
		n.Dns = dns.dns("servers", "searches", "options")
		dns.done()
	}
	if proto.Size(n) > 0 {
		g.Network = n
	}
	b.ports(g, "")
}

// checkNetwork is for a group's network block, once its tasks are known.
func (b *block) checkNetwork(g *pb.Group) {
	for _, t := range g.Tasks {
		switch {
		case t.Driver == nil:
		case g.Network.GetBridge() && t.GetDocker() == nil:
			b.fail(b.where("mode"), `mode = "bridge" is for groups of docker tasks, and %q uses %s; use mode = "host", or run it in a container`, t.Name, t.DriverName())
		case g.Network.GetDns() != nil && t.GetRawExec() != nil:
			b.warn(b.at, "dns has no effect on the task %q: raw_exec uses the host's resolver", t.Name)
		}
	}
}

// taskNetwork reads the older network block in a task's resources.
func (b *block) taskNetwork(g *pb.Group, task string) {
	b.noEffect("mode", "it counts only in a group's network block")
	b.ports(g, task)
}

func (b *block) ports(g *pb.Group, task string) {
	b.noEffect("mbits", "bandwidth is not scheduled")
	for _, child := range b.named(b.labelled("port"), maxPorts) {
		port := &pb.Port{Name: child.label}
		if task != "" {
			if port.Task, port.Label = task, child.label; findPort(g, "", port.Name) != nil {
				port.Name = task + "_" + port.Label
			}
			if findPort(g, "", port.Name) != nil {
				b.fail(child.at, "the name %q is used twice; give this port another", port.Name)
			}
		}
		child.number("static", &port.Static, 0, 65535)
		if !child.equals("to", -1) { // which means the same as on the host
			child.number("to", &port.To, 0, 65535)
		}
		if child.text("host_network", &port.HostNetwork); port.HostNetwork == "default" {
			port.HostNetwork = ""
		}
		child.resolvedHere("host_network", port.HostNetwork)
		if slices.ContainsFunc(g.Ports, func(p *pb.Port) bool {
			return p.Static != 0 && p.Static == port.Static && p.HostNetwork == port.HostNetwork
		}) {
			b.fail(child.where("static"), "port %d is asked for twice in this group", port.Static)
		}
		if child.done(); len(g.Ports) == maxPorts {
			b.fail(child.at, "the group has more than %d ports, which is the limit", maxPorts)
			break
		}
		g.Ports = append(g.Ports, port)
	}
	b.done()
}

// equals reports whether a setting is that number.
func (b *block) equals(name string, n int64) bool {
	value, ok := b.value(name, cty.DynamicPseudoType, "a number")
	return ok && value.RawEquals(cty.NumberIntVal(n))
}

// resolvedHere refuses a ${name} in a setting that decides which nodes suit.
func (b *block) resolvedHere(setting, text string) {
	if unresolved(text) {
		b.fail(b.where(setting), "%s is needed before there is a node, so it cannot hold a ${name} of the node's; use a variable", setting)
	}
}

// findPort returns the port that a task, or with "" the group, knows by a label, or nil.
func findPort(g *pb.Group, task, label string) *pb.Port {
	i := slices.IndexFunc(g.Ports, func(p *pb.Port) bool { return task != "" && p.Task == task && p.Label == label })
	if i < 0 {
		i = slices.IndexFunc(g.Ports, func(p *pb.Port) bool { return p.Name == label })
	}
	if i < 0 {
		return nil
	}
	return g.Ports[i]
}

// dns reads three settings of those names, and returns nil if they say nothing.
func (b *block) dns(servers, searches, options string) *pb.Dns {
	d := &pb.Dns{}
	b.texts(servers, &d.Servers)
	b.texts(searches, &d.Searches)
	b.texts(options, &d.Options)
	for _, server := range d.Servers {
		b.address(servers, server)
	}
	if slices.ContainsFunc(slices.Concat(d.Searches, d.Options), func(s string) bool { return len(strings.Fields(s)) != 1 }) {
		b.fail(b.at, "each of %s and %s is one word", searches, options)
	}
	if proto.Size(d) == 0 {
		return nil
	}
	return d
}

func (b *block) address(setting, text string) {
	if _, err := netip.ParseAddr(text); err != nil && !unresolved(text) {
		b.fail(b.where(setting), "%q in %s is not an IP address", text, setting)
	}
}

// unresolved reports whether only the node can tell what a text comes to.
func unresolved(text string) bool { return strings.Contains(text, "${") }
