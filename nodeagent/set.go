package nodeagent

import (
	"cmp"
	"fmt"
	"maps"
	"regexp"
	"slices"

	"google.golang.org/protobuf/proto"

	"muster/internal/base/loop"
	"muster/internal/base/recordfile"
	"muster/pb"
)

// An alloc's id becomes a directory's name.
var allocID = regexp.MustCompile(`^[0-9a-f]{1,64}$`)

// apply takes in a complete update: a full set, or a diff of one. It is on
// disk before any task is touched.
func (a *agent) apply(update *pb.SetUpdate, full bool) error {
	a.recording.Lock()
	defer a.recording.Unlock()
	a.mu.Lock()
	change, err := a.prepare(update, full)
	a.mu.Unlock()
	if err != nil {
		return err
	}
	// On a full disk tasks must still be stopped. Nothing starts that is not on record.
	if err := a.records.Write(change.writes...); err != nil && change.starts {
		return err
	} else if err != nil {
		a.Log.Error("cannot record the assignments", "error", err)
	}

	a.mu.Lock()
	defer a.mu.Unlock()
	if update.Stamp.Epoch != a.stamp.GetEpoch() || len(update.Dismiss) > 0 {
		defer loop.Poke(a.beatNow) // which tells of the orphans
	}
	a.stamp, a.specs = update.Stamp, change.specs
	var fresh []*runner
	for id, held := range change.allocs {
		al := a.allocs[id]
		switch {
		case al == nil:
			al = &alloc{runner: newRunner(a, a.orderFor(held), nil, false)}
			a.allocs[id] = al
			fresh = append(fresh, al.runner)
		case al.runner != nil:
			al.runner.give(a.orderFor(held))
		case al.held.Released && !held.Released && a.unsent != nil: // a restored state has yet to hear of its end
			a.unsent[id] = al.status
			loop.Poke(a.news)
		}
		al.held = held
	}
	a.launch(fresh)
	a.settle()
	loop.Poke(a.litter)
	return nil
}

// setChange is what an update comes to.
type setChange struct {
	allocs map[string]*pb.HeldAlloc // those that differ
	specs  map[specKey]*pb.JobSpec  // all that are needed afterwards
	writes []recordfile.Write
	starts bool // some alloc is new
}

// prepare checks an update, and works out its effect without having any.
func (a *agent) prepare(update *pb.SetUpdate, full bool) (*setChange, error) {
	if cluster := update.Stamp.GetCluster(); cluster != a.ClusterID {
		return nil, fmt.Errorf("refusing a set from cluster %q: this node belongs to %q", cluster, a.ClusterID)
	}
	if update.Stamp.Before(a.stamp) {
		return nil, fmt.Errorf("refusing a set of revision %d: this node has seen %d", update.Stamp.Revision, a.stamp.Revision)
	}
	writes := []recordfile.Write{recordfile.Put(stampKey, update.Stamp)}
	specs := maps.Clone(a.specs)
	for _, v := range update.Versions {
		key := specKey{v.JobId, v.Version}
		specs[key] = v.Spec
		writes = append(writes, recordfile.Put(key.record(), v))
	}

	next := map[string]*pb.HeldAlloc{}
	removed := update.Remove
	if full {
		removed = slices.Collect(maps.Keys(a.allocs))
	}
	release := func(ids []string, forget bool) {
		for _, id := range ids {
			switch al := a.allocs[id]; {
			case al == nil:
			case al.orphanedBy(update, a.stamp):
				next[id] = &pb.HeldAlloc{Assignment: al.held.Assignment, Orphan: true}
			default:
				next[id] = &pb.HeldAlloc{Assignment: al.held.Assignment, Released: true, Forgotten: forget || al.held.Forgotten}
			}
		}
	}
	release(removed, false)
	release(slices.Concat(update.Forget, update.Dismiss), true)
	for _, assignment := range update.Put {
		if !allocID.MatchString(assignment.Alloc) || specs[specOf(assignment)].Group(assignment.Placed.GetGroup()) == nil {
			return nil, fmt.Errorf("refusing a set in which alloc %q is incomplete", assignment.Alloc)
		}
		// A claim that this node does not remember making is from before a restore, and may have been used.
		al := a.allocs[assignment.Alloc]
		next[assignment.Alloc] = &pb.HeldAlloc{Assignment: assignment, Spent: al == nil && assignment.Claimed || al != nil && al.held.Spent}
	}

	starts := false
	for id, held := range next {
		starts = starts || a.allocs[id] == nil
		if al := a.allocs[id]; al != nil && proto.Equal(al.held, held) {
			delete(next, id)
		} else {
			writes = append(writes, recordfile.Put(heldPrefix+id, held))
		}
	}

	needed := map[specKey]*pb.JobSpec{}
	need := func(held *pb.HeldAlloc, live bool) {
		if key := specOf(held.Assignment); live || !held.Released {
			needed[key] = specs[key]
		}
	}
	for id, al := range a.allocs {
		need(cmp.Or(next[id], al.held), al.runner != nil)
	}
	for _, held := range next {
		need(held, false)
	}
	for key := range specs {
		if needed[key] == nil {
			writes = append(writes, recordfile.Delete(key.record()))
		}
	}
	return &setChange{next, needed, writes, starts}, nil
}

