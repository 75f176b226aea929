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
	return commandGroup("node", "Look at the nodes, and take them in and out of service",
		nodeListCommand(), nodeStatusCommand(), nodeCordonCommand(), nodeDrainCommand(), nodeUndrainCommand(), nodeRemoveCommand())
}

func nodeListCommand() *command {
	return &command{
		name:    "list",
		summary: "List the nodes",
		example: "muster node list",
		flags:   []cli.Flag{jsonFlag(), dataDirFlag()},
		run:     withQuery(listNodes, (*invocation).printNodes),
	}
}

func listNodes(in *invocation, c *client) (*pb.ListNodesResponse, error) {
	return c.ListNodes(in.ctx, &pb.ListNodesRequest{})
}

func (in *invocation) printNodes(list *pb.ListNodesResponse) {
	t := newTable("NODE", "STATE", "ROLE", "ADDRESS", "DATACENTER", "CPU RESERVED", "MEMORY RESERVED", "ALLOCS", "VERSION", "NOTE")
	for _, n := range list.Nodes {
		// A warning has its reason after a colon, and a row has no room for that.
		shortWarning, _, _ := strings.Cut(strings.Join(n.Info.GetWarnings(), ", "), ":")
		t.addRow(
			n.Name,
			describeNodeState(n),
			describeNodeRole(n),
			n.Info.GetAddress(),
			n.Info.GetDatacenter(),
			formatNodeCPU(n),
			formatNodeMemory(n),
			formatUint(n.Allocs),
			describeNodeVersion(n),
			cmp.Or(describeNodeProblem(n), shortWarning),
		)
	}
	t.write(in.stdout)
}

func nodeStatusCommand() *command {
	return &command{
		name:    "status",
		args:    "NODE",
		summary: "Show a node with its allocs",
		example: "muster node status node-1",
		flags:   []cli.Flag{jsonFlag(), dataDirFlag()},
		run:     withQuery(getNode, (*invocation).printNode),
	}
}

func getNode(in *invocation, c *client) (*pb.NodeStatus, error) {
	return c.GetNode(in.ctx, &pb.GetNodeRequest{Name: in.arg(0)})
}

func (in *invocation) printNode(s *pb.NodeStatus) {
	n, info := s.Node, s.Node.Info
	state := describeNodeState(n)
	if note := describeNodeProblem(n); note != "" && len(s.Problems) == 0 {
		state += ": " + note
	}

	t := newTable()
	t.addField("Node", n.Name)
	t.addField("ID", n.Id)
	t.addField("State", state)
	if n.Drain != nil && n.Allocs > 0 {
		t.addField("Drain", describeDrain(n))
	}
	t.addProblems(s.Problems)
	t.addField("Role", describeNodeRole(n))
	t.addField("Version", describeNodeVersion(n))
	t.addField("Features", strings.Join(info.GetFeatures(), ", "))
	t.addField("Address", info.GetAddress())
	t.addField("Datacenter", info.GetDatacenter())
	t.addField("Class", info.GetClass())
	t.addField("Labels", formatPairs(info.GetLabels()))
	t.addField("Drivers", cmp.Or(strings.Join(info.GetDrivers(), ", "), "none; an agent that runs as root needs --allow raw_exec"))
	usage := cmp.Or(s.Usage, &pb.UsageRow{Reserved: &pb.Use{CpuMhz: float64(n.Used.Cpu), MemoryMib: float64(n.Used.Memory)}})
	t.addField("CPU", describeNodeUse(usage, (*pb.Use).GetCpuMhz, info.GetCapacity().GetCpu(), "MHz"))
	t.addField("Memory", describeNodeUse(usage, (*pb.Use).GetMemoryMib, info.GetCapacity().GetMemory(), "MiB"))
	t.addField("Disk", describeNodeUse(usage, (*pb.Use).GetDiskMib, info.GetDisk(), "MiB"))
	t.addField("Use", textIf(usage.Used == nil, "there are no figures from node "+n.Name))
	for _, warning := range info.GetWarnings() {
		t.addField("Warning", warning)
	}
	t.write(in.stdout)

	volumes := newTable("VOLUME", "PATH", "NOTE")
	for _, name := range slices.Sorted(maps.Keys(info.GetHostVolumes())) {
		volume, isAbsent := info.HostVolumes[name], info.Attributes[pb.AbsentVolumeAttribute(name)] != ""
		volumes.addRow(name, volume.Path, cmp.Or(textIf(isAbsent, "absent"), textIf(volume.ReadOnly, "read-only")))
	}
	volumes.writeSection(in.stdout)

	attributes := newTable("ATTRIBUTE", "VALUE")
	for _, name := range slices.Sorted(maps.Keys(info.GetAttributes())) {
		attributes.addRow("${attr."+name+"}", info.Attributes[name])
	}
	attributes.writeSection(in.stdout)

	allocTable("ALLOC", s.Allocs).writeSection(in.stdout)

	orphans := newTable("ORPHAN", "NAMESPACE", "JOB", "GROUP", "VERSION", "AGE", "STATE")
	for _, o := range n.Orphans {
		orphans.addRow(shortID(o.Alloc), o.Namespace, o.Job, o.Placed.GetGroup(), formatUint(o.Placed.GetVersion()),
			formatAge(o.Placed.GetTime()), textIfElse(o.Stop, "stopping", "running"))
	}
	orphans.writeSection(in.stdout)
}

// describeNodeVersion says "unknown" of a node that has not connected yet, or whose build reports no version.
func describeNodeVersion(n *pb.Node) string { return cmp.Or(n.Info.GetVersion(), "unknown") }

func describeNodeRole(n *pb.Node) string { return n.Role.String() + textIf(n.Leader, ", leader") }

func describeNodeState(n *pb.Node) string {
	state := n.State.String()
	switch {
	case n.Drain != nil && n.Allocs > 0:
		return state + ", draining"
	case n.Drain != nil:
		return state + ", drained"
	case n.Cordoned:
		return state + ", cordoned"
	default:
		return state
	}
}

// describeNodeProblem returns the worst thing that is wrong with a node, or "".
func describeNodeProblem(n *pb.Node) string {
	switch {
	case n.Cause != "":
		return n.Cause
	case !n.Connected && n.State == pb.NodeRecord_ready && n.DiskPressure != pb.DiskStalled:
		return "not connected"
	case n.DiskPressure != "":
		return n.DiskPressure
	case n.Flapping:
		return "flapping, so work prefers other nodes"
	case len(n.Orphans) > 0:
		return textfmt.Count(len(n.Orphans), "orphan")
	default:
		return describeWorstProblem(n.Problem)
	}
}

func formatNodeCPU(n *pb.Node) string {
	return fmt.Sprintf("%d/%d MHz", n.Used.Cpu, n.Info.GetCapacity().GetCpu())
}

func formatNodeMemory(n *pb.Node) string {
	return fmt.Sprintf("%d/%d MiB", n.Used.Memory, n.Info.GetCapacity().GetMemory())
}
