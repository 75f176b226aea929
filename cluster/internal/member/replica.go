package member

import (
	"context"
	"errors"

	"golang.org/x/sync/errgroup"

	"muster/cluster/internal/etcdnode"
	"muster/cluster/internal/verify"
	"muster/store"
)

// Replica is a member's copy of the state.
type Replica struct {
	Etcd     *etcdnode.Server
	Verifier *verify.Verifier
	// Mirror is nil if the copy is damaged or unreadable. Such a replica never leads.
	Mirror *store.Mirror
}

// Replica returns the member's replica, or nil while it has none with a mirror.
func (m *Member) Replica() *Replica { return m.replica.Load() }

// publish offers a replica with a mirror to the rest of the node. With nil, it withdraws the last one.
func (m *Member) publish(r *Replica) {
	m.replica.Store(r)
	if r == nil {
		m.LocalState.SetMirror(nil)
	} else {
		m.LocalState.SetMirror(r.Mirror)
	}
}

// runReplica loads a mirror, and does a member's work with it until that fails or ctx ends.
func (m *Member) runReplica(ctx context.Context, etcd *etcdnode.Server, verifier *verify.Verifier) error {
	r := &Replica{Etcd: etcd, Verifier: verifier}
	if verifier.IsDamaged() {
		return m.runDamaged(ctx, r)
	}

	wasTrusted := verifier.IsTrusted()
	mirror, err := store.Load(ctx, etcd.Client())
	if err != nil {
		// Damage explains the failure only if the copy had not yet matched another.
		if wasTrusted || errors.Is(err, store.ErrFellBehind) {
			return err
		}
		return m.runUnreadable(ctx, r, err)
	}
	r.Mirror = mirror
	m.publish(r)

	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return mirror.Run(ctx) })
	group.Go(func() error { return m.followRaft(ctx, r) })
	group.Go(func() error { return m.checkInLoop(ctx, r) })
	group.Go(func() error { return awaitDamage(ctx, verifier) })
	return group.Wait()
}

// awaitDamage returns verify.ErrDamaged, or nil if ctx ends first.
func awaitDamage(ctx context.Context, verifier *verify.Verifier) error {
	select {
	case <-verifier.Damaged():
		return verify.ErrDamaged
	case <-ctx.Done():
		return nil
	}
}
