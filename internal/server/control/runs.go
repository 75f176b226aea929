package control

import (
	"context"
	"fmt"
	"iter"
	"maps"
	"math"
	"slices"
	"sort"
	"strings"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"muster/internal/auth/caller"
	"muster/internal/base/textfmt"
	"muster/internal/job"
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
		Job:      key,
		By:       caller.Of(ctx).User,
		Confined: caller.Of(ctx).IsConfined(),
		Run:      &pb.Run{Trigger: pb.Run_manual, Request: req.RequestId, Meta: req.Meta, Payload: req.Payload},
		Check: func(state *store.State) error {
			job, err := findJob(ctx, state, refOf(key))
			if err != nil {
				return err
			}
			if err := checkInputs(job.Spec(), req); err != nil {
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

// checkInputs refuses meta or a payload that the job's parameterized block does not allow.
func checkInputs(spec *pb.JobSpec, req *pb.TriggerJobRequest) error {
	name, takes := spec.Name, spec.Parameterized
	hasPayload := len(req.Payload) > 0
	hasInputs := hasPayload || len(req.Meta) > 0
	switch {
	case takes == nil && hasInputs:
		return fmt.Errorf("job %s takes no meta and no payload, as it has no parameterized block", name)
	case hasPayload && takes.GetPayload() == pb.Parameterized_forbidden:
		return fmt.Errorf("job %s takes no payload", name)
	case !hasPayload && takes.GetPayload() == pb.Parameterized_required:
		return fmt.Errorf("job %s needs a payload; give one with --payload FILE", name)
	case len(req.Payload) > job.MaxPayload || proto.Size(&pb.Run{Meta: req.Meta}) > job.MaxPayload:
		return fmt.Errorf("the payload, and the meta, can each be at most %d KiB; pass a path or a URL instead",
			job.MaxPayload>>10)
	}

	known := slices.Concat(takes.GetMetaRequired(), takes.GetMetaOptional())
	for _, key := range slices.Sorted(maps.Keys(req.Meta)) {
		if !slices.Contains(known, key) {
			return fmt.Errorf("job %s takes no meta %q%s", name, key, textfmt.Suggest(key, known, "; add it to meta_optional"))
		}
		if strings.ContainsRune(req.Meta[key], 0) {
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

func (s *Server) CancelRun(ctx context.Context, req *pb.IdRequest) (*pb.JobChange, error) {
	if req.AbandonData {
		return nil, errNoDataToAbandon
	}
	var run *store.Run
	find := func(state *store.State) (_ store.JobKey, err error) {
		run, err = findRun(ctx, state, req.Id)
		if err != nil {
			return store.JobKey{}, explainMixUp(ctx, state, req.Id, aRun, err)
		}
		return run.Job.Key, nil
	}
	return s.commitChange(ctx, req.RequestId, find, func(c *store.Change) (pb.Receipt_Effect, error) { return c.Cancel(run) })
}

// runPageKey orders runs from the newest to the oldest.
func runPageKey(number uint32) string { return fmt.Sprintf("%08x", ^number) }

func (s *Server) ListRuns(ctx context.Context, req *pb.ListRunsRequest) (*pb.ListRunsResponse, error) {
	p, err := newPage(req)
	if err != nil {
		return nil, err
	}
	// This is the lowest number that the pages before this one have covered.
	listed := uint32(sort.Search(math.MaxInt32, func(number int) bool { return runPageKey(uint32(number)) <= p.after }))

	var total int
	runs, err := readJob(ctx, s, req.Job, func(_ *store.State, job *store.Job) (iter.Seq[*store.Run], error) {
		if spec := job.Spec(); !spec.Batch() {
			return nil, status.Errorf(codes.FailedPrecondition,
				"job %s is a %s job, and has no runs; `muster status %[1]s` shows its allocs", spec.Name, spec.Type)
		}
		total = len(job.LiveRuns()) + len(job.EndedRuns())
		return slices.Values(slices.Collect(take(job.RunsBefore(listed), p.size+1))), nil
	})
	if err != nil {
		return nil, err
	}

	onPage := fillPage(p, runs, func(run *store.Run) string { return runPageKey(run.Number) })
	list := &pb.ListRunsResponse{RunsOmitted: uint32(total - len(onPage)), NextPageToken: p.nextToken}
	for _, run := range onPage {
		list.Runs = append(list.Runs, s.withProgress(run.Run))
	}
	return list, nil
}

func (s *Server) WatchRun(req *pb.IdRequest, stream pb.Control_WatchRunServer) error {
	ctx := stream.Context()
	found, err := read(ctx, s, func(state *store.State) (*store.Run, error) { return findRun(ctx, state, req.Id) })
	if err != nil {
		return err
	}

	var view, sent *pb.RunStatus
	var viewGeneration uint64
	for {
		var dropped, renewed bool
		began := time.Now()
		changed := s.Store.View(func(state *store.State) {
			run := state.Run(found.Id)
			dropped = run == nil
			renewed = !dropped && run.Job.Generation != viewGeneration
			if renewed {
				viewGeneration = run.Job.Generation
				view = runStatus(state, run)
			}
		})
		if dropped {
			return status.Errorf(codes.NotFound, "run %.8s is no longer on record", found.Id)
		}
		if renewed {
			view.Run = s.withProgress(view.Run)
		}
		if !view.Run.Live() {
			view.Waiting = nil // The run may have ended between the two views.
		}
		cost := time.Since(began)

		if !proto.Equal(view, sent) {
			if err := stream.Send(view); err != nil {
				return err
			}
			sent = view
		}
		if !sent.Run.Live() {
			return nil
		}
		throttle(cost)
		if err := s.awaitChange(ctx, changed); err != nil {
			return err
		}
	}
}

func runStatus(state *store.State, run *store.Run) *pb.RunStatus {
	spec := run.Job.Versions[run.Version].GetSpec()
	ofOtherRun := func(w *pb.Waiting) bool { return w.Run != run.Id }
	return &pb.RunStatus{
		Job:     refOf(run.Job.Key),
		Run:     run.Run,
		Alone:   !spec.PerNode() && spec.Slots() == 1 && len(spec.Groups) == 1 && len(spec.Groups[0].Tasks) == 1,
		Waiting: slices.DeleteFunc(reconciler.Explain(state, run.Job), ofOtherRun),
	}
}

// withProgress returns a run's record, with how far it has come if it is live.
// A run may have very many slots, so it is called outside any view, and lets writers in as it counts.
func (s *Server) withProgress(record *pb.Run) *pb.Run {
	if !record.Live() {
		return record
	}
	var current *pb.Run
	s.Store.ViewWithPauses(func(state *store.State, step func()) {
		run := state.Run(record.Id)
		switch {
		case run == nil:
		case run.Live():
			current = progressOf(run, step)
		default:
			current = run.Run
		}
	})
	if current == nil { // The run has been deleted.
		current = proto.CloneOf(record)
		current.Payload = nil
	}
	return current
}

// progressOf returns nil if the run is deleted during a step.
func progressOf(run *store.Run, step func()) *pb.Run {
	spec := run.Job.Versions[run.Version].GetSpec()
	view := reconciler.SummarizeRun(run, time.Time{}, step)
	if view == nil {
		return nil
	}
	view.Cause = run.CancelCause()
	view.Payload = nil
	view.State = pb.Run_pending
	if view.Slots > 0 {
		view.State = pb.Run_running
	}
	if !spec.PerNode() {
		view.Slots = spec.Slots()
	}
	return view
}
