package job

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"google.golang.org/protobuf/proto"

	"muster/internal/base/textfmt"
	"muster/pb"
)

func (s scope) completeNetwork(g *pb.Group) {
	s.completePorts(g)
	n := g.Network
	if n == nil {
		return
	}

	network := s.child("network", n)
	if network.isSet("hostname") && !n.Bridge {
		network.errorf("hostname", `hostname is for a group with mode = "bridge"; a container's own goes in its config`)
	}
	network.completeDNS(&n.Dns)
	if proto.Size(n) == 0 && !network.isSet("peers") {
		g.Network = nil
	}
}

// checkNetworkOfTasks checks that the driver of each task can use the group's network.
func (s scope) checkNetworkOfTasks(g *pb.Group) {
	if g.Network == nil {
		return
	}
	network := s.child("network", g.Network)
	mayBeContainer := func(t *pb.Task) bool { return t.Driver == nil || driverOf(t).container }
	if g.Network.Bridge && g.Network.Hostname != "" && !slices.ContainsFunc(g.Tasks, mayBeContainer) {
		network.errorf("hostname", "hostname is for containers, and the group has none")
	}
	for _, t := range g.Tasks {
		if t.Driver != nil && g.Network.Dns != nil && !driverOf(t).ownFiles && !g.Network.Bridge {
			network.warnf(self, "dns has no effect on the task %q: %s uses the host's resolver", t.Name, t.DriverName())
		}
	}
	network.completeWalls(g)
}

func (s scope) completePorts(g *pb.Group) {
	names := NameSet{}
	labels := map[string]NameSet{} // by the task that declares them
	for i, p := range g.Ports {
		port := s.element("ports", i, p)
		port.check(self, CheckName(cmp.Or(p.Label, p.Name)))
		port.check(self, names.Add("port", p.Name))
		if p.Task != "" {
			if labels[p.Task] == nil {
				labels[p.Task] = NameSet{}
			}
			port.check(self, labels[p.Task].Add("port", p.Label))
		}

		if p.HostNetwork == "default" {
			p.HostNetwork = ""
		}
		port.checkResolved("host_network", p.HostNetwork)
		same := func(other *pb.Port) bool { return other.Static == p.Static && other.HostNetwork == p.HostNetwork }
		if p.Static != 0 && slices.ContainsFunc(g.Ports[:i], same) {
			port.errorf("static", "port %d is asked for twice in this group", p.Static)
		}

		if i == MaxPorts {
			port.errorf(self, "the group has more than %d ports, which is the limit", MaxPorts)
			g.Ports = g.Ports[:MaxPorts]
			return
		}
	}
}

// FindPort returns the port that a task knows by a label, or nil. A task's own
// ports come first. With no task, it returns the port of that name.
func FindPort(ports []*pb.Port, task, label string) *pb.Port {
	i := slices.IndexFunc(ports, func(p *pb.Port) bool { return task != "" && p.Task == task && p.Label == label })
	if i < 0 {
		i = slices.IndexFunc(ports, func(p *pb.Port) bool { return p.Name == label })
	}
	if i < 0 {
		return nil
	}
	return ports[i]
}

// requirePort is FindPort for a label that must exist.
func (s scope) requirePort(field string, ports []*pb.Port, task, label string) *pb.Port {
	if port := FindPort(ports, task, label); port != nil {
		return port
	}

	var names []string
	for _, p := range ports {
		names = append(names, p.Name)
	}
	hint := textfmt.Suggest(label, names, fmt.Sprintf("; add it to the group: network { port %q {} }", label))
	s.errorf(field, "the group has no port %q%s", label, hint)
	return nil
}

// completeDNS checks the dns field of the scope's message, and clears it if it says nothing.
func (s scope) completeDNS(field **pb.Dns) {
	d := *field
	if proto.Size(d) == 0 {
		*field = nil
		return
	}

	dns := s.child("dns", d)
	for _, server := range d.Servers {
		dns.checkAddress("servers", server)
	}
	if !allOneWord(d.Searches) || !allOneWord(d.Options) {
		dns.errorf(self, "each of %s and %s is one word", dns.name("searches"), dns.name("options"))
	}
}

func isOneWord(text string) bool { return len(strings.Fields(text)) == 1 }

func allOneWord(texts []string) bool {
	return !slices.ContainsFunc(texts, func(text string) bool { return !isOneWord(text) })
}

func (s scope) checkAddress(field, text string) {
	if _, err := netip.ParseAddr(text); err != nil && !IsUnresolved(text) {
		s.errorf(field, "%q in %s is not an IP address", text, s.name(field))
	}
}
