package control

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"muster/internal/auth/caller"
	"muster/internal/job/redact"
	"muster/internal/job/specdiff"
	"muster/pb"
	"muster/reconciler"
	"muster/store"
)

// This file says what a change to a job would do. It makes the change by the same rules as the real call, and commits nothing.

// planFunc adds a request to a change.
type planFunc func(*store.Change) (effect pb.Receipt_Effect, warnings []string, err error)

func (s *Server) PlanJob(ctx context.Context, req *pb.PlanJobRequest) (*pb.PlanJobResponse, error) {
	file, err := s.parseJob(ctx, req.Source)
	if err != nil {
		return nil, Status(err)
	}
	return s.plan(ctx, keyOf(file.Spec), func(c *store.Change) (pb.Receipt_Effect, []string, error) { return submit(c, "", file) })
}

func (c *Console) PlanChange(ctx context.Context, req *pb.PlanChangeRequest) (*pb.PlanJobResponse, error) {
	key, err := c.server.resolveJob(ctx, req.Job)
	if err != nil {
		return nil, err
	}
	return c.server.plan(ctx, key, func(change *store.Change) (pb.Receipt_Effect, []string, error) {
		if change.State().Job(key) == nil {
			return pb.Receipt_no_effect, nil, jobPurged(key)
		}
		effect, err := applyAction(change, req)
		if err != nil || change.Version == nil {
			return effect, nil, err
		}
		return effect, reconciler.Warnings(change.State(), change.Preview()), nil
	})
}

func applyAction(c *store.Change, req *pb.PlanChangeRequest) (pb.Receipt_Effect, error) {
	switch req.Action {
	case pb.PlanChangeRequest_start:
		return c.Start()
	case pb.PlanChangeRequest_restart:
		return c.Restart()
	case pb.PlanChangeRequest_revert:
		return revert(c, req.Version)
	case pb.PlanChangeRequest_trigger:
		return c.Trigger(&pb.Run{Trigger: pb.Run_manual})
	default:
		return pb.Receipt_no_effect, status.Error(codes.InvalidArgument, "give an action")
	}
}

// draftPlan is a plan that is being made.
type draftPlan struct {
	*pb.PlanJobResponse
	preview   *reconciler.Preview
	old, next *pb.JobSpec   // old is nil for a new job
	versions  []*pb.Version // whose secrets are hidden
	promoted  bool          // the change may pass its canaries
}

// plan works over as many views as the job's size calls for.
func (s *Server) plan(ctx context.Context, key store.JobKey, apply planFunc) (*pb.PlanJobResponse, error) {
	if err := s.Store.ConfirmLeadership(ctx); err != nil {
		return nil, Status(err)
	}
	feed := s.Store.FeedFromNow()
	defer feed.Close()

	var plan *draftPlan
	for complete := false; !complete; {
		var err error
		feed.Take(func(state *store.State, delta *store.Delta) {
			if plan == nil || plan.preview.Outdated() {
				plan, err = beginPlan(ctx, state, key, apply)
			}
			complete = err == nil && plan.preview.Advance(delta)
		})
		if err := cmp.Or(err, ctx.Err()); err != nil {
			return nil, Status(err)
		}
	}

	plan.finish()
	s.Store.View(func(state *store.State) {
		for _, w := range plan.Waiting {
			if state.Run(w.Run) == nil {
				w.Run = "" // the real run will have another id
			}
		}
	})
	return plan.PlanJobResponse, nil
}

// beginPlan notes what a change would do to the job's record and to its runs.
func beginPlan(ctx context.Context, state *store.State, key store.JobKey, apply planFunc) (_ *draftPlan, err error) {
	now := time.Now()
	c, job := state.Change(key, now, ""), state.Job(key)
	plan := &draftPlan{PlanJobResponse: &pb.PlanJobResponse{Job: refOf(key), Updates: map[string]*pb.Update{}}}
	plan.Effect, plan.Warnings, err = apply(c)
	if err == nil && caller.Of(ctx).IsConfined() {
		err = c.Confine(plan.Effect)
	}
	if err != nil {
		return nil, err
	}

	after := c.Preview()
	plan.next, plan.promoted = after.Spec(), after.Promoted()
	plan.versions = versionsOf(after)
	plan.preview = reconciler.NewPreview(c, now)
	for _, run := range c.Runs {
		plan.LaunchesRun = true
		plan.SkipCause = run.Record.GetCause()
	}
	if job == nil {
		return plan, nil
	}

	plan.old = job.Spec()
	plan.CurrentVersion = new(job.Record.Version)
	plan.StartsJob = job.Stopped() && !after.Stopped()
	for _, run := range job.LiveRuns() {
		if run.CancelCause() == "" && run.Number <= c.Schedule.GetCancelThrough() {
			plan.CancelsRuns++
		}
	}
	return plan, nil
}

// finish fills in the rest, outside any view.
func (p *draftPlan) finish() {
	p.Steps, p.Waiting = p.preview.Result()
	if len(p.Steps) >= reconciler.PreviewLimit {
		p.Warnings = append(p.Warnings, fmt.Sprintf("the plan ends after %d steps; the rollout would go on", len(p.Steps)))
	}

	p.Diff = specdiff.Diff(p.old, p.next, redact.Of(p.versions...))
	replacesAny := slices.ContainsFunc(p.Steps, func(step *pb.Step) bool { return step.Action == pb.Step_replace })
	for _, g := range p.next.Groups {
		oldGroup := p.old.Group(g.Name)
		if oldGroup == nil || g.Update == nil {
			continue
		}
		if specdiff.NeedsReplacement(oldGroup, g) {
			p.Updates[g.Name] = g.Update
		}
		rolls := p.Updates[g.Name] != nil || p.Effect == pb.Receipt_restarted
		if rolls && replacesAny && !p.promoted && g.Update.Canary > 0 && !g.Update.AutoPromote {
			p.NeedsPromotion = true
		}
	}
}
