package schedule

import (
	"time"

	"muster/pb"
)

// Periodic is a job's schedule inside its window.
type Periodic struct {
	schedule *Schedule
	spec     *pb.Periodic
}

// Of returns the due times of a periodic block, or nil if it has none.
func Of(spec *pb.Periodic) *Periodic {
	if spec == nil || spec.Disabled {
		return nil
	}
	s, err := New(spec.Crons, spec.TimeZone)
	if err != nil { // it was checked when the file was read
		return nil
	}
	return &Periodic{s, spec}
}

func (p *Periodic) opened(after time.Time) time.Time {
	if start := pb.AsTime(p.spec.StartsAt); after.Before(start) {
		return start.Add(-time.Nanosecond)
	}
	return after
}

func (p *Periodic) expired(at time.Time) bool {
	return p.spec.ExpiresAt != nil && at.After(p.spec.ExpiresAt.AsTime())
}

// Next is Schedule.Next.
func (p *Periodic) Next(after time.Time) time.Time {
	if next := p.schedule.Next(p.opened(after)); !p.expired(next) {
		return next
	}
	return time.Time{}
}

// Between is Schedule.Between.
func (p *Periodic) Between(after, until time.Time, keep int) Span {
	if p.expired(until) {
		until = p.spec.ExpiresAt.AsTime()
	}
	if after = p.opened(after); !until.After(after) {
		return Span{}
	}
	return p.schedule.Between(after, until, keep)
}

// Upcoming returns the next n due times, or as many as there are.
func (p *Periodic) Upcoming(after time.Time, n int) (times []time.Time) {
	for p != nil && len(times) < n {
		if after = p.Next(after); after.IsZero() {
			break
		}
		times = append(times, after)
	}
	return times
}
