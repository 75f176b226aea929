package web

import (
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	"muster/pb"
)

func TestADistantDueTimeLeavesRoomForRecentRuns(t *testing.T) {
	now := time.Date(2030, 1, 1, 12, 0, 0, 0, time.UTC)
	at := func(offset time.Duration) *timestamppb.Timestamp { return timestamppb.New(now.Add(offset)) }
	runs := []*pb.Run{
		{State: pb.Run_missed, Due: at(-30 * time.Minute), LastDue: at(0)},
		{State: pb.Run_succeeded, Due: at(-time.Hour), Started: at(-time.Hour), Ended: at(-58 * time.Minute)},
	}

	got := newTimeline(runs, []*timestamppb.Timestamp{at(30 * 24 * time.Hour)}, now)

	if oldest := got.Bars[0]; oldest.X != "0.8%" || oldest.Height != "93%" || got.Longest != "2m" {
		t.Errorf("the oldest run is at %s and %s high, which stands for %s", oldest.X, oldest.Height, got.Longest)
	}
	if missed := got.Bars[1]; missed.Height != "" || missed.Width != "42.65%" {
		t.Errorf("the missed due times are %q high and %s wide, want a gap over half of the past", missed.Height, missed.Width)
	}
	if x := got.Upcoming[0].X; x != "98%" {
		t.Errorf("the next due time is at %s", x)
	}
}
