package keeper

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/proto"

	"muster/internal/base/loop"
	"muster/internal/base/recordfile"
	"muster/nodeagent/internal/cgroup"
	"muster/nodeagent/internal/driver"
	"muster/pb"
)

// process is one attempt at a task. One goroutine takes it from start to end,
// and others see it only through record and the channels.
type process struct {
	keeper *keeper
	key    driver.Key
	record atomic.Pointer[pb.Process] // replaced, never changed
	stop   chan stopRequest

	started chan struct{} // closed when the record has a pid or an exit
	ended   chan struct{} // closed when the whole tree is gone and the exit is on disk

	tree    tree
	pidfd   *os.File
	outputs []*output
}

type stopRequest struct {
	signal  syscall.Signal
	timeout time.Duration
	cutOff  bool
}

// supervise takes on a process. begin gets hold of it, or returns how it ended.
// The caller holds k.mu.
func (k *keeper) supervise(record *pb.Process, begin func(*process) *pb.Exit) *process {
	p := &process{
		keeper: k, key: driver.KeyOf(record.Ref),
		stop: make(chan stopRequest, 1), started: make(chan struct{}), ended: make(chan struct{}),
	}
	p.record.Store(record)
	p.tree = tree{scanner: &k.scanner, group: cgroup.Group(record.Cgroup), tag: fmt.Sprintf("%s.%d", p.key, record.Attempt)}
	k.tasks[p.key] = p
	if record.Exit != nil {
		close(p.started)
		close(p.ended)
		return p
	}
	k.running++
	go func() {
		var exit *pb.Exit
		if k.rush.Do(func() { exit = begin(p) }); exit != nil {
			p.finish(exit)
			close(p.started)
		} else {
			close(p.started)
			cutOff := p.wait()
			k.rush.Yield()
			k.unrecorded.RLock()
			p.finish(p.reap(cutOff))
			k.unrecorded.RUnlock()
		}
		close(p.ended)
		k.mu.Lock()
		k.running--
		idle := k.running == 0
		k.mu.Unlock()
		if idle {
			loop.Poke(k.changed)
		}
	}()
	return p
}

func (p *process) hasEnded() bool {
	select {
	case <-p.ended:
		return true
	default:
		return false
	}
}

func (p *process) requestStop(signal syscall.Signal, timeout time.Duration) {
	select {
	case p.stop <- stopRequest{signal: signal, timeout: timeout}:
	default: // the first request stands
	}
}

// save writes the record with a change, and then shows it to others. It shows
// it even if the disk fails, since hiding what has happened would be worse.
func (p *process) save(change func(*pb.Process)) {
	record := proto.CloneOf(p.record.Load())
	change(record)
	if err := p.keeper.records.Write(recordfile.Put(p.key.String(), record)); err != nil {
		p.keeper.log.Error("cannot record a task", "task", p.key, "error", err)
	}
	p.record.Store(record)
}

func (p *process) hold(main stat, pidfd int) {
	_ = unix.SetNonblock(pidfd, true) // lets Go's poller wait, in place of a thread for each task
	p.pidfd, p.tree.session = os.NewFile(uintptr(pidfd), "pidfd"), main.pid
	if p.record.Load().Pid == 0 {
		p.save(func(r *pb.Process) { r.Pid, r.StartTicks = uint32(main.pid), main.startTicks })
	}
}

// adopt takes over a process from an earlier keeper.
func (p *process) adopt() *pb.Exit {
	record := p.record.Load()
	if record.BootId != p.keeper.bootID {
		return driver.Unseen()
	}
	if err := p.openOutputs(); err != nil {
		p.keeper.log.Error("cannot read a task's output", "task", p.key, "error", err)
	}
	main := stat{pid: int(record.Pid), startTicks: record.StartTicks}
	if main.pid == 0 { // that keeper died between starting it and writing that down
		main = p.tree.oldestLeader()
	}
	pidfd, err := unix.PidfdOpen(main.pid, 0)
	if err != nil {
		return driver.Unseen()
	}
	// Checked after the pidfd is open, so the pid cannot change hands in between.
	if now, ok := readStat(main.pid); !ok || now.startTicks != main.startTicks {
		unix.Close(pidfd)
		return driver.Unseen()
	}
	p.hold(main, pidfd)
	return nil
}

