package store

import (
	"slices"
	"time"

	"google.golang.org/protobuf/proto"

	"muster/pb"
)

// This file keeps a job's ScheduleRecord. A due time is settled once the schedule
// has moved past it, with or without a run. It is spent once it has had its run,
// and then never runs again, even if the clock is set back.

// maxSpentSpans bounds a schedule's spent spans. Past it the oldest two become
// one. So a due time may wrongly count as spent, but never the other way round.
const maxSpentSpans = 8

// SpentSpans returns the spans of time whose due times have had their runs, oldest first.
func (j *Job) SpentSpans() []*pb.TimeSpan { return spentOf(j.Schedule) }

// spentOf returns a record's spent spans. One that lists none has spent all that it has settled.
func spentOf(s *pb.ScheduleRecord) []*pb.TimeSpan {
	if len(s.GetSpent()) == 0 && s.GetSettled() != nil {
		return []*pb.TimeSpan{{End: s.Settled}}
	}
	return s.GetSpent()
}

// editSchedule returns the job's schedule record for editing, and so has the change write it.
func (c *Change) editSchedule() *pb.ScheduleRecord {
	if c.Schedule == nil {
		c.Schedule = &pb.ScheduleRecord{}
		if c.job != nil {
			proto.Merge(c.Schedule, c.job.Schedule)
		}
		c.Schedule.Spent = spentOf(c.Schedule)
	}
	return c.Schedule
}

// scheduleFromNow has the job launch nothing for the due times so far, or for
// the runs of other jobs that have ended so far.
func (c *Change) scheduleFromNow(spec *pb.JobSpec) {
	if spec.Periodic == nil && spec.After == nil {
		return
	}
	s := c.editSchedule()
	if len(s.Spent) == 0 {
		c.addSpent(c.now, c.now)
	}
	if pb.AsTime(s.Settled).Before(c.now) {
		s.Settled = pb.Time(c.now)
	}
	s.AfterRevision = c.state.Revision
	s.Skipping = false
}

// MarkSettled moves the schedule on to a time, past due times that get no run.
func (c *Change) MarkSettled(to time.Time) { c.editSchedule().Settled = pb.Time(to) }

// MarkSpent moves the schedule on from one time to a later one, past due times that are never to run again.
func (c *Change) MarkSpent(from, to time.Time) {
	c.MarkSettled(to)
	for _, span := range c.Schedule.Spent {
		if span.End.AsTime().Equal(from) {
			span.End = pb.Time(to)
			return
		}
	}
	c.addSpent(from.Add(time.Millisecond), to)
}

// UnmarkSpent takes back the last due time, whose run was called off before it began.
func (c *Change) UnmarkSpent(due time.Time) {
	before := due.Add(-time.Millisecond)
	c.MarkSettled(before)
	for _, span := range c.Schedule.Spent {
		if span.End.AsTime().Equal(due) {
			span.End = pb.Time(before)
		}
	}
}

// RewindSchedule sets the schedule back, because the clock has gone back. A span marks
// how far the schedule had come. If it is the clock's new time that is wrong,
// its correction then brings no runs for the past.
func (c *Change) RewindSchedule(to time.Time) {
	s := c.editSchedule()
	settled := s.Settled.AsTime()
	spentUntil := s.Spent[len(s.Spent)-1].End.AsTime()
	if spentUntil.Before(settled) {
		mark := settled.Add(time.Millisecond)
		c.addSpent(mark, mark)
	}
	c.MarkSettled(to)
}

func (c *Change) addSpent(start, end time.Time) {
	s := c.Schedule
	s.Spent = append(s.Spent, &pb.TimeSpan{Start: pb.Time(start), End: pb.Time(end)})
	slices.SortFunc(s.Spent, func(a, b *pb.TimeSpan) int { return a.End.AsTime().Compare(b.End.AsTime()) })
	if len(s.Spent) > maxSpentSpans {
		s.Spent[1].Start = s.Spent[0].Start
		s.Spent = s.Spent[1:]
	}
}

// MarkAfterHandled records that the job's after block has been applied to the runs of other jobs that ended up to a revision.
func (c *Change) MarkAfterHandled(revision int64) { c.editSchedule().AfterRevision = revision }

// ReportOverdue logs a run that has not started, and sends the webhooks of a failure. Runs are reported in order.
func (c *Change) ReportOverdue(r *Run, cause string) {
	c.editSchedule().OverdueThrough = r.Number
	c.Log(pb.Event_run, "run %.8s is overdue: %s", r.Id, cause)
	run := proto.CloneOf(r.Run)
	run.Cause = cause
	run.Payload = nil
	c.Notify(pb.Outcome_failure, r.Id+"overdue", &pb.Notification{Run: run})
}
