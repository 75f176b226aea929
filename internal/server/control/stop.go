package control

import (
	"cmp"
	"context"
	"fmt"
	"strings"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"muster/internal/auth/caller"
	"muster/internal/job/jobspec"
	"muster/pb"
	"muster/reconciler"
	"muster/store"
)

// This file ends jobs and allocs.

var errNoDataToAbandon = status.Error(codes.InvalidArgument, "abandon_data has no meaning in this call")

func (s *Server) StopJob(ctx context.Context, req *pb.StopJobRequest) (*pb.JobChange, error) {
	if req.Purge {
		return s.purge(ctx, req)
	} else if req.AbandonData {
		return nil, status.Error(codes.InvalidArgument, "abandon_data goes with purge; a job that is only stopped keeps its data")
	}
	return s.changeExisting(ctx, req.Job, req.RequestId, func(c *store.Change, _ *store.Job) (pb.Receipt_Effect, error) { return c.StopJob() })
}

// purge knows a retry by more than the job's name, which may be another job's by then.
func (s *Server) purge(ctx context.Context, req *pb.StopJobRequest) (*pb.JobChange, error) {
	if err := checkRequestID(req.RequestId); err != nil {
		return nil, err
	}
	who, answer := caller.Of(ctx), &pb.JobChange{}
	request := store.NewRequestID(req.RequestId, "purge job", who.Namespace, req.Job.GetNamespace(), req.Job.GetName())
	if done, err := s.Store.Recall(ctx, request, answer); done || err != nil {
		return answer, Status(err)
	}
	key, err := s.resolveJob(ctx, req.Job)
	if status.Code(err) == codes.NotFound && req.AbandonData {
		return answer, s.forgetHomes(ctx, req, request, answer, err)
	} else if err != nil {
		return nil, err
	}
	err = s.Store.Purge(ctx, key, request, answer, func(state *store.State) (*store.Change, error) {
		job, err := findJob(ctx, state, refOf(key))
		if err != nil {
			return nil, err
		}
		answer.Job, answer.Warnings = refOf(key), purgeWarnings(state, job, req.AbandonData)
		c := state.Change(key, time.Now(), who.User)
		effect, err := c.PurgeJob(req.AbandonData)
		answer.Receipt = &pb.Receipt{Request: req.RequestId, Effect: effect, Version: job.Record.Version, Change: job.Record.Change}
		return c, err
	})
	return answer, Status(err)
}

// forgetHomes is purge for a job of which only the homes are left. With none of those either, it returns missing.
func (s *Server) forgetHomes(ctx context.Context, req *pb.StopJobRequest, request store.RequestID, answer *pb.JobChange, missing error) error {
	namespace, err := namespaceFor(ctx, req.Job.GetNamespace())
	if err != nil {
		return err
	}
	key := store.JobKey{Namespace: cmp.Or(namespace, jobspec.DefaultNamespace), Name: req.Job.GetName()}
	answer.Job, answer.Receipt = refOf(key), &pb.Receipt{Request: req.RequestId, Effect: pb.Receipt_purged}
	return Status(s.Store.Purge(ctx, key, request, answer, func(state *store.State) (*store.Change, error) {
		c := state.Change(key, time.Now(), caller.Of(ctx).User)
		if state.Job(key) != nil || !c.ForgetHomes() {
			return nil, missing
		}
		return c, nil
	}))
}

func purgeWarnings(state *store.State, job *store.Job, abandonData bool) []string {
	switch data := reconciler.DataOf(state, job); {
	case data == "":
		return nil
	case abandonData:
		return []string{"abandoned: " + data}
	default:
		return []string{fmt.Sprintf("kept: %s; a new job %s goes back there", data, job.Key.Name)}
	}
}

func (s *Server) StopAlloc(ctx context.Context, req *pb.IdRequest) (*pb.JobChange, error) {
	var a *store.Alloc
	var warnings []string
	change, err := s.change(ctx, req.RequestId, func(state *store.State) (key store.JobKey, err error) {
		if a, err = findAlloc(ctx, state, req.Id); err == nil {
			key = a.Job.Key
		}
		return key, mistaken(ctx, state, req.Id, anAlloc, err)
	}, func(c *store.Change, job *store.Job) (pb.Receipt_Effect, error) {
		if req.AbandonData && c.State().Home(job, a.Slot()) != nil {
			warnings = []string{"abandoned: " + reconciler.DescribeHomes(c.State(), job, a.Slot())}
		}
		return c.StopAlloc(a, req.AbandonData)
	})
	if status.Code(err) == codes.NotFound {
		return s.releaseRemnant(ctx, req, err)
	} else if err == nil {
		change.Warnings = warnings
	}
	return change, err
}

// releaseRemnant is StopAlloc for an alloc of a purged job. With no such alloc either, it looks for an orphan.
func (s *Server) releaseRemnant(ctx context.Context, req *pb.IdRequest, missing error) (*pb.JobChange, error) {
	var found *store.Remnant
	var ids []string
	s.Store.View(func(state *store.State) {
		for r := range state.Remnants() {
			if req.Id != "" && strings.HasPrefix(r.ID, strings.ToLower(req.Id)) && caller.Of(ctx).Reaches(r.Job.Namespace) {
				found, ids = r, append(ids, r.ID)
			}
		}
	})
	if len(ids) == 0 {
		return s.stopOrphan(ctx, req.Id, missing)
	} else if len(ids) > 1 {
		return nil, ambiguous(req.Id, ids)
	}
	return s.change(ctx, req.RequestId, func(*store.State) (store.JobKey, error) { return found.Job, nil },
		func(c *store.Change, _ *store.Job) (pb.Receipt_Effect, error) { return c.ReleaseRemnant(found) })
}
