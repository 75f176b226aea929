package schedule

import "time"

// A wallRule is due when the clock on the wall shows a matching time. A wall
// time is held as the time.Time in UTC that reads the same.
type wallRule struct {
	// match returns the earliest matching wall time that is not before from,
	// or the zero time.
	match func(from time.Time) time.Time

	// everyHour marks a rule that matches every hour of the day. It simply
	// follows the clock through a change, and so keeps its pace in real time: it
	// makes up for nothing in a gap, and is due in both copies of a repeated hour.
	//
	// Any other rule names fixed times. Those in a gap are due once, as the gap
	// ends, and a repeated one is due only the first time.
	everyHour bool
}

// maxClockChange is more than any zone has ever moved its clocks at once.
const maxClockChange = 48 * time.Hour

// firstFrom walks the periods of the zone, since within one the wall clock is
// simply real time plus an offset.
func (r wallRule) firstFrom(from time.Time, zone *time.Location) time.Time {
	for {
		period := zonePeriodAt(from, zone)
		wall := from.UTC().Add(period.offset)
		if !r.everyHour && !period.start.IsZero() {
			// Fixed times carry on from where the old clock stopped. That takes
			// in the times of a gap, and passes over those that are repeated.
			oldOffset := offsetAt(period.start.Add(-time.Second), zone)
			oldClockEnd := period.start.UTC().Add(oldOffset)
			if from.Equal(period.start) || wall.Before(oldClockEnd) {
				wall = oldClockEnd
			}
		}

		matched := r.match(wall)
		due := matched.Add(-period.offset)
		switch {
		case matched.IsZero():
			// Only a clock that is about to be set back can still match.
			if period.end.IsZero() || period.end.Sub(from) > maxClockChange {
				return time.Time{}
			}
		case due.Before(from): // The match is in the gap that ends at from.
			return from
		case period.end.IsZero() || due.Before(period.end):
			return due
		}
		from = period.end
	}
}

// A zonePeriod is a stretch of time in which a zone's offset does not change.
type zonePeriod struct {
	start, end time.Time // zero where there is no bound
	offset     time.Duration
}

func zonePeriodAt(t time.Time, zone *time.Location) zonePeriod {
	start, end := t.In(zone).ZoneBounds()
	if !end.IsZero() && !end.After(t) {
		// Past its table of changes, package time ends each year after 365
		// days, so the last day of a leap year lies beyond its own period.
		end = end.Add(24 * time.Hour)
	}
	return zonePeriod{start: start, end: end, offset: offsetAt(t, zone)}
}

func offsetAt(t time.Time, zone *time.Location) time.Duration {
	_, seconds := t.In(zone).Zone()
	return time.Duration(seconds) * time.Second
}
