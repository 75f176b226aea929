package cli

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/urfave/cli/v2"

	"muster/internal/base/textfmt"
	"muster/pb"
)

func nodeCommand() *command {
	return group("node", "Look at the nodes, and take them in and out of service", &command{
		name: "list", summary: "List the nodes", example: "muster node list", flags: []cli.Flag{jsonFlag(), dataDirFlag()},
		run: showing(func(in *invocation, c *client) (*pb.ListNodesResponse, error) {
			return c.ListNodes(in.ctx, &pb.ListNodesRequest{})
		}, (*invocation).printNodes),
	}, &command{
		name: "status", words: "NODE", summary: "Show a node with its allocs", example: "muster node status node-1",
		flags: []cli.Flag{jsonFlag(), dataDirFlag()},
		run: showing(func(in *invocation, c *client) (*pb.NodeStatus, error) {
			return c.GetNode(in.ctx, &pb.GetNodeRequest{Name: in.arg(0)})
		}, (*invocation).printNode),
	}, cordonCommand(), drainCommand(), undrainCommand(), removeCommand())
}

func role(n *pb.Node) string { return n.Role.String() + when(n.Leader, ", leader") }

func nodeState(n *pb.Node) string {
	closed := when(n.Cordoned, ", cordoned")
	if n.Drain != nil {
		closed = cmp.Or(when(n.Allocs > 0, ", draining"), ", drained")
	}
	return n.State.String() + closed
}

func nodeNote(n *pb.Node) string {
	return cmp.Or(n.Cause, when(!n.Connected && n.State == pb.NodeRecord_ready, "not connected"), n.DiskPressure,
		when(n.Flapping, "flapping, so work prefers other nodes"),
		when(len(n.Orphans) > 0, textfmt.Count(len(n.Orphans), "orphan")))
}

func usage(n *pb.Node) (cpu, memory string) {
	capacity := n.Info.GetCapacity()
	return fmt.Sprintf("%d/%d MHz", n.Used.Cpu, capacity.GetCpu()), fmt.Sprintf("%d/%d MiB", n.Used.Memory, capacity.GetMemory())
}

func (in *invocation) printNodes(list *pb.ListNodesResponse) {
	t := newTable("NODE", "STATE", "ROLE", "ADDRESS", "DATACENTER", "CPU", "MEMORY", "ALLOCS", "NOTE")
	for _, n := range list.Nodes {
		cpu, memory := usage(n)
		warning, _, _ := strings.Cut(strings.Join(n.Info.GetWarnings(), ", "), ":")
		t.add(n.Name, nodeState(n), role(n), n.Info.GetAddress(), n.Info.GetDatacenter(), cpu, memory, number(n.Allocs), cmp.Or(nodeNote(n), warning))
	}
	t.write(in.out)
}

func (in *invocation) printNode(s *pb.NodeStatus) {
	n, info, t := s.Node, s.Node.Info, newTable()
	cpu, memory := usage(n)
	t.field("Node", n.Name)
	t.field("ID", n.Id)
	t.field("State", nodeState(n)+when(nodeNote(n) != "", ": "+nodeNote(n)))
	t.field("Drain", when(n.Drain != nil && n.Allocs > 0, drainLine(n)))
	for _, holdup := range s.Holdups {
		t.field("Waiting", holdup)
	}
	t.field("Role", role(n))
	t.field("Address", info.GetAddress())
	t.field("Datacenter", info.GetDatacenter())
	t.field("Class", info.GetClass())
	t.field("Labels", pairs(info.GetLabels()))
	t.field("Drivers", cmp.Or(strings.Join(info.GetDrivers(), ", "), "none; an agent that runs as root needs --allow raw_exec"))
	t.field("CPU", cpu)
	t.field("Memory", memory)
	for _, warning := range info.GetWarnings() {
		t.field("Warning", warning)
	}
	t.write(in.out)
	attributes := newTable("ATTRIBUTE", "VALUE")
	for _, name := range slices.Sorted(maps.Keys(info.GetAttributes())) {
		attributes.add("${attr."+name+"}", info.Attributes[name])
	}
	attributes.section(in.out)
	allocTable(s.Allocs).section(in.out)
	orphans := newTable("ORPHAN", "NAMESPACE", "JOB", "GROUP", "VERSION", "AGE", "STATE")
	for _, o := range n.Orphans {
		p := o.Placed
		orphans.add(shortID(o.Alloc), o.Namespace, o.Job, p.GetGroup(), number(p.GetVersion()), age(p.GetTime()), cmp.Or(when(o.Stop, "stopping"), "running"))
	}
	orphans.section(in.out)
}
