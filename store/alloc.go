package store

import (
	"cmp"
	"fmt"
	"slices"
	"time"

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
	// Unheard says that the node did not acknowledge the alloc in time. Only
	// the leader knows, until the reconciler has taken the alloc back.
	Unheard bool

	intentRevision, statusRevision int64
	// Its place among its node's live allocs, in the order of their last change.
	touch        uint64
	older, newer *Alloc
}

// State is the one place where an alloc's three keys become its state.
func (a *Alloc) State() pb.Alloc_State {
	seen, writtenOff := a.Status.GetState(), writesOff(a.Intent.GetStop())
	switch {
	case seen == pb.Status_complete:
		return pb.Alloc_complete
	case seen == pb.Status_failed && (!writtenOff || a.Placed.Run != ""): // the result of batch work counts, however late
		return pb.Alloc_failed
	case a.stoppedItself():
		return pb.Alloc_stopped
	case seen == pb.Status_lost || writtenOff:
		return pb.Alloc_lost
	case seen == pb.Status_stopped:
		return pb.Alloc_stopped
	case a.Intent.GetUnknownUntil() != nil:
		return pb.Alloc_unknown
	case seen == pb.Status_running:
		return pb.Alloc_running
	default:
		return pb.Alloc_pending
	}
}

// stoppedItself reports whether a node that was given up on has since said that it ended the alloc, and why.
func (a *Alloc) stoppedItself() bool {
	return a.Intent.GetStop() == pb.Intent_node_down && a.Status.GetState() == pb.Status_stopped && a.Status.GetCause() != ""
}

func writesOff(why pb.Intent_Stop) bool { return why >= pb.Intent_node_down }

// Ended reports whether the alloc will never be live again.
func (a *Alloc) Ended() bool { return a.Status.Ended() || writesOff(a.Intent.GetStop()) }

// Wanted reports whether the alloc has neither ended nor been told to.
func (a *Alloc) Wanted() bool { return !a.Status.Ended() && a.Intent.GetStop() == pb.Intent_no_stop }

// Assigned reports whether the alloc is in its node's set. A lost one stays
// there if it matters whether its tasks are really gone.
func (a *Alloc) Assigned() bool { return !a.Ended() || a.Intent.GetMayRun() && !a.Status.Ended() }

// Claimed reports whether the node has been given leave to start the alloc.
func (a *Alloc) Claimed() bool { return a.Status.GetClaimed() }

// Resident reports whether the alloc is a system job's, and so part of its node.
func (a *Alloc) Resident() bool { return a.Placed.PerNode && a.Placed.Run == "" }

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

// SlotOf returns the slot that a placement fills.
func SlotOf(p *pb.Placed) SlotID {
	if p.PerNode {
		return SlotID{Run: p.Run, Group: p.Group, Node: p.Node}
	}
	return SlotID{Run: p.Run, Group: p.Group, Index: p.Index}
}

// Usage returns what the alloc takes from its node.
func (a *Alloc) Usage() Usage { return UsageOf(a.Placed) }

// Size returns the alloc's priority and usage.
func (a *Alloc) Size() Size { return Size{a.Priority(), a.Usage()} }

// Starts returns how often the work of a run's slot has been started, up to and with this alloc.
func (a *Alloc) Starts() uint32 {
	var here uint32
	if a.Claimed() {
		here = 1
		for _, t := range a.Status.Tasks {
			here = max(here, 1+t.Restarts)
		}
	}
	return a.Placed.Starts + here
}

// Health returns the agent's verdict on the version that the alloc is to run.
// A healthy alloc is undecided for as long as it is not serving.
func (a *Alloc) Health() pb.Status_Health {
	verdict := a.Status.GetHealth()
	if !a.upToDate() || verdict == pb.Status_healthy && !a.Serving() {
		return pb.Status_undecided
	}
	return verdict
}

// upToDate reports whether the alloc's status is about the version that it is
// to run, or one that differs from that only by a scale during the rollout.
func (a *Alloc) upToDate() bool {
	seen, wanted := a.Status.GetVersion(), a.Version()
	return seen == wanted || min(seen, wanted) >= a.Job.BaseVersion()
}

