package verify

import (
	"context"
	"errors"
	"log/slog"
	"sync/atomic"
	"time"

	"muster/cluster/internal/etcdnode"
	"muster/cluster/internal/transport"
	"muster/internal/base/loop"
	"muster/pb"
)

const (
	// compareInterval is how often a member compares its copy while all is well.
	compareInterval = 10 * time.Minute
	// A large database is compared less often. A member pauses for at least pauseFactor times as
	// long as hashing took, or for retryPauseFactor times as long if it got no clear result.
	pauseFactor      = 1000
	retryPauseFactor = 10
	// firstRetry is the pause after a comparison with no clear result. It doubles up to compareInterval.
	firstRetry = 20 * time.Millisecond
	// leaderRetry is that pause while the cluster waits for this member to lead.
	leaderRetry = 100 * time.Millisecond
	// unverifiedLeadTimeout is how long raft's leader goes on looking for a copy that
	// matches its own. After that the cluster needs a leader more than it needs certainty.
	unverifiedLeadTimeout = 5 * time.Second
)

// ErrDamaged says that most copies of the state match each other, and not this member's.
var ErrDamaged = errors.New("this member's copy of the state is damaged")

// Verifier judges one member's copy of the state, for as long as its etcd runs.
type Verifier struct {
	etcd   *etcdnode.Server
	dir    etcdnode.Dir
	dialer transport.Dialer
	log    *slog.Logger

	trusted   latch
	damaged   latch
	requested chan struct{}              // receives when a comparison is wanted now
	last      atomic.Pointer[comparison] // nil until there has been one

	// The fields below belong to Run.
	unmatchedSince time.Time // when this member, as raft's leader, first found no match, or zero
	yielded        bool      // whether it has offered raft's leadership to a member that differs
}

// New returns a Verifier for an etcd that runs on dir. A verdict of damage from an earlier run still holds.
func New(etcd *etcdnode.Server, dir etcdnode.Dir, dialer transport.Dialer, log *slog.Logger) *Verifier {
	v := &Verifier{
		etcd:      etcd,
		dir:       dir,
		dialer:    dialer,
		log:       log,
		trusted:   newLatch(),
		damaged:   newLatch(),
		requested: make(chan struct{}, 1),
	}
	if dir.IsMarkedDamaged() {
		v.damaged.set()
	}
	return v
}

// Trusted is closed once this member may lead. Its copy can still be found damaged later.
func (v *Verifier) Trusted() <-chan struct{} { return v.trusted.done }

// IsTrusted reports whether Trusted is closed.
func (v *Verifier) IsTrusted() bool { return v.trusted.isSet() }

// Damaged is closed once this member's copy has been outvoted.
func (v *Verifier) Damaged() <-chan struct{} { return v.damaged.done }

// IsDamaged reports whether Damaged is closed.
func (v *Verifier) IsDamaged() bool { return v.damaged.isSet() }

// IsDisputed reports whether the last comparison found copies that differ, and no majority.
func (v *Verifier) IsDisputed() bool {
	c := v.last.Load()
	return c != nil && c.disputed()
}

// CompareSoon has Run compare without waiting for its next turn.
func (v *Verifier) CompareSoon() { loop.Notify(v.requested) }

// Describe adds the last verdict to a report.
func (v *Verifier) Describe(report *pb.MemberReport) {
	report.Damaged = v.IsDamaged()
	if c := v.last.Load(); c != nil && !report.Damaged {
		report.DiffersFrom = c.differing()
		report.Disputed = c.disputed()
	}
}

// CheckNow returns ErrDamaged if this copy is outvoted at this moment. The leader asks before it adds
// a member, which may be filled from the leader's database, and would then vouch for any damage in it.
func (v *Verifier) CheckNow(ctx context.Context) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()

	c, err := v.compare(ctx, cancel) // One match is enough.
	if err != nil || !c.outvoted() {
		return nil // A comparison that fails must not keep members out.
	}
	v.CompareSoon()
	return ErrDamaged
}

// Run compares until ctx ends or the copy is found to be damaged.
func (v *Verifier) Run(ctx context.Context) {
	retry := firstRetry
	for !v.IsDamaged() {
		elected := v.etcd.LeaderChanged()
		c, err := v.compare(ctx, v.trusted.set)
		if err == nil {
			v.judge(c)
		}

		var pause time.Duration
		switch {
		case v.blocksLeadership():
			pause = leaderRetry
		case err == nil && c.confirmed():
			pause = max(compareInterval, pauseFactor*c.hashTime)
			retry = firstRetry
		default:
			pause = max(retry, retryPauseFactor*c.hashTime)
			retry = min(2*retry, compareInterval)
		}
		if v.IsTrusted() {
			elected = nil // An election is a reason to compare only for a member that may not lead yet.
		}

		select {
		case <-time.After(pause):
		case <-v.requested:
		case <-elected:
			v.unmatchedSince = time.Time{}
			retry = firstRetry
		case <-ctx.Done():
			return
		}
	}
}

// blocksLeadership reports whether the cluster has no leader for want of a verdict on this copy.
func (v *Verifier) blocksLeadership() bool { return v.etcd.IsLeader() && !v.IsTrusted() }

// judge records a comparison, and gives the verdict that follows from it.
func (v *Verifier) judge(c comparison) {
	wasDisputed := v.IsDisputed()
	v.last.Store(&c)
	if c.outvoted() {
		v.markDamaged()
		return
	}

	if c.disputed() && !wasDisputed {
		v.log.Warn("this member's copy of the state differs from another's, and no majority says which is right; " +
			"see `muster cluster status`")
	}
	if v.blocksLeadership() {
		v.resolveUnmatched(c)
	}
}

// resolveUnmatched decides what raft's leader does while no copy matches its own. It
// trusts its copy anyway, or hands raft's leadership to a member that differs, or waits.
func (v *Verifier) resolveUnmatched(c comparison) {
	differing := c.differing()

	// Waiting gains nothing if the others give no hash, or if none of them needs to be up.
	waitingIsUseless := c.unsupported || len(v.etcd.Voters()) == 1
	if len(differing) == 0 && waitingIsUseless {
		v.trusted.set()
		return
	}

	// A member that differs may have been verified since it started. If it has not, it hands
	// leadership back, so a tie is yielded only once. Two that agree always trust each other.
	mayYield := !v.yielded || c.largestOpposition() > 1
	if len(differing) > 0 && mayYield {
		v.yielded = true
		transferred := v.etcd.TransferLeadership(differing)
		if transferred {
			return
		}
	}

	if v.unmatchedSince.IsZero() {
		v.unmatchedSince = time.Now()
	}
	if time.Since(v.unmatchedSince) > unverifiedLeadTimeout {
		v.trusted.set()
	}
}

func (v *Verifier) markDamaged() {
	v.log.Error("this member's copy of the state differs from the majority's; it will not lead, and will be filled afresh. "+
		"Check this host's disk and memory", "kept_in", string(v.dir)+etcdnode.DamagedSuffix)
	if err := v.dir.MarkDamaged(); err != nil {
		v.log.Warn("cannot record the damage; a restart will have to find it again", "error", err)
	}
	v.damaged.set()
}
