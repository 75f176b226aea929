package control

import (
	"context"
	"fmt"
	"iter"
	"path"
	"slices"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"muster/internal/auth/caller"
	"muster/internal/base/textfmt"
	"muster/pb"
	"muster/store"
)

// This file finds what a caller has named. All of it runs inside a view.

// minIDPrefix is how much of an id is taken for one where a name is expected.
// Less is more likely a slip for a name such as "a" or "3".
const minIDPrefix = 4

// findJob takes an exact name. With no namespace, the name must be unique.
func findJob(ctx context.Context, state *store.State, ref *pb.JobRef) (*store.Job, error) {
	name, who := ref.GetName(), caller.Of(ctx)
	namespace, err := namespaceFor(ctx, ref.GetNamespace())
	if err != nil {
		return nil, err
	}
	if job := state.Job(store.JobKey{Namespace: namespace, Name: name}); job != nil {
		return job, nil
	}

	named := slices.DeleteFunc(state.JobsNamed(name), func(job *store.Job) bool { return !who.Reaches(job.Key.Namespace) })
	if len(named) == 0 {
		return nil, noSuchJob(name, state.JobsFrom(who.Namespace, store.JobKey{}))
	}
	if len(named) == 1 && namespace == "" {
		return named[0], nil
	}

	namespaces := textfmt.JoinFirst(mapSlice(named, func(job *store.Job) string { return job.Key.Namespace }), 10)
	if namespace == "" {
		return nil, status.Errorf(codes.InvalidArgument,
			"there is a job %q in the namespaces %s; pick one with --namespace", name, namespaces)
	}
	return nil, status.Errorf(codes.NotFound, "there is no job %q in namespace %s, but there is in %s", name, namespace, namespaces)
}

func noSuchJob(name string, jobs iter.Seq[*store.Job]) error {
	return newLazyError(codes.NotFound, func() string {
		var names []string
		for job := range jobs {
			names = append(names, job.Key.Name)
		}

		// People also give the job's file, or one of its slots.
		stem := strings.TrimSuffix(strings.TrimSuffix(path.Base(name), ".hcl"), ".nomad")
		stem, _, _ = strings.Cut(stem, "[")
		advice := "; `muster status` lists the jobs"
		if stem != name && slices.Contains(names, stem) {
			advice = fmt.Sprintf("; did you mean %q?", stem)
		}
		return fmt.Sprintf("there is no job %q%s", name, textfmt.Suggest(name, names, advice))
	})
}

// findNode takes an exact name, or the start of an id if that is unique.
func findNode(state *store.State, name string) (*store.Node, error) {
	if n := state.Node(name); n != nil {
		return n, nil
	}
	var byID []*store.Node
	if len(name) >= minIDPrefix {
		byID = state.NodesWithIDPrefix(name)
	}

	switch len(byID) {
	case 0:
		nodes := slices.Clone(state.Nodes())
		return nil, newLazyError(codes.NotFound, func() string {
			advice := textfmt.Suggest(name, mapSlice(nodes, nodeName), "; `muster node list` lists them")
			return fmt.Sprintf("there is no node %q%s", name, advice)
		})
	case 1:
		return byID[0], nil
	default:
		slices.SortFunc(byID, func(a, b *store.Node) int { return strings.Compare(a.Name, b.Name) })
		ids := mapSlice(byID, func(n *store.Node) string { return n.Record.Id })
		return nil, status.Error(codes.InvalidArgument, ambiguousID(name, ids))
	}
}

func nodeName(n *store.Node) string { return n.Name }

func findAlloc(ctx context.Context, state *store.State, id string) (*store.Alloc, error) {
	missing := status.Errorf(codes.NotFound, "there is no alloc %q; `muster status JOB` lists a job's allocs", id)
	return findByID(ctx, id, state.AllocsFrom, func(a *store.Alloc) (string, store.JobKey) { return a.ID, a.Job.Key }, missing)
}

func findRun(ctx context.Context, state *store.State, id string) (*store.Run, error) {
	missing := status.Errorf(codes.NotFound, "there is no run %q; `muster runs JOB` lists a job's runs", id)
	return findByID(ctx, id, state.RunsFrom, func(r *store.Run) (string, store.JobKey) { return r.Id, r.Job.Key }, missing)
}

// findByID takes an id, or the start of one if that is unique among the items
// that the caller may see. from returns a snapshot of the items, in order of id.
// With no such item it returns missing.
func findByID[T any](
	ctx context.Context, given string, from func(id string) iter.Seq[*T], identify func(*T) (string, store.JobKey), missing error,
) (*T, error) {
	if given == "" {
		return nil, missing
	}
	who, prefix := caller.Of(ctx), strings.ToLower(given)
	idOf := func(item *T) string {
		id, _ := identify(item)
		return id
	}
	withPrefix := takeWhile(from(prefix), func(item *T) bool { return strings.HasPrefix(idOf(item), prefix) })
	matches := filter(withPrefix, func(item *T) bool {
		_, job := identify(item)
		return who.Reaches(job.Namespace)
	})

	var found *T
	for item := range matches {
		if idOf(item) == given {
			return item, nil
		}
		if found != nil {
			return nil, newLazyError(codes.InvalidArgument, func() string {
				return ambiguousID(given, mapSlice(slices.Collect(matches), idOf))
			})
		}
		found = item
	}
	if found == nil {
		return nil, missing
	}
	return found, nil
}

func ambiguousID(prefix string, ids []string) string {
	return fmt.Sprintf("%q could be %s; give more of the id", prefix, textfmt.JoinFirst(ids, 3))
}

// noun is a kind of thing that a caller may name, as a message says it.
type noun string

const (
	aJob    noun = "a job"
	anAlloc noun = "an alloc"
	aRun    noun = "a run"
	aNode   noun = "a node"
)

// explainMixUp improves on "there is no job", or whatever was wanted, when name
// is that of another kind of thing. It returns any other error as it is.
func explainMixUp(ctx context.Context, state *store.State, name string, wanted noun, err error) error {
	if !isNotFound(err) {
		return err
	}
	itIs := func(actual noun, advice string, args ...any) error {
		return status.Errorf(codes.NotFound, "%s is %s, not %s; %s", name, actual, wanted, fmt.Sprintf(advice, args...))
	}

	if _, jobErr := findJob(ctx, state, &pb.JobRef{Name: name}); jobErr == nil {
		switch wanted {
		case aRun:
			return itIs(aJob, "`muster runs %s` lists its runs, and `muster stop %[1]s` cancels them all", name)
		case anAlloc:
			return itIs(aJob, "`muster status %s` lists its allocs", name)
		default:
			return err // which names the job's namespace
		}
	}
	if state.Node(name) != nil && caller.Of(ctx).Namespace == "" {
		return itIs(aNode, "`muster node status %s` shows it", name)
	}

	looksLikeID := len(name) >= minIDPrefix && strings.Trim(name, "0123456789abcdef") == ""
	if !looksLikeID {
		return err
	}
	if a, allocErr := findAlloc(ctx, state, name); allocErr == nil {
		return itIs(anAlloc, "its job is %s, and `muster alloc status %s` shows it", a.Job.Key.Name, name)
	}
	if run, runErr := findRun(ctx, state, name); runErr == nil {
		return itIs(aRun, "`muster runs %s` lists it, and `muster logs %s` prints its output", run.Job.Key.Name, name)
	}
	return err
}
