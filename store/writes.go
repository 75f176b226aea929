package store

import (
	"fmt"
	"time"

	"google.golang.org/protobuf/proto"

	"muster/pb"
)

// This file holds the writes that are not changes to a job.

// keepNodeEvents is how many events a node's history holds.
const keepNodeEvents = 10

// NodeEdit changes a copy of a node's record, which is empty if the node is new.
// It returns the event to log, if there is one. It may be called more than once.
type NodeEdit func(*pb.NodeRecord) (event string, err error)

// EditNodes applies edits, by node name, in one transaction. A record that comes
// out the same is not written.
func (s *Store) EditNodes(now time.Time, edits map[string]NodeEdit) error {
	return s.update(func(state *State, t *txn) error { return state.editNodes(t, now, edits) })
}

func (s *State) editNodes(t *txn, now time.Time, edits map[string]NodeEdit) error {
	for _, name := range sortedKeys(edits) {
		n := s.Node(name)
		if n == nil {
			n = &Node{Record: &pb.NodeRecord{}}
		}
		record := proto.CloneOf(n.Record)
		event, err := edits[name](record)
		if err != nil {
			return err
		}
		if proto.Equal(record, n.Record) {
			continue
		}
		t.require(nodeKey(name), n.revision)
		t.put(nodeKey(name), record)
		if event != "" {
			t.log(nodeEvents(name), eventIDs(n.Events), keepNodeEvents, now,
				[]*pb.Event{{Time: pb.Time(now), Kind: pb.Event_node, Message: event}})
		}
	}
	return nil
}

// Report is what a node says of one alloc.
type Report struct {
	Node   string
	Alloc  string
	Status *pb.Status
}

// PutStatuses commits reports in one transaction; of several for one alloc the
// last counts. It passes over a report that says nothing new, follows the
// alloc's end, or is about an alloc that is gone or is another node's. A claim
// is granted only while the alloc is wanted, and then for good. The end of a remnant deletes it.
func (s *Store) PutStatuses(reports []Report) error {
	return s.update(func(state *State, t *txn) error {
		state.putStatuses(t, reports)
		return nil
	})
}

func (s *State) putStatuses(t *txn, reports []Report) {
	seen := Set[string]{}
	for i := len(reports) - 1; i >= 0; i-- {
		r := reports[i]
		a := s.Alloc(r.Alloc)
		if remnant := s.remnants[r.Alloc]; remnant != nil && remnant.Node == r.Node && r.Status.Ended() {
			t.delete(remnant.Job.remnant(remnant.ID))
		}
		if a == nil || a.Placed.Node != r.Node || seen.Has(a.ID) {
			continue
		}
		seen.Add(a.ID)
		status, claims := r.Status, r.Status.GetClaimed() && !a.Claimed()
		if granted := a.Claimed() || claims && a.Wanted() && a.State() != pb.Alloc_unknown; granted != status.GetClaimed() {
			status = proto.CloneOf(status)
			status.Claimed = granted
		}
		if status == nil || a.Status.Ended() || proto.Equal(a.Status, status) {
			continue
		}
		t.require(a.Job.Key.placed(a.ID), anyRevision)
		if claims { // and a take-back compares the status, so only one of the two commits
			t.require(a.Job.Key.intent(a.ID), a.intentRevision)
		}
		t.put(a.Job.Key.status(a.ID), status)
	}
}

// keepClusterEvents is how many events the cluster's own history holds.
const keepClusterEvents = 1000

// Act says when something is done to the cluster, and by whom. By is empty for the cluster itself.
type Act struct {
	Time time.Time
	By   string
}

func (s *State) logCluster(t *txn, act Act, format string, args ...any) {
	event := &pb.Event{Time: pb.Time(act.Time), Kind: pb.Event_cluster, Message: fmt.Sprintf(format, args...), By: act.By}
	t.log(clusterEvents, eventIDs(s.Events), keepClusterEvents, act.Time, []*pb.Event{event})
}

// Log adds an event to the cluster's own history.
func (s *Store) Log(act Act, format string, args ...any) error {
	return s.update(func(state *State, t *txn) error {
		state.logCluster(t, act, format, args...)
		return nil
	})
}
