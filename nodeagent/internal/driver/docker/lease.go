package docker

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"strings"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/proto"

	"muster/internal/base/loop"
	"muster/pb"
)

// This file stops a container with a stop_on_client_after when the node's lease is too old.

// canSignal reports whether a pid that the engine has given is a process of that
// container here, and may be signalled. It need not be, since the engine may be in a VM.
func canSignal(pid int, containerID string) bool {
	cgroups, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cgroup", pid))
	return pid > 0 && strings.Contains(string(cgroups), containerID) && unix.Kill(pid, 0) == nil
}

// leaseLeft returns how much longer a task may run if the lease is not renewed.
func (d *Driver) leaseLeft(lease *pb.Tether) time.Duration {
	return lease.Limit.AsDuration() - d.config.LeaseAge()
}

// handToKeeper has the keeper enforce the lease, which it can with neither agent nor engine. It reports whether that worked.
func (a *attempt) handToKeeper(ctx context.Context) bool {
	record := a.record.Load()
	process := record.Process
	if !canSignal(int(process.Pid), record.Id) {
		return false
	}

	lease := proto.CloneOf(process.Tether)
	lease.Signal = cmp.Or(lease.Signal, record.StopSignal)
	_, err := a.config.Keeper.Start(ctx, &pb.StartRequest{Ref: process.Ref, Attempt: process.Attempt, Guard: process.Pid, Tether: lease})
	return err == nil
}

// stoppedByKeeper reports whether it was the keeper that stopped a container which has ended.
func (a *attempt) stoppedByKeeper() bool {
	process := a.process()
	if process.Tether == nil {
		return false
	}
	guarded, _ := a.config.Keeper.Wait(a.ctx, process.Ref)
	return guarded.GetAttempt() == process.Attempt && guarded.GetExit().GetCutOff()
}

// enforceLease stops the container through the engine, and sets expired, if the lease runs out before ctx ends.
func (a *attempt) enforceLease(ctx context.Context, expired *atomic.Bool) {
	lease := a.process().Tether
	for {
		left := a.leaseLeft(lease)
		if left <= 0 {
			expired.Store(true)
			a.stop(ctx, lease.Signal, lease.Timeout.AsDuration())
			return
		}
		// It looks at least once a second, because a timer stands still while the machine is suspended.
		if !loop.Sleep(ctx, min(left, time.Second)) {
			return
		}
	}
}
