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

// shortestGuess is how much of an id is taken for one where a name is expected.
// Less is more likely a slip for a name such as "a" or "3".
const shortestGuess = 4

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
	var found *store.Job
	var homes []string
	for _, job := range state.JobsNamed(name) {
		if who.Reaches(job.Key.Namespace) {
			found, homes = job, append(homes, job.Key.Namespace)
		}
	}
	slices.Sort(homes)
	switch {
	case len(homes) == 1 && namespace == "":
		return found, nil
	case len(homes) > 0 && namespace == "":
		return nil, status.Errorf(codes.InvalidArgument, "there is a job %q in the namespaces %s; pick one with --namespace", name, textfmt.Some(homes, 10))
	case len(homes) > 0:
		return nil, status.Errorf(codes.NotFound, "there is no job %q in namespace %s, but there is in %s", name, namespace, textfmt.Some(homes, 10))
	}
	var names []string
	for job := range state.Jobs() {
		if who.Reaches(job.Key.Namespace) {
			names = append(names, job.Key.Name)
		}
	}
	advice := "; `muster status` lists the jobs"
	// People also give the job's file, or one of its slots.
	if stem, _, _ := strings.Cut(strings.TrimSuffix(strings.TrimSuffix(path.Base(name), ".hcl"), ".nomad"), "["); stem != name && slices.Contains(names, stem) {
		advice = fmt.Sprintf("; did you mean %q?", stem)
	}
	return nil, status.Errorf(codes.NotFound, "there is no job %q%s", name, textfmt.Suggest(name, names, advice))
}

// findNode takes an exact name, or the start of an id if that is unique.
func findNode(state *store.State, name string) (*store.Node, error) {
	if n := state.Node(name); n != nil {
		return n, nil
	}
	var found *store.Node
	var names, ids []string
	for _, n := range state.Nodes() {
		if names = append(names, n.Name); len(name) >= shortestGuess && strings.HasPrefix(n.Record.Id, name) {
			found, ids = n, append(ids, n.Record.Id)
		}
	}
	switch len(ids) {
	case 0:
		return nil, status.Errorf(codes.NotFound, "there is no node %q%s", name, textfmt.Suggest(name, names, "; `muster node list` lists them"))
	case 1:
		return found, nil
	}
	return nil, ambiguous(name, ids)
}

func findAlloc(ctx context.Context, state *store.State, id string) (*store.Alloc, error) {
	missing := fmt.Sprintf("there is no alloc %q; `muster status JOB` lists a job's allocs", id)
	return findByID(caller.Of(ctx), id, state.Alloc, state.Allocs(), func(a *store.Alloc) (string, *store.Job) { return a.ID, a.Job }, missing)
}

func findRun(ctx context.Context, state *store.State, id string) (*store.Run, error) {
	missing := fmt.Sprintf("there is no run %q; `muster runs JOB` lists a job's runs", id)
	return findByID(caller.Of(ctx), id, state.Run, state.Runs(), func(r *store.Run) (string, *store.Job) { return r.Id, r.Job }, missing)
}

// findByID takes an id, or the start of one if that is unique.
func findByID[T any](who caller.Caller, id string, get func(string) *T, all iter.Seq[*T], about func(*T) (string, *store.Job), missing string) (*T, error) {
	if exact := get(id); exact != nil {
		all = slices.Values([]*T{exact})
	}
	var ids []string
	for candidate := range all {
		if whole, job := about(candidate); id != "" && strings.HasPrefix(whole, strings.ToLower(id)) && who.Reaches(job.Key.Namespace) {
			ids = append(ids, whole)
		}
	}
	switch slices.Sort(ids); len(ids) {
	case 0:
		return nil, status.Error(codes.NotFound, missing)
	case 1:
		return get(ids[0]), nil
	}
	return nil, ambiguous(id, ids)
}

func ambiguous(start string, ids []string) error {
	return status.Error(codes.InvalidArgument, fmt.Sprintf("%q could be %s; give more of the id", start, textfmt.Some(ids, 3)))
}

const aJob, anAlloc, aRun = "a job", "an alloc", "a run"

// mistaken improves on "there is no job", or whatever was wanted, when name is that of another kind of thing.
func mistaken(ctx context.Context, state *store.State, name, wanted string, err error) error {
	if status.Code(err) != codes.NotFound {
		return err
	}
	is := func(kind, advice string, args ...any) error {
		return status.Errorf(codes.NotFound, "%s is %s, not %s; %s", name, kind, wanted, fmt.Sprintf(advice, args...))
	}
	if _, noJob := findJob(ctx, state, &pb.JobRef{Name: name}); noJob == nil {
		switch wanted {
		case aRun:
			return is(aJob, "`muster runs %s` lists its runs, and `muster stop %[1]s` cancels them all", name)
		case anAlloc:
			return is(aJob, "`muster status %s` lists its allocs", name)
		}
		return err // which names its namespace
	}
	if state.Node(name) != nil && caller.Of(ctx).Namespace == "" {
		return is("a node", "`muster node status %s` shows it", name)
	}
	// Looking for an id goes through every alloc.
	if len(name) < shortestGuess || strings.Trim(name, "0123456789abcdef") != "" {
		return err
	}
	if a, noAlloc := findAlloc(ctx, state, name); noAlloc == nil {
		return is(anAlloc, "its job is %s, and `muster alloc status %s` shows it", a.Job.Key.Name, name)
	}
	if run, noRun := findRun(ctx, state, name); noRun == nil {
		return is(aRun, "`muster runs %s` lists it, and `muster logs %s` prints its output", run.Job.Key.Name, name)
	}
	return err
}
