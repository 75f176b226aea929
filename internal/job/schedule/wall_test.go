package schedule

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"pgregory.net/rapid"

	"muster/internal/testing/property"
)

// A clockChange is a zone that changes its clocks, and a moment shortly before it.
type clockChange struct{ zone, before string }

var (
	newYorkGap     = clockChange{"America/New_York", "2026-03-08T00:45:00-05:00"}    // 02:00 to 03:00
	newYorkRepeat  = clockChange{"America/New_York", "2026-11-01T00:45:00-04:00"}    // 02:00 to 01:00
	berlinGap      = clockChange{"Europe/Berlin", "2026-03-29T00:45:00+01:00"}       // 02:00 to 03:00
	berlinRepeat   = clockChange{"Europe/Berlin", "2026-10-25T01:45:00+02:00"}       // 03:00 to 02:00
	lordHoweGap    = clockChange{"Australia/Lord_Howe", "2026-10-04T01:25:00+10:30"} // 02:00 to 02:30
	lordHoweRepeat = clockChange{"Australia/Lord_Howe", "2026-04-05T01:25:00+11:00"} // 02:00 to 01:30
	havanaGap      = clockChange{"America/Havana", "2024-03-09T22:45:00-05:00"}      // 00:00 to 01:00
	havanaRepeat   = clockChange{"America/Havana", "2024-11-02T22:45:00-04:00"}      // 01:00 to 00:00
	santiagoRepeat = clockChange{"America/Santiago", "2024-04-06T22:45:00-03:00"}    // 00:00 to 23:00
	apiaGap        = clockChange{"Pacific/Apia", "2011-12-29T22:45:00-10:00"}        // no 30 December
)

func TestClockChanges(t *testing.T) {
	for _, c := range []struct {
		clockChange
		expr, want string
	}{
		{newYorkGap, "0 2 * * *", "8 03:00 -0400, 9 02:00 -0400"},
		{newYorkGap, "*/20 2,3 * * *", "8 03:00 -0400, 8 03:20 -0400"},
		{newYorkGap, "30 * * * *", "8 01:30 -0500, 8 03:30 -0400"},
		{newYorkGap, "30 0-23 * * *", "8 01:30 -0500, 8 03:30 -0400"},
		{newYorkGap, "30 4 * * *", "8 04:30 -0400"},
		{newYorkGap, "@at 2026-03-08T02:30:00", "8 03:00 -0400, never"},
		{newYorkRepeat, "30 1 * * *", "1 01:30 -0400, 2 01:30 -0500"},
		{newYorkRepeat, "0 2 * * *", "1 02:00 -0500, 2 02:00 -0500"},
		{newYorkRepeat, "@every 1h", "1 01:00 -0400, 1 01:00 -0500"},
		{berlinGap, "30 2 * * *", "29 03:00 +0200, 30 02:30 +0200"},
		{berlinRepeat, "0 2 * * *", "25 02:00 +0200, 26 02:00 +0100"},
		{berlinRepeat, "@hourly", "25 02:00 +0200, 25 02:00 +0100, 25 03:00 +0100"},
		{berlinRepeat, "@at 2026-10-25T02:30:00", "25 02:30 +0200, never"},
		{lordHoweGap, "15 2 * * *", "4 02:30 +1100, 5 02:15 +1100"},
		{lordHoweGap, "*/15 * * * *", "4 01:30 +1030, 4 01:45 +1030, 4 02:30 +1100, 4 02:45 +1100"},
		{lordHoweGap, "@hourly", "4 03:00 +1100"},
		{lordHoweRepeat, "45 1 * * *", "5 01:45 +1100, 6 01:45 +1030"},
		{lordHoweRepeat, "*/30 * * * *", "5 01:30 +1100, 5 01:30 +1030, 5 02:00 +1030"},
		{havanaGap, "@daily", "10 01:00 -0400, 11 00:00 -0400"},
		{havanaRepeat, "@daily", "3 00:00 -0400, 4 00:00 -0500"},
		{santiagoRepeat, "30 23 * * *", "6 23:30 -0300, 7 23:30 -0400"},
		{santiagoRepeat, "0 30 * 6 4 * 2024", "6 23:30 -0300, 6 23:30 -0400, never"},
		{apiaGap, "0 9 * * *", "31 00:00 +1400, 31 09:00 +1400"},
		{apiaGap, "30 * * * *", "29 23:30 -1000, 31 00:30 +1400"},
	} {
		t.Run(c.zone+" "+c.expr, func(t *testing.T) {
			expectDueTimes(t, mustNew(t, c.zone, c.expr), c.before, "2 15:04 -0700", c.want)
		})
	}
}

// naiveRule does what wallRule does, by watching the clock minute by minute.
type naiveRule struct{ minutes, hours, weekdays []int }

func (n naiveRule) matches(wall time.Time) bool {
	return slices.Contains(n.minutes, wall.Minute()) && slices.Contains(n.hours, wall.Hour()) &&
		slices.Contains(n.weekdays, int(wall.Weekday()))
}

func (n naiveRule) between(after, until time.Time, zone *time.Location) []time.Time {
	read := func(t time.Time) time.Time {
		t = t.In(zone)
		return time.Date(t.Year(), t.Month(), t.Day(), t.Hour(), t.Minute(), 0, 0, time.UTC)
	}
	var times []time.Time
	start := after.Truncate(time.Minute).Add(-3 * time.Hour)
	reached := read(start) // the latest time that the clock has shown
	for t := start; !t.After(until); t = t.Add(time.Minute) {
		due := false
		for reached.Before(read(t)) {
			reached = reached.Add(time.Minute)
			due = due || n.matches(reached)
		}
		if len(n.hours) == 24 {
			due = n.matches(read(t))
		}
		if due && t.After(after) {
			times = append(times, t)
		}
	}
	return times
}

// drawField picks all of the values below n, or a few.
func drawField(t *rapid.T, n int) (values []int, text string) {
	if rapid.Bool().Draw(t, "all") {
		for v := range n {
			values = append(values, v)
		}
		return values, "*"
	}
	values = rapid.SliceOfNDistinct(rapid.IntRange(0, n-1), 1, 5, rapid.ID).Draw(t, "values")
	var items []string
	for _, v := range values {
		items = append(items, strconv.Itoa(v))
	}
	return values, strings.Join(items, ",")
}

func TestWallRuleAgainstANaiveOne(t *testing.T) {
	property.Check(t, func(t *rapid.T) {
		c := rapid.SampledFrom([]clockChange{
			newYorkGap, newYorkRepeat, berlinGap, berlinRepeat, lordHoweGap, lordHoweRepeat,
			havanaGap, havanaRepeat, santiagoRepeat, apiaGap,
		}).Draw(t, "change")
		minutes, minutesText := drawField(t, 60)
		hours, hoursText := drawField(t, 24)
		weekdays, weekdaysText := drawField(t, 7)
		s := mustNew(t, c.zone, fmt.Sprintf("%s %s * * %s", minutesText, hoursText, weekdaysText))
		shift := rapid.IntRange(-3600, 4*3600).Draw(t, "shift")
		after := mustParseTime(t, c.before).Add(time.Duration(shift) * time.Second)
		until := after.Add(50 * time.Hour)

		want := naiveRule{minutes: minutes, hours: hours, weekdays: weekdays}.between(after, until, s.zone)
		if diff := cmp.Diff(want, allByNext(s, after, until)); diff != "" {
			t.Fatalf("(-want +got):\n%s", diff)
		}
	})
}
