package reconciler

import (
	"maps"
	"slices"

	"muster/internal/base/textfmt"
	"muster/pb"
	"muster/store"
)

// This file puts what a pass does to allocs into events.
//
// An event names a few slots and counts the rest, and a pass logs only a few
// causes of each kind. So history costs the same for a large change as for a small one.
const (
	maxNamedSlots   = 5
	maxLoggedCauses = 5
)

const allocOfOtherNamespace = "an alloc of " + store.OtherNamespace

func (p *pass) logEvents() {
	p.logFailures()
	p.logRestarts()
	p.logDisconnects()
	p.logReconnects()
	p.logStops()
	p.logEvictions()
	p.logMoves()
	p.logPlacements()
}

// logFailures logs the failures that the pass has counted, with the cause of the last.
func (p *pass) logFailures() {
	var slots []string
	var cause string
	for _, change := range p.change.Slots {
		if record := change.Record; record != nil && record.Outcome != pb.Run_succeeded {
			slots = append(slots, p.job.SlotNameOn(change.Slot, record.Node))
			cause = record.Cause
		}
	}
	logSlots(p.change, "failed", slots, cause)
}

func (p *pass) logRestarts() {
	var restarted slotsByCause
	for _, grant := range p.change.GrantRestart {
		a := p.state.Alloc(grant.Alloc.ID)
		restarted.add(a, a.Status.InputRestart.Cause)
	}
	restarted.log(p.change, "restarting")
}

func (p *pass) logDisconnects() {
	var unknown slotsByCause
	for _, u := range p.change.Unknown {
		a := p.state.Alloc(u.Alloc.ID)
		unknown.add(a, "node "+a.Placed.Node+" is silent")
	}
	unknown.log(p.change, "unknown:")
}

func (p *pass) logReconnects() {
	var kept slotsByCause
	for _, r := range p.change.Reconnect {
		if r.Verdict != pb.Intent_no_verdict {
			kept.add(p.state.Alloc(r.Alloc.ID), store.VerdictCause(r.Verdict))
		}
	}
	kept.log(p.change, "a node is back, so of two copies keeping")
}

func (p *pass) logStops() {
	var stopped slotsByCause
	for _, stop := range p.change.Stop {
		a := p.state.Alloc(stop.Alloc.ID)
		stopped.add(a, store.StopCause(stop.Why, a.Placed.Node))
	}
	stopped.log(p.change, "ending")
}

// logEvictions logs in the history of this job, and in that of each job that loses an alloc.
// Neither history names a job of another namespace.
func (p *pass) logEvictions() {
	var all []string
	byJob := map[store.JobKey][]string{}
	for _, a := range p.evicted {
		slot := describeAlloc(a)
		byJob[a.Job.Key] = append(byJob[a.Job.Key], slot)
		if a.Job.Key.Namespace != p.job.Key.Namespace {
			slot = allocOfOtherNamespace + " on " + a.Placed.Node
		}
		all = append(all, slot)
	}

	for job, slots := range byJob {
		cause := "preempted by job " + p.job.Key.Name
		if job.Namespace != p.job.Key.Namespace {
			cause = "preempted by a job of " + store.OtherNamespace
		}
		logSlots(p.changeOf(job), "ending", slots, cause)
	}
	logSlots(p.change, "preempting", all, "its priority is lower")
}

func (p *pass) logMoves() {
	if moved := len(p.change.Move); moved > 0 {
		p.change.Log(pb.Event_alloc, "moved %s to version %d in place", textfmt.Count(moved, "alloc"), p.job.Record.Version)
	}
}

func (p *pass) logPlacements() {
	if p.job.Spec().Batch() {
		return // A run's own record says where it ran.
	}

	// The slots beyond the first few are only counted, so they need no names.
	placements := p.change.Place
	slots := make([]string, len(placements))
	var cause string
	for i, place := range placements[:min(len(placements), maxNamedSlots)] {
		id := store.SlotOf(place.Placed)
		slots[i] = p.job.SlotNameOn(id, place.Placed.Node)
		if last := p.job.Slots[id].Last(); last != nil && last.Status.Declined() {
			cause = last.Cause()
		}
	}
	logSlots(p.change, "placed", slots, cause)
}

// slotsByCause holds slots, as people read them, by why something has happened to them. Its
// zero value is empty.
type slotsByCause map[string][]string

func (s *slotsByCause) add(a *store.Alloc, cause string) {
	if *s == nil {
		*s = slotsByCause{}
	}
	(*s)[cause] = append((*s)[cause], describeAlloc(a))
}

// log adds an event for each of the first few causes.
func (s *slotsByCause) log(c *store.Change, verb string) {
	if len(*s) == 0 {
		return
	}
	causes := slices.Sorted(maps.Keys(*s))
	for _, cause := range causes[:min(len(causes), maxLoggedCauses)] {
		logSlots(c, verb, (*s)[cause], cause)
	}
}

// logSlots adds one event about some slots, unless there are none. cause may be empty.
func logSlots(c *store.Change, verb string, slots []string, cause string) {
	if len(slots) > 0 {
		c.Log(pb.Event_alloc, "%s %s%s", verb, textfmt.JoinFirst(slots, maxNamedSlots), causeSuffix(cause))
	}
}

// causeSuffix returns the end of an event's message that gives a cause, or "" for no cause.
func causeSuffix(cause string) string {
	if cause == "" {
		return ""
	}
	return ": " + cause
}

// describeAlloc names an alloc by its slot and its node, as in "web[2] on a".
func describeAlloc(a *store.Alloc) string { return a.Job.SlotNameOn(a.Slot(), a.Placed.Node) }
