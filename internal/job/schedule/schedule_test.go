package schedule

import (
	"runtime"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
)

// failer is a test, a benchmark or a *rapid.T.
type failer interface{ Fatal(...any) }

func mustNew(t failer, zone string, exprs ...string) *Schedule {
	s, err := New(exprs, zone)
	if err != nil {
		t.Fatal(err)
	}
	return s
}

func mustParseTime(t failer, text string) time.Time {
	at, err := time.Parse("2006-01-02T15:04:05Z07:00", text)
	if err != nil {
		t.Fatal(err)
	}
	return at.UTC()
}

// expectDueTimes checks the due times after a start, as the zone's clocks show them.
// "never" stands for the end of the schedule.
func expectDueTimes(t *testing.T, s *Schedule, start, layout, want string) {
	t.Helper()
	at := mustParseTime(t, start)
	var got []string
	for range strings.Split(want, ", ") {
		at = s.Next(at)
		if at.IsZero() {
			got = append(got, "never")
			break
		}
		if at.Location() != time.UTC {
			t.Errorf("%v is not in UTC", at)
		}
		got = append(got, at.In(s.zone).Format(layout))
	}
	if diff := cmp.Diff(strings.Split(want, ", "), got); diff != "" {
		t.Errorf("(-want +got):\n%s", diff)
	}
}

func TestExpressions(t *testing.T) {
	const day, clock = "Mon 2006-01-02", "15:04:05"
	for _, c := range []struct{ exprs, layout, want string }{
		{"*/20 * * * *", clock, "00:20:00, 00:40:00, 01:00:00"},
		{"10/25 * * * * * *", clock, "00:00:10, 00:00:35, 00:01:10"},
		{"0 1,2 * * *|0 2,3 * * *", clock, "01:00:00, 02:00:00, 03:00:00, 01:00:00"},
		{"0 0 1 1 * 2027", day, "Fri 2027-01-01, never"},
		{"0 0 29 feb ?", day, "Tue 2028-02-29, Sun 2032-02-29"},
		{"0 0 5 * SAT", "Mon 2", "Sat 3, Mon 5, Sat 10"},
		{"0 0 * * 6-7", "Mon", "Sat, Sun, Sat"},
		{"0 0 * * fri-sun", "Mon", "Fri, Sat, Sun, Fri"},
		{"0 0 * * 3-0/2", "Mon", "Fri, Sun, Wed"},
		{"0 0 * * 0-7", "Mon", "Fri, Sat, Sun, Mon"},
		{"0 0 * * 0-0", "Mon", "Sun, Sun"},
		{"0 0 * * 7-7", "Mon", "Sun, Sun"},
		{"0 0 * * 01", "Mon", "Mon, Mon"},
		{"0 0 L * *", day, "Sat 2026-01-31, Sat 2026-02-28"},
		{"0 0 LW,3W * *", day, "Fri 2026-01-02, Fri 2026-01-30"},
		{"0 0 * * 5L,mon#2", day, "Mon 2026-01-12, Fri 2026-01-30"},
		{"@annually", day, "Fri 2027-01-01"},
		{"@monthly", day, "Sun 2026-02-01"},
		{"@weekly", day, "Sun 2026-01-04"},
		{"@Midnight", day, "Fri 2026-01-02"},
		{"@hourly", clock, "01:00:00"},
		{"@minutely", clock, "00:01:00"},
		{"@every 90s", clock, "00:01:30, 00:03:00"},
		{"@every 5h", clock, "04:00:00, 09:00:00"},
		{"@at 2026-01-01T05:00:00+02:00", clock, "03:00:00, never"},
		{"@at 2026-01-01 05:00", clock, "05:00:00, never"},
		{"@at 2026-01-01T00:00:00Z", clock, "never"},
	} {
		t.Run(c.exprs, func(t *testing.T) {
			expectDueTimes(t, mustNew(t, "", strings.Split(c.exprs, "|")...), "2026-01-01T00:00:00.5Z", c.layout, c.want)
		})
	}
}

