package pb

import "time"

const (
	// UsageReports names the feature of a node that reports what it and its tasks use.
	UsageReports = "usage"
	// UsageInterval is how often it measures that.
	UsageInterval = 10 * time.Second
	// UsageMinutes is how far back the history of use goes.
	UsageMinutes = 60
)

// UsageMinute returns the number of the minute that a time is in.
func UsageMinute(t time.Time) uint32 { return uint32(t.Unix() / 60) }
