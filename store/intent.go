package store

import (
	"time"

	"google.golang.org/protobuf/proto"

	"muster/pb"
)

// This file holds the small diffs that make up an alloc's intent. None of them
// describes the alloc.

// AllocRef names an alloc as a change found it.
type AllocRef struct {
	ID string

	intent                         *pb.Intent
	intentRevision, statusRevision int64
}

// RefOf returns the reference to an alloc.
func RefOf(a *Alloc) AllocRef { return AllocRef{a.ID, a.Intent, a.intentRevision, a.statusRevision} }

// Stop tells an alloc to end, or records that it is lost.
type Stop struct {
	Alloc AllocRef
	Why   pb.Intent_Stop
	// MayRun keeps a lost alloc in its node's set.
	MayRun bool
	// Verdict is why another copy was kept, if that is the reason.
	Verdict pb.Intent_Verdict
}

// Preemption stops an alloc for the sake of one that is placed in the same commit.
type Preemption struct {
	Alloc AllocRef
	By    string // an alloc's id
	For   JobKey
}

// Move takes an alloc to another version without restarting it.
type Move struct {
	Alloc   AllocRef
	Version *pb.Version
}

// Unknown records that an alloc's node is silent.
type Unknown struct {
	Alloc AllocRef
	Until time.Time
}

// Return clears Unknown, and says why the alloc was kept if it had a rival.
type Return struct {
	Alloc   AllocRef
	Verdict pb.Intent_Verdict
}

// Grant gives an alloc its turn to restart for a changed input.
type Grant struct {
	Alloc  AllocRef
	Number uint32 // of the InputRestart
}

// abandonment records that a person has given up an alloc's data, in that change of its job.
type abandonment struct {
	alloc  AllocRef
	change uint32
}

// addIntentsTo writes one intent for each alloc, however many diffs name it.
func (c *Change) addIntentsTo(t *txn) {
	intents := map[string]*pb.Intent{}
	var order []string
	edit := func(a AllocRef) *pb.Intent {
		if intents[a.ID] == nil {
			intents[a.ID], order = &pb.Intent{}, append(order, a.ID)
			if a.intent == nil {
				t.require(c.Key.placed(a.ID), anyRevision)
			} else { // which is gone too if the alloc is
				proto.Merge(intents[a.ID], a.intent)
				t.require(c.Key.intent(a.ID), a.intentRevision)
			}
		}
		return intents[a.ID]
	}
	for _, m := range c.Move {
		intent := edit(m.Alloc)
		intent.Version, intent.Priority, intent.Verdict = new(m.Version.Version), m.Version.Spec.Priority, pb.Intent_no_verdict
	}
	for _, u := range c.Unknown {
		intent := edit(u.Alloc)
		intent.UnknownUntil, intent.Verdict = pb.Time(u.Until), pb.Intent_no_verdict
	}
	for _, r := range c.Return {
		intent := edit(r.Alloc)
		intent.UnknownUntil, intent.Verdict = nil, r.Verdict
	}
	for _, g := range c.Grant {
		edit(g.Alloc).RestartGranted = g.Number
	}
	for _, a := range c.abandon {
		edit(a.alloc).AbandonedIn = a.change
	}
	for _, s := range c.Stop {
		intent := edit(s.Alloc)
		intent.Stop, intent.MayRun, intent.Verdict = s.Why, s.MayRun, s.Verdict
		if s.Why == pb.Intent_unacknowledged { // and a claim compares the intent, so only one of the two commits
			t.require(c.Key.status(s.Alloc.ID), s.Alloc.statusRevision)
		}
	}
	for _, p := range c.Preempt {
		intent := edit(p.Alloc)
		intent.Stop, intent.PreemptedBy, intent.PreemptedFor = pb.Intent_preempted, p.By, p.For.Name
		if p.For.Namespace != c.Key.Namespace {
			intent.PreemptedFor = p.For.String()
		}
	}
	for _, id := range order {
		t.put(c.Key.intent(id), intents[id])
	}
}
