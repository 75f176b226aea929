package reconciler

import (
	"time"

	"google.golang.org/protobuf/proto"

	"muster/internal/base/textfmt"
	"muster/pb"
	"muster/store"
)

// This file keeps a schedule going when the leader's clock is set back, as it
// is after having been ahead.
//
// Besides the time that it is settled up to, a schedule's record holds the spans
// of time whose due times are spent: they have had their runs. Setting the
// schedule back gives the due times outside those spans another chance.

// scheduleIsAhead reports whether the schedule has passed over a due time that is still to
// come, and has had no run.
func (p *pass) scheduleIsAhead() bool {
	settled := pb.AsTime(p.job.Schedule.GetSettled())
	if !p.scheduleActive() || !settled.After(p.now) {
		return false
	}
	_, next := p.nextUnspent(p.now)
	return !next.IsZero() && !next.After(settled)
}

// setScheduleBack sets the schedule back to the clock, and corrects the records that call
// future due times missed.
func (p *pass) setScheduleBack() {
	ahead := pb.AsTime(p.job.Schedule.GetSettled()).Sub(p.now)
	lateLimit := p.job.Spec().Periodic.LateLimit.AsDuration()

	to := p.now
	for _, run := range p.job.EndedRuns() {
		if run.State != pb.Run_missed || !pb.AsTime(run.LastDue).After(p.now) {
			continue
		}
		firstDue := run.Due.AsTime()
		if p.now.Sub(firstDue) > lateLimit {
			p.shortenMissedRun(run)
			continue
		}

		// None of its due times is too late, so all of them get another chance.
		p.change.DropRun(run)
		if !firstDue.After(to) {
			to = firstDue.Add(-time.Millisecond)
		}
	}

	p.change.RewindSchedule(to)
	p.change.Log(pb.Event_job, "the schedule was %s ahead of the leader's clock, and is set back; "+
		"due times that have had their runs do not run again", textfmt.CoarseDuration(ahead))
}

// shortenMissedRun has the record of missed due times stand only for those that have really passed.
func (p *pass) shortenMissedRun(run *store.Run) {
	passed := p.periodic.Between(run.Due.AsTime().Add(-time.Millisecond), p.now, 0)

	record := proto.CloneOf(run.Run)
	record.LastDue = pb.Time(passed.LastOlder)
	record.DueTimes = uint32(passed.Older)
	record.Cause = describeOlder(passed) + " passed while the leader's clock was wrong"
	p.change.AmendRun(run, record)
}

// nextUnspent returns the first due time after from that is not spent, or zero if there is none. It
// also returns how far the schedule is settled once the spent ones before it are skipped.
func (p *pass) nextUnspent(from time.Time) (settled, next time.Time) {
	settled = from
	next = p.periodic.Next(from)
	for _, span := range p.job.SpentSpans() {
		start, end := pb.AsTime(span.Start), span.End.AsTime()
		if !next.IsZero() && end.After(settled) && !next.Before(start) {
			settled = end
			next = p.periodic.Next(end)
		}
	}
	return settled, next
}

// firstSpentAfter returns the start of the first spent span after a time, or zero if there is none.
func (p *pass) firstSpentAfter(t time.Time) time.Time {
	for _, span := range p.job.SpentSpans() {
		if start := pb.AsTime(span.Start); start.After(t) {
			return start
		}
	}
	return time.Time{}
}
