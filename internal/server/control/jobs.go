package control

import (
	"context"
	"slices"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"muster/internal/job/jobspec"
	"muster/internal/job/specdiff"
	"muster/pb"
	"muster/store"
)

func (s *Server) ListJobs(ctx context.Context, req *pb.ListJobsRequest) (*pb.ListJobsResponse, error) {
	return read(ctx, s, func(state *store.State) (*pb.ListJobsResponse, error) {
		namespace, err := namespaceFor(ctx, req.Namespace)
		if err != nil {
			return nil, err
		}
		var jobs []*store.Job
		for job := range state.Jobs() {
			if namespace == "" || namespace == job.Key.Namespace {
				jobs = append(jobs, job)
			}
		}
		jobs, next, err := page(req, jobs, func(j *store.Job) string { return sortKey(j.Key.Namespace, j.Key.Name) })
		return &pb.ListJobsResponse{Jobs: viewsOf(jobs, jobView), NextPageToken: next}, err
	})
}

func (s *Server) GetJob(ctx context.Context, req *pb.GetJobRequest) (*pb.JobStatus, error) {
	return readJob(ctx, s, req.Job, func(state *store.State, job *store.Job) (*pb.JobStatus, error) {
		return jobStatus(state, job, int(req.MaxAllocs)), nil
	})
}

func (s *Server) WatchJob(req *pb.GetJobRequest, stream pb.Control_WatchJobServer) error {
	ctx := stream.Context()
	key, err := readJob(ctx, s, req.Job, func(_ *store.State, job *store.Job) (store.JobKey, error) { return job.Key, nil })
	for seen := uint64(0); err == nil; {
		var view *pb.JobStatus
		began := time.Now()
		changed := s.Store.View(func(state *store.State) {
			if job := state.Job(key); job == nil {
				err = status.Errorf(codes.NotFound, "job %s has been purged", key.Name)
			} else if job.Touch != seen {
				seen, view = job.Touch, jobStatus(state, job, int(req.MaxAllocs))
			}
		})
		if view != nil {
			cost := time.Since(began)
			err = stream.Send(view)
			yield(cost)
		}
		if err == nil {
			err = s.awaitChange(ctx, changed)
		}
	}
	return err
}

func (s *Server) GetHistory(ctx context.Context, req *pb.GetHistoryRequest) (*pb.History, error) {
	var specs []*pb.JobSpec
	history, err := readJob(ctx, s, req.Job, func(_ *store.State, job *store.Job) (*pb.History, error) {
		history := &pb.History{Transitions: slices.Clone(job.Record.Transitions)}
		slices.Reverse(history.Transitions)
		for _, n := range slices.Backward(job.VersionNumbers()) {
			v := job.Versions[n]
			specs = append(specs, v.Spec)
			history.Versions = append(history.Versions, &pb.VersionSummary{
				Version: n, Stable: job.Stable(n), Current: n == job.Record.Version, Tags: job.Tags(n),
				Time: v.Time, By: v.Author(), Note: v.Note,
			})
		}
		return history, nil
	})
	for i := 0; req.Diff && i < len(specs)-1; i++ {
		history.Versions[i].Diff = specdiff.Diff(specs[i+1], specs[i])
	}
	return history, err
}

func (s *Server) GetVersion(ctx context.Context, req *pb.GetVersionRequest) (*pb.GetVersionResponse, error) {
	v, err := readJob(ctx, s, req.Job, func(_ *store.State, job *store.Job) (*pb.Version, error) {
		if req.Version == "" {
			return job.Current(), nil
		}
		return job.FindVersion(req.Version)
	})
	if err != nil {
		return nil, err
	}
	file, err := jobspec.Standalone(v)
	return &pb.GetVersionResponse{Version: v, File: file}, Status(err)
}

func (s *Server) ListAllocs(ctx context.Context, req *pb.ListAllocsRequest) (*pb.ListAllocsResponse, error) {
	return read(ctx, s, func(state *store.State) (*pb.ListAllocsResponse, error) {
		var job *store.Job
		namespace, err := namespaceFor(ctx, req.Job.GetNamespace())
		if err == nil && req.Job.GetName() != "" {
			job, err = findJob(ctx, state, req.Job)
		}
		if err != nil {
			return nil, err
		}
		var allocs []*store.Alloc
		for a := range state.Allocs() {
			if (job == nil || a.Job == job) && (namespace == "" || a.Job.Key.Namespace == namespace) && (req.Node == "" || a.Placed.Node == req.Node) {
				allocs = append(allocs, a)
			}
		}
		allocs, next, err := page(req, allocs, func(a *store.Alloc) string { return a.ID })
		return &pb.ListAllocsResponse{Allocs: viewsOf(allocs, func(a *store.Alloc) *pb.Alloc { return allocView(state, a) }), NextPageToken: next}, err
	})
}

func (s *Server) GetAlloc(ctx context.Context, req *pb.GetAllocRequest) (*pb.AllocStatus, error) {
	view, err := read(ctx, s, func(state *store.State) (*pb.AllocStatus, error) {
		a, err := findAlloc(ctx, state, req.Id)
		if err != nil {
			return nil, mistaken(ctx, state, req.Id, anAlloc, err)
		}
		return &pb.AllocStatus{
			Alloc:     allocView(state, a),
			Resources: &pb.Resources{Cpu: a.Placed.Cpu, Memory: a.Placed.Memory},
			Services:  a.Group().GetServices(),
		}, nil
	})
	if err == nil && req.Usage {
		s.addUsage(ctx, view)
	}
	return view, err
}
