package control

import (
	"cmp"
	"context"
	"iter"
	"slices"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"muster/dispatcher"
	"muster/internal/auth/caller"
	"muster/internal/server/ingress"
	"muster/pb"
	"muster/store"
)

// Server serves the Control service for one leadership.
type Server struct {
	pb.UnimplementedControlServer

	Store      *store.Store
	Dispatcher *dispatcher.Dispatcher
	Ingress    *ingress.Server
	Members    Members
	// Credentials returns the leader's, which hold the cluster's keys.
	Credentials func() *pb.Credentials
	// RotationProgress says what a rotation of the keys is doing, and whether it waits for a person.
	RotationProgress func() (text string, blocked bool)
}

// Members is what a Server needs of the leader's management of etcd's members.
type Members interface {
	// Addresses returns where the members take calls.
	Addresses() []string
	// Describe adds the members to a status.
	Describe(*pb.ClusterStatus)
	// Tolerance returns how many failures a cluster of that many members can take, once it has all the voters that it should.
	Tolerance(members int) int
	// RemoveMember calls forget, and takes a node out of etcd if it is a member, unless the cluster cannot do without it.
	RemoveMember(ctx context.Context, node string, forget func() error) error
}

// byCaller attributes something that is done now to the caller.
func byCaller(ctx context.Context) store.Attribution {
	return store.Attribution{Time: time.Now(), By: caller.Of(ctx).User}
}

// namespaceFor returns the namespace that a call is about: the one that it names, or else its caller's, if any.
func namespaceFor(ctx context.Context, named string) (string, error) {
	who := caller.Of(ctx)
	if named != "" && !who.Reaches(named) {
		return "", status.Errorf(codes.PermissionDenied, "this token reaches only the namespace %s, not %s", who.Namespace, named)
	}
	return cmp.Or(named, who.Namespace), nil
}

// view confirms the leadership with a quorum, and then calls look inside a view.
func (s *Server) view(ctx context.Context, look func(*store.State) error) error {
	err := s.Store.ConfirmLeadership(ctx)
	if err == nil {
		s.Store.View(func(state *store.State) { err = look(state) })
	}
	return Status(err)
}

// read is view for a function that returns an answer.
func read[T any](ctx context.Context, s *Server, build func(*store.State) (T, error)) (T, error) {
	var answer T
	err := s.view(ctx, func(state *store.State) (err error) {
		answer, err = build(state)
		return err
	})
	return answer, err
}

// readJob is read for the job that ref names.
func readJob[T any](ctx context.Context, s *Server, ref *pb.JobRef, build func(*store.State, *store.Job) (T, error)) (T, error) {
	return read(ctx, s, func(state *store.State) (T, error) {
		job, err := findJob(ctx, state, ref)
		if err != nil {
			var none T
			return none, explainMixUp(ctx, state, ref.GetName(), aJob, err)
		}
		return build(state, job)
	})
}

// scanAll is store.Scan for a caller that visits every item.
func scanAll[T store.Item](s *Server, items iter.Seq[T], visit func(*store.State, T)) {
	store.Scan(s.Store.Mirror, items, func(state *store.State, item T) bool {
		visit(state, item)
		return true
	})
}

// viewItem calls look in a view of its own, unless the item has been deleted. It is for work too large to share one.
func viewItem[T store.Item](s *Server, item T, look func(*store.State)) {
	scanAll(s, slices.Values([]T{item}), func(state *store.State, _ T) { look(state) })
}

// copyOf returns a sequence of nodes that may be used after the view.
func copyOf(nodes []*store.Node) iter.Seq[*store.Node] { return slices.Values(slices.Clone(nodes)) }

// awaitChange returns nil when changed is closed, or why the call must end.
func (s *Server) awaitChange(ctx context.Context, changed <-chan struct{}) error {
	select {
	case <-changed:
		return nil
	case <-ctx.Done():
		return status.FromContextError(ctx.Err()).Err()
	case <-s.Store.Context().Done():
		return Status(store.ErrDeposed)
	}
}

// throttle pauses a watcher in proportion to what its last look cost, so that
// watching something huge takes a small share of the leader.
func throttle(cost time.Duration) { time.Sleep(min(20*cost, time.Second)) }

func refOf(key store.JobKey) *pb.JobRef { return &pb.JobRef{Namespace: key.Namespace, Name: key.Name} }
