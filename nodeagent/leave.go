package nodeagent

import (
	"cmp"
	"fmt"
	"time"

	"golang.org/x/sys/unix"

	"muster/internal/base/loop"
	"muster/internal/base/textfmt"
	"muster/nodeagent/internal/keeper"
	"muster/pb"
)

// This file holds what an alloc needs in order to start and to go on: the
// leader's answer to its claim, a lease for its tether, and its time.

// leaseRetry is how often an alloc that waits for its first lease looks again.
const leaseRetry = 10 * time.Millisecond

// tether returns for how long the alloc may run with no word from the leader, or zero for ever.
func (o *order) tether() time.Duration {
	return o.group.GetDisconnect().GetStopOnClientAfter().AsDuration()
}

// hasLeave reports whether tasks may be started now, and asks for that if need be.
func (r *runner) hasLeave(now time.Time) bool {
	o := r.current
	if limit := o.tether(); limit > 0 {
		switch age := keeper.LeaseAge(r.agent.DataDir); {
		case o.Claimed && age >= limit:
			r.cutOff.Store(true)
		case !o.Claimed && age >= limit/2:
			loop.Poke(r.agent.beatNow)
			return r.due(now.Add(leaseRetry), now)
		}
	}
	if r.heldUp != "" || r.awaitsDecision(now) {
		return false
	}
	// By this node's clock, but one that is behind holds nothing up for longer than the leader meant.
	if wait := min(pb.AsTime(o.Run.GetNotBefore()).Sub(now), r.began.Add(pb.LaunchLead).Sub(now)); !r.claiming && !r.due(now.Add(max(0, wait)), now) {
		r.prime()
		return false
	}
	r.claiming = o.Placed.Claim
	return mayStart(o.Assignment)
}

// awaitsDecision reports whether the leader has yet to say if this copy stays, now
// that its node is back. A leader that is lost meanwhile is not waited for long.
func (r *runner) awaitsDecision(now time.Time) bool {
	if !r.current.Undecided {
		r.undecidedSince = time.Time{}
		return false
	}
	r.undecidedSince = cmp.Or(r.undecidedSince, now)
	return !r.due(r.undecidedSince.Add(leaderPatience), now)
}

// mayStart reports whether the leader has answered the alloc's claim, or it needs none.
func mayStart(a *pb.Assignment) bool { return a.Claimed || !a.Placed.Claim }

// prime uses the wait for a due time to make the tasks' directories. If that fails, the start says why.
func (r *runner) prime() {
	for _, t := range r.tasks {
		e := r.environment(r.spec(t))
		if user, err := e.user(); err == nil {
			_ = e.makeDirs(user)
		}
	}
}

func (r *runner) tether(t *task) *pb.Tether {
	if r.current.tether() == 0 {
		return nil
	}
	spec := r.spec(t)
	return &pb.Tether{Limit: r.current.group.Disconnect.StopOnClientAfter, Signal: uint32(unix.SignalNum(spec.KillSignal)), Timeout: spec.KillTimeout}
}

func (r *runner) limitRunTime(now time.Time) {
	limit := r.current.group.MaxRunDuration.AsDuration()
	if limit > 0 && r.firstStart != nil && !r.ending() && r.any((*task).unfinished) && r.due(r.firstStart.AsTime().Add(limit), now) {
		r.failure = fmt.Sprintf("ran longer than the max_run_duration of %s", textfmt.Duration(limit))
	}
}

// shortestTether returns zero if no alloc has one.
func (a *agent) shortestTether() (shortest time.Duration) {
	a.mu.Lock()
	defer a.mu.Unlock()
	for _, al := range a.allocs {
		if al.runner != nil {
			if limit := al.runner.order.Load().tether(); limit > 0 {
				shortest = min(limit, cmp.Or(shortest, limit))
			}
		}
	}
	return shortest
}

// pulse returns the time until the next heartbeat.
func (a *agent) pulse() time.Duration {
	timeout := a.Info.Timeout.AsDuration()
	return loop.Beat(min(timeout, cmp.Or(a.shortestTether(), timeout)) / heartbeats)
}

// heartbeat asks for a lease only if one is needed, as that costs the leader a round with its quorum.
func (a *agent) heartbeat() *pb.Heartbeat {
	beat := &pb.Heartbeat{Time: pb.Time(time.Now())}
	if a.shortestTether() > 0 {
		beat.Lease = int64(keeper.Uptime())
	}
	return beat
}

// renew takes the leader's answer to a heartbeat that was sent at that uptime.
// An alloc whose tether ran out meanwhile may have been replaced, and stays cut off.
func (a *agent) renew(sent time.Duration) {
	age := keeper.LeaseAge(a.DataDir)
	a.mu.Lock()
	for _, al := range a.allocs {
		if r := al.runner; r != nil {
			if o := r.order.Load(); o.Claimed && o.tether() > 0 && age >= o.tether() {
				r.cutOff.Store(true)
				loop.Poke(r.reordered)
			}
		}
	}
	a.mu.Unlock()
	if err := keeper.RenewLease(a.DataDir, sent); err != nil {
		a.Log.Error("cannot record the lease, so tasks with stop_on_client_after will stop", "error", err)
	}
}
