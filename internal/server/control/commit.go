package control

import (
	"context"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"muster/internal/auth/caller"
	"muster/pb"
	"muster/store"
)

// This file commits a request's change to a job.

const maxRequestID = 64

func checkRequestID(id string) error {
	if len(id) > maxRequestID {
		return status.Errorf(codes.InvalidArgument, "request_id is longer than %d bytes", maxRequestID)
	}
	return nil
}

// changeFunc adds one request to a change, by one of the store's rules.
type changeFunc func(*store.Change) (pb.Receipt_Effect, error)

// confine holds a request to what its caller's namespace is allowed, if the caller is kept to one.
func confine(ctx context.Context, apply changeFunc) changeFunc {
	if !caller.Of(ctx).IsConfined() {
		return apply
	}
	return func(c *store.Change) (pb.Receipt_Effect, error) {
		c.KeptToNamespace = true
		effect, err := apply(c)
		if err != nil {
			return effect, err
		}
		return effect, c.Confine(effect)
	}
}

// commitChange commits a change to the job that find names, once for its request id.
func (s *Server) commitChange(
	ctx context.Context, request string, find func(*store.State) (store.JobKey, error), apply changeFunc,
) (*pb.JobChange, error) {
	if err := checkRequestID(request); err != nil {
		return nil, err
	}
	var result *pb.JobChange
	var wrote bool
	err := s.Store.ChangeJobContext(ctx, func(state *store.State) (*store.Change, error) {
		key, err := find(state)
		if err != nil {
			return nil, err
		}
		c := state.Change(key, time.Now(), caller.Of(ctx).User)
		receipt, err := c.ApplyOnce(request, func() (pb.Receipt_Effect, error) { return confine(ctx, apply)(c) })
		result = &pb.JobChange{Job: refOf(key), Receipt: receipt}
		wrote = c.KeyCount() > 0
		return c, err
	})

	// With no write to prove it, this may be the answer of a leader that has been deposed.
	if !wrote {
		if err := s.Store.ConfirmLeadership(ctx); err != nil {
			return nil, Status(err)
		}
	}
	return result, Status(err)
}

// changeJob is commitChange for the job that ref names, which must exist.
func (s *Server) changeJob(ctx context.Context, ref *pb.JobRef, request string, apply changeFunc) (*pb.JobChange, error) {
	find := func(state *store.State) (store.JobKey, error) { return findJobKey(ctx, state, ref) }
	return s.commitChange(ctx, request, find, apply)
}

func findJobKey(ctx context.Context, state *store.State, ref *pb.JobRef) (store.JobKey, error) {
	job, err := findJob(ctx, state, ref)
	if err != nil {
		return store.JobKey{}, explainMixUp(ctx, state, ref.GetName(), aJob, err)
	}
	return job.Key, nil
}

// resolveJob returns the key of the job that ref names, for a write that will
// itself prove this node to be the leader. Only a failure needs to be confirmed.
func (s *Server) resolveJob(ctx context.Context, ref *pb.JobRef) (key store.JobKey, err error) {
	s.Store.View(func(state *store.State) { key, err = findJobKey(ctx, state, ref) })
	if err == nil {
		return key, nil
	}
	return read(ctx, s, func(state *store.State) (store.JobKey, error) { return findJobKey(ctx, state, ref) })
}
