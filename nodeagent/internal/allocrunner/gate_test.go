package allocrunner

import (
	"os"
	"testing"
	"testing/synctest"
	"time"

	"muster/internal/testing/expect"
	"muster/pb"
)

func grantClaim(a *Alloc) { a.Claimed = true }

// claimingAlloc returns an alloc that must not start before its claim is committed.
func (n *node) claimingAlloc(jobType string, group ...string) *Alloc {
	alloc := n.alloc(jobType, append(group, task("main"))...)
	alloc.Placed.Claim = true
	return alloc
}

func TestWorkStartsOnlyOnceItsClaimIsCommitted(t *testing.T) {
	test(t, func(n *node) {
		r := n.start(n.claimingAlloc("batch"))
		if !r.status().GetClaimed() {
			n.t.Fatalf("it does not ask for its claim: %v", r.status())
		}
		n.advance(time.Hour)
		r = r.restartAgent()
		n.wantCalls("start")

		r.update(grantClaim)
		n.wantCalls("start", "main#1")
	})
}

func TestWorkThatMayHaveRunBeforeARestoreIsLost(t *testing.T) {
	for name, mark := range map[string]func(*Alloc){
		"a claim that this node did not make": func(a *Alloc) { a.Spent = true },
		"a sealed run":                        func(a *Alloc) { a.Run = &pb.RunInput{Sealed: true} },
	} {
		t.Run(name, func(t *testing.T) {
			test(t, func(n *node) {
				alloc := n.claimingAlloc("batch")
				grantClaim(alloc)
				mark(alloc)
				n.start(alloc).wantState(pb.Status_lost, "may have run since")
				n.wantCalls("start")
			})
		})
	}
}

func TestWorkIsPrimedBeforeItsDueTimeAndClaimedAtIt(t *testing.T) {
	for name, c := range map[string]struct{ dueIn, wait time.Duration }{
		"by a good clock":           {pb.LaunchLead / 2, pb.LaunchLead / 2},
		"by a clock that is behind": {time.Hour, pb.LaunchLead},
	} {
		t.Run(name, func(t *testing.T) {
			test(t, func(n *node) {
				alloc := n.claimingAlloc("batch")
				alloc.Run = &pb.RunInput{NotBefore: pb.Time(n.clock.Now().Add(c.dueIn))}
				r := n.start(alloc)
				_, err := os.Stat(n.path("aa", "main/local"))
				expect.NoError(n.t, err)
				n.wantCalls("prepare")

				n.advance(c.wait - 1)
				r.wantState(pb.Status_no_state)
				n.advance(1)
				if !r.status().GetClaimed() {
					n.t.Errorf("it does not ask for its claim: %v", r.status())
				}
			})
		})
	}
}

func TestTasksWaitForTheAgentAndForTheirPredecessors(t *testing.T) {
	test(t, func(n *node) {
		old := n.start(n.alloc("service", task("old")))

		ready := make(chan struct{})
		n.config.Ready = ready
		alloc := n.alloc("service", task("new"))
		alloc.Alloc = "bb"
		r := n.run(New(n.config, alloc), old.Runner)
		n.advance(slowStart)
		r.wantState(pb.Status_pending, "waiting for alloc aa to stop and free its room")

		old.stop()
		n.wantCalls("start", "old#1")
		close(ready)
		synctest.Wait()
		n.wantCalls("start", "old#1", "new#1")
	})
}

func TestAnUndecidedAllocWaitsForTheLeaderButNotForEver(t *testing.T) {
	test(t, func(n *node) {
		alloc := n.alloc("service", task("main"))
		alloc.Undecided = true
		n.start(alloc)
		n.advance(LeaderTimeout - 1)
		n.wantCalls("start")
		n.advance(1)
		n.wantCalls("start", "main#1")
	})
}

var stopAfterOneMinute = block("disconnect", `stop_on_client_after = "1m"`)

func TestAnAllocWithALeaseLimitClaimsOnlyWithAFreshLease(t *testing.T) {
	test(t, func(n *node) {
		n.agent.leaseAge = 30 * time.Second
		r := n.start(n.claimingAlloc("service", stopAfterOneMinute))
		r.wantState(pb.Status_no_state)

		n.agent.locked(func() {
			if n.agent.leaseRequests == 0 {
				n.t.Error("it has not asked for a lease")
			}
			n.agent.leaseAge = 0
		})
		n.advance(leasePollInterval)
		if !r.status().GetClaimed() {
			n.t.Fatalf("it does not ask for its claim: %v", r.status())
		}

		r.update(grantClaim)
		if limit := n.driver.Given(r.key("main")).DisconnectLease.GetLimit().AsDuration(); limit != time.Minute {
			n.t.Errorf("the driver was given the limit %s", limit)
		}
	})
}

func TestAnAllocEndsWhenItsLeaseExpires(t *testing.T) {
	for name, expire := range map[string]func(*run){
		"as the agent finds": func(r *run) {
			r.CheckLease(time.Minute)
			synctest.Wait()
		},
		"as the keeper finds": func(r *run) {
			r.end("main", &pb.Exit{How: &pb.Exit_Code{}, CutOff: true})
		},
	} {
		t.Run(name, func(t *testing.T) {
			test(t, func(n *node) {
				alloc := n.claimingAlloc("service", stopAfterOneMinute, task("cleanup", lifecycle("poststop", false)))
				grantClaim(alloc)
				r := n.start(alloc)
				r.CheckLease(time.Minute - 1)
				synctest.Wait()
				r.wantState(pb.Status_running)

				expire(r)
				r.wantState(pb.Status_stopped, "within the stop_on_client_after of 1m")
				n.wantCalls("start", "main#1")
			})
		})
	}
}
