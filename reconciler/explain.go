package reconciler

import (
	"fmt"
	"slices"

	"google.golang.org/protobuf/proto"

	"muster/internal/job/specdiff"
	"muster/pb"
	"muster/reconciler/internal/placement"
	"muster/store"
)

// Explain returns why a job's slots wait, with the amounts as they are now.
func Explain(state *store.State, job *store.Job) []*pb.Waiting {
	e := explainer{ledger: placement.NewLedger(state), state: state, job: job}
	return e.explain(job.Waiting)
}

// explainer completes the notes that a pass has left on why a job's slots wait.
// The state may have changed since that pass, so it drops the notes that no longer hold.
type explainer struct {
	ledger *placement.Ledger
	state  *store.State
	job    *store.Job
}

func (e explainer) explain(notes []*pb.Waiting) []*pb.Waiting {
	var explained []*pb.Waiting
	for _, note := range notes {
		version := e.versionOf(note)
		if version == nil || version.Spec.Group(note.Group) == nil {
			continue // The job has changed since the note.
		}
		if note.Kind == pb.Waiting_no_room {
			req := placement.NewRequest(e.state, e.job, version, note.Group)
			explained = append(explained, e.explainNoRoom(note, req)...)
		} else {
			explained = append(explained, note)
		}
	}
	return explained
}

// versionOf returns the version that a note's slots are to run, or nil if that has been pruned.
func (e explainer) versionOf(note *pb.Waiting) *pb.Version {
	current := e.job.Current()
	if run := e.state.Run(note.Run); run != nil && run.Live() {
		launchedBy := e.job.Versions[run.Version]
		if specdiff.NeedsReplacement(launchedBy.Spec.Group(note.Group), current.Spec.Group(note.Group)) {
			return launchedBy
		}
	}
	if note.KeptVersion != nil {
		return e.job.Versions[*note.KeptVersion]
	}
	return current
}

// explainNoRoom completes a note of a lack of room. It gives one reason for the
// slots that wait for their homes, and another for those that could go anywhere.
func (e explainer) explainNoRoom(note *pb.Waiting, req *placement.Request) []*pb.Waiting {
	var explained []*pb.Waiting
	if slots := slotsWaitingForHome(e.state, req, note.Run); len(slots) > 0 {
		atHome := explainHome(e.ledger, e.state, req, slots[0])
		atHome.Run = note.Run
		atHome.Count = min(note.Count, uint32(len(slots)))
		atHome.KeptVersion = note.KeptVersion
		explained = append(explained, atHome)
		if atHome.Count == note.Count {
			return explained
		}

		note = proto.CloneOf(note)
		note.Count -= atHome.Count
	}

	nodes := e.state.Nodes()
	if req.Version.Spec.PerNode() {
		anySuits := slices.ContainsFunc(nodes, req.Suits)
		nodes = slices.DeleteFunc(slices.Clone(nodes), func(n *store.Node) bool { return e.hasItsAlloc(note, n) })
		if anySuits && !slices.ContainsFunc(nodes, req.Suits) {
			return explained // The last slot has been filled since the note.
		}
	}

	w := e.ledger.Explain(req, nodes)
	proto.Merge(w, note)
	if note.KeptVersion != nil {
		w.Reason = reasonForFallback(req.Version, w.Reason)
	}
	return append(explained, w)
}

// hasItsAlloc reports whether the per-node slot of a note's group on a node has an alloc, or in a
// run has had its attempt.
func (e explainer) hasItsAlloc(note *pb.Waiting, n *store.Node) bool {
	if e.ledger.AddsCopy(e.job, note.Group, n) {
		return true
	}
	last := e.job.Slots[store.SlotID{Run: note.Run, Group: note.Group, Node: n.Name}].Last()
	if last == nil {
		return false
	}
	attempted := note.Run != "" && last.Claimed()
	return last.Wanted() || attempted
}

// reasonForFallback adds to a reason that it is about an older version than the job's.
func reasonForFallback(version *pb.Version, reason string) string {
	return fmt.Sprintf("%s; that is for version %d, which slots run while the rollout is held back", reason, version.Version)
}
