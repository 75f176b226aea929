package schedule

import (
	"slices"
	"time"
)

// maxOlder bounds the work of counting due times after a long outage.
const maxOlder = 10_000

// A Span describes the due times in a stretch of time.
type Span struct {
	Newest      []time.Time // as many as were asked for, oldest first
	Older       int         // how many came before those
	OlderCapped bool        // there are more than Older, which stopped counting at 10,000

	// These bound the older due times, and are exact even when Older is not.
	FirstOlder time.Time
	LastOlder  time.Time
}

// Between returns the due times in (after, until]: the newest keep in full,
// and a summary of the rest. Its cost does not grow with the number of due
// times beyond keep and the bound on Older.
func (s *Schedule) Between(after, until time.Time, keep int) Span {
	keep = max(keep, 0)
	var span Span
	for t := s.Next(after); !t.IsZero() && !t.After(until); t = s.Next(t) {
		span.Newest = append(span.Newest, t)
		if len(span.Newest) <= keep {
			continue
		}
		if span.Older == maxOlder {
			// Stop counting, and find the rest from the other end.
			newest := s.lastN(span.LastOlder, until, keep+1)
			span.OlderCapped = true
			span.LastOlder = newest[0]
			span.Newest = newest[1:]
			break
		}
		if span.Older == 0 {
			span.FirstOlder = span.Newest[0]
		}
		span.Older++
		span.LastOlder = span.Newest[0]
		span.Newest = span.Newest[1:]
	}
	if len(span.Newest) == 0 {
		span.Newest = nil
	}
	return span
}

// lastN returns the last n due times in (after, until], oldest first. There
// must be that many.
func (s *Schedule) lastN(after, until time.Time, n int) []time.Time {
	times := make([]time.Time, n)
	for i := range slices.Backward(times) {
		times[i] = s.last(after.Unix(), until.Unix())
		until = times[i].Add(-time.Second)
	}
	return times
}

// last returns the last due time in (after, until], given in Unix seconds.
// There must be one. Rules only look forward, so it bisects.
func (s *Schedule) last(after, until int64) time.Time {
	// Something is due in (lo, until], and nothing in (hi, until].
	lo, hi := after, until
	for hi-lo > 1 {
		mid := lo + (hi-lo)/2
		if t := s.Next(time.Unix(mid, 0)); !t.IsZero() && t.Unix() <= until {
			lo = t.Unix() - 1
		} else {
			hi = mid
		}
	}
	return time.Unix(hi, 0).UTC()
}
