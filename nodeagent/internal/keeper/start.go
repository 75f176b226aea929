package keeper

import (
	"errors"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"muster/internal/base/recordfile"
	"muster/internal/base/textfmt"
	"muster/nodeagent/internal/driver"
	"muster/nodeagent/internal/sandbox"
	"muster/pb"
)

// newRecord is called with k.mu held.
func (k *keeper) newRecord(req *pb.StartRequest) *pb.Process {
	record := &pb.Process{
		Ref: req.Ref, Attempt: req.Attempt, BootId: k.bootID, Started: pb.Time(time.Now()), LogDir: req.LogDir, Logs: req.Logs, Tether: req.Tether,
		Init: req.Sandbox != nil && sandbox.Cloneflags(req.Sandbox)&unix.CLONE_NEWPID != 0,
	}
	if req.Guard == 0 {
		record.Cgroup = string(k.cgroups.Group(driver.KeyOf(req.Ref).String()))
		record.Fifos = k.takeFifos()
	} else {
		stat, _ := readStat(int(req.Guard))
		record.Pid, record.StartTicks, record.Logs = req.Guard, stat.startTicks, &pb.Logs{Disabled: true}
	}
	return record
}

// start writes the record first, so that a keeper which dies in the middle
// leaves its successor something to look for.
func (p *process) start(req *pb.StartRequest) *pb.Exit {
	if req.Guard != 0 {
		p.save(func(*pb.Process) {})
		return p.adopt()
	}
	err := p.keeper.records.Write(recordfile.Put(p.key.String(), p.record.Load()))
	p.keeper.forking <- struct{}{} // more at once would only each hold a thread
	forked := sync.OnceFunc(func() { <-p.keeper.forking })
	defer forked()
	// An agent that was frozen may ask long after it looked, when a replacement already runs.
	if req.Tether != nil && LeaseAge(p.keeper.dataDir) >= req.Tether.Limit.AsDuration() {
		return &pb.Exit{CutOff: true}
	}
	if err == nil {
		err = p.keeper.cgroups.Create(p.tree.group, req.Memory)
	}
	if err == nil {
		err = p.keeper.cgroups.Reserve(p.tree.group, req.ReservedMemory)
	}
	if err == nil {
		err = p.spawn(req, forked)
	}
	if err != nil {
		return &pb.Exit{How: &pb.Exit_StartError{StartError: textfmt.Clip(err.Error(), 300)}}
	}
	return nil
}

func (p *process) spawn(req *pb.StartRequest, forked func()) error {
	files, err := p.childFiles()
	defer func() {
		for _, fd := range files {
			unix.Close(int(fd))
		}
	}()
	if err != nil {
		return err
	}
	req.Env = append(req.Env, tagVariable+"="+p.tree.tag)
	if req.Sandbox != nil {
		forked()
		return p.spawnFenced(req, files)
	}
	pid, pidfd := 0, -1
	attr := &syscall.SysProcAttr{Setsid: true, PidFD: &pidfd}
	err = p.tree.group.Spawn(attr, func() (err error) {
		pid, err = syscall.ForkExec(req.Path, req.Argv, &syscall.ProcAttr{Dir: req.Dir, Env: req.Env, Files: files, Sys: attr})
		return err
	})
	if forked(); err != nil {
		return sandbox.Explain(req.Path, err)
	}
	if err = p.holdChild(pid, pidfd); err != nil {
		abort(pid)
	}
	return err
}

// spawnFenced has the pid on record before the helper may become the task. A helper whose keeper dies first ends by itself.
func (p *process) spawnFenced(req *pb.StartRequest, files []uintptr) error {
	link, err := sandbox.NewLink()
	if err != nil {
		return err
	}
	defer link.Close()
	pidfd := -1
	attr := &syscall.SysProcAttr{Setsid: true, PidFD: &pidfd, Cloneflags: sandbox.Cloneflags(req.Sandbox)}
	pid, err := syscall.ForkExec(sandbox.Program, sandbox.Argv(false), &syscall.ProcAttr{Files: append(files, link.Far.Fd()), Sys: attr})
	if err != nil {
		return errors.New("cannot make the task's namespaces: " + err.Error())
	}
	if err = p.holdChild(pid, pidfd); err == nil {
		err = link.Launch(req, func() error { return p.tree.group.Admit(pid) })
	}
	if err != nil {
		abort(pid)
		p.pidfd.Close()
	}
	return err
}

func (p *process) holdChild(pid, pidfd int) error {
	if pidfd < 0 {
		return errors.New("this kernel has no pidfds; Muster needs Linux 5.7 or later")
	}
	stat, _ := readStat(pid) // the child is there until it is reaped
	p.hold(stat, pidfd)
	return nil
}

func abort(child int) {
	_ = unix.Kill(child, unix.SIGKILL)
	_, _ = unix.Wait4(child, nil, 0, nil)
}
