package control

import (
	"cmp"
	"context"
	"fmt"
	"iter"
	"strings"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"muster/internal/auth/caller"
	"muster/internal/job"
	"muster/pb"
	"muster/reconciler"
	"muster/store"
)

// This file ends jobs and allocs.

func (s *Server) StopJob(ctx context.Context, req *pb.StopJobRequest) (*pb.JobChange, error) {
	if req.Purge {
		return s.purge(ctx, req)
	}
	if req.AbandonData {
		return nil, status.Error(codes.InvalidArgument, "abandon_data goes with purge; a job that is only stopped keeps its data")
	}
	return s.changeJob(ctx, req.Job, req.RequestId, (*store.Change).StopJob)
}

// purge deletes a job. Its retries are known from the request log, because the
// job's record is gone by then, and its name may be another job's.
func (s *Server) purge(ctx context.Context, req *pb.StopJobRequest) (*pb.JobChange, error) {
	if err := checkRequestID(req.RequestId); err != nil {
		return nil, err
	}
	who, answer := caller.Of(ctx), &pb.JobChange{}
	request := store.NewRequestID(req.RequestId, "purge job", who.Namespace, req.Job.GetNamespace(), req.Job.GetName())
	if done, err := s.Store.LookupRequest(ctx, request, answer); done || err != nil {
		return answer, Status(err)
	}

	key, err := s.resolveJob(ctx, req.Job)
	if isNotFound(err) && req.AbandonData {
		return answer, s.purgeHomes(ctx, req, request, answer, err)
	}
	if err != nil {
		return nil, err
	}

	err = s.Store.Purge(ctx, key, request, answer, func(state *store.State) (*store.Change, error) {
		job, err := findJob(ctx, state, refOf(key))
		if err != nil {
			return nil, err
		}
		answer.Job = refOf(key)
		answer.Warnings = purgeWarnings(state, job, req.AbandonData)
		c := state.Change(key, time.Now(), who.User)
		effect, err := c.PurgeJob(req.AbandonData)
		answer.Receipt = &pb.Receipt{Request: req.RequestId, Effect: effect, Version: job.Record.Version, Change: job.Record.Change}
		return c, err
	})
	return answer, Status(err)
}

// purgeHomes is purge for a job of which only the homes are left. With none of those either, it returns missing.
func (s *Server) purgeHomes(
	ctx context.Context, req *pb.StopJobRequest, request store.RequestID, answer *pb.JobChange, missing error,
) error {
	namespace, err := namespaceFor(ctx, req.Job.GetNamespace())
	if err != nil {
		return err
	}
	key := store.JobKey{Namespace: cmp.Or(namespace, job.DefaultNamespace), Name: req.Job.GetName()}
	answer.Job = refOf(key)
	answer.Receipt = &pb.Receipt{Request: req.RequestId, Effect: pb.Receipt_purged}
	return Status(s.Store.Purge(ctx, key, request, answer, func(state *store.State) (*store.Change, error) {
		c := state.Change(key, time.Now(), caller.Of(ctx).User)
		if state.Job(key) != nil || !c.PurgeHomes() {
			return nil, missing
		}
		return c, nil
	}))
}

func purgeWarnings(state *store.State, job *store.Job, abandonData bool) []string {
	data := reconciler.DescribeData(state, job)
	switch {
	case data == "":
		return nil
	case abandonData:
		return []string{"abandoned: " + data}
	default:
		return []string{fmt.Sprintf("kept: %s; a new job %s goes back there", data, job.Key.Name)}
	}
}

// StopAlloc takes the id for that of a job's alloc, then of a remnant, and then of an orphan.
func (s *Server) StopAlloc(ctx context.Context, req *pb.IdRequest) (*pb.JobChange, error) {
	change, missing := s.stopJobAlloc(ctx, req)
	if !isNotFound(missing) {
		return change, missing
	}
	change, err := s.releaseRemnant(ctx, req, missing)
	if !isNotFound(err) {
		return change, err
	}
	return s.stopOrphan(ctx, req.Id, missing)
}

