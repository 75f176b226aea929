package nodeagent

import (
	"cmp"
	"fmt"
	"maps"
	"slices"

	"google.golang.org/protobuf/proto"

	"muster/nodeagent/internal/allocdir"
	"muster/pb"
)

// setChange is the effect that an update from the leader will have.
type setChange struct {
	allocs      map[string]*pb.HeldAlloc   // those that are new or differ
	addsAllocs  bool                       // some are new
	specs       map[versionKey]*pb.JobSpec // all that are needed afterwards
	unusedSpecs []versionKey
}

// plan checks an update and works out its effect, without having any.
func (s *allocSet) plan(update *pb.SetUpdate, full bool) (*setChange, error) {
	s.mu.Lock()
	defer s.mu.Unlock()

	specs := maps.Clone(s.specs)
	for _, v := range update.Versions {
		specs[versionKey{jobID: v.JobId, version: v.Version}] = v.Spec
	}
	if err := s.validate(update, specs); err != nil {
		return nil, err
	}

	change := &setChange{allocs: s.mentioned(update, full)}
	for id, held := range change.allocs {
		entry := s.allocs[id]
		if entry == nil {
			change.addsAllocs = true
		} else if proto.Equal(entry.held, held) {
			delete(change.allocs, id)
		}
	}

	change.specs = s.neededSpecs(change.allocs, specs)
	for key := range specs {
		if change.specs[key] == nil {
			change.unusedSpecs = append(change.unusedSpecs, key)
		}
	}
	return change, nil
}

// validate refuses an update of another cluster, one that is older than the last, and one with an alloc that could not be run.
func (s *allocSet) validate(update *pb.SetUpdate, specs map[versionKey]*pb.JobSpec) error {
	if cluster := update.Stamp.GetCluster(); cluster != s.clusterID {
		return fmt.Errorf("refusing a set from cluster %q: this node belongs to %q", cluster, s.clusterID)
	}
	if update.Stamp.Before(s.stamp) {
		return fmt.Errorf("refusing a set of revision %d: this node has seen %d", update.Stamp.Revision, s.stamp.Revision)
	}
	for _, assignment := range update.Put {
		group := specs[versionOf(assignment)].Group(assignment.Placed.GetGroup())
		if group == nil || !allocdir.ValidID(assignment.Alloc) {
			return fmt.Errorf("refusing a set in which alloc %q is incomplete", assignment.Alloc)
		}
	}
	return nil
}

// mentioned returns the new record of each alloc that an update bears on. A full set bears on all.
func (s *allocSet) mentioned(update *pb.SetUpdate, full bool) map[string]*pb.HeldAlloc {
	next := map[string]*pb.HeldAlloc{}
	release := func(ids []string, forget bool) {
		for _, id := range ids {
			entry := s.allocs[id]
			if entry == nil {
				continue
			}
			held := &pb.HeldAlloc{Assignment: entry.held.Assignment, Disposable: s.isDisposable(entry.held)}
			held.Namespace, held.Job = s.jobNames(entry.held)
			if entry.orphanedBy(update, s.stamp) {
				held.Orphan = true
			} else {
				held.Released = true
				held.Forgotten = forget || entry.held.Forgotten
			}
			next[id] = held
		}
	}

	removed := update.Remove
	if full {
		removed = slices.Collect(maps.Keys(s.allocs)) // those that are still in the set are put back below
	}
	release(removed, false)
	release(update.Forget, true)
	release(update.Dismiss, true)

	for _, assignment := range update.Put {
		// A claim that this node does not remember making is from before a restore, and may have been used.
		spent := assignment.Claimed
		if entry := s.allocs[assignment.Alloc]; entry != nil {
			spent = entry.held.Spent
		}
		next[assignment.Alloc] = &pb.HeldAlloc{Assignment: assignment, Spent: spent}
	}
	return next
}

// neededSpecs returns the job versions of the allocs that are in the set after a change, or that still run.
func (s *allocSet) neededSpecs(changed map[string]*pb.HeldAlloc, specs map[versionKey]*pb.JobSpec) map[versionKey]*pb.JobSpec {
	needed := map[versionKey]*pb.JobSpec{}
	need := func(held *pb.HeldAlloc) {
		key := versionOf(held.Assignment)
		needed[key] = specs[key]
	}
	for id, entry := range s.allocs {
		if held := cmp.Or(changed[id], entry.held); entry.runner != nil || !held.Released {
			need(held)
		}
	}
	for _, held := range changed {
		if !held.Released {
			need(held)
		}
	}
	return needed
}
