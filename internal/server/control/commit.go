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

// act is one of the store's rules, bound to a request. job is nil if there is none yet.
type act func(c *store.Change, job *store.Job) (pb.Receipt_Effect, error)

// change commits an act, once for its request id, on the job that find names.
func (s *Server) change(ctx context.Context, request string, find func(*store.State) (store.JobKey, error), do act) (*pb.JobChange, error) {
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
		receipt, err := c.Once(request, func() (pb.Receipt_Effect, error) { return do(c, state.Job(key)) })
		result, wrote = &pb.JobChange{Job: refOf(key), Receipt: receipt}, c.Size() > 0
		return c, err
	})
	// With no write to prove it, this may be the answer of a leader that has been deposed.
	if !wrote {
		if stale := s.Store.Confirm(ctx); stale != nil {
			err = stale
		}
	}
	return result, Status(err)
}

func (s *Server) changeExisting(ctx context.Context, ref *pb.JobRef, request string, do act) (*pb.JobChange, error) {
	return s.change(ctx, request, func(state *store.State) (store.JobKey, error) { return findJobKey(ctx, state, ref) }, do)
}

func findJobKey(ctx context.Context, state *store.State, ref *pb.JobRef) (store.JobKey, error) {
	job, err := findJob(ctx, state, ref)
	if err != nil {
		return store.JobKey{}, mistaken(ctx, state, ref.GetName(), aJob, err)
	}
	return job.Key, nil
}

// resolveJob returns the key of the job that ref names, for a write that will
// itself prove this node to be the leader. Only a failure needs a quorum's word.
func (s *Server) resolveJob(ctx context.Context, ref *pb.JobRef) (key store.JobKey, err error) {
	s.Store.View(func(state *store.State) { key, err = findJobKey(ctx, state, ref) })
	if err == nil {
		return key, nil
	}
	return read(ctx, s, func(state *store.State) (store.JobKey, error) { return findJobKey(ctx, state, ref) })
}
