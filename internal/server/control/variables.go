package control

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"iter"
	"maps"
	"path"
	"slices"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"muster/internal/auth/caller"
	"muster/internal/auth/keyring"
	"muster/internal/base/textfmt"
	"muster/internal/job"
	"muster/pb"
	"muster/store"
)

const (
	maxVariableBytes = 64 << 10
)

// variableKey returns the key that a request names, if that is valid and the caller may reach it.
func variableKey(ctx context.Context, ref *pb.VariableRef) (store.VariableKey, error) {
	if ref != nil && (ref.Version != nil || ref.KeysOnly) {
		return store.VariableKey{}, status.Error(codes.InvalidArgument, "a variable's version and keys_only are for reading it")
	}
	namespace, err := namespaceFor(ctx, ref.GetNamespace())
	if err != nil {
		return store.VariableKey{}, err
	}
	key := store.VariableKey{Namespace: cmp.Or(namespace, job.DefaultNamespace), Path: strings.Trim(ref.GetPath(), "/ ")}
	if err := job.CheckName(key.Namespace); err != nil {
		return store.VariableKey{}, status.Error(codes.InvalidArgument, err.Error())
	}
	if !pb.IsVariablePath(key.Path) {
		return store.VariableKey{}, status.Errorf(codes.InvalidArgument,
			"%.40q cannot be a variable's path; give up to %d bytes, as in nomad/jobs/web", key.Path, pb.MaxVariablePath)
	}
	return key, nil
}

func variableView(key store.VariableKey, r *pb.VariableRecord) *pb.Variable {
	return &pb.Variable{Namespace: key.Namespace, Path: key.Path, Readers: r.GetReaders(), Time: r.GetTime(), By: r.GetBy()}
}

func (s *Server) PutVariable(ctx context.Context, req *pb.PutVariableRequest) (*pb.Variable, error) {
	key, err := variableKey(ctx, req.Variable)
	if err != nil {
		return nil, err
	}
	for _, glob := range req.Readers.GetJobs() {
		if _, err := path.Match(glob, ""); err != nil {
			return nil, status.Errorf(codes.InvalidArgument, "the reader %q is not a job's name or a pattern such as web-*", glob)
		}
	}
	id := cmp.Or(req.RequestId, req.Variable.GetRequestId())
	if err := checkRequestID(id); err != nil {
		return nil, err
	}

	edit := func(state *store.State, versions []store.VariableVersion) (store.VariableWrite, error) {
		old, err := s.openCurrent(key, versions)
		if err != nil {
			return store.VariableWrite{}, err
		}
		merged, err := mergeVariable(old, req)
		if err != nil {
			return store.VariableWrite{}, err
		}
		return s.writeOver(ctx, state, key, old, merged, "written")
	}
	written, err := s.Store.PutVariable(ctx, key, byCaller(ctx), store.NewRequestID(id, "put variable", key.String()), edit)
	return written, Status(err)
}

// open returns one version of a variable, with its items.
func (s *Server) open(key store.VariableKey, v store.VariableVersion) (*pb.Variable, error) {
	view := variableView(key, v.VariableRecord)
	view.Version = v.Number
	var err error
	view.Items, err = keyring.Ring(s.Credentials().SecretKeys()).Open(key.String(), v.Sealed)
	return view, err
}

// openCurrent returns the last of the versions, or nil if there are none.
func (s *Server) openCurrent(key store.VariableKey, versions []store.VariableVersion) (*pb.Variable, error) {
	if len(versions) == 0 {
		return nil, nil
	}
	return s.open(key, versions[len(versions)-1])
}

// mergeVariable lays a request over a variable's current version, which may be nil.
func mergeVariable(old *pb.Variable, req *pb.PutVariableRequest) (*pb.Variable, error) {
	merged := &pb.Variable{Items: map[string]string{}, Readers: old.GetReaders()}
	maps.Copy(merged.Items, old.GetItems())
	maps.Copy(merged.Items, req.Items)
	for _, name := range req.RemoveItems {
		delete(merged.Items, name)
	}
	if req.Readers != nil {
		merged.Readers = req.Readers.Jobs
	}

	if _, unnamed := merged.Items[""]; unnamed || len(merged.Items) == 0 {
		return nil, status.Error(codes.InvalidArgument,
			"a variable needs at least one item, as KEY=VALUE; `muster var delete` removes a whole one")
	}
	if proto.Size(merged) > maxVariableBytes {
		return nil, status.Errorf(codes.InvalidArgument, "a variable can hold at most %d KiB; split it", maxVariableBytes>>10)
	}
	return merged, nil
}

// writeOver returns the write that gives a variable the items and the readers of next, if the caller may make it.
func (s *Server) writeOver(
	ctx context.Context, state *store.State, key store.VariableKey, old, next *pb.Variable, verb string,
) (store.VariableWrite, error) {
	if caller.Of(ctx).IsConfined() {
		if err := state.CheckMayFeed(key, next.Readers); err != nil {
			return store.VariableWrite{}, err
		}
	}
	change := describeVariableChange(old, next)
	if change == "" {
		return store.VariableWrite{Verb: verb, Detail: "no change"}, nil
	}
	sealed, err := keyring.Ring(s.Credentials().SecretKeys()).Seal(key.String(), next.Items)
	return store.VariableWrite{Record: &pb.VariableRecord{Sealed: sealed, Readers: next.Readers}, Verb: verb, Detail: change}, err
}

