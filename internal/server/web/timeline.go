package web

import (
	"cmp"
	"slices"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	"muster/pb"
)

const timelineRuns = 60

// The past and the future each have their own scale, so that a due time next
// month leaves room for the runs of this hour. These are shares of the width.
const (
	pastBegins = 0.015
	nowAt      = 0.84
	futureEnds = 0.98
)

// timeline draws runs at their due times. A run's height is how long it took.
type timeline struct {
	Bars    []bar
	Due     []due
	Now     string
	Longest string
	// Ticks are evenly spaced over the past.
	Ticks []*timestamppb.Timestamp
}

type bar struct {
	*pb.Run
	// Top is empty for a due time that had no run. Width is then that of the gap.
	X, Width, Top, Height string
}

type due struct {
	At *timestamppb.Timestamp
	X  string
}

// newTimeline takes the newest run first. It returns nil if there is nothing to draw.
func newTimeline(runs []*pb.Run, next []*timestamppb.Timestamp) *timeline {
	if len(runs)+len(next) == 0 {
		return nil
	}
	now, t := time.Now(), &timeline{Now: percent(nowAt)}
	span, longest := time.Second, time.Millisecond
	for _, r := range runs {
		span, longest = max(span, now.Sub(r.Due.AsTime())), max(longest, length(r))
	}
	place := func(at *timestamppb.Timestamp) float64 {
		return nowAt - (nowAt-pastBegins)*max(0, float64(now.Sub(at.AsTime()))/float64(span))
	}
	thinnest := min(0.014, 0.5/float64(max(1, len(runs))))
	for _, r := range slices.Backward(runs) {
		x := place(r.Due)
		b := bar{Run: r, X: percent(x - thinnest/2), Width: percent(thinnest + place(cmp.Or(r.LastDue, r.Due)) - x)}
		if r.State != pb.Run_missed && r.State != pb.Run_skipped {
			height := 0.03 + 0.9*float64(length(r))/float64(longest)
			b.Top, b.Height = percent(1-height), percent(height)
		}
		if t.Bars = append(t.Bars, b); r.Started != nil {
			t.Longest = duration(longest)
		}
	}
	for i := 0; i < 4 && len(runs) > 0; i++ {
		t.Ticks = append(t.Ticks, timestamppb.New(now.Add(-span+span/4*time.Duration(i))))
	}
	for _, at := range next {
		ahead := float64(at.AsTime().Sub(now)) / float64(max(time.Second, next[len(next)-1].AsTime().Sub(now)))
		t.Due = append(t.Due, due{at, percent(nowAt + (futureEnds-nowAt)*max(0, ahead))})
	}
	return t
}
