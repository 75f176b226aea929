package web

import (
	"cmp"
	"slices"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	"muster/pb"
)

const (
	maxTimelineRuns = 60
	// timelineTicks is how many times label the past. The style sheet has a column for each.
	timelineTicks = 4
)

// These are fractions of the timeline's width. The past and the future each have
// their own scale, so that a due time next month leaves room for the runs of this hour.
const (
	pastStartX  = 0.015
	nowX        = 0.84
	futureEndX  = 0.98
	maxBarWidth = 0.014
)

// These are fractions of the timeline's height. The shortest run has the least,
// and the longest has both.
const (
	minBarHeight   = 0.03
	barHeightRange = 0.9
)

// timeline draws runs as bars at their due times, each as high as it took long.
// Its positions and lengths are percentages for SVG.
type timeline struct {
	Bars     []timelineBar
	Upcoming []timelineMark
	NowX     string
	// Longest is the duration of the highest bar. It is empty if no run has started.
	Longest string
	// Ticks are evenly spaced over the past.
	Ticks []*timestamppb.Timestamp
}

// timelineBar is a run. For due times that were missed or skipped it has no Top
// and Height, and is drawn as a gap that spans them.
type timelineBar struct {
	*pb.Run
	X, Width, Top, Height string
}

// timelineMark is a due time that is yet to come.
type timelineMark struct {
	At *timestamppb.Timestamp
	X  string
}

// newTimeline takes the newest run first, and the soonest due time first. It
// returns nil if there is nothing to draw.
func newTimeline(runs []*pb.Run, nextDue []*timestamppb.Timestamp, now time.Time) *timeline {
	if len(runs) == 0 && len(nextDue) == 0 {
		return nil
	}
	t := &timeline{NowX: formatPercent(nowX)}
	if len(runs) > 0 {
		t.drawPast(runs, now)
	}
	if len(nextDue) > 0 {
		t.drawFuture(nextDue, now)
	}
	return t
}

func (t *timeline) drawPast(runs []*pb.Run, now time.Time) {
	span := time.Second
	longest := time.Millisecond
	for _, run := range runs {
		span = max(span, now.Sub(run.Due.AsTime()))
		longest = max(longest, runDuration(run))
	}
	if slices.ContainsFunc(runs, func(run *pb.Run) bool { return run.Started != nil }) {
		t.Longest = formatDuration(longest)
	}

	xOf := func(at *timestamppb.Timestamp) float64 {
		age := max(0, float64(now.Sub(at.AsTime()))/float64(span))
		return nowX - (nowX-pastStartX)*age
	}
	barWidth := min(maxBarWidth, 0.5/float64(len(runs))) // Together the bars fill half of the width at most.
	for _, run := range slices.Backward(runs) {
		firstX, lastX := xOf(run.Due), xOf(cmp.Or(run.LastDue, run.Due))
		bar := timelineBar{Run: run, X: formatPercent(firstX - barWidth/2), Width: formatPercent(barWidth + lastX - firstX)}
		if run.State != pb.Run_missed && run.State != pb.Run_skipped {
			height := minBarHeight + barHeightRange*float64(runDuration(run))/float64(longest)
			bar.Top = formatPercent(1 - height)
			bar.Height = formatPercent(height)
		}
		t.Bars = append(t.Bars, bar)
	}

	start := now.Add(-span)
	for i := range timelineTicks {
		t.Ticks = append(t.Ticks, timestamppb.New(start.Add(span/timelineTicks*time.Duration(i))))
	}
}

func (t *timeline) drawFuture(nextDue []*timestamppb.Timestamp, now time.Time) {
	span := max(time.Second, nextDue[len(nextDue)-1].AsTime().Sub(now))
	for _, at := range nextDue {
		ahead := max(0, float64(at.AsTime().Sub(now))/float64(span))
		t.Upcoming = append(t.Upcoming, timelineMark{At: at, X: formatPercent(nowX + (futureEndX-nowX)*ahead)})
	}
}
