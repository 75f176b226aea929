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
	"muster/internal/job/hcl"
	"muster/internal/job/specdiff"
	"muster/pb"
	"muster/reconciler"
	"muster/store"
)

// This file submits a job file.

func keyOf(spec *pb.JobSpec) store.JobKey {
	return store.JobKey{Namespace: spec.Namespace, Name: spec.Name}
}

func newJobID() string {
	var id [8]byte
	rand.Read(id[:])
	return hex.EncodeToString(id[:])
}

// parseJob reads a job file, which must be one that the caller may run.
func (s *Server) parseJob(ctx context.Context, source *pb.Source) (*hcl.File, error) {
	if source == nil {
		return nil, status.Error(codes.InvalidArgument, "the request has no source, which holds the job file's text")
	}
	source.Namespace = cmp.Or(source.Namespace, caller.Of(ctx).Namespace)
	file, err := hcl.ParseUntrusted(ctx, source)
	if err != nil {
		return nil, err
	}
	if _, err := namespaceFor(ctx, file.Spec.Namespace); err != nil {
		return nil, err
	}
	if !caller.Of(ctx).IsConfined() {
		return file, nil
	}

	// The leadership is confirmed, since an admin may have just allowed more.
	return file, s.view(ctx, func(state *store.State) error {
		if !state.Namespace(file.Spec.Namespace).Allows(pb.AllowRawExec) {
			preferExec(file.Spec)
		}
		return state.CheckAllowed(file.Spec)
	})
}

// preferExec has the tasks that can run under either raw_exec or exec, as a bare command can, run under exec.
func preferExec(spec *pb.JobSpec) {
	for _, g := range spec.Groups {
		for i, task := range g.Tasks {
			g.Tasks[i] = task.ForNode(nil)
		}
	}
}

func (s *Server) SubmitJob(ctx context.Context, req *pb.SubmitJobRequest) (*pb.JobChange, error) {
	file, err := s.parseJob(ctx, req.Source)
	if err != nil {
		return nil, Status(err)
	}

	var warnings []string
	find := func(*store.State) (store.JobKey, error) { return keyOf(file.Spec), nil }
	result, err := s.commitChange(ctx, req.RequestId, find, func(c *store.Change) (effect pb.Receipt_Effect, err error) {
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
	if err != nil {
		return nil, err
	}
	s.Store.View(func(state *store.State) { result.Addresses, result.Warnings = s.Ingress.Announce(state, file.Spec) })
	result.Warnings = append(warnings, result.Warnings...)
	return result, nil
}

// submit is all that submitting a file does, for real or in a plan.
func submit(c *store.Change, id string, file *hcl.File) (effect pb.Receipt_Effect, warnings []string, err error) {
	state := c.State()
	// A file whose schedule ran out while it was in the cluster may still be submitted.
	if old := state.Job(c.Key); old == nil || !proto.Equal(old.Spec().Periodic, file.Spec.Periodic) {
		if err := file.CheckDue(time.Now()); err != nil {
			return pb.Receipt_no_effect, nil, err
		}
	}
	effect, err = c.Submit(id, file.Spec, file.Source)
	if effect != pb.Receipt_new_version {
		return effect, nil, err
	}

	if file.Spec.OneOff() && !appliesInPlace(state.Job(c.Key), file.Spec) {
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

// appliesInPlace reports whether spec is a change that a live run can take
// as it is, and so calls for no other run.
func appliesInPlace(job *store.Job, spec *pb.JobSpec) bool {
	if job == nil || len(job.LiveRuns()) == 0 {
		return false
	}
	run := job.LiveRuns()[len(job.LiveRuns())-1]
	if run.CancelCause() != "" {
		return false
	}
	return slices.EqualFunc(job.Versions[run.Version].Spec.Groups, spec.Groups, func(old, next *pb.Group) bool {
		return old.Count == next.Count && !specdiff.NeedsReplacement(old, next)
	})
}
