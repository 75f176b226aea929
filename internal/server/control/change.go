package control

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/hex"
	"fmt"
	"slices"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"muster/internal/auth/caller"
	"muster/internal/job/jobspec"
	"muster/internal/job/specdiff"
	"muster/pb"
	"muster/reconciler"
	"muster/store"
)

func keyOf(spec *pb.JobSpec) store.JobKey {
	return store.JobKey{Namespace: spec.Namespace, Name: spec.Name}
}

func newJobID() string {
	var id [8]byte
	rand.Read(id[:])
	return hex.EncodeToString(id[:])
}

// parse reads a job file, which must be of a namespace that the caller reaches.
func parse(ctx context.Context, source *pb.Source) (*jobspec.Job, error) {
	if source == nil {
		return nil, status.Error(codes.InvalidArgument, "the request has no source, which holds the job file's text")
	}
	source.Namespace = cmp.Or(source.Namespace, caller.Of(ctx).Namespace)
	file, err := jobspec.ParseUntrusted(ctx, source)
	if err == nil {
		_, err = namespaceFor(ctx, file.Spec.Namespace)
	}
	return file, err
}

// SubmitJob implements pb.ControlServer, as do the other exported methods.
func (s *Server) SubmitJob(ctx context.Context, req *pb.SubmitJobRequest) (*pb.JobChange, error) {
	file, err := parse(ctx, req.Source)
	if err != nil {
		return nil, Status(err)
	}
	var warnings []string
	find := func(*store.State) (store.JobKey, error) { return keyOf(file.Spec), nil }
	result, err := s.change(ctx, req.RequestId, find, func(c *store.Change, _ *store.Job) (effect pb.Receipt_Effect, err error) {
		if req.IfVersion != nil {
			if err := c.ExpectVersion(*req.IfVersion); err != nil {
				return pb.Receipt_no_effect, err
			}
		}
		effect, warnings, err = submit(c, newJobID(), file)
		if req.AbandonData && err == nil {
			warnings = append(warnings, reconciler.AbandonData(c)...)
		}
		return effect, err
	})
	if err == nil {
		result.Warnings = warnings
	}
	return result, err
}

// submit is all that submitting a file does, for real or in a plan.
func submit(c *store.Change, id string, file *jobspec.Job) (effect pb.Receipt_Effect, warnings []string, err error) {
	state := c.State()
	// A file whose schedule ran out while it was in the cluster may still be submitted.
	if old := state.Job(c.Key); old == nil || !proto.Equal(old.Spec().Periodic, file.Spec.Periodic) {
		if err := file.CheckDue(time.Now()); err != nil {
			return pb.Receipt_no_effect, nil, err
		}
	}
	if effect, err = c.Submit(id, file.Spec, file.Source); effect != pb.Receipt_new_version {
		return effect, nil, err
	}
	if file.Spec.OneOff() && !onlyAdjusts(state.Job(c.Key), file.Spec) {
		if _, err := c.Trigger(&pb.Run{Trigger: pb.Run_submit}); err != nil {
			return pb.Receipt_no_effect, nil, err
		}
	}
	for _, name := range file.Spec.After.GetJobs() {
		if state.Job(store.JobKey{Namespace: c.Key.Namespace, Name: name}) == nil {
			warnings = append(warnings, fmt.Sprintf("there is no job %q yet, so nothing will start this one", name))
		}
	}
	return effect, append(warnings, reconciler.Warnings(state, c.Preview())...), nil
}

// onlyAdjusts reports whether spec is a change to a live run that applies in
// place, and so no call for another run.
func onlyAdjusts(job *store.Job, spec *pb.JobSpec) bool {
	if job == nil || len(job.LiveRuns()) == 0 {
		return false
	}
	run := job.LiveRuns()[len(job.LiveRuns())-1]
	return run.Cancelled() == "" && slices.EqualFunc(job.Versions[run.Version].Spec.Groups, spec.Groups, func(old, next *pb.Group) bool {
		return old.Count == next.Count && !specdiff.Replaces(old, next)
	})
}

