package store

import (
	"fmt"
	"time"

	"muster/pb"
)

// OtherNamespace stands for a job whose name the readers of an event or a cause may have no right to know.
const OtherNamespace = "another namespace"

// Cause says why the alloc has ended, is ending, is in trouble or was kept, if it is.
func (a *Alloc) Cause() string {
	intent, state := a.Intent, a.State()
	why := intent.GetStop()
	switch {
	case state == pb.Alloc_failed, state == pb.Alloc_complete, a.Status.GetState() == pb.Status_lost, a.stoppedItself():
		return a.Status.GetCause()
	case why == pb.Intent_preempted:
		return fmt.Sprintf("preempted by alloc %.8s of %s", intent.PreemptedBy, intent.PreemptedFor)
	case why == pb.Intent_surplus && intent.Verdict != pb.Intent_no_verdict:
		return "another copy was kept when a node came back: " + VerdictCause(intent.Verdict)
	case why != pb.Intent_no_stop:
		return StopCause(why, a.Placed.Node)
	case state == pb.Alloc_unknown:
		lostAt := intent.UnknownUntil.AsTime().Format(time.RFC3339)
		return fmt.Sprintf("node %s is silent; lost at %s unless it is back", a.Placed.Node, lostAt)
	case a.Status.GetCause() == "" && intent.GetVerdict() != pb.Intent_no_verdict:
		return "kept when a node came back: " + VerdictCause(intent.Verdict)
	default:
		return a.Status.GetCause()
	}
}

// StopCause puts the reason for a stop on a node into words.
func StopCause(why pb.Intent_Stop, node string) string {
	switch why {
	case pb.Intent_job_stopped:
		return "the job was stopped"
	case pb.Intent_scaled_down:
		return "the job no longer has this slot"
	case pb.Intent_replaced:
		return "replaced by a newer alloc"
	case pb.Intent_canary_dropped:
		return "the canary was not promoted"
	case pb.Intent_node_ineligible:
		return "node " + node + " no longer suits the job"
	case pb.Intent_drained:
		return "node " + node + " is drained"
	case pb.Intent_surplus:
		return "another copy fills the slot"
	case pb.Intent_cancelled:
		return "the run was cancelled"
	case pb.Intent_by_operator:
		return "stopped by hand"
	case pb.Intent_node_down:
		return "node " + node + " went down"
	case pb.Intent_unacknowledged:
		return "node " + node + " did not acknowledge it in time"
	case pb.Intent_node_removed:
		return "node " + node + " was removed"
	case pb.Intent_released:
		return "given up by hand while node " + node + " was silent"
	default:
		return why.String()
	}
}

// VerdictCause says why the copy that was kept was preferred to the others.
func VerdictCause(v pb.Intent_Verdict) string {
	switch v {
	case pb.Intent_in_touch:
		return "its node is in touch"
	case pb.Intent_current_version:
		return "it runs the current version"
	case pb.Intent_already_running:
		return "it is running, and the other is not"
	case pb.Intent_already_healthy:
		return "it is healthy, and the other is not"
	case pb.Intent_not_flapping:
		return "the other's node keeps falling silent"
	case pb.Intent_not_draining:
		return "its node is not being drained"
	case pb.Intent_tie:
		return "it is the original, and nothing else told them apart"
	default:
		return "reconcile is " + v.String()
	}
}
