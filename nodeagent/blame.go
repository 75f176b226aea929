package nodeagent

import (
	"cmp"
	"slices"
	"time"

	"muster/internal/base/diskroom"
	"muster/nodeagent/internal/diskuse"
)

// This file decides which alloc, if any, is to blame for a disk under pressure.

const (
	// An alloc that is over its reservation by less than this is not why a disk is full.
	minExcessBytes  = 1 << 20
	minExcessInodes = 100

	// evictionMemory is how long an eviction that was in vain spares the other allocs.
	evictionMemory = time.Hour
)

// diskSample is a disk and its allocs, as they were measured at one time.
type diskSample struct {
	time  time.Time
	space diskroom.Space
	short shortage
	users []*diskUser
}

// pastEviction is an alloc that was evicted, with the sample that led to that.
type pastEviction struct {
	victim *diskUser
	before diskSample
}

// culprit returns the alloc to evict, and what that is to free. It returns nil if the shortage is not the allocs'
// doing: if all that they have beyond their reservations could do little about it, or if last, which may be nil, was in vain.
func (s diskSample) culprit(last *pastEviction) (*diskUser, shortage) {
	// A disk may be short of both, and for different reasons.
	for _, part := range []shortage{{bytes: s.short.bytes}, {inodes: s.short.inodes}} {
		if !part.any() || totalExcess(s.users, part) < part.amount()/2 || last.wasInVain(s, part) {
			continue
		}
		if worst := mostInExcess(s.users, part); worst != nil {
			return worst, part
		}
	}
	return nil, shortage{}
}

// wasInVain reports whether the room that the eviction was to free has gone to something that no alloc is
// charged for, such as a volume or a program of the host's. That would take the room of every other alloc in turn.
func (e *pastEviction) wasInVain(now diskSample, short shortage) bool {
	if e == nil || now.time.Sub(e.before.time) > evictionMemory {
		return false
	}
	lost := now.uncharged(short) - e.before.uncharged(short)
	return lost > short.partOf(e.victim.usage)/2 && now.growthSince(e.before, short) < short.amount()/2
}

// uncharged returns how much of the disk is used by other things than the allocs, in the unit of short.amount.
func (s diskSample) uncharged(short shortage) int64 {
	used := short.partOf(diskuse.Usage{Bytes: s.space.Bytes - s.space.UnusedBytes, Inodes: s.space.Inodes - s.space.FreeInodes})
	for _, u := range s.users {
		used -= short.partOf(u.usage)
	}
	return used
}

// growthSince returns how much the allocs have added since an earlier sample, in the unit of short.amount.
func (s diskSample) growthSince(earlier diskSample, short shortage) (growth int64) {
	had := map[string]diskuse.Usage{}
	for _, u := range earlier.users {
		had[u.id] = u.usage
	}
	for _, u := range s.users {
		growth += max(0, short.partOf(u.usage)-short.partOf(had[u.id]))
	}
	return growth
}

// mostInExcess returns the alloc that is furthest over its reservation in what is short, or nil if none is over by much.
func mostInExcess(users []*diskUser, short shortage) *diskUser {
	if len(users) == 0 {
		return nil
	}
	worst := slices.MaxFunc(users, func(a, b *diskUser) int { return cmp.Compare(a.excess(short), b.excess(short)) })
	if worst.excess(short) < short.partOf(diskuse.Usage{Bytes: minExcessBytes, Inodes: minExcessInodes}) {
		return nil
	}
	return worst
}

func totalExcess(users []*diskUser, short shortage) (total int64) {
	for _, u := range users {
		total += max(0, u.excess(short))
	}
	return total
}
