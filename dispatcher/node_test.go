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

// lonelyNode is a roster with one node, on a clock that the test moves.
type lonelyNode struct {
	*store.Memory
	t      *testing.T
	roster *roster
	link   *link
	now    time.Time
}

func newLonelyNode(t *testing.T) *lonelyNode {
	n := &lonelyNode{Memory: store.NewMemory(), t: t, now: simEpoch, roster: newRoster("leader", simEpoch, slog.New(slog.DiscardHandler))}
	expect.NoError(t, n.EditNodes(n.now, map[string]store.NodeEdit{"a": func(r *pb.NodeRecord) (string, error) {
		r.Id = "a"
		return "", nil
	}}))
	n.connect()
	return n
}

func (n *lonelyNode) edit(all ...nodeEdit) {
	edits, _ := oneTransaction(all)
	expect.NoError(n.t, n.EditNodes(n.now, edits))
}

func (n *lonelyNode) connect() {
	hello := &pb.Hello{Info: &pb.NodeInfo{Timeout: durationpb.New(simTimeout)}}
	n.link = newLink(n.State, "a", hello, func(error) {})
	n.roster.attach(n.link, n.now)
	n.edit(admit("a", hello, n.now))
}

// pass moves the clock on a second at a time, with the node in touch or not.
func (n *lonelyNode) pass(d time.Duration, inTouch bool) {
	for end := n.now.Add(d); n.now.Before(end); {
		n.now = n.now.Add(time.Second)
		if inTouch {
			n.roster.hear(n.link, 0, n.now)
		}
		n.edit(n.roster.review(n.State, n.now).edits...)
	}
}

func (n *lonelyNode) expectFlapping(want bool, when string) {
	n.t.Helper()
	if got := n.Node("a").Record.Flapping; got != want {
		n.t.Errorf("%s, flapping is %t", when, got)
	}
}

func TestANodeFlapsIfItFallsSilentSoonAfterItsReturn(t *testing.T) {
	n := newLonelyNode(t)
	n.pass(10*time.Second, false)
	n.expectFlapping(false, "at its first silence")
	n.connect()
	n.pass(2*flapWindow, true)
	n.pass(10*time.Second, false)
	n.expectFlapping(false, "at a silence long after that")
	n.connect()
	n.pass(10*time.Second, false)
	n.expectFlapping(true, "at one soon after")
	n.connect()
	n.pass(steadyAfter-time.Second, true)
	n.expectFlapping(true, "while it has been back only briefly")
	n.pass(2*time.Second, true)
	n.expectFlapping(false, "once it has stayed")
}

func TestTimesOfAClockThatWasAheadDoNotKeepANodeUp(t *testing.T) {
	n := newLonelyNode(t)
	ahead := n.now.Add(24 * time.Hour)
	n.edit(grantLeave("a", ahead))
	if n.pass(10*time.Second, false); n.Node("a").Ready() {
		t.Error("a node that said goodbye under the wrong clock is still waited for")
	}
	n.edit(nodeEdit{"a", func(r *pb.NodeRecord) string {
		r.SilentSince, r.DownAt = pb.Time(ahead), pb.Time(ahead.Add(idleDownAfter))
		return ""
	}})
	if n.pass(idleDownAfter+2*time.Second, false); n.Node("a").Record.State != pb.NodeRecord_down {
		t.Errorf("a node that fell silent under the wrong clock has the record %v", n.Node("a").Record)
	}
}

func TestARemovedNodeLeavesNoContact(t *testing.T) {
	n := newLonelyNode(t)
	expect.NoError(t, n.RemoveNode("a", n.now, store.Removal{}))
	n.roster.changed(n.State, n.Take(), n.now)
	n.roster.detach(n.link)
	n.pass(time.Second, false)
	n.roster.takeFlipped(nil)
	if len(n.roster.contacts)+len(n.roster.flipped) > 0 {
		t.Errorf("the roster still holds %v and %v", n.roster.contacts, n.roster.flipped)
	}
}

func TestAWrongClockIsToldFromASlowHeartbeat(t *testing.T) {
	l := startLeader(t)
	p := l.join("a", forever)
	beat := func(offsets ...time.Duration) time.Duration {
		for _, offset := range offsets {
			p.send(&pb.AgentMessage{Message: &pb.AgentMessage_Heartbeat{Heartbeat: &pb.Heartbeat{Time: pb.Time(time.Now().Add(offset))}}})
		}
		p.report(nil, false) // whose answer comes after the heartbeats have been heard
		return l.dispatcher.WrongClocks()["a"].Round(time.Hour)
	}
	if got := beat(-5*time.Hour, -5*time.Hour); got != 0 {
		t.Errorf("after two late heartbeats the clock is said to be %s ahead", got)
	}
	if got := beat(3*time.Hour, 3*time.Hour, 3*time.Hour); got != 3*time.Hour {
		t.Errorf("the clock is said to be %s ahead, want 3h", got)
	}
}
