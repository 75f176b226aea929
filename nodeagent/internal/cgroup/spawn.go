package cgroup

import (
	"os"
	"runtime"
	"syscall"
)

// Spawn calls fork so that the child is in a task's groups from its first instruction. fork must
// start the process on the goroutine that calls it, with attr. That goroutine is locked to its thread.
func (r *Root) Spawn(gs Groups, attr *syscall.SysProcAttr, fork func() error) error {
	v1 := gs.all()
	if r.subtree != "" {
		dir, err := os.Open(string(gs.Primary))
		if err != nil {
			return err
		}
		defer dir.Close()
		attr.UseCgroupFD = true
		attr.CgroupFD = int(dir.Fd())
		v1 = gs.Others
	}
	if len(v1) > 0 {
		return r.forker.forkIn(v1, fork)
	}
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	return fork()
}
