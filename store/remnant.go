package store

import (
	"iter"
	"maps"
	"slices"
	"strings"

	"google.golang.org/protobuf/types/known/durationpb"

	"muster/pb"
)

// Remnant is an alloc of a purged job that its node has yet to end. It never changes.
type Remnant struct {
	*pb.Remnant
	ID  string
	Job JobKey
}

func remnantOf(a *Alloc) *Remnant {
	record := &pb.Remnant{Group: a.Placed.Group, Index: a.Placed.Index, Node: a.Placed.Node}
	if after := a.Group().StopsAfter(); after > 0 {
		record.StopsAfter = durationpb.New(after)
	}
	return &Remnant{Remnant: record, ID: a.ID, Job: a.Job.Key}
}

// Slot returns the slot that the alloc filled.
func (r *Remnant) Slot() SlotID { return SlotID{Group: r.Group, Index: r.Index} }

func compareRemnantIDs(a, b *Remnant) int { return strings.Compare(a.ID, b.ID) }

// Remnants returns a snapshot of every remnant, in order of id.
func (s *State) Remnants() iter.Seq[*Remnant] { return s.remnantsByID.all() }

// RemnantsFrom is Remnants for those whose id is not before first.
func (s *State) RemnantsFrom(first string) iter.Seq[*Remnant] {
	return s.remnantsByID.from(&Remnant{ID: first})
}

// RemnantsIn returns the remnants that may still fill a slot, in order of id.
func (s *State) RemnantsIn(job JobKey, slot SlotID) []*Remnant {
	return s.slotRemnants[jobSlot{job: job, slot: slot}]
}

// remnantsOn returns a node's remnants, in order of id.
func (s *State) remnantsOn(node string) []*Remnant {
	var found []*Remnant
	for _, r := range s.remnants {
		if r.Node == node {
			found = append(found, r)
		}
	}
	slices.SortFunc(found, compareRemnantIDs)
	return found
}

// EndedRemnants returns a report of the end of each of a node's remnants that is not
// among the live allocs with which the node has opened its session.
func (s *State) EndedRemnants(node string, live Set[string]) []StatusReport {
	var reports []StatusReport
	for _, r := range s.remnantsOn(node) {
		if !live.Has(r.ID) {
			reports = append(reports, StatusReport{Node: node, Alloc: r.ID, Status: &pb.Status{State: pb.Status_stopped}})
		}
	}
	return reports
}

// UntrackedSlots yields the slots of a job that an orphan or a remnant may fill, in no order.
func (s *State) UntrackedSlots(job JobKey) iter.Seq[SlotID] {
	return func(yield func(SlotID) bool) {
		for _, slots := range []iter.Seq[jobSlot]{maps.Keys(s.orphans), maps.Keys(s.slotRemnants)} {
			for at := range slots {
				if at.job == job && !yield(at.slot) {
					return
				}
			}
		}
	}
}

// ReleaseRemnant takes a person's word that a remnant no longer runs.
func (c *Change) ReleaseRemnant(r *Remnant) (pb.Receipt_Effect, error) {
	if n := c.state.Node(r.Node); n != nil && n.Ready() {
		return refuse("alloc %.8s is of a purged job, and node %s is stopping it already", r.ID, r.Node)
	}
	c.releasedRemnants = append(c.releasedRemnants, r.ID)
	c.logAct(pb.Event_alloc, "alloc %.8s, of the purged job, is taken to have ended on node %s", r.ID, r.Node)
	return pb.Receipt_alloc_stopped, nil
}

func (s *State) setRemnant(key *keyParts, record *pb.Remnant, _ int64, d *Delta) {
	if old := s.remnants[key.id]; old != nil {
		at := jobSlot{job: key.job, slot: old.Slot()}
		delete(s.remnants, old.ID)
		s.remnantsByID.delete(old)
		s.slotRemnants[at] = slices.DeleteFunc(s.slotRemnants[at], func(r *Remnant) bool { return r == old })
		if len(s.slotRemnants[at]) == 0 {
			delete(s.slotRemnants, at)
		}
		d.markSlot(at.job, at.slot)
	}

	if record != nil {
		r := &Remnant{Remnant: record, ID: key.id, Job: key.job}
		at := jobSlot{job: key.job, slot: r.Slot()}
		s.remnants[r.ID] = r
		s.remnantsByID.put(r)
		s.slotRemnants[at] = append(s.slotRemnants[at], r)
		slices.SortFunc(s.slotRemnants[at], compareRemnantIDs)
		d.markSlot(at.job, at.slot)
	}
}
