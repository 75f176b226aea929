// Package control is the Control service as the leader serves it. It resolves
// names, and turns requests into store changes and state into views.
package control

import (
	"cmp"
	"context"
	"errors"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"muster/dispatcher"
	"muster/internal/auth/caller"
	"muster/internal/job/jobspec"
	"muster/pb"
	"muster/store"
)

// Server serves one term of leadership.
type Server struct {
	pb.UnimplementedControlServer

	Store       *store.Store
	Dispatcher  *dispatcher.Dispatcher
	Members     Members
	Credentials *pb.Credentials
}

// Members is the leader's care of etcd's members.
type Members interface {
	// Addresses returns where they take calls.
	Addresses() []string
	// Describe adds them to a status.
	Describe(*pb.ClusterStatus)
	// Tolerance returns how many failures a cluster of that many members can take, once its seats are settled.
	Tolerance(members int) int
	// Unseat calls forget, and takes a node out of etcd if it is a member, unless the cluster cannot do without it.
	Unseat(ctx context.Context, node string, forget func() error) error
}

func actOf(ctx context.Context) store.Act {
	return store.Act{Time: time.Now(), By: caller.Of(ctx).User}
}

// namespaceFor returns the namespace that a call is about: the one that it names, or else its caller's, if any.
func namespaceFor(ctx context.Context, named string) (string, error) {
	who := caller.Of(ctx)
	if named != "" && !who.Reaches(named) {
		return "", status.Errorf(codes.PermissionDenied, "this token reaches only the namespace %s, not %s", who.Namespace, named)
	}
	return cmp.Or(named, who.Namespace), nil
}

// Status gives an error from the store or a job file its gRPC code.
func Status(err error) error {
	_, refused := errors.AsType[store.Refusal](err)
	_, badFile := errors.AsType[*jobspec.Error](err)
	switch {
	case refused:
		return status.Error(codes.FailedPrecondition, err.Error())
	case badFile:
		return status.Error(codes.InvalidArgument, err.Error())
	case errors.Is(err, store.ErrDeposed):
		return status.Error(codes.Unavailable, err.Error())
	case errors.Is(err, store.ErrFull):
		return status.Error(codes.ResourceExhausted, err.Error())
	}
	return err
}

// read builds an answer from state that a quorum has just vouched for.
func read[T any](ctx context.Context, s *Server, build func(*store.State) (T, error)) (answer T, err error) {
	if err = s.Store.Confirm(ctx); err == nil {
		s.Store.View(func(state *store.State) { answer, err = build(state) })
	}
	return answer, Status(err)
}

// readJob is read for one job.
func readJob[T any](ctx context.Context, s *Server, ref *pb.JobRef, build func(*store.State, *store.Job) (T, error)) (T, error) {
	return read(ctx, s, func(state *store.State) (answer T, err error) {
		job, err := findJob(ctx, state, ref)
		if err != nil {
			return answer, mistaken(ctx, state, ref.GetName(), aJob, err)
		}
		return build(state, job)
	})
}

// awaitChange returns nil when changed is closed, or why the call must end.
func (s *Server) awaitChange(ctx context.Context, changed <-chan struct{}) error {
	select {
	case <-changed:
		return nil
	case <-ctx.Done():
		return status.FromContextError(ctx.Err()).Err()
	case <-s.Store.Term().Done():
		return Status(store.ErrDeposed)
	}
}

// yield pauses a follower in proportion to what its last look cost, so that
// following something huge takes a small share of the leader.
func yield(cost time.Duration) { time.Sleep(min(20*cost, time.Second)) }

func refOf(key store.JobKey) *pb.JobRef { return &pb.JobRef{Namespace: key.Namespace, Name: key.Name} }