func TestCheck(t *testing.T) {
	for expr, want := range map[string]string{
		"":                           "this has 0",
		"* * * * * * * *":            "this has 8",
		"60 * * * * * *":             `second field "60"`,
		"*/0 * * * *":                `minute field "*/0": the step must be from 1 to 59`,
		"*,x * * * *":                "minute field",
		"1,,2 * * * *":               "a value is missing",
		"0 22-2 * * *":               "hour field \"22-2\": the range runs backward; to wrap around, write 22-23,0-2",
		"0 0 0 * *":                  "day of month field",
		"0 0 32W * *":                "day of month field",
		"0 0 * 6-2 *":                `month field "6-2"`,
		"0 0 * * 8":                  "day of week field",
		"0 0 * * 1#6":                "day of week field",
		"0 0 12 * * MON":             `write seven: "0 0 12 * * MON *"`,
		"0 0 30 2 *":                 "never due",
		"0 0 0 29 2 * 2027":          "never due",
		"@reboot":                    "not a schedule",
		"@daily 5":                   "takes nothing",
		"@every 1d":                  "needs a duration",
		"@every 0s":                  "1s or more",
		"@every 1500ms":              "whole number",
		"@at noon":                   "needs a time",
		"@at 2030-01-01T00:00:00.5Z": "whole second",
	} {
		if _, err := Check(expr); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("Check(%q) = %v, want an error with %q", expr, err, want)
		}
	}
	for expr, warns := range map[string]bool{"* * * * *": false, "* * * * * *": true, "* * * * * * *": false} {
		if warning, err := Check(expr); err != nil || (warning != "") != warns {
			t.Errorf("Check(%q) = %q, %v", expr, warning, err)
		}
	}
}

func TestLoadZone(t *testing.T) {
	for name, want := range map[string]string{
		"": "UTC", "utc": "UTC", " america/new york ": "America/New_York", "EUROPE / BERLIN": "Europe/Berlin",
		"us/eastern": "US/Eastern", "etc/gmt+5": "Etc/GMT+5", "cet": "CET", "america/port-au-prince": "America/Port-au-Prince",
	} {
		if loc, err := LoadZone(name); err != nil || loc.String() != want {
			t.Errorf("LoadZone(%q) = %v, %v, want %s", name, loc, err, want)
		}
	}
	for _, name := range []string{"Local", "local", "localtime", "posixrules", "Europe", "Mars/Olympus", "./UTC", "+02:00"} {
		if loc, err := LoadZone(name); err == nil {
			t.Errorf("LoadZone(%q) = %v, want an error", name, loc)
		}
	}
}

func TestTheEndsOfTime(t *testing.T) {
	s := mustNew(t, "America/New_York", "@daily")
	expectDueTimes(t, s, "0001-01-01T00:00:00Z", time.DateOnly, "1970-01-01")
	expectDueTimes(t, s, "2040-12-30T12:00:00Z", time.DateOnly, "2040-12-31, 2041-01-01")
	expectDueTimes(t, s, "2099-12-30T12:00:00Z", time.DateOnly, "2099-12-31, never")
}

// This test can fail only under the race detector.
func TestGoroutinesMayShare(t *testing.T) {
	s := mustNew(t, "Europe/Berlin", "0 0 L * *")
	var wg sync.WaitGroup
	for i := range 4 {
		wg.Go(func() { s.Next(time.Unix(int64(i)*1e8, 0)) })
	}
	wg.Wait()
}

func TestSchedulesAreSmall(t *testing.T) {
	heap := func() int {
		var m runtime.MemStats
		runtime.GC()
		runtime.ReadMemStats(&m)
		return int(m.HeapAlloc)
	}
	held := make([]*Schedule, 1000)
	before := heap()
	for i := range held {
		held[i] = mustNew(t, "America/New_York", "*/5 3 * * *")
	}
	each := (heap() - before) / len(held)
	t.Logf("%d bytes each", each)
	if each > 3000 {
		t.Errorf("a schedule takes %d bytes", each)
	}
	runtime.KeepAlive(held)
}

func TestMayEnd(t *testing.T) {
	for expr, want := range map[string]bool{
		"@AT 2030-01-01T00:00": true, "0 0 1 1 * 2030": true, "0 0 0 1 1 * 2030-2035": true,
		"@every 1s": false, "0 0 * * 1": false, "* * * * * * *": false, "": false,
	} {
		if got := MayEnd(expr); got != want {
			t.Errorf("MayEnd(%q) = %t", expr, got)
		}
	}
}
