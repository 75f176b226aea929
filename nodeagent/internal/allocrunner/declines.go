package allocrunner

import (
	"maps"
	"sync"
	"time"
)

const (
	// quickDeclines is how many of a slot's allocs in a row are declined at once. After that an alloc that has yet
	// to start waits for its turn, for a time that doubles up to maxDeclineDelay, and one that has started stays.
	quickDeclines   = 5
	maxDeclineDelay = 30 * time.Second
	// forgetDeclinesAfter is the time without one that ends a row of declines.
	forgetDeclinesAfter = 2 * time.Minute
)

// declineHistory keeps a slot from being declined in a tight loop, as on a node with no free port. The zero value is empty.
type declineHistory struct {
	mu       sync.Mutex // guards the fields below
	slots    map[slotKey]declineRow
	prunedAt time.Time
}

type slotKey struct {
	jobID, run, group string
	index             uint32
}

type declineRow struct {
	count int
	last  time.Time
}

func slotOf(a *Alloc) slotKey {
	return slotKey{jobID: a.Placed.JobId, run: a.Placed.Run, group: a.Placed.Group, index: a.Placed.Index}
}

func (r declineRow) lapsed(now time.Time) bool { return now.Sub(r.last) >= forgetDeclinesAfter }

func (h *declineHistory) row(a *Alloc, now time.Time) declineRow {
	h.mu.Lock()
	defer h.mu.Unlock()
	if row := h.slots[slotOf(a)]; !row.lapsed(now) {
		return row
	}
	return declineRow{}
}

func (h *declineHistory) add(a *Alloc, now time.Time) {
	row := declineRow{count: h.row(a, now).count + 1, last: now}

	h.mu.Lock()
	defer h.mu.Unlock()
	if h.slots == nil {
		h.slots = map[slotKey]declineRow{}
	}
	h.slots[slotOf(a)] = row
	if now.Sub(h.prunedAt) >= forgetDeclinesAfter {
		h.prunedAt = now
		maps.DeleteFunc(h.slots, func(_ slotKey, r declineRow) bool { return r.lapsed(now) })
	}
}

func (h *declineHistory) tooMany(a *Alloc, now time.Time) bool {
	return h.row(a, now).count >= quickDeclines
}

// nextAllowed returns when an alloc that has yet to start may be declined.
func (h *declineHistory) nextAllowed(a *Alloc, now time.Time) time.Time {
	row := h.row(a, now)
	if row.count < quickDeclines {
		return now
	}
	const maxDoublings = 10
	return row.last.Add(min(time.Second<<min(row.count-quickDeclines, maxDoublings), maxDeclineDelay))
}