// wait returns when the main process has ended, and stops it if asked to.
func (p *process) wait() (cutOff bool) {
	exited := make(chan struct{})
	go func() {
		defer close(exited)
		awaitReadable(p.pidfd)
	}()
	req, stopped := p.awaitStop(exited)
	if stopped {
		p.tree.remember()
		// The kernel spares the first process of a namespace a signal that it has no plan for.
		if p.record.Load().Init && !slices.ContainsFunc(p.tree.pids(), func(pid int) bool { return pid != p.tree.session || heeds(pid, req.signal) }) {
			req.signal = unix.SIGKILL
		}
		_ = unix.Kill(-p.tree.session, req.signal)
		grace := time.NewTimer(req.timeout)
		defer grace.Stop()
		select {
		case <-exited:
			// A wrapper script may end at once while its child is still winding down.
			p.tree.awaitGroup(grace.C)
		case <-grace.C:
			p.tree.kill()
			<-exited
		}
	}
	return req.cutOff
}

func (p *process) reap(cutOff bool) *pb.Exit {
	defer p.pidfd.Close()
	exit := driver.Unseen()
	var status unix.WaitStatus
	switch pid, err := unix.Wait4(p.tree.session, &status, unix.WNOHANG, nil); {
	case err != nil || pid == 0: // adopted, so not our child
	case status.Signaled():
		exit.How = &pb.Exit_Signal{Signal: uint32(status.Signal())}
	default:
		exit.How = &pb.Exit_Code{Code: int32(status.ExitStatus())}
	}
	exit.CutOff = cutOff
	return exit
}

// awaitStop returns when the process is to be stopped, or false if it has exited first.
func (p *process) awaitStop(exited <-chan struct{}) (stopRequest, bool) {
	tether := p.record.Load().Tether
	for {
		var runOut <-chan time.Time
		if tether != nil {
			left := tether.Limit.AsDuration() - LeaseAge(p.keeper.dataDir)
			if left <= 0 {
				return stopRequest{syscall.Signal(tether.Signal), tether.Timeout.AsDuration(), true}, true
			}
			runOut = time.After(min(left, time.Second)) // a timer stands still while the machine is suspended
		}
		select {
		case <-exited:
			return stopRequest{}, false
		case req := <-p.stop:
			return req, true
		case <-runOut:
		}
	}
}

func awaitReadable(f *os.File) {
	raw, err := f.SyscallConn()
	if err != nil {
		return
	}
	_ = raw.Read(func(fd uintptr) bool {
		for {
			n, err := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, 0)
			if !errors.Is(err, unix.EINTR) {
				return n > 0
			}
		}
	})
}

// finish kills what the main process has left, and records the exit.
func (p *process) finish(exit *pb.Exit) {
	// Only an empty group can be removed, so most tasks need no other look.
	_, exited := exit.How.(*pb.Exit_Code)
	if group := p.tree.group; group == "" {
		p.tree.kill()
	} else if !exited || exit.GetCode() != 0 || group.Remove() != nil {
		p.tree.kill()
		exit.OutOfMemory = group.OutOfMemory()
		p.removeGroup()
	}
	for _, o := range p.outputs {
		o.close()
	}
	exit.Time = pb.Time(time.Now())
	p.save(func(r *pb.Process) { r.Exit = exit })
	p.releaseFifos()
}

// removeGroup allows for the kernel's taking a moment to let go of the last process.
func (p *process) removeGroup() {
	for pause := time.Millisecond; ; pause *= 2 {
		if err := p.tree.group.Remove(); err == nil {
			return
		} else if pause > time.Second {
			p.keeper.log.Error("cannot remove a task's cgroup", "task", p.key, "error", err)
			return
		}
		time.Sleep(pause)
	}
}
