package allocrunner

import (
	"cmp"
	"fmt"
	"time"

	"muster/pb"
)

// leasePollInterval is how often an alloc that waits for its first lease looks again.
const leasePollInterval = 10 * time.Millisecond

// gateState says whether an alloc's tasks may start.
type gateState int

const (
	gateClosed gateState = iota
	gateNotDue           // only the run's due time, and then the claim, are still to come
	gateOpen
)

// startGate holds an alloc's tasks back until it is safe to start them.
type startGate struct {
	group   *taskGroup
	created time.Time // when the runner was

	blockedBy      string    // says what on this node the tasks wait for, if anything
	undecidedSince time.Time // when the leader began to decide whether this copy stays, or zero
	claiming       bool      // the alloc's status asks the leader to commit its claim
}

// waitFor keeps the gate closed until the agent is ready and the predecessors have ended.
func (g *startGate) waitFor(predecessors []*Runner) {
	ready, loop := g.group.config.Ready, g.group.loop
	select {
	case <-ready:
	default:
		g.blockedBy = "waiting to hear from the leader after a restart of the node"
	}
	if len(predecessors) > 0 {
		g.blockedBy = fmt.Sprintf("waiting for alloc %s to stop and free its room", predecessors[0].Alloc().ID())
	}
	if g.blockedBy == "" {
		return
	}

	conditions := []<-chan struct{}{ready}
	for _, other := range predecessors {
		conditions = append(conditions, other.Ended())
	}
	loop.helpers.Go(func() {
		for _, met := range conditions {
			select {
			case <-met:
			case <-loop.ctx.Done():
				return
			}
		}
		loop.post(loop.ctx, func() { g.blockedBy = "" })
	})
}

// check says whether tasks may start now. When nothing else is missing, it makes the alloc's claim.
func (g *startGate) check(now time.Time) gateState {
	if g.group.shuttingDown() || !g.checkLease(now) || g.blockedBy != "" || g.awaitsDecision(now) || !g.group.ports.admit(now) {
		return gateClosed
	}
	if !g.claiming && !g.isDue(now) {
		return gateNotDue
	}

	g.claiming = g.group.alloc.Placed.Claim
	if !ClaimSettled(g.group.alloc.Assignment) {
		return gateClosed
	}
	return gateOpen
}

// checkLease returns false while an alloc with a lease limit must wait for a fresh lease
// before it makes its claim. After the claim, a lease that is too old ends the alloc.
func (g *startGate) checkLease(now time.Time) bool {
	alloc, agent := g.group.alloc, g.group.config.Agent
	limit := alloc.LeaseLimit()
	if limit == 0 {
		return true
	}

	age := agent.LeaseAge()
	if alloc.Claimed {
		if age >= limit {
			g.group.leaseExpired.Store(true)
		}
		return true
	}
	if age < limit/2 {
		return true
	}
	agent.RequestLease()
	g.group.loop.wakeAt(now.Add(leasePollInterval))
	return false
}

// awaitsDecision reports whether the leader has yet to say if this copy stays, now
// that its node is back. A leader that is lost meanwhile is waited for until LeaderTimeout.
func (g *startGate) awaitsDecision(now time.Time) bool {
	if !g.group.alloc.Undecided {
		g.undecidedSince = time.Time{}
		return false
	}
	g.undecidedSince = cmp.Or(g.undecidedSince, now)
	return !g.group.loop.dueOrWake(g.undecidedSince.Add(LeaderTimeout), now)
}

// isDue reports whether the run's due time has come, by this node's clock. The leader sends
// work at most pb.LaunchLead early, so a clock that is behind holds it up for no longer than that.
func (g *startGate) isDue(now time.Time) bool {
	untilDue := pb.AsTime(g.group.alloc.Run.GetNotBefore()).Sub(now)
	untilLimit := g.created.Add(pb.LaunchLead).Sub(now)
	wait := max(0, min(untilDue, untilLimit))
	return g.group.loop.dueOrWake(now.Add(wait), now)
}
