package store

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"muster/pb"
)

// SlotID names one of the places that a group wants filled: an index, or for a
// per-node job a node. Each run of a batch job has slots of its own.
type SlotID struct {
	Run   string
	Group string
	Index uint32
	Node  string
}

// SlotOf returns the slot that a placement fills.
func SlotOf(p *pb.Placed) SlotID {
	if p.PerNode {
		return SlotID{Run: p.Run, Group: p.Group, Node: p.Node}
	}
	return SlotID{Run: p.Run, Group: p.Group, Index: p.Index}
}

// Compare orders slots as people would list them.
func (id SlotID) Compare(other SlotID) int {
	switch {
	case id.Run != other.Run:
		return strings.Compare(id.Run, other.Run)
	case id.Group != other.Group:
		return strings.Compare(id.Group, other.Group)
	case id.Index != other.Index:
		return cmp.Compare(id.Index, other.Index)
	default:
		return strings.Compare(id.Node, other.Node)
	}
}

// jobSlot names a slot among those of all jobs.
type jobSlot struct {
	job  JobKey
	slot SlotID
}

// Slot holds what is known of a slot that has had an alloc.
type Slot struct {
	// Allocs is in order of attempt.
	Allocs []*Alloc
	Record *pb.SlotRecord
}

// Last returns the slot's newest alloc, or nil.
func (s *Slot) Last() *Alloc {
	if s == nil || len(s.Allocs) == 0 {
		return nil
	}
	return s.Allocs[len(s.Allocs)-1]
}

// LastStarted returns the newest alloc that may have started, and so may have left data on its node, or nil.
func (s *Slot) LastStarted() *Alloc {
	if s == nil {
		return nil
	}
	for _, a := range slices.Backward(s.Allocs) {
		if a.Started() {
			return a
		}
	}
	return nil
}

// SlotName returns a slot as people read it: web[2], or web.db[2] when the job
// has several groups. A per-node slot has the node's name for its index.
func (j *Job) SlotName(id SlotID) string {
	name := j.GroupName(id.Group)
	if id.Node != "" {
		return fmt.Sprintf("%s[%s]", name, id.Node)
	}
	return fmt.Sprintf("%s[%d]", name, id.Index)
}

// SlotNameOn names a slot with the node that it is on, as in "web[2] on a".
func (j *Job) SlotNameOn(id SlotID, node string) string {
	if id.Node != "" {
		return j.SlotName(id) // That has the node's name in it.
	}
	return j.SlotName(id) + " on " + node
}

// GroupName returns the job's name, with the group's if there are several.
func (j *Job) GroupName(group string) string {
	if groups := j.Spec().GetGroups(); len(groups) == 1 && groups[0].Name == group {
		return j.Key.Name
	}
	return j.Key.Name + "." + group
}

func (s *State) setSlotRecord(key *keyParts, record *pb.SlotRecord, _ int64, d *Delta) {
	j := s.jobEntry(key.job)
	slot := j.slotEntry(key.slot)
	slot.Record = record
	j.dropSlotIfEmpty(key.slot, slot)
	d.markSlot(j.Key, key.slot)
	s.jobChanged(j, d)
}

// slotEntry returns a slot, which it makes if the job has none with that id.
func (j *Job) slotEntry(id SlotID) *Slot {
	if slot := j.Slots[id]; slot != nil {
		return slot
	}
	slot := &Slot{}
	j.Slots[id] = slot
	if id.Run != "" {
		if j.runSlots == nil {
			j.runSlots = map[string]Set[SlotID]{}
		}
		addMember(j.runSlots, id.Run, id)
	}
	return slot
}

func (j *Job) dropSlotIfEmpty(id SlotID, slot *Slot) {
	if slot.Record != nil || len(slot.Allocs) > 0 {
		return
	}
	delete(j.Slots, id)
	if id.Run != "" {
		deleteMember(j.runSlots, id.Run, id)
	}
}
