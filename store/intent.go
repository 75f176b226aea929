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

	intent         *pb.Intent
	intentRevision int64
	statusRevision int64
}

// AllocRefOf returns the reference to an alloc.
func AllocRefOf(a *Alloc) AllocRef {
	return AllocRef{ID: a.ID, intent: a.Intent, intentRevision: a.intentRevision, statusRevision: a.statusRevision}
}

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

// Reconnect records that an alloc's node is back. Verdict says why the alloc was kept, if its slot had another copy.
type Reconnect struct {
	Alloc   AllocRef
	Verdict pb.Intent_Verdict
}

// RestartGrant lets an alloc restart for a changed input.
type RestartGrant struct {
	Alloc  AllocRef
	Number uint32 // of the InputRestart
}

// abandonment records that a person has given up an alloc's data, in that change of its job.
type abandonment struct {
	alloc  AllocRef
	change uint32
}

// intentEditor gathers the diffs of one job's intents, so that each is written once.
type intentEditor struct {
	txn     *txn
	job     JobKey
	intents map[string]*pb.Intent // by alloc id
	order   []string
}

// edit returns the intent that will be written for an alloc, and guards what it is based on.
func (e *intentEditor) edit(a AllocRef) *pb.Intent {
	if intent := e.intents[a.ID]; intent != nil {
		return intent
	}
	intent := &pb.Intent{}
	e.intents[a.ID] = intent
	e.order = append(e.order, a.ID)

	if a.intent == nil {
		e.txn.require(e.job.item(placedKind, a.ID), anyRevision)
		return intent
	}
	// The intent goes when the alloc does, so this guard also proves that the alloc exists.
	e.txn.require(e.job.item(intentKind, a.ID), a.intentRevision)
	proto.Merge(intent, a.intent)
	return intent
}

// addIntentsTo writes one intent for each alloc, however many diffs name it.
func (c *Change) addIntentsTo(t *txn) {
	e := intentEditor{txn: t, job: c.Key, intents: map[string]*pb.Intent{}}
	for _, m := range c.Move {
		intent := e.edit(m.Alloc)
		intent.Version = new(m.Version.Version)
		intent.Priority = m.Version.Spec.Priority
		intent.Verdict = pb.Intent_no_verdict
	}
	for _, u := range c.Unknown {
		intent := e.edit(u.Alloc)
		intent.UnknownUntil = pb.Time(u.Until)
		intent.Verdict = pb.Intent_no_verdict
	}
	for _, r := range c.Reconnect {
		intent := e.edit(r.Alloc)
		intent.UnknownUntil = nil
		intent.Verdict = r.Verdict
	}
	for _, g := range c.GrantRestart {
		e.edit(g.Alloc).RestartGranted = g.Number
	}
	for _, a := range c.abandoned {
		e.edit(a.alloc).AbandonedIn = a.change
	}
	for _, s := range c.Stop {
		intent := e.edit(s.Alloc)
		intent.Stop = s.Why
		intent.MayRun = s.MayRun
		intent.Verdict = s.Verdict
		if s.Why == pb.Intent_unacknowledged {
			// A take-back compares the status and a claim compares the intent, so only one of the two commits.
			t.require(c.Key.item(statusKind, s.Alloc.ID), s.Alloc.statusRevision)
		}
	}
	for _, p := range c.Preempt {
		intent := e.edit(p.Alloc)
		intent.Stop = pb.Intent_preempted
		intent.PreemptedBy = p.By
		intent.PreemptedFor = p.For.Name
		if p.For.Namespace != c.Key.Namespace {
			intent.PreemptedFor = OtherNamespace
		}
	}

	for _, id := range e.order {
		t.put(c.Key.item(intentKind, id), e.intents[id])
	}
}
