package schedule

import (
	"time"

	"muster/pb"
)

// Periodic is a job's schedule, limited to the time between its start and its expiry.
type Periodic struct {
	schedule *Schedule
	spec     *pb.Periodic
}

// NewPeriodic returns the schedule of a periodic block, or nil if the block is missing or disabled.
func NewPeriodic(spec *pb.Periodic) *Periodic {
	if spec == nil || spec.Disabled {
		return nil
	}
	s, err := New(spec.Crons, spec.TimeZone)
	if err != nil {
		return nil // This cannot happen for a spec that has been validated.
	}
	return &Periodic{schedule: s, spec: spec}
}

// skipToStart moves the exclusive bound of a search up to just before the schedule's start.
func (p *Periodic) skipToStart(after time.Time) time.Time {
	if start := pb.AsTime(p.spec.StartsAt); after.Before(start) {
		return start.Add(-time.Nanosecond)
	}
	return after
}

func (p *Periodic) expired(at time.Time) bool {
	return p.spec.ExpiresAt != nil && at.After(p.spec.ExpiresAt.AsTime())
}

// Next is Schedule.Next within the limits.
func (p *Periodic) Next(after time.Time) time.Time {
	if next := p.schedule.Next(p.skipToStart(after)); !p.expired(next) {
		return next
	}
	return time.Time{}
}

// Between is Schedule.Between within the limits.
func (p *Periodic) Between(after, until time.Time, keep int) Span {
	if p.expired(until) {
		until = p.spec.ExpiresAt.AsTime()
	}
	after = p.skipToStart(after)
	if !until.After(after) {
		return Span{}
	}
	return p.schedule.Between(after, until, keep)
}

// Upcoming returns the next n due times, or as many as there are. A nil Periodic has none.
func (p *Periodic) Upcoming(after time.Time, n int) []time.Time {
	if p == nil {
		return nil
	}
	var times []time.Time
	for len(times) < n {
		after = p.Next(after)
		if after.IsZero() {
			break
		}
		times = append(times, after)
	}
	return times
}
