package keeper

import (
	"cmp"
	"time"

	"golang.org/x/sys/unix"

	"muster/nodeagent/internal/cgroup"
	"muster/nodeagent/internal/driver"
	"muster/pb"
)

// reap collects the exit status of the main process, which has ended.
func (p *process) reap() *pb.Exit {
	defer p.pidfd.Close()
	var status unix.WaitStatus
	pid, err := unix.Wait4(p.tree.mainPid, &status, unix.WNOHANG, nil)
	switch {
	case err != nil || pid == 0:
		return driver.Unseen() // The process was adopted, and is not this keeper's child.
	case status.Signaled():
		return &pb.Exit{How: &pb.Exit_Signal{Signal: uint32(status.Signal())}}
	default:
		return &pb.Exit{How: &pb.Exit_Code{Code: int32(status.ExitStatus())}}
	}
}

// finish kills what the main process has left behind, copies the last of the output, and records the exit.
func (p *process) finish(exit *pb.Exit) {
	p.destroyTree(exit)
	for _, o := range p.outputs {
		o.close()
	}

	exit.Time = pb.Time(time.Now())
	p.updateRecord(func(r *pb.Process) {
		r.Pid = cmp.Or(r.Pid, uint32(p.tree.mainPid))
		r.Exit = exit
	})
	p.releaseFIFOs()
}

// destroyTree kills the attempt's remaining processes and removes its cgroup.
// It notes in exit whether the kernel killed any for lack of memory.
func (p *process) destroyTree(exit *pb.Exit) {
	p.tree.kill()
	if p.oom != nil {
		oom := p.oom.OOM()
		p.oom.Close()
		exit.OutOfMemory = oom != cgroup.NoOOM
		exit.HostOutOfMemory = oom == cgroup.OOMOnHost
	}
	p.removeCgroups()
}

// removeCgroups retries, because the kernel takes a moment to release the last process of a cgroup.
func (p *process) removeCgroups() {
	remove := p.keeper.cgroups.Remove
	if othersAreStarting := len(p.keeper.forkSlots) > 0; othersAreStarting {
		remove = p.keeper.cgroups.Recycle
	}
	for delay := time.Millisecond; ; delay *= 2 {
		err := remove(p.cgroups)
		if err == nil {
			return
		}
		if delay > time.Second {
			p.keeper.log.Error("cannot remove a task's cgroup", "task", p.key, "error", err)
			return
		}
		time.Sleep(delay)
	}
}