func (s *Server) PlanJob(ctx context.Context, req *pb.PlanJobRequest) (*pb.PlanJobResponse, error) {
	file, err := parse(ctx, req.Source)
	if err != nil {
		return nil, Status(err)
	}
	key, now := keyOf(file.Spec), time.Now()
	return read(ctx, s, func(state *store.State) (*pb.PlanJobResponse, error) {
		c := state.Change(key, now, "")
		effect, warnings, err := submit(c, "", file)
		if err != nil {
			return nil, err
		}
		plan := &pb.PlanJobResponse{Job: refOf(key), Effect: effect, Warnings: warnings, Updates: map[string]*pb.Update{}}
		var old *pb.JobSpec
		if job := state.Job(key); job != nil {
			old, plan.CurrentVersion = job.Spec(), new(job.Record.Version)
		}
		plan.Diff = specdiff.Diff(old, file.Spec)
		plan.Steps, plan.Waiting = reconciler.Preview(state, c.Preview(), now)
		if len(plan.Steps) >= reconciler.PreviewLimit {
			plan.Warnings = append(plan.Warnings, fmt.Sprintf("the plan ends after %d steps; the rollout would go on", len(plan.Steps)))
		}
		for _, w := range plan.Waiting {
			if state.Run(w.Run) == nil { // the real run will have another id
				w.Run = ""
			}
		}
		for _, g := range file.Spec.Groups {
			if was := old.Group(g.Name); was != nil && g.Update != nil && specdiff.Replaces(was, g) {
				plan.Updates[g.Name] = g.Update
			}
		}
		return plan, nil
	})
}

func (s *Server) StartJob(ctx context.Context, req *pb.JobRequest) (*pb.JobChange, error) {
	return s.changeAbandoning(ctx, req.Job, req.RequestId, req.AbandonData, func(c *store.Change, _ *store.Job) (pb.Receipt_Effect, error) { return c.Start() })
}

// changeAbandoning is changeExisting for a request that may give up the data of slots that could not run beside it.
func (s *Server) changeAbandoning(ctx context.Context, ref *pb.JobRef, request string, abandonData bool, do act) (*pb.JobChange, error) {
	var warnings []string
	result, err := s.changeExisting(ctx, ref, request, func(c *store.Change, job *store.Job) (pb.Receipt_Effect, error) {
		effect, err := do(c, job)
		if abandonData && err == nil {
			warnings = reconciler.AbandonData(c)
		}
		return effect, err
	})
	if err == nil {
		result.Warnings = warnings
	}
	return result, err
}

func (s *Server) RestartJob(ctx context.Context, req *pb.JobRequest) (*pb.JobChange, error) {
	return s.simpleChange(ctx, req, (*store.Change).Restart)
}

func (s *Server) PromoteJob(ctx context.Context, req *pb.JobRequest) (*pb.JobChange, error) {
	return s.simpleChange(ctx, req, (*store.Change).Promote)
}

func (s *Server) simpleChange(ctx context.Context, req *pb.JobRequest, do func(*store.Change) (pb.Receipt_Effect, error)) (*pb.JobChange, error) {
	if req.AbandonData {
		return nil, errNoDataToAbandon
	}
	return s.changeExisting(ctx, req.Job, req.RequestId, func(c *store.Change, _ *store.Job) (pb.Receipt_Effect, error) { return do(c) })
}

func (s *Server) ScaleJob(ctx context.Context, req *pb.ScaleJobRequest) (*pb.JobChange, error) {
	if req.Count == nil {
		return nil, status.Error(codes.InvalidArgument, "give a count")
	} else if *req.Count > jobspec.MaxCount {
		return nil, status.Errorf(codes.InvalidArgument, "a count can be at most %d", jobspec.MaxCount)
	}
	return s.changeExisting(ctx, req.Job, req.RequestId, func(c *store.Change, _ *store.Job) (pb.Receipt_Effect, error) {
		return c.Scale(req.Group, *req.Count)
	})
}

func (s *Server) RevertJob(ctx context.Context, req *pb.RevertJobRequest) (*pb.JobChange, error) {
	return s.changeAbandoning(ctx, req.Job, req.RequestId, req.AbandonData, func(c *store.Change, job *store.Job) (pb.Receipt_Effect, error) {
		to, err := job.FindVersion(req.Version)
		if err != nil {
			return pb.Receipt_no_effect, err
		}
		return c.Revert(to)
	})
}

func (s *Server) TagVersion(ctx context.Context, req *pb.TagVersionRequest) (*pb.JobChange, error) {
	if req.Stable == (req.Tag != "") {
		return nil, status.Error(codes.InvalidArgument, "give either a tag or stable")
	}
	if err := jobspec.CheckName(req.Tag); err != nil && !req.Stable {
		return nil, status.Error(codes.InvalidArgument, err.Error())
	}
	return s.changeExisting(ctx, req.Job, req.RequestId, func(c *store.Change, job *store.Job) (pb.Receipt_Effect, error) {
		v, err := job.FindVersion(req.Version)
		switch {
		case err != nil:
			return pb.Receipt_no_effect, err
		case req.Stable:
			return c.MarkStable(v.Version, !req.Remove), nil
		case req.Remove:
			return c.Untag(v.Version, req.Tag)
		default:
			return c.Tag(v.Version, req.Tag)
		}
	})
}