func (a *agent) orderFor(held *pb.HeldAlloc) *order {
	assignment := held.Assignment
	spec := a.specs[specOf(assignment)]
	return &order{Assignment: assignment, spec: spec, group: spec.Group(assignment.Placed.Group), stop: assignment.Stop || held.Released, spent: held.Spent}
}

// launch sets new runners going. The leader gives away the room of an alloc as
// soon as it has told it to stop, so a newcomer waits here until that room is free.
func (a *agent) launch(fresh []*runner) {
	if len(fresh) == 0 {
		return
	}
	var leaving, orphans []*runner
	var cpu, memory uint64
	for _, al := range a.allocs {
		if r := al.runner; r != nil {
			cpu, memory = cpu+uint64(al.held.Assignment.Placed.Cpu), memory+uint64(al.held.Assignment.Placed.Memory)
			if r.order.Load().stop {
				leaving = append(leaving, r)
			} else if al.held.Orphan {
				orphans = append(orphans, r)
			}
		}
	}
	crowded := memory > uint64(a.Info.GetCapacity().GetMemory()) || cpu > uint64(a.Info.GetCapacity().GetCpu())
	for _, r := range fresh {
		var before []*runner
		for _, other := range leaving {
			if mine := r.order.Load(); !mine.stop && (crowded || mine.clashes(other.order.Load())) {
				before = append(before, other)
			}
		}
		for _, other := range orphans {
			if mine := r.order.Load(); other != r && !mine.stop && mine.sharesPort(other.order.Load()) {
				before = append(before, other)
			}
		}
		a.workers.Go(func() { r.run(a.life, before) })
	}
}

// clashes reports whether two allocs must not run side by side: they fill the
// same slot, if only by name, or hold the same port or core.
func (o *order) clashes(other *order) bool {
	mine, theirs := o.Placed, other.Placed
	sameSlot := mine.Run == theirs.Run && mine.Index == theirs.Index && mine.Group == theirs.Group
	return sameSlot && o.spec.Name == other.spec.Name && o.spec.Namespace == other.spec.Namespace || o.sharesPort(other) ||
		mine.Previous == other.Alloc || slices.ContainsFunc(mine.Cores, func(core uint32) bool { return slices.Contains(theirs.Cores, core) })
}

func (o *order) sharesPort(other *order) bool {
	for _, port := range o.Placed.Ports {
		for _, taken := range other.Placed.Ports {
			if port == taken {
				return true
			}
		}
	}
	return false
}
