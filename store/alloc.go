package store

import (
	"cmp"
	"slices"

	"muster/pb"
)

// Alloc is one attempt to fill one slot on one node. Its three parts are three
// keys, so what the leader wants and what the agent saw never overwrite each other.
type Alloc struct {
	ID     string
	Job    *Job
	Placed *pb.Placed
	Intent *pb.Intent // nil until the leader has more to say
	Status *pb.Status // nil until the agent reports
	// Unacknowledged says that the node did not acknowledge the alloc in time. Only
	// the leader knows, until the reconciler has taken the alloc back.
	Unacknowledged bool

	// These say where the alloc is in its job's allocIndex. They fill the
	// padding after the field above, so that they cost no memory.
	class     allocClass
	runNumber uint32

	intentRevision int64
	statusRevision int64

	// These link a node's assigned allocs in the order of their last change.
	changeSeq    uint64
	older, newer *Alloc
}

func (a *Alloc) exists() bool { return a.Placed != nil }

// State is the one place where an alloc's three keys become its state.
func (a *Alloc) State() pb.Alloc_State {
	reported := a.Status.GetState()
	givenUp := a.givenUp()
	// The result of batch work counts, however late it comes.
	failureCounts := !givenUp || a.Placed.GetRun() != ""
	switch {
	case reported == pb.Status_complete:
		return pb.Alloc_complete
	case reported == pb.Status_failed && failureCounts:
		return pb.Alloc_failed
	case a.stoppedItself():
		return pb.Alloc_stopped
	case reported == pb.Status_lost || givenUp:
		return pb.Alloc_lost
	case reported == pb.Status_stopped:
		return pb.Alloc_stopped
	case a.Intent.GetUnknownUntil() != nil:
		return pb.Alloc_unknown
	case reported == pb.Status_running:
		return pb.Alloc_running
	default:
		return pb.Alloc_pending
	}
}

// givenUp reports whether the leader has ended the alloc as lost, with no word from its agent.
func (a *Alloc) givenUp() bool { return a.Intent.GetStop() >= pb.Intent_node_down }

// stoppedItself reports whether a node that was given up on has since said that it ended the alloc, and why.
func (a *Alloc) stoppedItself() bool {
	return a.Intent.GetStop() == pb.Intent_node_down && a.Status.GetState() == pb.Status_stopped && a.Status.GetCause() != ""
}

// Ended reports whether the alloc will never be live again.
func (a *Alloc) Ended() bool { return a.Status.Ended() || a.givenUp() }

// Wanted reports whether the alloc has neither ended nor been told to.
func (a *Alloc) Wanted() bool { return !a.Status.Ended() && a.Intent.GetStop() == pb.Intent_no_stop }

// Assigned reports whether the alloc is in its node's set. A lost one stays
// there if it matters whether its tasks are really gone.
func (a *Alloc) Assigned() bool {
	if a.Status.Ended() {
		return false
	}
	return !a.givenUp() || a.Intent.GetMayRun()
}

// Claimed reports whether the leader has granted the node's claim to start the alloc.
func (a *Alloc) Claimed() bool { return a.Status.GetClaimed() }

// Started reports whether the alloc's tasks may have been started.
func (a *Alloc) Started() bool {
	if a.Placed.Claim {
		return a.Claimed()
	}
	return a.Status != nil
}

// IsSystem reports whether the alloc is a system job's, and so stays for as long as its node does.
func (a *Alloc) IsSystem() bool { return a.Placed.PerNode && a.Placed.Run == "" }

// Version returns the number of the version that the alloc is to run.
func (a *Alloc) Version() uint32 {
	if a.Intent != nil && a.Intent.Version != nil {
		return *a.Intent.Version
	}
	return a.Placed.Version
}

// Priority returns that of the version that the alloc is to run.
func (a *Alloc) Priority() int { return int(cmp.Or(a.Intent.GetPriority(), a.Placed.GetPriority())) }

// Group returns the spec that the alloc is to run. It is nil only for an alloc
// that has left its node's set and whose version has been pruned.
func (a *Alloc) Group() *pb.Group { return a.Job.Versions[a.Version()].GetSpec().Group(a.Placed.Group) }

// Slot returns the slot that the alloc fills.
func (a *Alloc) Slot() SlotID { return SlotOf(a.Placed) }

// Usage returns what the alloc takes from its node.
func (a *Alloc) Usage() Usage { return UsageOf(a.Placed) }

// SizeClass returns the alloc's priority and usage.
func (a *Alloc) SizeClass() SizeClass { return SizeClass{Priority: a.Priority(), Usage: a.Usage()} }

// Starts returns how often the work of a run's slot has been started, up to and with this alloc.
func (a *Alloc) Starts() uint32 {
	if !a.Claimed() {
		return a.Placed.Starts
	}
	var restarts uint32
	for _, t := range a.Status.Tasks {
		restarts = max(restarts, t.Restarts)
	}
	return a.Placed.Starts + 1 + restarts
}

// Health returns the agent's verdict on the version that the alloc is to run.
// A healthy alloc is undecided for as long as it is not serving.
func (a *Alloc) Health() pb.Status_Health {
	if !a.statusIsCurrent() {
		return pb.Status_undecided
	}
	health := a.Status.GetHealth()
	if health == pb.Status_healthy && !a.Serving() {
		return pb.Status_undecided
	}
	return health
}

// statusIsCurrent reports whether the alloc's status is about the version that it
// is to run, or one that differs from that only by a scale during the rollout.
func (a *Alloc) statusIsCurrent() bool {
	reported, wanted := a.Status.GetVersion(), a.Version()
	return reported == wanted || min(reported, wanted) >= a.Job.BaseVersion()
}

// WantsRestart reports whether the alloc has asked to restart for a changed input, and waits for the grant.
func (a *Alloc) WantsRestart() bool {
	r := a.Status.GetInputRestart()
	return r.GetCause() != "" && r.Number > a.Intent.GetRestartGranted()
}

// restarting reports whether the alloc has been granted such a restart, and has yet to say that it is done.
func (a *Alloc) restarting() bool {
	return a.Status.GetInputRestart().GetCause() != "" && !a.WantsRestart()
}

// Serving reports whether, at the agent's last word, every task ran that should,
// and every check that counts passed. An alloc that is about to restart is not serving.
func (a *Alloc) Serving() bool {
	if a.restarting() || a.Status.GetState() != pb.Status_running {
		return false
	}
	if !a.tasksAreUp() {
		return false
	}

	failing := func(c *pb.CheckStatus) bool {
		return !c.Passing && !a.Group().Check(c.Name).Satisfied(c)
	}
	if !slices.ContainsFunc(a.Status.Checks, failing) {
		return true
	}
	return a.Group().HealthPolicy(a.Placed, a.Version()).GetHealthCheck() != pb.Update_checks
}
