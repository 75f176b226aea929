package keeper

import (
	"context"
	"os"
	"sync/atomic"

	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/proto"

	"muster/internal/base/loop"
	"muster/internal/base/recordfile"
	"muster/nodeagent/internal/cgroup"
	"muster/nodeagent/internal/driver"
	"muster/pb"
)

// process is one attempt at a task. One goroutine, run, takes it from its start
// to its end. Others follow it through record and the channels.
type process struct {
	keeper  *keeper
	key     driver.Key
	record  atomic.Pointer[pb.Process] // replaced as a whole, and never changed in place
	stop    chan stopRequest
	cgroups cgroup.Groups

	started chan struct{} // closed when the record has a pid or an exit
	ended   chan struct{} // closed when the whole tree is gone and the exit is on disk

	// Only run writes the fields below.
	tree    tree
	pidfd   *os.File // refers to the main process; set before started is closed
	outputs []*output
	oom     *cgroup.OOMWatch // nil until the attempt has a cgroup to watch
}

// acquireFunc gets hold of an attempt's main process, by starting or adopting it.
// It returns nil if it has, and otherwise how the attempt ended.
type acquireFunc func(*process) *pb.Exit

// superviseLocked makes record the latest attempt of its task. Unless the
// attempt has ended already, it starts its goroutine. The caller holds k.mu.
func (k *keeper) superviseLocked(record *pb.Process, acquire acquireFunc) *process {
	key := driver.KeyOf(record.Ref)
	p := &process{
		keeper:  k,
		key:     key,
		stop:    make(chan stopRequest, 1),
		cgroups: cgroup.GroupsOf(record),
		started: make(chan struct{}),
		ended:   make(chan struct{}),
		tree: tree{
			scanner: k.scanner,
			group:   cgroup.Group(record.Cgroup),
			tag:     tagOf(record),
		},
	}
	p.record.Store(record)
	k.tasks[key] = p

	if record.Exit != nil {
		close(p.started)
		close(p.ended)
		return p
	}
	k.running++
	k.cgroups.Add(p.cgroups, record.Limits)
	go func() {
		p.run(acquire)
		k.attemptEnded()
	}()
	return p
}

func (k *keeper) attemptEnded() {
	k.mu.Lock()
	k.running--
	idle := k.running == 0
	k.mu.Unlock()
	if idle {
		loop.Notify(k.maybeIdle)
	}
}

// run is the life of an attempt. It returns when the exit is recorded.
func (p *process) run(acquire acquireFunc) {
	defer close(p.ended)
	k := p.keeper

	var exit *pb.Exit
	k.starts.RunUrgent(func() { exit = acquire(p) })
	if exit != nil {
		p.finish(exit)
		close(p.started)
		return
	}

	stopAnnouncing := p.announceStart()
	stopWatchingOOM := p.killOnOOM()
	cutOff := p.wait()
	stopWatchingOOM()
	if announced := stopAnnouncing(); !announced {
		defer close(p.started)
	}

	k.unrecorded.RLock()
	defer k.unrecorded.RUnlock()
	exit = p.reap()
	exit.CutOff = cutOff
	p.finish(exit)
}

// announceStart records the main process and closes p.started, once the other starts that are due have had
// their turn. If the process ends first, its exit can be recorded with it: stop reports whether it came too late for that.
func (p *process) announceStart() (stop func() (announced bool)) {
	ctx, cancel := context.WithCancel(context.Background())
	announced := make(chan bool, 1)
	go func() {
		select {
		case <-p.keeper.starts.Turn():
			p.recordPid()
			close(p.started)
			announced <- true
		case <-ctx.Done():
			announced <- false
		}
	}()
	return func() bool {
		cancel()
		return <-announced
	}
}

// setMain makes pid the attempt's main process. It takes over pidfd.
func (p *process) setMain(pid, pidfd int) {
	// Go's poller can wait on a non-blocking descriptor, which saves a thread for each task.
	_ = unix.SetNonblock(pidfd, true)
	p.pidfd = os.NewFile(uintptr(pidfd), "pidfd")
	p.tree.mainPid = pid
}

// recordPid adds the main process to the record, if that lacks it.
func (p *process) recordPid() {
	if p.record.Load().Pid != 0 {
		return
	}
	stat, _ := readStat(p.tree.mainPid) // A child stays in /proc until it is reaped.
	p.updateRecord(func(r *pb.Process) {
		r.Pid = uint32(p.tree.mainPid)
		r.StartTicks = stat.startTicks
	})
}

// updateRecord changes a copy of the record, and saves that.
func (p *process) updateRecord(change func(*pb.Process)) {
	record := proto.CloneOf(p.record.Load())
	change(record)
	p.saveRecord(record)
}

// saveRecord writes a record to disk and then publishes it. It publishes it
// even if the disk fails, since hiding what has happened would be worse.
func (p *process) saveRecord(record *pb.Process) {
	if err := p.keeper.records.Write(recordfile.Put(p.key.String(), record)); err != nil {
		p.keeper.log.Error("cannot record a task", "task", p.key, "error", err)
	}
	p.record.Store(record)
}

// recordAfter waits until stage, which is p.started or p.ended, is closed, and returns the record.
func (p *process) recordAfter(ctx context.Context, stage <-chan struct{}) (*pb.Process, error) {
	select {
	case <-stage:
		return p.record.Load(), nil
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

func (p *process) hasEnded() bool {
	select {
	case <-p.ended:
		return true
	default:
		return false
	}
}
