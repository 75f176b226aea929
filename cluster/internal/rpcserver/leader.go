package rpcserver

import (
	"context"
	"errors"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"muster/cluster/internal/authz"
	"muster/cluster/internal/enroll"
	"muster/internal/auth/caller"
	"muster/internal/base/loop"
	"muster/internal/server/control"
	"muster/pb"
	"muster/store"
)

// reauthorizeInterval is how often a call's token is checked again, because a stream may outlast its token.
const reauthorizeInterval = time.Second

// LeaderHandler authorizes and serves the leader's calls, for one period of leadership. It implements leaderconn.Handler.
type LeaderHandler struct {
	store    *store.Store
	services *drainer
	ready    <-chan struct{}
}

// NewLeaderHandler returns a handler for the given services. Users' calls wait until ready is closed. Nodes' calls do not.
func NewLeaderHandler(st *store.Store, services Services, ready <-chan struct{}) *LeaderHandler {
	return &LeaderHandler{store: st, services: newDrainer(services), ready: ready}
}

// Drain ends the calls that are in progress, waits for them, and refuses any more.
func (h *LeaderHandler) Drain() { h.services.drain() }

// Serve has the last word on a caller, because only the leader's state is sure to be current.
func (h *LeaderHandler) Serve(call authz.Call, stream grpc.ServerStream) error {
	who, err := h.authorize(call)
	if err != nil {
		return err
	}
	if call.Rule.Audience == authz.Users {
		<-h.ready
	}
	if call.Rule.Role > pb.TokenRecord_viewer {
		stream = strictStream{ServerStream: stream}
	}

	ctx, cancel := context.WithCancelCause(caller.With(stream.Context(), who))
	var reauthorizing sync.WaitGroup
	defer reauthorizing.Wait()
	defer cancel(nil)
	if call.Credentials.Token != nil {
		reauthorizing.Go(func() { h.reauthorize(ctx, call, cancel) })
	}

	err = h.services.serve(call.Method, withContext(ctx, stream))
	if cause := context.Cause(ctx); err != nil && status.Code(cause) == codes.Unauthenticated {
		return cause
	}
	return err
}

// reauthorize cancels a call once it would no longer be let in. It returns when ctx ends.
func (h *LeaderHandler) reauthorize(ctx context.Context, call authz.Call, cancel context.CancelCauseFunc) {
	for loop.Sleep(ctx, reauthorizeInterval) {
		if _, err := h.authorize(call); err != nil {
			cancel(err)
		}
	}
}

// authorize checks a call against the state. It also registers a node that joined after the restored backup was made.
func (h *LeaderHandler) authorize(call authz.Call) (who caller.Caller, err error) {
	h.store.View(func(state *store.State) { who, err = call.Authorize(state, time.Now()) })
	if errors.Is(err, authz.ErrJoinedSinceBackup) {
		return call.Caller, control.Status(enroll.Register(h.store, call.Credentials.Node, "", ""))
	}
	return who, err
}
