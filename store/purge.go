package store

import (
	"context"
	"fmt"
	"maps"
	"slices"

	"muster/pb"
)

// This file removes a job, but for two things that a new job of its name must
// know: where its data is, and which of its allocs may still be running.

// maxLeftByPurge bounds the homes and remnants that one purge writes.
const maxLeftByPurge = 5000

// Purge commits the change that build makes, which purges the job. Either build
// fills in the answer, or an earlier try of the request has.
func (s *Store) Purge(
	ctx context.Context, job JobKey, request RequestID, answer *pb.JobChange, build func(*State) (*Change, error),
) error {
	return s.updateOnce(ctx, job.key(jobKind), request, answer, buildChange(build))
}

// PurgeJob deletes the job and all that is its own. With abandonData, that includes its homes.
func (c *Change) PurgeJob(abandonData bool) (pb.Receipt_Effect, error) {
	c.Purge = true
	c.purgeHomes = abandonData
	message := fmt.Sprintf("purged at version %d", c.job.Record.Version)
	if abandonData {
		message += ", and its data abandoned"
	}
	c.audit(Act{Class: AuditChanges, Kind: pb.Event_job, Message: message, Detail: c.job.Current().Outline()})
	if c.job.Spec().Type != pb.JobSpec_service || !c.job.anyGroup((*pb.Group).Exclusive) {
		return pb.Receipt_purged, nil
	}

	c.allocsAsOf = c.state.Revision
	for _, id := range slices.SortedFunc(maps.Keys(c.job.Slots), SlotID.Compare) {
		if !abandonData {
			c.WriteHomes(c.state.HomeChanges(c.job, id))
		}
		for _, a := range c.job.Slots[id].Allocs {
			mayRun := a.Assigned() && a.Started() && c.state.Node(a.Placed.Node) != nil
			if mayRun && a.Group().Exclusive() {
				c.newRemnants = append(c.newRemnants, remnantOf(a))
			}
		}
	}
	if len(c.Homes)+len(c.newRemnants) > maxLeftByPurge {
		return refuse("job %s has too many allocs that must not run twice to be purged while they run; "+
			"end them first with `muster stop %[1]s`", c.Key.Name)
	}
	return pb.Receipt_purged, nil
}

// PurgeHomes abandons the data of a job that has been purged already, and reports whether it has any.
func (c *Change) PurgeHomes() bool {
	c.Purge = true
	c.purgeHomes = true
	c.logAct(pb.Event_job, "the data of the purged job abandoned")
	return len(c.state.homes[c.Key]) > 0
}

func (c *Change) addPurgeTo(t *txn) {
	job := c.Key
	if c.allocsAsOf != 0 {
		// An alloc that was placed or claimed since would get no remnant.
		t.requireUnchanged(job.prefix(placedKind), c.allocsAsOf)
	}
	t.deleteOwned(ownedByJob, keyParts{job: job})
	if c.purgeHomes {
		t.deletePrefix(job.prefix(homeKind))
	}
	c.addHomesTo(t)
	for _, r := range c.newRemnants {
		t.put(job.item(remnantKind, r.ID), r.Remnant)
	}
}
