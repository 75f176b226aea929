package allocrunner

import (
	"time"

	"muster/pb"
)

// This file tells a crash loop from a task that has got over its crashes.

const (
	// streakGap is how long a task must have been up for its next crash to count as a first one.
	streakGap = 10 * time.Minute
	// A task has got over its crashes when it has been up twice as long as before the last, and for minSettleTime.
	minSettleTime = 10 * time.Second
)

// crashStreak is a task's crashes that have had no long run in between. A new agent has only the count from the status.
type crashStreak struct {
	count      uint32
	lastUptime time.Duration
}

// countCrash is called when an attempt has failed, before the status says so.
func (t *taskRunner) countCrash(now time.Time) {
	var uptime time.Duration
	if t.status.State == pb.TaskStatus_running {
		uptime = now.Sub(pb.AsTime(t.status.Since))
	}
	count := max(t.crashes.count, t.status.Crashes) + 1
	if uptime > streakGap {
		count, uptime = 1, 0
	}
	t.crashes = crashStreak{count: count, lastUptime: uptime}
	t.status.Crashes = count
}

// settle takes the crashes out of the status of a running task that has got over them.
func (t *taskRunner) settle(now time.Time) {
	if t.status.Crashes == 0 {
		return
	}
	settleTime := min(max(2*t.crashes.lastUptime, minSettleTime), streakGap)
	if t.group.loop.dueOrWake(pb.AsTime(t.status.Since).Add(settleTime), now) {
		t.status.Crashes = 0
	}
}
