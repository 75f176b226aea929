package nodeagent

import (
	"context"
	"math"
	"sync/atomic"
	"time"

	"github.com/jonboulle/clockwork"

	"muster/internal/base/diskroom"
	"muster/internal/base/loop"
)

// A disk is under pressure when less than a fiftieth of it is free, and also less than this.
const (
	minFreeBytes  = 256 << 20
	minFreeInodes = 1000
)

// diskInterval is how often the disk is looked at. Nothing depends on being in time, since the room of the agent and etcd is allocated.
const diskInterval = time.Second

// diskSize returns the MiB of the file system that a directory is on.
func diskSize(dir string) uint32 {
	space, _ := diskroom.SpaceAt(dir) // if this fails the size is zero, and the node takes no job that reserves disk
	return uint32(min(space.Bytes>>20, math.MaxUint32))
}

// shortage is how much more must be free for a disk to be out of pressure. The zero value is none.
type shortage struct{ bytes, inodes int64 }

// shortageOf judges a disk. One that was under pressure must free half as much again, so that a node at the edge does not flap.
func shortageOf(space diskroom.Space, wasUnderPressure bool) shortage {
	lacking := func(free, total, minFree int64) int64 {
		threshold := min(minFree, total/50)
		if wasUnderPressure {
			threshold += threshold / 2
		}
		return max(0, threshold-free)
	}
	return shortage{
		bytes:  lacking(space.FreeBytes, space.Bytes, minFreeBytes),
		inodes: lacking(space.FreeInodes, space.Inodes, minFreeInodes),
	}
}

func (s shortage) any() bool { return s != shortage{} }

// String says what the disk is short of, or is empty.
func (s shortage) String() string {
	switch {
	case s.bytes > 0:
		return "the disk of its data directory is nearly full"
	case s.inodes > 0:
		return "the disk of its data directory is nearly out of inodes"
	}
	return ""
}

// diskMonitor watches the disk of the data directory, so that heartbeats need not touch it.
type diskMonitor struct {
	dir       string
	clock     clockwork.Clock
	onChange  func()        // is called when what the disk is short of has changed
	pressured chan struct{} // receives at each look that finds a shortage
	last      atomic.Pointer[shortage]
}

func newDiskMonitor(dir string, clock clockwork.Clock, onChange func()) *diskMonitor {
	m := &diskMonitor{dir: dir, clock: clock, onChange: onChange, pressured: make(chan struct{}, 1)}
	m.last.Store(&shortage{})
	m.look()
	return m
}

func (m *diskMonitor) run(ctx context.Context) {
	for sleep(ctx, m.clock, loop.UntilNextTick(diskInterval)) {
		m.look()
	}
}

// shortage returns what the last look found.
func (m *diskMonitor) shortage() shortage { return *m.last.Load() }

// look asks the file system, which may keep it waiting.
func (m *diskMonitor) look() shortage {
	space, _ := diskroom.SpaceAt(m.dir) // a disk that cannot be asked has no size, and so no shortage
	now := shortageOf(space, m.shortage().any())
	before := m.last.Swap(&now)
	if now.String() != before.String() {
		m.onChange()
	}
	if now.any() {
		loop.Notify(m.pressured)
	}
	return now
}
