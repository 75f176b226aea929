package store

import (
	"cmp"
	"context"
	"iter"
	"maps"
	"slices"

	"google.golang.org/protobuf/types/known/durationpb"

	"muster/pb"
)

// This file removes a job, but for two things that a new job of its name must
// know: where its data is, and which of its allocs may still be running.

// maxLeftByPurge bounds the homes and remnants that one purge writes.
const maxLeftByPurge = 5000

// Remnant is an alloc of a purged job that its node has yet to end.
type Remnant struct {
	*pb.Remnant
	ID  string
	Job JobKey
}

// Slot returns the slot that the alloc filled.
func (r *Remnant) Slot() SlotID { return SlotID{Group: r.Group, Index: r.Index} }

// PurgeJob deletes the job and all that is its own. With abandonData, that includes its homes.
func (c *Change) PurgeJob(abandonData bool) (pb.Receipt_Effect, error) {
	c.Purge, c.purgeHomes = true, abandonData
	if c.job.Spec().Type != pb.JobSpec_service || !c.job.anyGroup((*pb.Group).Exclusive) {
		return pb.Receipt_purged, nil
	}
	c.allocsAsOf = c.state.Revision
	for _, id := range slices.SortedFunc(maps.Keys(c.job.Slots), SlotID.Compare) {
		if !abandonData {
			c.KeepHomes(c.state.HomeChanges(c.job, id))
		}
		for _, a := range c.job.Slots[id].Allocs {
			if a.Assigned() && a.Started() && a.Group().Exclusive() && c.state.Node(a.Placed.Node) != nil {
				c.remnants = append(c.remnants, remnantOf(a))
			}
		}
	}
	if len(c.Homes)+len(c.remnants) > maxLeftByPurge {
		return refuse("job %s has too many allocs that must not run twice to be purged while they run; end them first with `muster stop %[1]s`", c.Key.Name)
	}
	return pb.Receipt_purged, nil
}

// Purge commits the change that build makes, which purges the job. Either build
// fills in the answer, or an earlier try of the request has.
func (s *Store) Purge(ctx context.Context, job JobKey, request RequestID, answer *pb.JobChange, build func(*State) (*Change, error)) error {
	return s.updateOnce(ctx, job.record(), request, answer, func(state *State, t *txn) error {
		c, err := build(state)
		if err == nil {
			c.addTo(t)
		}
		return err
	})
}

// ForgetHomes abandons the data of a job that has been purged already, and reports whether it has any.
func (c *Change) ForgetHomes() bool {
	c.Purge, c.purgeHomes = true, true
	return len(c.state.homes[c.Key]) > 0
}

func remnantOf(a *Alloc) *Remnant {
	record := &pb.Remnant{Group: a.Placed.Group, Index: a.Placed.Index, Node: a.Placed.Node}
	if after := a.Group().StopsAfter(); after > 0 {
		record.StopsAfter = durationpb.New(after)
	}
	return &Remnant{Remnant: record, ID: a.ID, Job: a.Job.Key}
}

func (c *Change) addPurgeTo(t *txn) {
	key := c.Key
	if c.allocsAsOf != 0 { // an alloc that was placed or claimed since would be missed
		t.requireUnchanged(key.under(allocsFamily), c.allocsAsOf)
	}
	for _, family := range []string{allocsFamily, slotsFamily, versionsFamily, runsFamily, noticesFamily, jobEventsFamily} {
		t.deletePrefix(key.under(family))
	}
	if c.purgeHomes {
		t.deletePrefix(key.under(homesFamily))
	}
	t.delete(key.deployment())
	t.delete(key.schedule())
	t.delete(key.record())
	c.addHomesTo(t)
	for _, r := range c.remnants {
		t.put(key.remnant(r.ID), r.Remnant)
	}
}

// Remnants yields every remnant, in no order.
func (s *State) Remnants() iter.Seq[*Remnant] { return maps.Values(s.remnants) }

// RemnantsIn returns the remnants that may still fill a slot, in order.
func (s *State) RemnantsIn(job JobKey, slot SlotID) []*Remnant {
	return s.slotRemnants[jobSlot{job, slot}]
}

// ReleaseRemnant takes a person's word that a remnant no longer runs.
func (c *Change) ReleaseRemnant(r *Remnant) (pb.Receipt_Effect, error) {
	if n := c.state.Node(r.Node); n != nil && n.Ready() {
		return refuse("alloc %.8s is of a purged job, and node %s is stopping it already", r.ID, r.Node)
	}
	c.released = append(c.released, r.ID)
	return pb.Receipt_alloc_stopped, nil
}

// Vanished returns the reports that a node's opening ones imply: each of its
// remnants that it did not list as live has ended.
func (s *State) Vanished(node string, live Set[string]) (reports []Report) {
	for _, id := range sortedKeys(s.remnants) {
		if s.remnants[id].Node == node && !live.Has(id) {
			reports = append(reports, Report{Node: node, Alloc: id, Status: &pb.Status{State: pb.Status_stopped}})
		}
	}
	return reports
}

func (s *State) setRemnant(job JobKey, id string, record *pb.Remnant, d *Delta) {
	if old := s.remnants[id]; old != nil {
		at := jobSlot{job, old.Slot()}
		s.slotRemnants[at] = slices.DeleteFunc(s.slotRemnants[at], func(r *Remnant) bool { return r == old })
		if len(s.slotRemnants[at]) == 0 {
			delete(s.slotRemnants, at)
		}
		delete(s.remnants, id)
		d.slots(job).Add(at.slot)
	}
	if record != nil {
		r := &Remnant{Remnant: record, ID: id, Job: job}
		at := jobSlot{job, r.Slot()}
		s.remnants[id], s.slotRemnants[at] = r, append(s.slotRemnants[at], r)
		slices.SortFunc(s.slotRemnants[at], func(a, b *Remnant) int { return cmp.Compare(a.ID, b.ID) })
		d.slots(job).Add(at.slot)
	}
}

// UntrackedSlots yields the slots of a job that an orphan or a remnant may fill, in no order.
func (s *State) UntrackedSlots(job JobKey) iter.Seq[SlotID] {
	return func(yield func(SlotID) bool) {
		for _, all := range []iter.Seq[jobSlot]{maps.Keys(s.orphans), maps.Keys(s.slotRemnants)} {
			for at := range all {
				if at.job == job && !yield(at.slot) {
					return
				}
			}
		}
	}
}
