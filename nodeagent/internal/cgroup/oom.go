package cgroup

import (
	"context"
	"time"
)

// OOM says whether the kernel has killed a process of a group for lack of memory, and who lacked it.
type OOM int

const (
	// NoOOM means that no process was killed.
	NoOOM OOM = iota
	// OOMAtLimit means that the group had reached its own limit.
	OOMAtLimit
	// OOMOnHost means that the host, or a group above this one, had run short.
	OOMOnHost
)

const (
	// killTimeout is how long after an alarm the kernel may take to kill its victim.
	killTimeout = 2 * time.Second
	// limitSlack is how far below its limit a group may stay although an allocation has failed there.
	limitSlack = 1 << 20
)

// OOMWatch follows the OOM killer's work in one group.
//
// Version 2 counts the times that a group has hit its own limit, and can kill the whole group
// with its first victim. Version 1 does neither, but raises an alarm in the group that is short
// and in all below it. So a group has hit its own limit if it has had more alarms than its parent.
type OOMWatch struct {
	group Group

	// The rest is set in version 1 only.
	own, parent  *alarm
	parentBefore uint64 // the parent's alarms before the watch began
	killsBefore  uint64 // the group's victims before the watch began
}

// WatchOOM begins to watch a group that has had no process yet. The watch must be closed.
func (r *Root) WatchOOM(g Group) *OOMWatch {
	w := &OOMWatch{group: g}
	if g == "" || g.isV2() {
		return w
	}

	// A kernel without alarms leaves OOM to judge by the group's peak.
	parent := r.sharedAlarm(g.parent())
	if parent == nil {
		return w
	}
	w.parent = parent
	w.parentBefore = parent.count()
	w.own, _ = newAlarm(g)
	return w
}

// ResumeOOMWatch is WatchOOM for a group whose task has been running unwatched.
func (r *Root) ResumeOOMWatch(g Group) *OOMWatch {
	w := r.WatchOOM(g)
	if w.own != nil {
		w.killsBefore = g.oomKills()
	}
	return w
}

// Wait reports true when the kernel has killed a process and has left the rest of the group running.
// It reports false when ctx ends, or at once if there is nothing to wait for.
func (w *OOMWatch) Wait(ctx context.Context) bool {
	if w.own == nil {
		return false
	}
	defer context.AfterFunc(ctx, w.own.interrupt)()

	for w.own.wait() {
		// The alarm comes before the kill, whose victim may be in another group.
		for delay := time.Millisecond; delay < killTimeout; delay *= 2 {
			select {
			case <-ctx.Done():
				return false
			case <-time.After(delay):
			}
			if w.group.oomKills() > w.killsBefore {
				return true
			}
		}
	}
	return false
}

// OOM returns what has happened in the group's whole life, which may have begun before the watch.
func (w *OOMWatch) OOM() OOM {
	switch {
	case w.group == "" || w.group.oomKills() == 0:
		return NoOOM
	case w.hitOwnLimit():
		return OOMAtLimit
	default:
		return OOMOnHost
	}
}

func (w *OOMWatch) hitOwnLimit() bool {
	g := w.group
	if g.isV2() {
		return g.counter("memory.events", "oom") > 0
	}
	if w.own != nil && w.killsBefore == 0 {
		return w.own.count() > w.parent.count()-w.parentBefore
	}

	// No alarm was set at the time. The peak is the next best witness, though cached files count towards it.
	peak, _ := g.number("memory.max_usage_in_bytes")
	peakWithSwap, _ := g.number("memory.memsw.max_usage_in_bytes")
	limit, _ := g.number("memory.limit_in_bytes")
	return max(peak, peakWithSwap)+limitSlack >= limit
}

// Close releases the watch.
func (w *OOMWatch) Close() {
	if w.own != nil {
		w.own.close()
	}
}

// oomKills returns how many of the group's processes the kernel has killed for lack of memory.
func (g Group) oomKills() uint64 {
	if g.isV2() {
		return g.counter("memory.events", "oom_kill")
	}
	return g.counter("memory.oom_control", "oom_kill")
}
