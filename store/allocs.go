package store

import (
	"cmp"
	"encoding/binary"
	"iter"
	"slices"
	"strings"

	"muster/pb"
)

// This file holds the State's allocs, and keeps the sums over them in step with their keys.

// Alloc returns the alloc with that id, or nil.
func (s *State) Alloc(id string) *Alloc {
	if a := s.allocs[id]; a != nil && a.exists() {
		return a
	}
	return nil
}

// Allocs returns a snapshot of every alloc, in order of id.
func (s *State) Allocs() iter.Seq[*Alloc] { return allocsOf(s.allocsByID.all()) }

// AllocsFrom is Allocs for those whose id is not before first.
func (s *State) AllocsFrom(first string) iter.Seq[*Alloc] {
	return allocsOf(s.allocsByID.from(entryOf(&Alloc{ID: first})))
}

// NodeAllocsFrom is AllocsFrom for those that were placed on one node, ended or not.
func (s *State) NodeAllocsFrom(node, first string) iter.Seq[*Alloc] {
	return allocsOf(s.allocsByNode[node].from(entryOf(&Alloc{ID: first})))
}

// allocEntry is an alloc in an index by id. Ids are random, so every step of a
// search would miss the CPU's cache if it had to read the alloc and then its id.
type allocEntry struct {
	idStart uint64 // the first eight bytes of the id, which nearly always decide
	alloc   *Alloc
}

func entryOf(a *Alloc) allocEntry {
	var start [8]byte
	copy(start[:], a.ID)
	return allocEntry{idStart: binary.BigEndian.Uint64(start[:]), alloc: a}
}

func compareAllocEntries(a, b allocEntry) int {
	if a.idStart != b.idStart {
		return cmp.Compare(a.idStart, b.idStart)
	}
	return strings.Compare(a.alloc.ID, b.alloc.ID)
}

func allocsOf(entries iter.Seq[allocEntry]) iter.Seq[*Alloc] {
	return func(yield func(*Alloc) bool) {
		for entry := range entries {
			if !yield(entry.alloc) {
				return
			}
		}
	}
}

// PortTaken reports whether a wanted alloc on any node holds the port.
func (s *State) PortTaken(port uint32) bool { return s.ports[port] > 0 }

// MayEvict reports whether preemption is on, and some wanted alloc has at most that priority.
func (s *State) MayEvict(priority int) bool {
	return s.preemptionOn() && s.priorities.anyAtMost(priority)
}

// priorityCounts counts wanted allocs by their priority.
type priorityCounts map[int]int

func (p priorityCounts) anyAtMost(limit int) bool {
	for priority := range p {
		if priority <= limit {
			return true
		}
	}
	return false
}

func (s *State) setPlaced(key *keyParts, record *pb.Placed, _ int64, d *Delta) {
	s.editAlloc(key, d, func(a *Alloc, j *Job) {
		if a.Placed != nil {
			s.unlinkAlloc(a, d)
			if record == nil {
				d.markAllocsOn(a.Placed.Node, a.ID)
			}
		}
		a.Placed = record
		if record != nil {
			s.shareNames(record, j)
			s.linkAlloc(a, j)
		}
	})
}

// shareNames has a placement that was just decoded use the strings that the state
// already has. That pays for most of the indexes' memory, and two strings that
// share their bytes are compared without reading them.
func (s *State) shareNames(p *pb.Placed, j *Job) {
	share := func(name *string, known string) {
		if *name == known {
			*name = known
		}
	}
	if n := s.nodes[p.Node]; n != nil {
		share(&p.Node, n.Name)
	}
	share(&p.JobId, j.lastPlaced.GetJobId())
	share(&p.Group, j.lastPlaced.GetGroup())
	share(&p.Run, j.lastPlaced.GetRun())
	j.lastPlaced = p
}

func (s *State) setIntent(key *keyParts, record *pb.Intent, revision int64, d *Delta) {
	s.editAlloc(key, d, func(a *Alloc, _ *Job) {
		a.Intent = record
		a.intentRevision = revision
	})
}

func (s *State) setStatus(key *keyParts, record *pb.Status, revision int64, d *Delta) {
	s.editAlloc(key, d, func(a *Alloc, j *Job) {
		if a.exists() {
			j.Restarts.count(a, record)
		}
		a.Status = record
		a.statusRevision = revision
	})
}

