package reconciler

import (
	"fmt"
	"slices"

	"muster/internal/base/textfmt"
	"muster/internal/job/specdiff"
	"muster/pb"
	"muster/reconciler/internal/placement"
	"muster/store"
)

// This file serves the commands that name a service's data, or give it up.

// maxAbandoned bounds the slots whose data one request gives up.
const maxAbandoned = 2000

// AbandonData finds the slots that could not run on their homes after a change, and adds to
// the change that they are free to start elsewhere. The others keep their data. It returns
// what to tell the user.
func AbandonData(c *store.Change) (warnings []string) {
	state, job := c.State(), c.Preview()
	if job.Spec().Type != pb.JobSpec_service {
		return nil
	}

	slots := slotsThatCannotRunAtHome(state, job)
	if len(slots) == 0 {
		return []string{"no data is abandoned, as every slot can run on the node that holds its own; cordon a node to leave it"}
	}

	c.RetryRollout()
	slots = slots[:min(len(slots), maxAbandoned)]
	for _, id := range slots {
		c.AbandonData(id)
	}
	return []string{"abandoned: " + DescribeHomes(state, job, slots...)}
}

func slotsThatCannotRunAtHome(state *store.State, job *store.Job) []store.SlotID {
	var slots []store.SlotID
	ledger := placement.NewLedger(state)
	for _, group := range job.Spec().Groups {
		req := placement.NewRequest(state, job, job.Current(), group.Name)
		for _, id := range slotsWithHome(state, req, "") {
			if !canRunAtHome(ledger, state, req, id) {
				slots = append(slots, id)
			}
		}
	}
	return slots
}

func canRunAtHome(ledger *placement.Ledger, state *store.State, req *placement.Request, id store.SlotID) bool {
	n := state.HomeNode(state.Home(req.Job, id))
	if n == nil {
		return false
	}
	req = req.AfterUpgrade() // That a node has yet to be upgraded is no reason to give up its data.
	last := req.Job.Slots[id].Last()
	if last == nil || !last.Wanted() {
		return ledger.Fits(req, n)
	}

	// An alloc that can run on as it is needs no room, so a cordon is no reason
	// to give up its data.
	if n.Ready() && n.Record.Drain == nil && req.Suits(n) && !specdiff.NeedsReplacement(last.Group(), req.Group) {
		return true
	}
	var fits bool
	ledger.WhileReleased(last, func() { fits = ledger.Fits(req, n) })
	return fits
}

// DescribeHomes names the data of the first few slots, and counts the rest.
func DescribeHomes(state *store.State, job *store.Job, slots ...store.SlotID) string {
	names := make([]string, len(slots))
	for i, id := range slots[:min(len(slots), maxNamedSlots)] {
		home := state.Home(job, id)
		names[i] = fmt.Sprintf("%s of %s on node %s", store.DescribeVolumes(home), job.SlotName(id), home.Node)
	}
	return textfmt.JoinFirst(names, maxNamedSlots)
}

// DescribeData names the data that a service has on its nodes, or returns "" if it has none.
func DescribeData(state *store.State, job *store.Job) string {
	return describeGroupData(state, job, job.Spec().Groups)
}

// describeDroppedData names the data that a job has and that no group of its next spec
// mounts, or returns "".
func describeDroppedData(state *store.State, job *store.Job, next *pb.JobSpec) string {
	mounted := store.Set[string]{}
	for _, group := range next.Groups {
		for _, volume := range group.DataVolumes() {
			mounted.Add(volume)
		}
	}

	var dropped []*pb.Group
	for _, group := range job.Spec().Groups {
		if !slices.ContainsFunc(group.DataVolumes(), mounted.Has) {
			dropped = append(dropped, group)
		}
	}
	return describeGroupData(state, job, dropped)
}

// describeGroupData names the data of some of a job's groups. It returns "" if they have none, or
// the job is not a service.
func describeGroupData(state *store.State, job *store.Job, groups []*pb.Group) string {
	var slots []store.SlotID
	if job.Spec().Type == pb.JobSpec_service {
		for _, group := range groups {
			req := placement.NewRequest(state, job, job.Current(), group.Name)
			slots = append(slots, slotsWithHome(state, req, "")...)
		}
	}
	return DescribeHomes(state, job, slots...)
}
