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
	"muster/nodeagent/internal/keeper"
	"muster/pb"
)

// inReach reports whether a pid that the engine has given means the same
// process here, and may be signalled. It need not: the engine may be in a VM.
func inReach(pid int, container string) bool {
	groups, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cgroup", pid))
	return pid > 0 && strings.Contains(string(groups), container) && unix.Kill(pid, 0) == nil
}

// guard has the keeper hold the container to its tether, which it can with
// neither agent nor engine. It reports whether there is nothing left to do.
func (a *attempt) guard(ctx context.Context) bool {
	record := a.record.Load()
	p := record.Process
	if p.Tether == nil {
		return true
	}
	if !inReach(int(p.Pid), record.Id) {
		return false
	}
	tether := proto.CloneOf(p.Tether)
	tether.Signal = cmp.Or(tether.Signal, record.StopSignal)
	_, err := a.Keeper.Start(ctx, &pb.StartRequest{Ref: p.Ref, Attempt: p.Attempt, Guard: p.Pid, Tether: tether})
	return err == nil
}

// cutOffByKeeper is for a container that has ended.
func (a *attempt) cutOffByKeeper() bool {
	p := a.record.Load().Process
	if p.Tether == nil {
		return false
	}
	guarded, _ := a.Keeper.Wait(a.life, p.Ref)
	return guarded.GetAttempt() == p.Attempt && guarded.GetExit().GetCutOff()
}

// holdToTether stops the container through the engine, if the lease runs out before ctx ends.
func (a *attempt) holdToTether(ctx context.Context, cutOff *atomic.Bool) {
	tether := a.record.Load().Process.Tether
	for {
		left := tether.Limit.AsDuration() - keeper.LeaseAge(a.DataDir)
		if left <= 0 {
			cutOff.Store(true)
			a.stop(ctx, tether.Signal, tether.Timeout.AsDuration())
			return
		}
		if !loop.Sleep(ctx, min(left, time.Second)) { // a timer stands still while the machine is suspended
			return
		}
	}
}
