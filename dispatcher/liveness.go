package dispatcher

import (
	"cmp"
	"fmt"
	"time"

	"muster/internal/base/textfmt"
	"muster/pb"
	"muster/store"
)

const (
	// awayTimeout is how long a node that shut down cleanly has to come back.
	awayTimeout = 30 * time.Second
	// idleDownAfter is how long a silent node with no allocs counts as disconnected, and not as down.
	idleDownAfter = 2 * time.Minute
)

// overdue is what must be done about the deadlines that have passed.
type overdue struct {
	edits     []nodeEdit
	takeBack  []string  // ids of allocs that their nodes have not acknowledged
	nextCheck time.Time // nothing more can fall due before this
}

// checkDeadlines finds the silent nodes to mark as disconnected, and later as
// down, and the allocs to take back from nodes that do not acknowledge them.
func (t *nodeTracker) checkDeadlines(state *store.State, now time.Time) overdue {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.untrackRemoved(state)

	due := overdue{nextCheck: now.Add(maxCheckInterval)}
	var ready []readyNode
	for _, node := range state.Nodes() {
		if !node.Ready() {
			due.checkSilentNode(node, now)
			continue
		}
		ready = append(ready, readyNode{
			name:      node.Name,
			timeout:   node.Record.Info.Timeout.AsDuration(),
			lastHeard: t.track(node.Name, now).lastHeard,
			awayUntil: awayUntil(node.Record, now),
		})
		if hasStoppedFlapping(node.Record, now) {
			due.edits = append(due.edits, clearFlapping(node.Name, now))
		}
	}

	for _, name := range state.NodesToRewrite() {
		due.edits = append(due.edits, nodeEdit{node: name, apply: func(*pb.NodeRecord) string { return "" }})
	}

	wasMassSilence := t.detector.inMassSilence()
	timedOut, suspended := t.detector.check(ready, now)
	due.nextCheck = earliest(due.nextCheck, t.detector.nextCheck)
	if suspended && !wasMassSilence {
		t.log.Warn("most nodes have fallen silent at once; replacing nothing for now, as the fault may be here",
			"for", massSilenceTimeout)
	}

	for _, node := range timedOut {
		due.edits = append(due.edits, t.disconnect(node, downAfter(state.Node(node.name)), now))
	}
	if !suspended {
		due.takeBack = t.takeBackUnacked(state, ready, now)
	}
	return due
}

// checkSilentNode adds what is due for a node that is not ready.
func (due *overdue) checkSilentNode(node *store.Node, now time.Time) {
	record := node.Record
	switch {
	case pb.AsTime(record.SilentSince).Sub(now) > clockTolerance:
		due.edits = append(due.edits, resetSilentSince(node.Name, now))
	case record.DownAt == nil: // It is down already, or has never connected.
	case record.DownAt.AsTime().After(now):
		due.nextCheck = earliest(due.nextCheck, record.DownAt.AsTime())
	default:
		due.edits = append(due.edits, markDown(node.Name))
	}
}

// awayUntil returns the time by which a node must be back, or zero. It ignores
// a time so far off that a clock which was ahead must have set it.
func awayUntil(record *pb.NodeRecord, now time.Time) time.Time {
	until := pb.AsTime(record.AwayUntil)
	if until.Sub(now) > max(awayTimeout, store.RestoreGrace)+clockTolerance {
		return time.Time{}
	}
	return until
}

// downAfter returns how long a disconnected node has until it is down, which is
// when the last of its allocs is lost.
func downAfter(node *store.Node) time.Duration {
	var longest time.Duration
	for _, a := range node.Assigned {
		longest = max(longest, a.Group().GetDisconnect().GetLostAfter().AsDuration())
	}
	return cmp.Or(longest, idleDownAfter)
}

// disconnect ends the session of a node that has timed out, and returns the edit
// that marks it as disconnected. The caller holds t.mu.
func (t *nodeTracker) disconnect(silent readyNode, downAfter time.Duration, now time.Time) nodeEdit {
	cause := fmt.Sprintf("no heartbeat within its timeout of %s", textfmt.Duration(silent.timeout))
	if !silent.awayUntil.IsZero() {
		cause = fmt.Sprintf("shut down, and did not come back within %s", textfmt.Duration(awayTimeout))
	}
	node := t.nodes[silent.name]
	if node.session != nil {
		node.session.end(fmt.Errorf("the leader had %s", cause))
	}
	t.log.Warn("node is disconnected", "name", silent.name, "cause", cause)

	// The store calls this later, when the caller has released t.mu.
	apply := func(record *pb.NodeRecord) string {
		t.mu.Lock()
		defer t.mu.Unlock()
		if node.lastHeard.After(silent.lastHeard) {
			return "" // The node has come back meanwhile.
		}
		return setDisconnected(record, cause, now, now.Add(downAfter))
	}
	return nodeEdit{node: silent.name, apply: apply}
}

// takeBackUnacked ends the sessions of the nodes that have not acknowledged
// their sets in time, and returns the ids of the allocs that those nodes have
// never reported. The caller holds t.mu.
func (t *nodeTracker) takeBackUnacked(state *store.State, nodes []readyNode, now time.Time) []string {
	var allocs []string
	for _, ready := range nodes {
		node := t.nodes[ready.name]
		if node.firstUnacked.IsZero() {
			continue
		}
		waited := now.Sub(latest(node.firstUnacked, t.detector.resetAt))
		if waited < ready.timeout {
			continue
		}

		node.clearUnacked()
		if node.session != nil {
			t.log.Warn("node does not acknowledge its assignments", "name", ready.name)
			node.session.end(fmt.Errorf("assignments were not acknowledged within %s", textfmt.Duration(ready.timeout)))
			node.session = nil
		}
		t.markOnlineDirty(ready.name)
		for id, a := range state.AssignedTo(ready.name) {
			if a.Status == nil {
				allocs = append(allocs, id)
			}
		}
	}
	return allocs
}
