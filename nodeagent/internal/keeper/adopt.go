package keeper

import (
	"golang.org/x/sys/unix"

	"muster/nodeagent/internal/driver"
	"muster/pb"
)

// adopt is the acquireFunc for a process that this keeper did not start: one
// that an earlier keeper left, or a container's that is to be guarded.
func (p *process) adopt() *pb.Exit {
	record := p.record.Load()
	if record.BootId != p.keeper.bootID {
		return driver.Unseen()
	}
	p.oom = p.keeper.cgroups.ResumeOOMWatch(p.tree.group)
	if err := p.openOutputs(); err != nil {
		p.keeper.log.Error("cannot read a task's output", "task", p.key, "error", err)
	}

	main := procStat{pid: int(record.Pid), startTicks: record.StartTicks}
	if main.pid == 0 {
		// The earlier keeper died before it recorded a pid, but perhaps after the fork.
		main = p.tree.oldestSessionLeader()
	}
	pidfd, err := unix.PidfdOpen(main.pid, 0)
	if err != nil {
		return driver.Unseen()
	}

	// The start time is checked after the pidfd is open, so the pid cannot be reused in between.
	if current, ok := readStat(main.pid); !ok || current.startTicks != main.startTicks {
		unix.Close(pidfd)
		return driver.Unseen()
	}
	p.setMain(main.pid, pidfd)
	return nil
}