// WantsRestart reports whether the alloc waits for its turn to restart for a changed input.
func (a *Alloc) WantsRestart() bool {
	r := a.Status.GetInputRestart()
	return r.GetCause() != "" && r.Number > a.Intent.GetRestartGranted()
}

// restarting reports whether the alloc has been given that turn, and has yet to say that it took it.
func (a *Alloc) restarting() bool {
	return a.Status.GetInputRestart().GetCause() != "" && !a.WantsRestart()
}

// Serving reports whether, at the agent's last word, every task ran that should, and every check that counts passed.
// An alloc that is about to restart is not serving.
func (a *Alloc) Serving() bool {
	if a.restarting() {
		return false
	}
	down := func(t *pb.TaskStatus) bool {
		return t.State != pb.TaskStatus_running && !a.Group().Task(t.Name).Settled(t)
	}
	failing := func(c *pb.CheckStatus) bool { return !c.Passing && !a.Group().Check(c.Name).Satisfied(c) }
	return a.Status.GetState() == pb.Status_running && !slices.ContainsFunc(a.Status.Tasks, down) &&
		(!slices.ContainsFunc(a.Status.Checks, failing) || a.Group().HealthPolicy(a.Placed, a.Version()).GetHealthCheck() != pb.Update_checks)
}

// Cause says why the alloc has ended, is ending, is in trouble or was kept, if it is.
func (a *Alloc) Cause() string {
	intent := a.Intent
	switch state, why := a.State(), intent.GetStop(); {
	case state == pb.Alloc_failed, state == pb.Alloc_complete, a.Status.GetState() == pb.Status_lost, a.stoppedItself():
		return a.Status.GetCause()
	case why == pb.Intent_preempted:
		return fmt.Sprintf("preempted by alloc %.8s of %s", intent.PreemptedBy, intent.PreemptedFor)
	case why == pb.Intent_surplus && intent.Verdict != pb.Intent_no_verdict:
		return "another copy was kept when a node came back: " + VerdictCause(intent.Verdict)
	case why != pb.Intent_no_stop:
		return StopCause(why, a.Placed.Node)
	case state == pb.Alloc_unknown:
		return fmt.Sprintf("node %s is silent; lost at %s unless it is back", a.Placed.Node, intent.UnknownUntil.AsTime().Format(time.RFC3339))
	case a.Status.GetCause() == "" && intent.GetVerdict() != pb.Intent_no_verdict:
		return "kept when a node came back: " + VerdictCause(intent.Verdict)
	}
	return a.Status.GetCause()
}

// StopCause puts the reason for a stop on a node into words.
func StopCause(why pb.Intent_Stop, node string) string {
	return cmp.Or(map[pb.Intent_Stop]string{
		pb.Intent_job_stopped:     "the job was stopped",
		pb.Intent_scaled_down:     "the job no longer has this slot",
		pb.Intent_replaced:        "replaced by a newer alloc",
		pb.Intent_canary_dropped:  "the canary was not promoted",
		pb.Intent_node_ineligible: "node " + node + " no longer suits the job",
		pb.Intent_drained:         "node " + node + " is drained",
		pb.Intent_surplus:         "another copy fills the slot",
		pb.Intent_cancelled:       "the run was cancelled",
		pb.Intent_by_operator:     "stopped by hand",
		pb.Intent_node_down:       "node " + node + " went down",
		pb.Intent_unacknowledged:  "node " + node + " did not acknowledge it in time",
		pb.Intent_node_removed:    "node " + node + " was removed",
		pb.Intent_released:        "given up by hand while node " + node + " was silent",
	}[why], why.String())
}

// VerdictCause says what the copy that was kept had over the others.
func VerdictCause(v pb.Intent_Verdict) string {
	return cmp.Or(map[pb.Intent_Verdict]string{
		pb.Intent_in_touch:        "its node is in touch",
		pb.Intent_current_version: "it runs the current version",
		pb.Intent_already_running: "it is running, and the other is not",
		pb.Intent_already_healthy: "it is healthy, and the other is not",
		pb.Intent_not_flapping:    "the other's node keeps falling silent",
		pb.Intent_not_draining:    "its node is not being drained",
		pb.Intent_tie:             "it is the original, and nothing else told them apart",
	}[v], "reconcile is "+v.String())
}
