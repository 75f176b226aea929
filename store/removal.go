package store

import (
	"context"
	"fmt"
	"strings"
	"time"

	"muster/pb"
)

// This file takes a node out of the cluster.

// MaxCertificateTTL is the longest that a node's certificate may last, and so how long its removal is remembered.
const MaxCertificateTTL = 366 * 24 * time.Hour

const (
	// maxDataNamed is how many slots' data a refusal names.
	maxDataNamed = 3
	// maxDroppedByRemoval bounds the homes, and the remnants, that go with a node.
	// Any further home keeps its slot waiting until a person abandons it.
	maxDroppedByRemoval = 5000
	// maxRemovalsDropped bounds the outdated removals that a new one deletes.
	maxRemovalsDropped = 100
)

// RemovalOptions says what a person who removes a node is willing to give up.
type RemovalOptions struct {
	// Force gives up the allocs that the node may be running.
	Force bool
	// AbandonData lets the slots whose data it holds start elsewhere.
	AbandonData bool
}

// NodeRemoval returns the removal of the node with that id, or nil.
func (s *State) NodeRemoval(id string) *pb.Removal { return s.removals[id] }

func (s *State) setRemoval(key *keyParts, record *pb.Removal, _ int64, _ *Delta) {
	setOrDelete(s.removals, key.id, record)
}

// removedSince reports whether a node of that name has been removed after a time.
func (s *State) removedSince(name string, since time.Time) bool {
	for _, r := range s.removals {
		if r.Name == name && r.Time.AsTime().After(since) {
			return true
		}
	}
	return false
}

// CheckRemoval refuses to give up more with a node than the removal says.
func (s *State) CheckRemoval(n *Node, how RemovalOptions) error {
	if data := s.DataOn(n.Name); len(data) > 0 && !how.AbandonData {
		keep := "Keep the node"
		if n.closedToWork() {
			keep += fmt.Sprintf(", which `muster node undrain %s` opens for work again", n.Name)
		}
		return refusef("node %s holds %s. %s; or copy the data to the one other node that is to offer it, "+
			"or give it up, and add --abandon-data", n.Name, s.DescribeData(data), keep)
	}

	running := s.mayBeRunning(n)
	if running == 0 || how.Force {
		return nil
	}
	allocs := "1 alloc"
	if running > 1 {
		allocs = fmt.Sprintf("%d allocs", running)
	}
	return refusef("node %s may be running %s; run `muster node drain %[1]s` first, or add --force to give them up", n.Name, allocs)
}

// mayBeRunning counts the allocs that removing a node would give up.
func (s *State) mayBeRunning(n *Node) int {
	count := len(n.Record.Orphans) + len(s.remnantsOn(n.Name))
	for _, a := range n.Assigned {
		holdsBackSuccessor := a.Group().Exclusive() && a.Placed.Run == ""
		if !a.Ended() || holdsBackSuccessor {
			count++
		}
	}
	return count
}

// DescribeData names the data of a few slots, and counts the rest.
func (s *State) DescribeData(data []SlotData) string {
	var parts []string
	for _, d := range data[:min(len(data), maxDataNamed)] {
		owner := "the purged job " + d.Job.Name
		if job := s.Job(d.Job); job != nil {
			owner = job.SlotName(d.Slot)
		}
		parts = append(parts, fmt.Sprintf("%s of %s", DescribeVolumes(d.Home), owner))
	}
	if more := len(data) - maxDataNamed; more > 0 {
		parts = append(parts, fmt.Sprintf("and the data of %d more", more))
	}
	return strings.Join(parts, ", ")
}

// RemoveNode deletes a node's record and all that belongs to it, and records that its certificate is void.
// For a member, which has had the cluster's keys, it also asks for new ones.
// The answer is remembered for a retry of the request.
func (s *Store) RemoveNode(
	ctx context.Context, name string, act Attribution, how RemovalOptions, request RequestID, answer *pb.RemoveNodeResponse,
) error {
	return s.updateOnce(ctx, nodeKey(name), request, answer, func(state *State, t *txn) error {
		return state.removeNode(t, name, act, how)
	})
}

func (s *State) removeNode(t *txn, name string, act Attribution, how RemovalOptions) error {
	n := s.Node(name)
	if n == nil {
		return nil
	}
	if err := s.CheckRemoval(n, how); err != nil {
		return err
	}

	s.deleteNode(t, n, act)
	if n.Record.Role != pb.NodeRecord_worker {
		t.requestRotation(act)
	}
	data := s.DataOn(name)
	for _, d := range data[:min(len(data), maxDroppedByRemoval)] {
		if s.storedHome(d.Job, d.Slot) != nil {
			t.delete(d.Job.home(d.Slot))
		}
	}
	if len(data) > 0 {
		s.logCluster(t, act, "abandoned with node %s: %s", name, s.DescribeData(data))
	}
	return nil
}

// deleteNode deletes a node's records and remnants, but not its homes, and records the removal.
func (s *State) deleteNode(t *txn, n *Node, act Attribution) {
	for id, old := range s.removals {
		if len(t.writes) < maxRemovalsDropped && act.Time.Sub(old.Time.AsTime()) > MaxCertificateTTL {
			t.delete(removalKind.key(keyParts{id: id}))
		}
	}
	for _, r := range s.remnantsOn(n.Name) {
		if len(t.writes) < maxDroppedByRemoval {
			t.delete(r.Job.item(remnantKind, r.ID))
		}
	}

	t.require(nodeKey(n.Name), n.revision)
	t.deleteOwned(ownedByNode, nodeParts(n.Name))
	t.put(removalKind.key(keyParts{id: n.Record.Id}), &pb.Removal{Name: n.Name, Time: pb.Time(act.Time)})
	s.logCluster(t, act, "node %s removed", n.Name)
}