func (s *Server) stopJobAlloc(ctx context.Context, req *pb.IdRequest) (*pb.JobChange, error) {
	var a *store.Alloc
	find := func(state *store.State) (_ store.JobKey, err error) {
		a, err = findAlloc(ctx, state, req.Id)
		if err != nil {
			return store.JobKey{}, explainMixUp(ctx, state, req.Id, anAlloc, err)
		}
		return a.Job.Key, nil
	}

	var warnings []string
	change, err := s.commitChange(ctx, req.RequestId, find, func(c *store.Change) (pb.Receipt_Effect, error) {
		if req.AbandonData && c.State().Home(a.Job, a.Slot()) != nil {
			warnings = []string{"abandoned: " + reconciler.DescribeHomes(c.State(), a.Job, a.Slot())}
		}
		return c.StopAlloc(a, req.AbandonData)
	})
	if err != nil {
		return nil, err
	}
	change.Warnings = warnings
	return change, nil
}

// releaseRemnant is StopAlloc for an alloc of a purged job. With no such alloc, it returns missing.
func (s *Server) releaseRemnant(ctx context.Context, req *pb.IdRequest, missing error) (*pb.JobChange, error) {
	var remnant *store.Remnant
	var err error
	s.Store.View(func(state *store.State) {
		identify := func(r *store.Remnant) (string, store.JobKey) { return r.ID, r.Job }
		remnant, err = findByID(ctx, req.Id, state.RemnantsFrom, identify, missing)
	})
	if err != nil {
		return nil, err
	}

	find := func(*store.State) (store.JobKey, error) { return remnant.Job, nil }
	return s.commitChange(ctx, req.RequestId, find, func(c *store.Change) (pb.Receipt_Effect, error) {
		return c.ReleaseRemnant(remnant)
	})
}

// stopOrphan is StopAlloc for an alloc that no job knows. With no such alloc, it returns missing.
func (s *Server) stopOrphan(ctx context.Context, id string, missing error) (*pb.JobChange, error) {
	node, orphan, err := s.findOrphan(ctx, id, missing)
	if err != nil {
		return nil, err
	}
	err = s.Store.EditNode(ctx, byCaller(ctx), node, func(record *pb.NodeRecord) (string, error) {
		for _, o := range record.Orphans {
			if o.Alloc == orphan.Alloc {
				o.Stop = true
			}
		}
		return fmt.Sprintf("orphan %.8s of %s stopped", orphan.Alloc, orphan.Job), nil
	})
	if err != nil {
		return nil, Status(err)
	}
	return &pb.JobChange{
		Job:     &pb.JobRef{Namespace: orphan.Namespace, Name: orphan.Job},
		Receipt: &pb.Receipt{Effect: pb.Receipt_alloc_stopped},
	}, nil
}

// findOrphan takes the start of an id that only one orphan has.
func (s *Server) findOrphan(ctx context.Context, id string, missing error) (node string, orphan *pb.Orphan, err error) {
	if id == "" {
		return "", nil, missing
	}
	who, prefix := caller.Of(ctx), strings.ToLower(id)
	var nodes iter.Seq[*store.Node]
	s.Store.View(func(state *store.State) { nodes = copyOf(state.Nodes()) })

	var ids []string
	scanAll(s, nodes, func(_ *store.State, n *store.Node) {
		for _, o := range n.Record.Orphans {
			if strings.HasPrefix(o.Alloc, prefix) && who.Reaches(o.Namespace) {
				node = n.Name
				orphan = o
				ids = append(ids, o.Alloc)
			}
		}
	})
	switch len(ids) {
	case 0:
		return "", nil, missing
	case 1:
		return node, orphan, nil
	default:
		return "", nil, status.Error(codes.InvalidArgument, ambiguousID(id, ids))
	}
}
