package schedule

import (
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"pgregory.net/rapid"

	"muster/internal/testing/property"
)

// allByNext returns the due times in (after, until], found one by one.
func allByNext(s *Schedule, after, until time.Time) []time.Time {
	var times []time.Time
	for t := s.Next(after); !t.IsZero() && !t.After(until); t = s.Next(t) {
		times = append(times, t)
	}
	return times
}

// summarize returns the span that Between should, for all of its due times.
func summarize(times []time.Time, keep int) Span {
	var span Span
	older := max(len(times)-keep, 0)
	span.Newest = append(span.Newest, times[older:]...)
	if older > 0 {
		span.Older = min(older, maxOlder)
		span.OlderCapped = older > maxOlder
		span.FirstOlder = times[0]
		span.LastOlder = times[older-1]
	}
	return span
}

func TestBetweenAgainstNext(t *testing.T) {
	exprs := []string{"* * 2 * * * *", "*/5 * * * * * *", "@every 7s", "30 2 * * *", "@hourly", "@at 2026-10-25T02:30:00"}
	property.Check(t, func(t *rapid.T) {
		s := mustNew(t, berlinRepeat.zone, rapid.SliceOfN(rapid.SampledFrom(exprs), 1, 2).Draw(t, "exprs")...)
		shift := rapid.IntRange(0, 1e7).Draw(t, "shift")
		seconds := rapid.SampledFrom([]int{-1, 0, 1, 60, 4000, 90_000, 200_000}).Draw(t, "seconds")
		after := mustParseTime(t, berlinRepeat.before).Add(time.Duration(shift) * time.Millisecond)
		until := after.Add(time.Duration(seconds) * time.Second)
		keep := rapid.IntRange(0, 20).Draw(t, "keep")
		if diff := cmp.Diff(summarize(allByNext(s, after, until), keep), s.Between(after, until, keep)); diff != "" {
			t.Fatalf("(-want +got):\n%s", diff)
		}
	})
}

func TestBetweenAtTheBound(t *testing.T) {
	s := mustNew(t, "", "@every 1s")
	after := time.Unix(0, 0)
	for n := maxOlder - 1; n < maxOlder+5; n++ {
		until := time.Unix(int64(n), 0)
		for keep := range 3 {
			if diff := cmp.Diff(summarize(allByNext(s, after, until), keep), s.Between(after, until, keep)); diff != "" {
				t.Errorf("%d times, keeping %d (-want +got):\n%s", n, keep, diff)
			}
		}
	}
}

func TestBetweenOverTenYears(t *testing.T) {
	s := mustNew(t, "America/New_York", "* * * * jan * *")
	got := s.Between(mustParseTime(t, "2020-01-01T00:00:00Z"), mustParseTime(t, "2030-01-01T00:00:00Z"), 1)
	want := Span{
		Newest: []time.Time{mustParseTime(t, "2029-01-31T23:59:59-05:00")},
		Older:  maxOlder, OlderCapped: true,
		FirstOlder: mustParseTime(t, "2020-01-01T00:00:00-05:00"), LastOlder: mustParseTime(t, "2029-01-31T23:59:58-05:00"),
	}
	if diff := cmp.Diff(want, got); diff != "" {
		t.Errorf("(-want +got):\n%s", diff)
	}
}

func BenchmarkBetween(b *testing.B) {
	after := mustParseTime(b, "2026-06-01T00:00:00Z")
	s := mustNew(b, "America/New_York", "* * * * * * *")
	for name, d := range map[string]time.Duration{"nothing": 0, "one": time.Second, "ten years": 87600 * time.Hour} {
		b.Run(name, func(b *testing.B) {
			for b.Loop() {
				s.Between(after, after.Add(d), 100)
			}
		})
	}
}
