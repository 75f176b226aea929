package authz

import (
	"sync/atomic"
	"time"

	"muster/internal/auth/caller"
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
