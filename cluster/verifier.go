package cluster

import (
	"context"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"time"

	"go.etcd.io/etcd/server/v3/etcdserver"

	"muster/internal/base/loop"
	"muster/pb"
)

const (
	// compareInterval is how often a member compares its copy while all is well.
	compareInterval = 10 * time.Minute
	// A large database is compared less often: a member rests for this many times
	// as long as hashing took, or for the smaller number if it got no clear result.
	restFactor, retryRestFactor = 1000, 10
	// firstRetry is the pause after a comparison with no clear result. It doubles up to compareInterval.
	firstRetry = 20 * time.Millisecond
	// leaderRetry is that pause while the cluster waits for this member to lead.
	leaderRetry = 100 * time.Millisecond
	// unverifiedLeadTimeout is how long raft's leader goes on looking for a copy that
	// matches its own. After that the cluster needs a leader more than it needs certainty.
	unverifiedLeadTimeout = 5 * time.Second
)

// verifier compares this member's copy of the state with the others', for as long as its etcd runs.
//
// Each member judges only itself. It compares when it starts, at intervals, and
// when the leader passes on that another member differs from it.
//
//   - Once any other copy has matched its own, it is trusted, and may lead.
//   - If most copies match each other and not its own, it is damaged. It records
//     that on disk, and refill.go takes over.
//   - If neither happens and raft elects it, leadUnverified decides.
//
// etcd's own corruption check is left off, because its alarm stops all writes.
type verifier struct {
	node   *node
	server *etcdserver.EtcdServer

	trusted   latch
	damaged   latch
	requested chan struct{}              // receives when a comparison is wanted now
	last      atomic.Pointer[comparison] // nil until there has been one

	// The fields below belong to run.
	electedAt time.Time // when it first failed to find a match as raft's leader, or zero
	yielded   bool      // it has offered the lead to a member that differs
}

func newVerifier(n *node, server *etcdserver.EtcdServer) *verifier {
	v := &verifier{node: n, server: server, trusted: newLatch(), damaged: newLatch(), requested: make(chan struct{}, 1)}
	if markedDamaged(etcdDir(n.DataDir)) {
		v.damaged.set()
	}
	return v
}

// run compares until ctx ends or the copy is found to be damaged.
func (v *verifier) run(ctx context.Context) {
	retry := firstRetry
	for !v.damaged.isSet() {
		elected := v.server.LeaderChangedNotify()
		c, err := v.node.compareCopies(ctx, v.server, v.trusted.set)
		if err == nil {
			v.judge(c)
		}

		var rest time.Duration
		switch {
		case v.awaitsTrust():
			rest = leaderRetry
		case err == nil && c.confirmed():
			rest, retry = max(compareInterval, restFactor*c.cost), firstRetry
		default:
			rest, retry = max(retry, retryRestFactor*c.cost), min(2*retry, compareInterval)
		}
		if v.trusted.isSet() {
			elected = nil
		}
		select {
		case <-time.After(rest):
		case <-v.requested:
		case <-elected:
			v.electedAt, retry = time.Time{}, firstRetry
		case <-ctx.Done():
			return
		}
	}
}

// awaitsTrust reports whether the cluster has no leader for want of a verdict on this copy.
func (v *verifier) awaitsTrust() bool { return isRaftLeader(v.server) && !v.trusted.isSet() }

func (v *verifier) disputed() bool {
	c := v.last.Load()
	return c != nil && c.disputed()
}

func (v *verifier) judge(c comparison) {
	wasDisputed := v.disputed()
	v.last.Store(&c)
	if c.outvoted() {
		v.markDamaged()
		return
	}
	if c.disputed() && !wasDisputed {
		v.node.Log.Warn("this member's copy of the state differs from another's, and no majority says which is right; see `muster cluster status`")
	}
	if v.awaitsTrust() && v.leadUnverified(c) {
		v.trusted.set()
	}
}

// leadUnverified reports whether raft's leader should lead although no copy matches its own.
// It may hand raft's lead to another member instead.
func (v *verifier) leadUnverified(c comparison) bool {
	differing := c.differing()
	if len(differing) == 0 {
		// Waiting gains nothing if the others give no hash, or if none of them needs to be up.
		if c.unsupported || len(votersOf(v.server)) == 1 {
			return true
		}
	} else if !v.yielded || c.opposition() > 1 {
		// The other may have been verified since it started. If it has not, it hands the
		// lead back, so a tie is yielded only once. Two that agree always trust each other.
		v.yielded = true
		if transferLead(v.server, differing) {
			return false
		}
	}
	if v.electedAt.IsZero() {
		v.electedAt = time.Now()
	}
	return time.Since(v.electedAt) > unverifiedLeadTimeout
}

func (v *verifier) markDamaged() {
	dir := etcdDir(v.node.DataDir)
	v.node.Log.Error("this member's copy of the state differs from the majority's; it will not lead, and will be filled afresh. Check this host's disk and memory",
		"kept_in", dir+damagedSuffix)
	if err := writeFile(damageMark(dir), nil); err != nil {
		v.node.Log.Warn("cannot record the damage; a restart will have to find it again", "error", err)
	}
	v.damaged.set()
}

// checkSource returns errDamaged if this copy is outvoted at this moment. A new member
// may be filled from the leader's database, and would then vouch for any damage in it.
func (v *verifier) checkSource(ctx context.Context) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	c, err := v.node.compareCopies(ctx, v.server, cancel) // one match is enough
	if err != nil || !c.outvoted() {
		return nil // a comparison that fails must not keep members out
	}
	loop.Poke(v.requested)
	return errDamaged
}

// describe adds the last verdict to a report.
func (v *verifier) describe(report *pb.MemberReport) {
	report.Damaged = v.damaged.isSet()
	if c := v.last.Load(); c != nil && !report.Damaged {
		report.DiffersFrom = c.differing()
		report.Disputed = c.disputed()
	}
}

// damageMark is the path of an empty file which says that the data beside it was
// outvoted. It keeps a restart from clearing the verdict, and is set aside with the data.
func damageMark(etcdDir string) string { return filepath.Join(etcdDir, "damaged") }

func markedDamaged(etcdDir string) bool {
	_, err := os.Stat(damageMark(etcdDir))
	return err == nil
}

// latch is a flag that is set for good, and can be waited for.
type latch struct {
	done <-chan struct{}
	set  func()
}

func newLatch() latch {
	done := make(chan struct{})
	return latch{done: done, set: sync.OnceFunc(func() { close(done) })}
}

func (l latch) isSet() bool {
	select {
	case <-l.done:
		return true
	default:
		return false
	}
}
