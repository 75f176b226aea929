package reconciler

import "time"

// clockSlack is how far the clocks of two leaders may differ without either being wrong.
const clockSlack = 2 * time.Second

// tooFarAhead reports whether a stored time is further away than the longest
// wait that it can stand for. Such a time was set by a clock that was ahead.
func tooFarAhead(at, now time.Time, longestWait time.Duration) bool {
	return at.After(now.Add(longestWait + clockSlack))
}

// stillToCome reports whether a stored time is in the future, and not too far ahead to be believed.
func stillToCome(at, now time.Time, longestWait time.Duration) bool {
	return at.After(now) && !tooFarAhead(at, now, longestWait)
}

func latest(a, b time.Time) time.Time {
	if a.After(b) {
		return a
	}
	return b
}

// earliest returns the earlier of a deadline so far, which is zero if there is
// none yet, and another.
func earliest(soFar, other time.Time) time.Time {
	if soFar.IsZero() || other.Before(soFar) {
		return other
	}
	return soFar
}