// editAlloc takes an alloc out of every sum, changes one of its parts, and enters it again.
func (s *State) editAlloc(key *keyParts, d *Delta, change func(*Alloc, *Job)) {
	a := s.allocs[key.id]
	if a == nil {
		a = &Alloc{ID: strings.Clone(key.id)} // or the id would keep the whole key in memory
		s.allocs[a.ID] = a
	}
	j := s.jobEntry(key.job)
	oldPlaced, oldPriority := a.Placed, a.Priority()
	wasWanted := a.exists() && a.Wanted()
	usedQuota := a.CountsAgainstQuota()

	if a.exists() {
		s.countAlloc(a, -1)
	}
	change(a, j)
	if a.exists() {
		s.countAlloc(a, +1)
		j.classify(a)
	}

	isWanted := a.exists() && a.Wanted()
	heldNoLess := isWanted && a.Priority() >= oldPriority
	if wasWanted && !heldNoLess {
		d.markFreed(oldPlaced.Node)
	}
	if usedQuota && !a.CountsAgainstQuota() && s.namespaces[j.Key.Namespace].HasQuota() {
		d.markQuotaFreed(j.Key.Namespace)
	}
	if placed := cmp.Or(a.Placed, oldPlaced); placed != nil {
		d.markSlot(j.Key, SlotOf(placed))
		d.markAllocsOn(placed.Node)
		if n := s.nodes[placed.Node]; n != nil {
			s.dropNodeIfEmpty(n)
		}
	}
	s.jobChanged(j, d)
	if a.Placed == nil && a.Intent == nil && a.Status == nil {
		delete(s.allocs, a.ID)
	}
}

// linkAlloc adds an alloc that has just been placed to its slot and to the indexes.
func (s *State) linkAlloc(a *Alloc, j *Job) {
	if a.Job != j { // or else a reader outside a view may be looking at it
		a.Job = j
	}
	slot := j.slotEntry(a.Slot())
	i, _ := slices.BinarySearchFunc(slot.Allocs, a, compareAttempts)
	slot.Allocs = slices.Insert(slot.Allocs, i, a)

	s.indexAlloc(a, true)
	j.addToIndex(a)
	if i > 0 {
		j.classify(slot.Allocs[i-1]) // which may have been the slot's last
	}
}

// unlinkAlloc undoes linkAlloc.
func (s *State) unlinkAlloc(a *Alloc, d *Delta) {
	j, id := a.Job, a.Slot()
	slot := j.Slots[id]
	slot.Allocs = slices.DeleteFunc(slot.Allocs, func(other *Alloc) bool { return other == a })
	j.dropSlotIfEmpty(id, slot)
	d.markSlot(j.Key, id)

	s.indexAlloc(a, false)
	j.removeFromIndex(a)
	if last := slot.Last(); last != nil {
		j.classify(last)
	}
}

func (s *State) indexAlloc(a *Alloc, present bool) {
	entry, node := entryOf(a), a.Placed.Node
	s.allocsByID.set(entry, present)
	setOrDelete(s.allocsByNode, node, setSparse(s.allocsByNode[node], compareAllocEntries, entry, present))
}

func compareAttempts(a, b *Alloc) int {
	return cmp.Or(cmp.Compare(a.Placed.Attempt, b.Placed.Attempt), strings.Compare(a.ID, b.ID))
}

// countAlloc enters an alloc in every sum (sign = +1) or takes it out (sign = -1).
func (s *State) countAlloc(a *Alloc, sign int) {
	job, state := a.Job, a.State()
	addCount(job.stateCounts, state, sign)
	if !a.Assigned() {
		return
	}

	node := s.nodeEntry(a.Placed.Node)
	addCount(job.liveVersions, a.Version(), sign)
	node.countAssigned(a, sign)
	if !a.Wanted() {
		if !a.Ended() && state != pb.Alloc_unknown {
			job.stopping += sign
		}
		return
	}

	node.countWanted(a, sign)
	if a.CountsAgainstQuota() {
		s.countInNamespace(a, sign)
	}
	job.Reserved = job.Reserved.Plus(int64(sign), a.Usage())
	addCount(s.priorities, a.Priority(), sign)
	addCount(job.priorities, a.Priority(), sign)
	for _, group := range [...]string{a.Placed.Group, EveryGroup} {
		if job.copies[group] == nil {
			job.copies[group] = map[string]int{}
		}
		addCount(job.copies[group], node.Name, sign)
	}
	for _, port := range a.Placed.Ports {
		addCount(s.ports, port, sign)
	}
}
