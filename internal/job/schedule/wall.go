package schedule

import "time"

// A wallRule is due when the clock on the wall shows a matching time. A wall
// time is held as the time.Time in UTC that reads the same.
type wallRule struct {
	// match returns the earliest matching wall time that is not before from,
	// or the zero time.
	match func(from time.Time) time.Time

	// paced marks a rule that matches every hour of the day. It follows the
	// clock through a change, which keeps its real-time pace: it makes up for
	// nothing in a gap, and is due in both copies of a repeated hour. Any other
	// rule names fixed times: those in a gap are due once, as the gap ends, and
	// a repeated one is due only the first time.
	paced bool
}

// longestChange is more than any zone has ever moved its clocks at once.
const longestChange = 48 * time.Hour

// first walks the eras of the zone, since within one the wall clock is simply
// real time plus an offset.
func (r wallRule) first(from time.Time, zone *time.Location) time.Time {
	for {
		e := eraAt(from, zone)
		wall := from.UTC().Add(e.offset)
		if !r.paced && !e.start.IsZero() {
			// Fixed times carry on from where the old clock stopped: that takes
			// in a gap, and passes over a repeat.
			stopped := e.start.UTC().Add(offsetAt(e.start.Add(-time.Second), zone))
			if from.Equal(e.start) || wall.Before(stopped) {
				wall = stopped
			}
		}

		matched := r.match(wall)
		due := matched.Add(-e.offset)
		switch {
		case matched.IsZero():
			// Only a clock that is about to be set back can still match.
			if e.end.IsZero() || e.end.Sub(from) > longestChange {
				return time.Time{}
			}
		case due.Before(from): // in the gap that ends at from
			return from
		case e.end.IsZero() || due.Before(e.end):
			return due
		}
		from = e.end
	}
}

// An era is a stretch of time in which a zone's offset does not change.
type era struct {
	start, end time.Time // zero where there is no bound
	offset     time.Duration
}

func eraAt(t time.Time, zone *time.Location) era {
	start, end := t.In(zone).ZoneBounds()
	if !end.IsZero() && !end.After(t) {
		// Past its table of changes, package time ends each year after 365
		// days, so the last day of a leap year lies beyond its own era.
		end = end.Add(24 * time.Hour)
	}
	return era{start: start, end: end, offset: offsetAt(t, zone)}
}

func offsetAt(t time.Time, zone *time.Location) time.Duration {
	_, seconds := t.In(zone).Zone()
	return time.Duration(seconds) * time.Second
}
