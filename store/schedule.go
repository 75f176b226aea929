package store

import (
	"slices"
	"time"

	"google.golang.org/protobuf/proto"

	"muster/pb"
)

// This file keeps a job's ScheduleRecord: how far its due times are settled, and which of them are spent.

// keepSpent bounds a schedule's spent spans. Past it the oldest two become one,
// so a due time may be taken for spent that is not, but never the other way round.
const keepSpent = 8

// Spent returns the spans of time whose due times have had their runs, oldest first.
func (j *Job) Spent() []*pb.TimeSpan { return spentOf(j.Schedule) }

// spentOf takes a record that lists no spans to have spent all that it has settled.
func spentOf(s *pb.ScheduleRecord) []*pb.TimeSpan {
	if len(s.GetSpent()) == 0 && s.GetSettled() != nil {
		return []*pb.TimeSpan{{End: s.Settled}}
	}
	return s.GetSpent()
}

// schedule returns the job's schedule record as this change will write it.
func (c *Change) schedule() *pb.ScheduleRecord {
	if c.Schedule == nil {
		c.Schedule = &pb.ScheduleRecord{}
		if c.job != nil {
			proto.Merge(c.Schedule, c.job.Schedule)
		}
		c.Schedule.Spent = spentOf(c.Schedule)
	}
	return c.Schedule
}

// countFromNow lets the job off whatever fell due, or ended elsewhere, until now.
func (c *Change) countFromNow(spec *pb.JobSpec) {
	if spec.Periodic == nil && spec.After == nil {
		return
	}
	s := c.schedule()
	if len(s.Spent) == 0 {
		c.addSpent(c.now, c.now)
	}
	if pb.AsTime(s.Settled).Before(c.now) {
		s.Settled = pb.Time(c.now)
	}
	s.AfterRevision, s.Skipping = c.state.Revision, false
}

// Settle moves the schedule on to a time, past due times that get no run.
func (c *Change) Settle(to time.Time) { c.schedule().Settled = pb.Time(to) }

// Spend moves the schedule on from one time to a later one, past due times that are never to run again.
func (c *Change) Spend(from, to time.Time) {
	c.Settle(to)
	for _, span := range c.Schedule.Spent {
		if span.End.AsTime().Equal(from) {
			span.End = pb.Time(to)
			return
		}
	}
	c.addSpent(from.Add(time.Millisecond), to)
}

// Unspend takes back the last due time, whose run was called off before it began.
func (c *Change) Unspend(due time.Time) {
	before := due.Add(-time.Millisecond)
	c.Settle(before)
	for _, span := range c.Schedule.Spent {
		if span.End.AsTime().Equal(due) {
			span.End = pb.Time(before)
		}
	}
}

// Rewind sets the schedule back. A span marks how far it had come, so that if
// it is the clock of now that is wrong, its correction brings no runs for the past.
func (c *Change) Rewind(to time.Time) {
	s := c.schedule()
	if reached := s.Settled.AsTime(); s.Spent[len(s.Spent)-1].End.AsTime().Before(reached) {
		mark := reached.Add(time.Millisecond)
		c.addSpent(mark, mark)
	}
	c.Settle(to)
}

func (c *Change) addSpent(start, end time.Time) {
	spans := append(c.Schedule.Spent, &pb.TimeSpan{Start: pb.Time(start), End: pb.Time(end)}) //nolint:gocritic // it is stored below
	slices.SortFunc(spans, func(a, b *pb.TimeSpan) int { return a.End.AsTime().Compare(b.End.AsTime()) })
	if len(spans) > keepSpent {
		spans[1].Start = spans[0].Start
		spans = spans[1:]
	}
	c.Schedule.Spent = spans
}

// Answer records that the runs of other jobs have been acted on, up to a revision.
func (c *Change) Answer(revision int64) { c.schedule().AfterRevision = revision }

// ReportOverdue tells, as a failure, of a run that has not started. Runs are reported in order.
func (c *Change) ReportOverdue(r *Run, cause string) {
	c.schedule().OverdueThrough = r.Number
	c.Log(pb.Event_run, "run %.8s is overdue: %s", r.Id, cause)
	if len(c.spec().Notify) > 0 {
		run := proto.CloneOf(r.Run)
		run.Cause, run.Payload = cause, nil
		c.Notify(pb.Outcome_failure, r.Id+"overdue", &pb.Notification{Run: run})
	}
}

// AmendRun rewrites the record of a run that has ended, and tells nobody.
func (c *Change) AmendRun(r *Run, record *pb.Run) {
	c.Runs = append(c.Runs, RunChange{Record: record, name: runName(record), revision: r.Revision})
}
