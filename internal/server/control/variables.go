package control

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"iter"
	"maps"
	"path"
	"strings"
	"unicode"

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
	maxVariablePath  = 256
	maxVariableBytes = 64 << 10
)

// variableKey returns the key that a request names, if that is valid and the caller may reach it.
func variableKey(ctx context.Context, ref *pb.VariableRef) (store.VariableKey, error) {
	namespace, err := namespaceFor(ctx, ref.GetNamespace())
	if err != nil {
		return store.VariableKey{}, err
	}
	key := store.VariableKey{Namespace: cmp.Or(namespace, job.DefaultNamespace), Path: strings.Trim(ref.GetPath(), "/ ")}
	if err := job.CheckName(key.Namespace); err != nil {
		return store.VariableKey{}, status.Error(codes.InvalidArgument, err.Error())
	}
	if !validVariablePath(key.Path) {
		return store.VariableKey{}, status.Errorf(codes.InvalidArgument,
			"%.40q cannot be a variable's path; give up to %d bytes, as in nomad/jobs/web", key.Path, maxVariablePath)
	}
	return key, nil
}

func validVariablePath(p string) bool {
	return p != "" && len(p) <= maxVariablePath && path.Clean("/"+p) == "/"+p && !strings.ContainsFunc(p, unicode.IsControl)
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

	edit := func(state *store.State, old *pb.VariableRecord) (*pb.VariableRecord, error) {
		record, err := s.mergeVariable(key, old, req)
		if err == nil && caller.Of(ctx).IsConfined() {
			err = state.CheckMayFeed(key, record.Readers)
		}
		return record, err
	}
	request := store.NewRequestID(id, "put variable", key.String())
	record, err := s.Store.PutVariable(ctx, key, byCaller(ctx), request, edit)
	if err != nil {
		return nil, Status(err)
	}
	return variableView(key, record), nil
}

// mergeVariable lays a request over a variable's old record, which may be nil.
func (s *Server) mergeVariable(
	key store.VariableKey, old *pb.VariableRecord, req *pb.PutVariableRequest,
) (*pb.VariableRecord, error) {
	secret := keyring.Key(s.Credentials.SecretKey)
	items := map[string]string{}
	if old != nil {
		opened, err := secret.Open(key.String(), old.Sealed)
		if err != nil {
			return nil, err
		}
		items = opened
	}
	maps.Copy(items, req.Items)
	for _, name := range req.RemoveItems {
		delete(items, name)
	}
	readers := old.GetReaders()
	if req.Readers != nil {
		readers = req.Readers.Jobs
	}

	if _, unnamed := items[""]; unnamed || len(items) == 0 {
		return nil, status.Error(codes.InvalidArgument,
			"a variable needs at least one item, as KEY=VALUE; `muster var delete` removes a whole one")
	}
	if proto.Size(&pb.Variable{Items: items, Readers: readers}) > maxVariableBytes {
		return nil, status.Errorf(codes.InvalidArgument, "a variable can hold at most %d KiB; split it", maxVariableBytes>>10)
	}
	sealed, err := secret.Seal(key.String(), items)
	return &pb.VariableRecord{Sealed: sealed, Readers: readers}, err
}

func (s *Server) GetVariable(ctx context.Context, ref *pb.VariableRef) (*pb.Variable, error) {
	v, err := s.findVariable(ctx, ref)
	if err != nil {
		return nil, err
	}
	view := variableView(v.Key, v.VariableRecord)
	view.Items, err = keyring.Key(s.Credentials.SecretKey).Open(v.Key.String(), v.Sealed)
	return view, err
}

func (s *Server) findVariable(ctx context.Context, ref *pb.VariableRef) (*store.Variable, error) {
	key, err := variableKey(ctx, ref)
	if err != nil {
		return nil, err
	}
	return read(ctx, s, func(state *store.State) (*store.Variable, error) {
		if v := state.Variable(key); v != nil {
			return v, nil
		}
		return nil, noSuchVariable(state, key)
	})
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
