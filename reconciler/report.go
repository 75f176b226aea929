package reconciler

import (
	"fmt"
	"maps"
	"slices"

	"muster/internal/base/textfmt"
	"muster/pb"
	"muster/store"
)

// This file puts what a pass does into events.

// namedInEvent is how many slots an event names. It counts the rest, so that
// history costs the same for a large change as for a small one.
const namedInEvent = 5

func (p *pass) logAllocs() {
	c := p.change
	var failed []string
	var cause string
	for _, slot := range c.Slots {
		if slot.Record != nil && slot.Record.Outcome != pb.Run_succeeded {
			failed, cause = append(failed, where(p.job, slot.Slot, slot.Record.Node)), slot.Record.Cause
		}
	}
	logSlots(c, "failed", failed, cause)

	var silent, kept, stopped, restarted, evicted byCause
	for _, u := range c.Unknown {
		a := p.state.Alloc(u.Alloc.ID)
		silent.add(a, "node "+a.Placed.Node+" is silent")
	}
	for _, r := range c.Return {
		if r.Verdict != pb.Intent_no_verdict {
			kept.add(p.state.Alloc(r.Alloc.ID), store.VerdictCause(r.Verdict))
		}
	}
	for _, s := range c.Stop {
		a := p.state.Alloc(s.Alloc.ID)
		stopped.add(a, store.StopCause(s.Why, a.Placed.Node))
	}
	for _, g := range c.Grant {
		a := p.state.Alloc(g.Alloc.ID)
		restarted.add(a, a.Status.InputRestart.Cause)
	}
	restarted.log(c, "restarting")
	silent.log(c, "unknown:")
	kept.log(c, "a node is back, so of two copies keeping")
	stopped.log(c, "ending")

	victims := map[store.JobKey][]string{}
	for _, a := range p.evicted {
		victims[a.Job.Key] = append(victims[a.Job.Key], where(a.Job, a.Slot(), a.Placed.Node))
		evicted.add(a, "its priority is lower")
	}
	for job, slots := range victims {
		logSlots(p.changeOf(job), "ending", slots, "preempted by job "+p.job.Key.Name)
	}
	evicted.log(c, "preempting")

	if len(c.Move) > 0 {
		c.Log(pb.Event_alloc, "moved %s to version %d in place", textfmt.Count(len(c.Move), "alloc"), p.job.Record.Version)
	}
	if !p.job.Spec().Batch() { // a run's own record says where it ran
		placed := make([]string, len(c.Place))
		for i, placement := range c.Place[:min(len(c.Place), namedInEvent)] {
			placed[i] = where(p.job, store.SlotOf(placement.Placed), placement.Placed.Node)
		}
		logSlots(c, "placed", placed, "")
	}
}

// byCause holds slots, as people read them, by what happened to them.
type byCause map[string][]string

func (b *byCause) add(a *store.Alloc, cause string) {
	if *b == nil {
		*b = byCause{}
	}
	(*b)[cause] = append((*b)[cause], where(a.Job, a.Slot(), a.Placed.Node))
}

func (b *byCause) log(c *store.Change, verb string) {
	for _, cause := range slices.Sorted(maps.Keys(*b))[:min(len(*b), namedInEvent)] {
		logSlots(c, verb, (*b)[cause], cause)
	}
}

func logSlots(c *store.Change, verb string, slots []string, cause string) {
	if cause != "" {
		cause = ": " + cause
	}
	if len(slots) > 0 {
		c.Log(pb.Event_alloc, "%s %s%s", verb, textfmt.Some(slots, namedInEvent), cause)
	}
}

func where(job *store.Job, id store.SlotID, node string) string {
	if id.Node != "" {
		return job.SlotName(id)
	}
	return fmt.Sprintf("%s on %s", job.SlotName(id), node)
}
