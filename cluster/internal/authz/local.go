package authz

import (
	"sync/atomic"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"muster/internal/auth/caller"
	"muster/internal/auth/pki"
	"muster/pb"
	"muster/store"
)

// LocalState checks callers against this node's own mirror, which may lag behind
// the leader's. It is for what the node serves itself. The zero value has no mirror.
type LocalState struct {
	mirror atomic.Pointer[store.Mirror]
}

// SetMirror sets the mirror to check against, or nil when the node has none.
func (l *LocalState) SetMirror(mirror *store.Mirror) { l.mirror.Store(mirror) }

// RefuseRemoved returns RemovedStatus if the caller is a node that this one knows to have been removed.
func (l *LocalState) RefuseRemoved(who caller.Caller) error {
	mirror := l.mirror.Load()
	if mirror == nil {
		return nil
	}

	var removed bool
	mirror.View(func(state *store.State) { removed = state.NodeRemoval(who.NodeID) != nil })
	if removed {
		return RemovedStatus()
	}
	return nil
}

// CheckMayHaveKeys refuses a caller that this node does not know to be a member. The keys are of the
// given generation, and the mirror must be as new as they are, or it might lack the removal that led to them.
// It returns what the mirror says of the keys.
func (l *LocalState) CheckMayHaveKeys(who pki.Subject, generation uint32) (keys *pb.KeyState, err error) {
	err = status.Error(codes.Unavailable, "this node has no current copy of the state")
	mirror := l.mirror.Load()
	if mirror == nil {
		return nil, err
	}

	mirror.View(func(state *store.State) {
		keys = state.Rotation.Keys
		id, node := pki.ID(who.PublicKey), state.Node(who.Name)
		switch {
		case state.NodeRemoval(id) != nil:
			err = RemovedStatus()
		case keys.GetGeneration() < generation:
		case node == nil || node.Record.Id != id || node.Record.Role == pb.NodeRecord_worker:
			err = status.Errorf(codes.PermissionDenied, "the cluster has no member %q with this key", who.Name)
		default:
			err = nil
		}
	})
	return keys, err
}

// IsViewer reports whether this node knows a token to be good for viewing the whole cluster.
// It lets a member's metrics be read when they matter most, which is when there is no leader to ask.
func (l *LocalState) IsViewer(token string) bool {
	mirror := l.mirror.Load()
	if mirror == nil {
		return false
	}

	var err error
	mirror.View(func(state *store.State) { _, err = checkToken(state, token, viewCluster, time.Now()) })
	return err == nil
}
