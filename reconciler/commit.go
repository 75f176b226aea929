package reconciler

import (
	"errors"
	"time"

	"muster/store"
)

// This file keeps a job whose changes cannot be committed from holding up the others.
//
// A plan fails whole, and the error does not say whose change was at fault. So
// each failure halves how many jobs the next plan may change, until a plan with
// one job fails. That job is then isolated: it gets plans to itself, which
// alternate with those of the other jobs, until one of them commits.

const (
	// An isolated job's pause starts from basePause, and doubles with each refusal up to maxPause.
	basePause = 10 * time.Millisecond
	maxPause  = 10 * time.Second
	// maxRefusals bounds the count of refusals, which is used as a shift.
	maxRefusals = 16
)

// isolation is what is known of a job whose last plan failed by its own fault.
type isolation struct {
	// refusals counts the failures other than conflicts. Each halves the size of the job's next
	// change, and doubles its pause.
	refusals    int
	pausedUntil time.Time
}

// Done tells the planner how the commit of a plan went. The jobs of a plan that
// failed are planned again.
func (p *Planner) Done(plan Plan, err error, now time.Time) {
	// The store keeps other writers from the jobs of a stale plan until the next
	// one, which makes a second conflict in a row rare. So the first is not held against any job.
	firstConflict := errors.Is(err, store.ErrConflict) && !p.retryingConflict
	p.retryingConflict = firstConflict

	if err == nil {
		for _, item := range plan.planned {
			delete(p.isolated, item.job)
		}
		if len(plan.writers) > 0 {
			p.maxWriters = min(2*p.maxWriters, p.planLimit)
		}
		return
	}

	switch {
	case errors.Is(err, store.ErrFull):
		// That is no job's fault.
	case firstConflict:
		if len(plan.writers) == 1 {
			p.queue.pushFront(plan.writers[0])
		}
	case len(plan.writers) > 1:
		p.maxWriters = len(plan.writers) / 2
	case len(plan.writers) == 1:
		p.isolate(plan.writers[0], err, now)
	}
	for _, item := range plan.planned {
		p.retry(item)
	}
}

// isolate records the failure of a plan that held only this job's change, and sends the job to
// the back of the queue.
func (p *Planner) isolate(item queueItem, err error, now time.Time) {
	iso := p.isolated[item.job]
	if !errors.Is(err, store.ErrConflict) {
		iso.refusals = min(iso.refusals+1, maxRefusals)
		iso.pausedUntil = now.Add(min(basePause<<iso.refusals, maxPause))
	}
	p.isolated[item.job] = iso
	p.queue.pushBack(item)
}
