package control

import (
	"context"
	"iter"
	"maps"
	"slices"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"muster/internal/job/redact"
	"muster/internal/job/specdiff"
	"muster/pb"
	"muster/store"
)

// This file holds the calls that read jobs.

func (s *Server) ListJobs(ctx context.Context, req *pb.ListJobsRequest) (*pb.ListJobsResponse, error) {
	namespace, err := namespaceFor(ctx, req.Namespace)
	if err != nil {
		return nil, err
	}
	p, err := newPage(req)
	if err != nil {
		return nil, err
	}
	jobs, err := read(ctx, s, func(state *store.State) (iter.Seq[*store.Job], error) {
		var first store.JobKey
		first.Namespace, first.Name = splitKey(p.after)
		return state.JobsFrom(namespace, first), nil
	})
	if err != nil {
		return nil, err
	}

	key := func(job *store.Job) string { return joinKey(job.Key.Namespace, job.Key.Name) }
	views := scanPage(s, p, jobs, key, jobSummary)
	return &pb.ListJobsResponse{Jobs: views, NextPageToken: p.nextToken}, nil
}

func (s *Server) GetJob(ctx context.Context, req *pb.GetJobRequest) (*pb.JobStatus, error) {
	pending, err := readJob(ctx, s, req.Job, func(state *store.State, job *store.Job) (*pendingStatus, error) {
		return beginJobStatus(state, job, int(req.MaxAllocs)), nil
	})
	if err != nil {
		return nil, err
	}
	return pending.finish(s), nil
}

func (s *Server) WatchJob(req *pb.GetJobRequest, stream pb.Control_WatchJobServer) error {
	ctx := stream.Context()
	key, err := readJob(ctx, s, req.Job, func(_ *store.State, job *store.Job) (store.JobKey, error) { return job.Key, nil })
	if err != nil {
		return err
	}

	var sentGeneration uint64
	for {
		var pending *pendingStatus
		var purged bool
		began := time.Now()
		changed := s.Store.View(func(state *store.State) {
			job := state.Job(key)
			purged = job == nil
			if !purged && job.Generation != sentGeneration {
				sentGeneration = job.Generation
				pending = beginJobStatus(state, job, int(req.MaxAllocs))
			}
		})
		if purged {
			return jobPurged(key)
		}

		if pending != nil {
			view := pending.finish(s)
			cost := time.Since(began)
			if err := stream.Send(view); err != nil {
				return err
			}
			throttle(cost)
		}
		if err := s.awaitChange(ctx, changed); err != nil {
			return err
		}
	}
}

func jobPurged(key store.JobKey) error {
	return status.Errorf(codes.NotFound, "job %s has been purged", key.Name)
}

func (s *Server) GetHistory(ctx context.Context, req *pb.GetHistoryRequest) (*pb.History, error) {
	job, err := readJob(ctx, s, req.Job, func(_ *store.State, job *store.Job) (*store.Job, error) {
		// This copy has all that the history needs, and may be read after the view.
		return &store.Job{Record: job.Record, Versions: maps.Clone(job.Versions)}, nil
	})
	if err != nil {
		return nil, err
	}

	history := &pb.History{Transitions: slices.Clone(job.Record.Transitions)}
	slices.Reverse(history.Transitions)
	numbers, secrets := job.VersionNumbers(), redact.Of(versionsOf(job)...)
	for i, n := range slices.Backward(numbers) {
		v := job.Versions[n]
		summary := &pb.VersionSummary{
			Version: n,
			Stable:  job.Stable(n),
			Current: n == job.Record.Version,
			Tags:    job.Tags(n),
			Time:    v.Time,
			By:      v.Author(),
			Note:    v.Note,
		}
		if req.Diff && i > 0 {
			summary.Diff = specdiff.Diff(job.Versions[numbers[i-1]].Spec, v.Spec, secrets)
		}
		history.Versions = append(history.Versions, summary)
	}
	return history, nil
}
