package placement

import (
	"fmt"
	"slices"

	"muster/pb"
)

// requirement is something that a node must offer to run a group.
type requirement struct {
	// unmet describes the nodes that lack it, and says how to mend that. It
	// follows "node a" or "3 nodes". It also identifies the requirement, both
	// within a list and in a request's shape.
	unmet string
	metBy func(*pb.NodeInfo) bool
}

// requirements is a list with no duplicates. A node is reported under the first one
// that it does not meet.
type requirements []requirement

// requirementsOf returns what a group needs its node to offer, apart from room
// and its constraints. A new kind of requirement is one more step here.
func requirementsOf(group *pb.Group) requirements {
	var r requirements
	r.addDrivers(group)
	r.addConsents(group)
	r.addHostVolumes(group)
	r.addHostNetworks(group)
	r.addCorePinning(group)
	r.addPrivateNetwork(group)
	return r
}

func (r *requirements) add(unmet string, metBy func(*pb.NodeInfo) bool) {
	listed := slices.ContainsFunc(*r, func(other requirement) bool { return other.unmet == unmet })
	if !listed {
		*r = append(*r, requirement{unmet: unmet, metBy: metBy})
	}
}

func (r *requirements) addDrivers(group *pb.Group) {
	for _, task := range group.Tasks {
		if !task.GetRawExec().GetOrExec() {
			r.addDriver(task.DriverName())
			continue
		}

		// A bare command runs under raw_exec where the node has that, and under exec elsewhere.
		r.add("without the driver raw_exec or exec ("+driverHint("raw_exec")+")", func(node *pb.NodeInfo) bool {
			return hasDriver(node, "raw_exec") || hasDriver(node, "exec")
		})
	}
}

func (r *requirements) addDriver(driver string) {
	unmet := fmt.Sprintf("without the driver %s (%s)", driver, driverHint(driver))
	r.add(unmet, func(node *pb.NodeInfo) bool { return hasDriver(node, driver) })
}

func hasDriver(node *pb.NodeInfo, driver string) bool {
	return slices.Contains(node.GetDrivers(), driver)
}

// driverHint says why a node may lack a driver. A driver needs a case of its
// own only if there is something more useful to say than the default.
func driverHint(driver string) string {
	switch driver {
	case "raw_exec":
		return "an agent that runs as root offers it only with --allow raw_exec"
	case "exec":
		return "it needs an agent that runs as root"
	case "docker":
		return "it needs a Docker engine that the agent can reach"
	default:
		return "an agent offers it only where it can run such tasks; `muster node status` lists a node's drivers"
	}
}

// addConsents requires the --allow flags that the tasks' settings call for.
func (r *requirements) addConsents(group *pb.Group) {
	for _, task := range group.Tasks {
		for _, consent := range task.Consents() {
			unmet := fmt.Sprintf("without --allow %s, which %s needs", consent.Allow, consent.Setting)
			r.add(unmet, func(node *pb.NodeInfo) bool { return slices.Contains(node.GetConsents(), consent.Allow) })
		}
		if task.User != "" && task.GetRawExec().GetOrExec() {
			r.addExecConsents(task)
		}
	}
}

// addExecConsents requires the flags that a bare command needs only on the nodes
// that run it under exec.
func (r *requirements) addExecConsents(task *pb.Task) {
	underExec := task.ForNode(nil)
	for _, consent := range underExec.Consents() {
		unmet := fmt.Sprintf("without --allow %s, which %s needs with exec", consent.Allow, consent.Setting)
		r.add(unmet, func(node *pb.NodeInfo) bool {
			usesRawExec := task.ForNode(node) == task
			return usesRawExec || slices.Contains(node.GetConsents(), consent.Allow)
		})
	}
}

func (r *requirements) addHostVolumes(group *pb.Group) {
	for _, volume := range group.Volumes {
		name := volume.Source
		missing := fmt.Sprintf("without the host volume %s (--host-volume %[1]s=PATH)", name)
		r.add(missing, func(node *pb.NodeInfo) bool { return node.GetHostVolumes()[name] != nil })

		if !volume.ReadOnly {
			readOnly := fmt.Sprintf("with the host volume %s read-only, where the group does not set read_only", name)
			r.add(readOnly, func(node *pb.NodeInfo) bool { return !node.GetHostVolumes()[name].GetReadOnly() })
		}
	}
}

func (r *requirements) addHostNetworks(group *pb.Group) {
	for _, port := range group.Ports {
		if name := port.HostNetwork; name != "" {
			unmet := fmt.Sprintf("without an address in the host network %s (--host-network %[1]s=CIDR)", name)
			r.add(unmet, func(node *pb.NodeInfo) bool { return node.GetHostNetworks()[name] != "" })
		}
	}
}

func (r *requirements) addCorePinning(group *pb.Group) {
	if group.Needs().Cores > 0 {
		r.add("unable to pin tasks to cores", func(node *pb.NodeInfo) bool { return len(node.GetCores()) > 0 })
	}
}
