package reconciler

import (
	"errors"
	"time"

	"muster/store"
)

// This file keeps a job whose changes cannot be committed from holding up the others.
//
// A plan fails whole, and does not say whose change was at fault. So each
// failure halves how many jobs the next plan may change, until one fails alone.
// That job then has its plans to itself, in turn with those of the others, until one commits.

const (
	firstPause   = 10 * time.Millisecond
	longestPause = 10 * time.Second
)

// setback is what is known of a job whose last plan failed by its own fault.
type setback struct {
	// refusals counts the failures that were not mere conflicts. Each halves the job's next change and doubles its pause.
	refusals int
	until    time.Time
}

// Done says how the commit of a plan went. The jobs of one that failed are planned again.
func (p *Planner) Done(plan Plan, err error, now time.Time) {
	// The store keeps the jobs of a stale plan for the next, which makes a second conflict in a row rare.
	firstConflict := errors.Is(err, store.ErrConflict) && !p.conflicted
	p.conflicted = firstConflict
	if err == nil {
		for _, t := range plan.turns {
			delete(p.setbacks, t.job)
		}
		if len(plan.writers) > 0 {
			p.mostWriters = min(2*p.mostWriters, p.planLimit)
		}
		return
	}

	switch {
	case errors.Is(err, store.ErrFull): // which is no job's fault
	case firstConflict:
		if len(plan.writers) == 1 {
			p.pushFirst(plan.writers[0])
		}
	case len(plan.writers) > 1:
		p.mostWriters = len(plan.writers) / 2
	case len(plan.writers) == 1:
		culprit := plan.writers[0]
		s := p.setbacks[culprit.job]
		if !errors.Is(err, store.ErrConflict) {
			s.refusals = min(s.refusals+1, 16)
			s.until = now.Add(min(firstPause<<s.refusals, longestPause))
		}
		p.setbacks[culprit.job] = s
		p.pushLast(culprit)
	}
	for _, t := range plan.turns {
		p.retry(t)
	}
}
