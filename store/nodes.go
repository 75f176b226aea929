package store

import (
	"cmp"
	"iter"
	"slices"
	"strings"

	"muster/pb"
)

// This file holds the State's nodes, and applies their records.

// Node returns the node of that name, or nil.
func (s *State) Node(name string) *Node {
	if n := s.nodes[name]; n != nil && n.exists() {
		return n
	}
	return nil
}

// Nodes returns every node, in order of name. The caller must not change the slice, or keep it after the view.
func (s *State) Nodes() []*Node { return s.nodesByName }

// NodesFrom is Nodes for those whose name is not before first.
func (s *State) NodesFrom(first string) []*Node {
	i, _ := s.searchNodes(first)
	return s.nodesByName[i:]
}

func (s *State) searchNodes(name string) (i int, found bool) {
	return slices.BinarySearchFunc(s.nodesByName, name, func(n *Node, name string) int { return strings.Compare(n.Name, name) })
}

// NodesWithIDPrefix returns the nodes whose id begins with prefix, in order of id.
func (s *State) NodesWithIDPrefix(prefix string) []*Node {
	var nodes []*Node
	for _, n := range s.nodesByID.collect(nodeID{id: prefix}, func(n nodeID) bool { return strings.HasPrefix(n.id, prefix) }) {
		nodes = append(nodes, s.nodes[n.name])
	}
	return nodes
}

// nodeID is an entry in the index of nodes by id.
type nodeID struct{ id, name string }

func compareNodeIDs(a, b nodeID) int {
	return cmp.Or(strings.Compare(a.id, b.id), strings.Compare(a.name, b.name))
}

// AssignedTo returns a node's assignment set, by id, even if the node has no record
// any more. The caller must not change the map.
func (s *State) AssignedTo(node string) map[string]*Alloc {
	if n := s.nodes[node]; n != nil {
		return n.Assigned
	}
	return nil
}

// ChangedOn yields the allocs in a node's set that have changed since a mark,
// which is zero for all of them. It also returns the mark for the next time.
func (s *State) ChangedOn(node string, since uint64) (iter.Seq[*Alloc], uint64) {
	n := s.nodes[node]
	if n == nil {
		return func(func(*Alloc) bool) {}, 0
	}
	changed := func(yield func(*Alloc) bool) {
		for a := n.newest; a != nil && a.changeSeq > since; a = a.older {
			if !yield(a) {
				return
			}
		}
	}
	return changed, n.changeSeq
}

// Orphaned reports whether an orphan fills the slot on some node.
func (s *State) Orphaned(job JobKey, slot SlotID) bool {
	return s.orphans[jobSlot{job: job, slot: slot}] > 0
}

// OrphanedRun reports whether an orphan does the work of some run of the job.
func (s *State) OrphanedRun(job JobKey) bool { return s.Orphaned(job, SlotID{}) }

// nodeEntry returns the entry of a node, which it makes if there is none.
func (s *State) nodeEntry(name string) *Node {
	n := s.nodes[name]
	if n == nil {
		n = &Node{Name: name, Assigned: map[string]*Alloc{}, SizeClasses: map[SizeClass]int{}, ports: map[uint32][]*Alloc{}}
		s.nodes[name] = n
	}
	return n
}

// dropNodeIfEmpty forgets a node that has been removed, once nothing is left on it.
func (s *State) dropNodeIfEmpty(n *Node) {
	if n.Record == nil && len(n.Assigned) == 0 && len(n.Events) == 0 {
		delete(s.nodes, n.Name)
	}
}

func (s *State) setNode(key *keyParts, record *pb.NodeRecord, revision int64, d *Delta) {
	n := s.nodeEntry(key.node())
	if n.exists() {
		s.countOrphans(n, -1, d)
		s.nodesByID.delete(nodeID{id: n.Record.Id, name: n.Name})
	}
	n.Record = record
	n.revision = revision
	n.routes = record.GetInfo().Routes()
	delete(s.ingressNodes, n.Name)
	if record.GetInfo().HasIngress() {
		s.ingressNodes.Add(n.Name)
	}
	if n.exists() {
		s.countOrphans(n, +1, d)
		s.nodesByID.put(nodeID{id: record.Id, name: n.Name})
	}

	i, listed := s.searchNodes(n.Name)
	switch {
	case n.exists() && !listed:
		s.nodesByName = slices.Insert(s.nodesByName, i, n)
	case !n.exists() && listed:
		s.nodesByName = slices.Delete(s.nodesByName, i, i+1)
	}

	d.markNode(n.Name)
	for _, r := range s.remnantsOn(n.Name) {
		d.markSlot(r.Job, r.Slot())
	}
	if !n.exists() {
		n.Online = false
		s.dropNodeIfEmpty(n)
	}
}

// countOrphans enters a node's orphans in the sums (sign = +1) or takes them out (sign = -1).
func (s *State) countOrphans(n *Node, sign int, d *Delta) {
	for _, orphan := range n.Record.Orphans {
		placed := orphan.Placed
		if placed == nil {
			continue
		}
		job := JobKey{Namespace: orphan.Namespace, Name: orphan.Job}
		n.Used = n.Used.Plus(int64(sign), UsageOf(placed))
		addCount(s.orphans, jobSlot{job: job, slot: SlotOf(placed)}, sign)
		if placed.Run != "" {
			addCount(s.orphans, jobSlot{job: job}, sign) // the empty slot stands for all of the job's runs
		}
		d.markSlot(job, SlotOf(placed))
	}
}
