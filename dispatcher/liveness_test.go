package dispatcher

import (
	"log/slog"
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"muster/internal/testing/expect"
	"muster/pb"
	"muster/store"
)

// singleNode is a tracker with one node, "a", on a clock that the test moves.
type singleNode struct {
	*store.Memory
	t       *testing.T
	tracker *nodeTracker
	session *sessionState
	now     time.Time
}

func newSingleNode(t *testing.T) *singleNode {
	n := &singleNode{
		Memory:  store.NewMemory(),
		t:       t,
		tracker: newNodeTracker("leader", simEpoch, slog.New(slog.DiscardHandler)),
		now:     simEpoch,
	}
	expect.NoError(t, n.EditNodes(n.now, map[string]store.NodeEdit{"a": func(r *pb.NodeRecord) (string, error) {
		r.Id = "a"
		return "", nil
	}}))
	n.connect()
	return n
}

func (n *singleNode) edit(edits ...nodeEdit) {
	txn, _ := splitNodeEdits(edits)
	expect.NoError(n.t, n.EditNodes(n.now, txn))
}

func (n *singleNode) connect() {
	hello := &pb.Hello{Info: &pb.NodeInfo{Timeout: durationpb.New(simNodeTimeout)}}
	n.session = newSessionState(n.State, "a", hello, func(error) {})
	n.tracker.attach(n.session, n.now)
	n.edit(markReady("a", hello, n.now))
}

func (n *singleNode) stayConnected(d time.Duration) { n.runFor(d, true) }
func (n *singleNode) staySilent(d time.Duration)    { n.runFor(d, false) }

// runFor moves the clock on a second at a time, and enforces the deadlines.
func (n *singleNode) runFor(d time.Duration, heartbeats bool) {
	end := n.now.Add(d)
	for n.now.Before(end) {
		n.now = n.now.Add(time.Second)
		if heartbeats {
			n.tracker.recordMessage(n.session, 0, n.now)
		}
		n.edit(n.tracker.checkDeadlines(n.State, n.now).edits...)
	}
}

func (n *singleNode) expectFlapping(want bool, when string) {
	n.t.Helper()
	if got := n.Node("a").Record.Flapping; got != want {
		n.t.Errorf("%s, flapping is %t", when, got)
	}
}

func TestANodeFlapsIfItFallsSilentSoonAfterItsReturn(t *testing.T) {
	n := newSingleNode(t)
	n.staySilent(10 * time.Second)
	n.expectFlapping(false, "at its first silence")
	n.connect()
	n.stayConnected(2 * flappingWindow)
	n.staySilent(10 * time.Second)
	n.expectFlapping(false, "at a silence long after that")
	n.connect()
	n.staySilent(10 * time.Second)
	n.expectFlapping(true, "at one soon after")
	n.connect()
	n.stayConnected(stableAfter - time.Second)
	n.expectFlapping(true, "while it has been back only briefly")
	n.stayConnected(2 * time.Second)
	n.expectFlapping(false, "once it has stayed")
}

func TestTimesOfAClockThatWasAheadDoNotKeepANodeUp(t *testing.T) {
	n := newSingleNode(t)
	ahead := n.now.Add(24 * time.Hour)
	n.edit(markAway("a", ahead))
	n.staySilent(10 * time.Second)
	if n.Node("a").Ready() {
		t.Error("a node that said goodbye under the wrong clock is still waited for")
	}

	n.edit(nodeEdit{node: "a", apply: func(r *pb.NodeRecord) string {
		r.SilentSince = pb.Time(ahead)
		r.DownAt = pb.Time(ahead.Add(idleDownAfter))
		return ""
	}})
	n.staySilent(idleDownAfter + 2*time.Second)
	if n.Node("a").Record.State != pb.NodeRecord_down {
		t.Errorf("a node that fell silent under the wrong clock has the record %v", n.Node("a").Record)
	}
}

func TestARemovedNodeIsNoLongerTracked(t *testing.T) {
	n := newSingleNode(t)
	expect.NoError(t, n.RemoveNode("a", n.now, store.RemovalOptions{}))
	n.tracker.applyDelta(n.State, n.Take(), n.now)
	n.tracker.detach(n.session)
	n.staySilent(time.Second)
	n.tracker.takeOnlineNotes(nil)
	if len(n.tracker.nodes)+len(n.tracker.onlineDirty) > 0 {
		t.Errorf("the tracker still holds %v and %v", n.tracker.nodes, n.tracker.onlineDirty)
	}
}
