package keeper

import (
	"cmp"
	"errors"
	"fmt"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/proto"

	"muster/internal/base/heap"
	"muster/internal/base/recordfile"
	"muster/internal/base/textfmt"
	"muster/nodeagent/internal/baseline"
	"muster/nodeagent/internal/driver"
	"muster/nodeagent/internal/sandbox"
	"muster/pb"
)

// maxStartError bounds the text of a start error, which ends up in the store.
const maxStartError = 300

// newRecordLocked returns the record of an attempt that is about to start. The caller holds k.mu.
func (k *keeper) newRecordLocked(req *pb.StartRequest) *pb.Process {
	record := &pb.Process{
		Ref:     req.Ref,
		Attempt: req.Attempt,
		BootId:  k.bootID,
		Started: pb.Time(time.Now()),
		LogDir:  req.LogDir,
		Logs:    req.Logs,
		Tether:  req.Tether,
		Init:    req.Sandbox != nil && sandbox.Cloneflags(req.Sandbox)&unix.CLONE_NEWPID != 0,
	}
	if req.Guard != 0 {
		// The process is a container's, so its engine sees to its cgroup and its output.
		stat, _ := readStat(int(req.Guard))
		record.Pid = req.Guard
		record.StartTicks = stat.startTicks
		record.Logs = &pb.Logs{Disabled: true}
		return record
	}
	k.cgroups.Groups(driver.KeyOf(req.Ref).String()).Record(record)
	record.Limits = &pb.Limits{Memory: req.Memory, ReservedMemory: req.ReservedMemory, Cpu: req.Cpu}
	return record
}

// start starts the attempt's main process. It returns nil if it has, and otherwise why not.
//
// It writes the record before the fork, so that a keeper which dies in the middle leaves
// its successor something to look for. That removes any groups and FIFOs that have no record.
func (p *process) start(req *pb.StartRequest) *pb.Exit {
	k := p.keeper
	if containerPID := req.Guard; containerPID != 0 { // It runs already, and the keeper only enforces its lease.
		p.saveRecord(p.record.Load())
		return p.adopt()
	}

	k.recordSlots <- struct{}{}
	record := proto.CloneOf(p.record.Load())
	record.Fifos = k.takeFIFOs()
	p.record.Store(record)
	written := make(chan error, 1)
	go func() { written <- k.records.Write(recordfile.Put(p.key.String(), record)) }()
	mayFork := sync.OnceValue(func() error {
		if err := <-written; err != nil {
			return err
		}
		return k.checkLease(req.Tether)
	})

	if len(k.forkSlots) == cap(k.forkSlots) {
		heap.ExpectBurst()
	}
	k.forkSlots <- struct{}{}
	<-k.recordSlots
	releaseSlot := sync.OnceFunc(func() { <-k.forkSlots })
	defer releaseSlot()

	spawnErr := p.spawn(req, mayFork, releaseSlot)
	err := cmp.Or(mayFork(), spawnErr) // The exit must not be written before the start.
	switch {
	case errors.Is(err, errLeaseExpired):
		return &pb.Exit{CutOff: true}
	case err != nil:
		return startFailure(err)
	default:
		return nil
	}
}

var errLeaseExpired = errors.New("the task's disconnect lease has run out")

// checkLease is for an agent that was frozen. It may send its request long after it
// checked the lease, when a replacement already runs.
func (k *keeper) checkLease(tether *pb.Tether) error {
	if tether != nil && k.lease.age() >= tether.Limit.AsDuration() {
		return errLeaseExpired
	}
	return nil
}

func startFailure(err error) *pb.Exit {
	return &pb.Exit{How: &pb.Exit_StartError{StartError: textfmt.Truncate(err.Error(), maxStartError)}}
}

// spawn forks the main process. It does all that it can before it waits for mayFork,
// and calls releaseSlot before it waits for a sandbox.
func (p *process) spawn(req *pb.StartRequest, mayFork func() error, releaseSlot func()) error {
	if err := p.keeper.cgroups.Create(p.cgroups, p.record.Load().Limits); err != nil {
		return err
	}
	p.oom = p.keeper.cgroups.WatchOOM(p.tree.group)
	if err := p.makeFIFOs(); err != nil {
		return err
	}
	stdio, err := p.openStdio()
	if err != nil {
		return err
	}
	defer closeAll(stdio)
	if err := p.openOutputs(); err != nil {
		return err
	}

	req.Env = append(req.Env, tagVariable+"="+p.tree.tag)
	if req.Sandbox != nil {
		releaseSlot()
		if err := mayFork(); err != nil {
			return err
		}
		return p.spawnSandboxed(req, stdio)
	}

	var pid int
	pidfd := -1
	sys := &syscall.SysProcAttr{Setsid: true, PidFD: &pidfd}
	err = p.keeper.cgroups.Spawn(p.cgroups, sys, func() (err error) {
		baseline.ResetThread()
		if err := mayFork(); err != nil {
			return err
		}
		lowerOOMScore := baseline.RaiseOOMScore()
		defer lowerOOMScore()
		pid, err = syscall.ForkExec(req.Path, req.Argv, &syscall.ProcAttr{Dir: req.Dir, Env: req.Env, Files: stdio, Sys: sys})
		return err
	})
	releaseSlot()
	if err != nil {
		return sandbox.ExplainExecError(req.Path, err)
	}

	if err := p.ownChild(pid, pidfd); err != nil {
		killAndReap(pid)
		return err
	}
	return nil
}

// spawnSandboxed starts the sandbox helper, and records its pid before it lets
// the helper become the task. A helper whose keeper dies first exits by itself.
func (p *process) spawnSandboxed(req *pb.StartRequest, stdio []uintptr) error {
	link, err := sandbox.NewLink()
	if err != nil {
		return err
	}
	defer link.Close()

	pidfd := -1
	pid, err := syscall.ForkExec(sandbox.Program, sandbox.Argv(false), &syscall.ProcAttr{
		Files: append(stdio, link.Far.Fd()),
		Sys:   &syscall.SysProcAttr{Setsid: true, PidFD: &pidfd, Cloneflags: sandbox.Cloneflags(req.Sandbox)},
	})
	if err != nil {
		return fmt.Errorf("cannot make the task's namespaces: %w", err)
	}
	if err := p.ownChild(pid, pidfd); err != nil {
		killAndReap(pid)
		return err
	}

	p.recordPid()

	joinCgroup := func() error { return p.cgroups.AddProcess(pid) }
	if err := link.Launch(req, joinCgroup); err != nil {
		killAndReap(pid)
		p.pidfd.Close()
		return err
	}
	return nil
}

// ownChild makes a child that was just forked the attempt's main process.
func (p *process) ownChild(pid, pidfd int) error {
	if pidfd < 0 {
		return errors.New("this kernel has no pidfds; Muster needs Linux 5.7 or later")
	}
	p.setMain(pid, pidfd)
	return nil
}

func killAndReap(child int) {
	_ = unix.Kill(child, unix.SIGKILL)
	_, _ = unix.Wait4(child, nil, 0, nil)
}
