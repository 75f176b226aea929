package reconciler

import (
	"time"

	"google.golang.org/protobuf/proto"

	"muster/internal/base/textfmt"
	"muster/pb"
)

// This file keeps a schedule going when the leader's clock is set back, as it
// is after having been ahead.
//
// A schedule's record holds the time that it is settled up to, and the spans of
// time whose due times are spent: they have had their runs. Setting the
// schedule back gives the due times outside those spans another chance.

// rewind sets the schedule back to the clock if it has passed over a due time
// that is still to come, and reports whether it did.
func (p *pass) rewind() bool {
	settled := pb.AsTime(p.job.Schedule.GetSettled())
	if p.periodic == nil || p.resting() || !settled.After(p.now) {
		return false
	}
	if _, next := p.skipSpent(p.now); next.IsZero() || next.After(settled) {
		return false
	}
	to, lateLimit := p.now, p.job.Spec().Periodic.LateLimit.AsDuration()
	for _, run := range p.job.EndedRuns() {
		first := run.Due.AsTime()
		switch {
		case run.State != pb.Run_missed || !pb.AsTime(run.LastDue).After(p.now):
		case p.now.Sub(first) <= lateLimit: // none of its due times is too late
			p.change.DropRun(run)
			if !first.After(to) {
				to = first.Add(-time.Millisecond)
			}
		default:
			past := p.periodic.Between(first.Add(-time.Millisecond), p.now, 0)
			record := proto.CloneOf(run.Run)
			record.LastDue, record.DueTimes = pb.Time(past.Last), uint32(past.Older)
			record.Cause = countOlder(past) + " passed while the leader's clock was wrong"
			p.change.AmendRun(run, record)
		}
	}
	p.change.Rewind(to)
	p.change.Log(pb.Event_job, "the schedule was %s ahead of the leader's clock, and is set back; due times that have had their runs do not run again",
		textfmt.Roughly(settled.Sub(p.now)))
	return true
}

// skipSpent returns the first due time after from that is not spent, and the
// time up to which the schedule is settled if that is the next.
func (p *pass) skipSpent(from time.Time) (settled, next time.Time) {
	settled, next = from, p.periodic.Next(from)
	for _, span := range p.job.Spent() {
		if end := span.End.AsTime(); !next.IsZero() && end.After(settled) && !next.Before(pb.AsTime(span.Start)) {
			settled, next = end, p.periodic.Next(end)
		}
	}
	return settled, next
}

// spentAfter returns the start of the first spent span after a time, or zero if there is none.
func (p *pass) spentAfter(t time.Time) time.Time {
	for _, span := range p.job.Spent() {
		if start := pb.AsTime(span.Start); start.After(t) {
			return start
		}
	}
	return time.Time{}
}