func (s *Server) GetVariable(ctx context.Context, ref *pb.VariableRef) (*pb.Variable, error) {
	key, versions, err := s.findVariable(ctx, &pb.VariableRef{Namespace: ref.Namespace, Path: ref.Path})
	if err != nil {
		return nil, err
	}
	version := versions[len(versions)-1]
	if ref.Version != nil {
		version, err = findVariableVersion(key, versions, *ref.Version)
		if err != nil {
			return nil, err
		}
	}
	view, err := s.open(key, version)
	if err != nil {
		return nil, err
	}

	if ref.KeysOnly {
		for name := range view.Items {
			view.Items[name] = ""
		}
		return view, nil
	}
	err = s.Store.Audit(ctx, store.NamespaceSubject(key.Namespace), store.Act{
		Attribution: byCaller(ctx),
		Class:       store.AuditReads,
		Kind:        pb.Event_cluster,
		Message:     fmt.Sprintf("variable %s read", key),
		Detail:      fmt.Sprintf("version %d, with %s", view.Version, strings.Join(slices.Sorted(maps.Keys(view.Items)), ", ")),
	})
	if err != nil {
		return nil, Status(err)
	}
	return view, nil
}

// findVariable returns a variable's key and its versions, of which there is at least one.
func (s *Server) findVariable(ctx context.Context, ref *pb.VariableRef) (store.VariableKey, []store.VariableVersion, error) {
	key, err := variableKey(ctx, ref)
	if err != nil {
		return key, nil, err
	}
	versions, err := read(ctx, s, func(state *store.State) ([]store.VariableVersion, error) {
		if versions := state.VariableVersions(key); len(versions) > 0 {
			return versions, nil
		}
		return nil, noSuchVariable(state, key)
	})
	return key, versions, err
}

func noSuchVariable(state *store.State, key store.VariableKey) error {
	variables := variablesUnder(state, store.VariableKey{Namespace: key.Namespace}, store.VariableKey{})
	return newLazyError(codes.NotFound, func() string {
		var paths []string
		for v := range variables {
			if v.Key != key {
				paths = append(paths, v.Key.Path)
			}
		}
		advice := textfmt.Suggest(key.Path, paths, "; `muster var list` lists them")
		return fmt.Sprintf("there is no variable %q in the namespace %s%s", key.Path, key.Namespace, advice)
	})
}

// variablesUnder returns a snapshot of the variables, from first on, whose paths
// begin with that of prefix. They are in its namespace, or in any if it has none.
func variablesUnder(state *store.State, prefix, first store.VariableKey) iter.Seq[*store.Variable] {
	hasPrefix := func(v *store.Variable) bool { return strings.HasPrefix(v.Key.Path, prefix.Path) }
	if prefix.Namespace == "" {
		return filter(state.VariablesFrom(first), hasPrefix)
	}
	if first.Compare(prefix) < 0 {
		first = prefix
	}
	return takeWhile(state.VariablesFrom(first), func(v *store.Variable) bool {
		return v.Key.Namespace == prefix.Namespace && hasPrefix(v)
	})
}

func (s *Server) ListVariables(ctx context.Context, req *pb.ListVariablesRequest) (*pb.ListVariablesResponse, error) {
	namespace, err := namespaceFor(ctx, req.Namespace)
	if err != nil {
		return nil, err
	}
	p, err := newPage(req)
	if err != nil {
		return nil, err
	}
	variables, err := read(ctx, s, func(state *store.State) (iter.Seq[*store.Variable], error) {
		var first store.VariableKey
		first.Namespace, first.Path = splitKey(p.after)
		prefix := store.VariableKey{Namespace: namespace, Path: strings.TrimLeft(req.Prefix, "/")}
		return variablesUnder(state, prefix, first), nil
	})
	if err != nil {
		return nil, err
	}

	onPage := fillPage(p, variables, func(v *store.Variable) string { return joinKey(v.Key.Namespace, v.Key.Path) })
	views := mapSlice(onPage, func(v *store.Variable) *pb.Variable { return variableView(v.Key, v.VariableRecord) })
	return &pb.ListVariablesResponse{Variables: views, NextPageToken: p.nextToken}, nil
}

func (s *Server) DeleteVariable(ctx context.Context, ref *pb.VariableRef) (*pb.DeleteVariableResponse, error) {
	key, err := variableKey(ctx, ref)
	if err != nil {
		return nil, err
	}
	if err := checkRequestID(ref.RequestId); err != nil {
		return nil, err
	}
	err = s.Store.DeleteVariable(ctx, key, byCaller(ctx), store.NewRequestID(ref.RequestId, "delete variable", key.String()))
	if errors.Is(err, store.ErrNoVariable) {
		s.Store.View(func(state *store.State) { err = noSuchVariable(state, key) })
	}
	return &pb.DeleteVariableResponse{}, Status(err)
}
