package control

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"muster/internal/auth/caller"
	"muster/internal/base/textfmt"
	"muster/internal/job/jobspec"
	"muster/pb"
	"muster/reconciler"
	"muster/store"
)

func (s *Server) TriggerJob(ctx context.Context, req *pb.TriggerJobRequest) (*pb.JobChange, error) {
	if err := checkRequestID(req.RequestId); err != nil {
		return nil, err
	}
	key, err := s.resolveJob(ctx, req.Job)
	if err != nil {
		return nil, err
	}
	receipt, err := s.Store.Trigger(ctx, store.Trigger{
		Job: key,
		By:  caller.Of(ctx).User,
		Run: &pb.Run{Trigger: pb.Run_manual, Request: req.RequestId, Meta: req.Meta, Payload: req.Payload},
		Check: func(state *store.State) error {
			job, err := findJob(ctx, state, refOf(key))
			if err != nil {
				return err
			}
			if err := checkInputs(job, req); err != nil {
				return status.Error(codes.InvalidArgument, err.Error())
			}
			return nil
		},
	})
	if err != nil {
		return nil, Status(err)
	}
	return &pb.JobChange{Job: refOf(key), Receipt: receipt}, nil
}

func checkInputs(job *store.Job, req *pb.TriggerJobRequest) error {
	name, takes := job.Key.Name, job.Spec().Parameterized
	switch given := len(req.Payload) > 0; {
	case takes == nil && (given || len(req.Meta) > 0):
		return fmt.Errorf("job %s takes no meta and no payload, as it has no parameterized block", name)
	case given && takes.GetPayload() == pb.Parameterized_forbidden:
		return fmt.Errorf("job %s takes no payload", name)
	case !given && takes.GetPayload() == pb.Parameterized_required:
		return fmt.Errorf("job %s needs a payload; give one with --payload FILE", name)
	case len(req.Payload) > jobspec.MaxPayload || proto.Size(&pb.Run{Meta: req.Meta}) > jobspec.MaxPayload:
		return fmt.Errorf("the payload, and the meta, can each be at most %d KiB; pass a path or a URL instead", jobspec.MaxPayload>>10)
	}
	known := slices.Concat(takes.GetMetaRequired(), takes.GetMetaOptional())
	for _, key := range slices.Sorted(maps.Keys(req.Meta)) {
		if !slices.Contains(known, key) {
			return fmt.Errorf("job %s takes no meta %q%s", name, key, textfmt.Suggest(key, known, "; add it to meta_optional"))
		} else if strings.ContainsRune(req.Meta[key], 0) {
			return fmt.Errorf("the meta %q holds a NUL character, which no variable can", key)
		}
	}
	for _, key := range takes.GetMetaRequired() {
		if _, ok := req.Meta[key]; !ok {
			return fmt.Errorf("job %s needs --meta %s=VALUE", name, key)
		}
	}
	return nil
}

func (s *Server) PauseJob(ctx context.Context, req *pb.JobRequest) (*pb.JobChange, error) {
	return s.simpleChange(ctx, req, func(c *store.Change) (pb.Receipt_Effect, error) { return c.Pause(true) })
}

func (s *Server) ResumeJob(ctx context.Context, req *pb.JobRequest) (*pb.JobChange, error) {
	return s.simpleChange(ctx, req, func(c *store.Change) (pb.Receipt_Effect, error) { return c.Pause(false) })
}

func (s *Server) CancelRun(ctx context.Context, req *pb.IdRequest) (*pb.JobChange, error) {
	if req.AbandonData {
		return nil, errNoDataToAbandon
	}
	var run *store.Run
	return s.change(ctx, req.RequestId, func(state *store.State) (key store.JobKey, err error) {
		if run, err = findRun(ctx, state, req.Id); err == nil {
			key = run.Job.Key
		}
		return key, mistaken(ctx, state, req.Id, aRun, err)
	}, func(c *store.Change, _ *store.Job) (pb.Receipt_Effect, error) { return c.Cancel(run) })
}

func (s *Server) ListRuns(ctx context.Context, req *pb.ListRunsRequest) (*pb.ListRunsResponse, error) {
	return readJob(ctx, s, req.Job, func(_ *store.State, job *store.Job) (*pb.ListRunsResponse, error) {
		if spec := job.Spec(); !spec.Batch() {
			return nil, status.Errorf(codes.FailedPrecondition, "job %s is a %s job, and has no runs; `muster status %[1]s` shows its allocs", spec.Name, spec.Type)
		}
		all := slices.Collect(job.NewestRuns())
		runs, next, err := page(req, all, func(r *store.Run) string { return fmt.Sprintf("%08x", ^r.Number) })
		return &pb.ListRunsResponse{Runs: viewsOf(runs, runView), RunsOmitted: uint32(len(all) - len(runs)), NextPageToken: next}, err
	})
}

func (s *Server) WatchRun(req *pb.IdRequest, stream pb.Control_WatchRunServer) error {
	ctx := stream.Context()
	first, err := read(ctx, s, func(state *store.State) (*pb.Run, error) {
		run, err := findRun(ctx, state, req.Id)
		if err != nil {
			return nil, err
		}
		return run.Run, nil
	})
	var sent *pb.RunStatus
	for seen := uint64(0); err == nil; {
		view, began := sent, time.Now()
		changed := s.Store.View(func(state *store.State) {
			if run := state.Run(first.Id); run == nil {
				err = status.Errorf(codes.NotFound, "run %.8s is no longer on record", first.Id)
			} else if run.Job.Touch != seen {
				seen, view = run.Job.Touch, &pb.RunStatus{Job: refOf(run.Job.Key), Run: runView(run)}
				spec := run.Job.Versions[run.Version].GetSpec()
				view.Alone = !spec.PerNode() && spec.Slots() == 1 && len(spec.Groups) == 1 && len(spec.Groups[0].Tasks) == 1
				view.Waiting = slices.DeleteFunc(reconciler.Explain(state, run.Job), func(w *pb.Waiting) bool { return w.Run != run.Id })
			}
		})
		cost := time.Since(began)
		if err == nil && !proto.Equal(view, sent) {
			sent, err = view, stream.Send(view)
		}
		if err != nil || !sent.Run.Live() {
			break
		}
		yield(cost)
		err = s.awaitChange(ctx, changed)
	}
	return err
}

// runViews returns a job's newest runs: at most limit, unless that is zero.
func runViews(job *store.Job, limit int) (views []*pb.Run) {
	for run := range job.NewestRuns() {
		if views = append(views, runView(run)); len(views) == limit {
			break
		}
	}
	return views
}

// runView fills in how far a live run has come.
func runView(run *store.Run) *pb.Run {
	if !run.Live() {
		return run.Run
	}
	view := reconciler.SumUp(run, time.Time{})
	if view.State, view.Cause, view.Payload = pb.Run_pending, run.Cancelled(), nil; view.Slots > 0 {
		view.State = pb.Run_running
	}
	if spec := run.Job.Versions[run.Version].GetSpec(); !spec.PerNode() {
		view.Slots = spec.Slots()
	}
	return view
}
