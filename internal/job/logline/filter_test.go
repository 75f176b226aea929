package logline

import (
	"testing"
	"time"
)

func TestOnlyAllocsThatLivedInTheWindowAreRead(t *testing.T) {
	hour := func(n int) time.Time { return time.Date(2027, 1, 1, n, 0, 0, 0, time.UTC) }
	filter := Filter{Since: hour(10), Until: hour(12)}
	for name, c := range map[string]struct {
		placed, ended time.Time
		want          bool
	}{
		"before":               {hour(1), hour(9), false},
		"into it":              {hour(1), hour(10), true},
		"still running":        {hour(1), time.Time{}, true},
		"by a clock that lags": {hour(12).Add(time.Second), hour(13), true},
		"after":                {hour(13), time.Time{}, false},
	} {
		if got := filter.Overlaps(c.placed, c.ended); got != c.want {
			t.Errorf("%s: %t", name, got)
		}
	}
}
