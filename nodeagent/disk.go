package nodeagent

import (
	"context"
	"math"
	"slices"
	"sync/atomic"
	"time"

	"github.com/jonboulle/clockwork"

	"muster/internal/base/diskroom"
	"muster/internal/base/loop"
	"muster/nodeagent/internal/diskuse"
	"muster/nodeagent/internal/driver"
	"muster/pb"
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

// describe says what the disk of that name is short of, or is empty.
func (s shortage) describe(disk string) string {
	switch {
	case s.bytes > 0:
		return disk + " is nearly full"
	case s.inodes > 0:
		return disk + " is nearly out of inodes"
	}
	return ""
}

// disk is a file system that tasks write to: that of the data directory, or one on which a driver keeps its layers.
type disk struct {
	dataDir string
	keeper  driver.LayerKeeper // nil for the disk of the data directory
}

func (d disk) holdsDataDir() bool { return d.keeper == nil }

func (d disk) name() string {
	if d.holdsDataDir() {
		return "the disk of its data directory"
	}
	return d.keeper.LayerDiskName()
}

// dir returns a directory on the disk. It returns "" while a driver has no disk apart from that of the data directory.
func (d disk) dir(ctx context.Context) string {
	if d.holdsDataDir() {
		return d.dataDir
	}
	if dir := d.keeper.LayerDir(ctx); !diskuse.SameDisk(dir, d.dataDir) {
		return dir
	}
	return ""
}

// keepers returns those of the drivers that keep their layers on the disk.
func (d disk) keepers(ctx context.Context, drivers *driver.Set) []driver.LayerKeeper {
	dir := d.dir(ctx)
	return slices.DeleteFunc(drivers.LayerKeepers(), func(k driver.LayerKeeper) bool { return !diskuse.SameDisk(k.LayerDir(ctx), dir) })
}

// diskMonitor watches a disk, so that heartbeats need not touch it.
type diskMonitor struct {
	disk
	clock     clockwork.Clock
	onChange  func()        // is called when what the disk is short of has changed
	drivers   *driver.Set   // if it is set, those that use the disk are told when it is full
	pressured chan struct{} // receives at each look that finds a shortage
	last      atomic.Pointer[shortage]
}

func newDiskMonitor(d disk, clock clockwork.Clock, onChange func()) *diskMonitor {
	m := &diskMonitor{disk: d, clock: clock, onChange: onChange, pressured: make(chan struct{}, 1)}
	m.last.Store(&shortage{})
	return m
}

// newDiskMonitors returns a monitor for each disk. That of the data directory is
// first, and has had its first look. The others have not, since that waits for a driver.
func (a *agent) newDiskMonitors(ctx context.Context) []*diskMonitor {
	onChange := func() { loop.Notify(a.heartbeatNow) }
	own := newDiskMonitor(disk{dataDir: a.DataDir}, a.Clock, onChange)
	own.look(ctx)

	monitors := []*diskMonitor{own}
	for _, keeper := range a.drivers.LayerKeepers() {
		monitors = append(monitors, newDiskMonitor(disk{dataDir: a.DataDir, keeper: keeper}, a.Clock, onChange))
	}
	for _, m := range monitors {
		m.drivers = a.drivers
	}
	return monitors
}

// diskPressure says what is wrong with the node's disks, or is empty. It does not touch them.
func (a *agent) diskPressure() string {
	if a.updates.isStalled(a.Info.Timeout.AsDuration() / 2) {
		return pb.DiskStalled
	}
	for _, m := range a.disks {
		if short := m.shortage(); short.any() {
			return short.describe(m.name())
		}
	}
	return ""
}

func (m *diskMonitor) run(ctx context.Context) {
	m.look(ctx)
	for sleep(ctx, m.clock, loop.UntilNextTick(diskInterval)) {
		m.look(ctx)
	}
}

// shortage returns what the last look found.
func (m *diskMonitor) shortage() shortage { return *m.last.Load() }

// look asks the file system, which may keep it waiting.
func (m *diskMonitor) look(ctx context.Context) shortage {
	space, _ := diskroom.SpaceAt(m.dir(ctx)) // a disk that cannot be asked has no size, and so no shortage
	now := shortageOf(space, m.shortage().any())
	before := m.last.Swap(&now)
	if now.describe(m.name()) != before.describe(m.name()) {
		m.onChange()
	}
	if now.any() {
		loop.Notify(m.pressured)
	}
	if now.any() && space.IsFull() && m.drivers != nil {
		for _, keeper := range m.keepers(ctx, m.drivers) {
			keeper.NoteLayerDiskFull()
		}
	}
	return now
}
