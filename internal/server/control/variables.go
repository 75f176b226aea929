package control

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"path"
	"strings"
	"unicode"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"muster/internal/auth/keyring"
	"muster/internal/base/textfmt"
	"muster/internal/job/jobspec"
	"muster/pb"
	"muster/store"
)

const (
	maxVariablePath  = 256
	maxVariableBytes = 64 << 10
)

func variableKey(ctx context.Context, ref *pb.VariableRef) (key store.VariableKey, err error) {
	if key.Namespace, err = namespaceFor(ctx, ref.GetNamespace()); err != nil {
		return key, err
	}
	key.Namespace, key.Path = cmp.Or(key.Namespace, jobspec.DefaultNamespace), strings.Trim(ref.GetPath(), "/ ")
	if err := jobspec.CheckName(key.Namespace); err != nil {
		return key, status.Error(codes.InvalidArgument, err.Error())
	}
	if len(key.Path) > maxVariablePath || path.Clean("/"+key.Path) != "/"+key.Path || key.Path == "" || strings.ContainsFunc(key.Path, unicode.IsControl) {
		return key, status.Errorf(codes.InvalidArgument, "%.40q cannot be a variable's path; give up to %d bytes, as in nomad/jobs/web", key.Path, maxVariablePath)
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
	request := store.NewRequestID(id, "put variable", key.String())
	record, err := s.Store.PutVariable(ctx, key, actOf(ctx), request, func(old *pb.VariableRecord) (*pb.VariableRecord, error) {
		return s.mergeVariable(key, old, req)
	})
	if err != nil {
		return nil, Status(err)
	}
	return variableView(key, record), nil
}

// mergeVariable lays a request over a variable's old record, which may be nil.
func (s *Server) mergeVariable(key store.VariableKey, old *pb.VariableRecord, req *pb.PutVariableRequest) (*pb.VariableRecord, error) {
	secret := keyring.Key(s.Credentials.SecretKey)
	items := map[string]string{}
	if old != nil {
		var err error
		if items, err = secret.Open(key.String(), old.Sealed); err != nil {
			return nil, err
		}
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
		return nil, status.Error(codes.InvalidArgument, "a variable needs at least one item, as KEY=VALUE; `muster var delete` removes a whole one")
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
	var paths []string
	for v := range state.Variables() {
		if v.Key.Namespace == key.Namespace && v.Key != key {
			paths = append(paths, v.Key.Path)
		}
	}
	return status.Errorf(codes.NotFound, "there is no variable %q in the namespace %s%s",
		key.Path, key.Namespace, textfmt.Suggest(key.Path, paths, "; `muster var list` lists them"))
}

func (s *Server) ListVariables(ctx context.Context, req *pb.ListVariablesRequest) (*pb.ListVariablesResponse, error) {
	namespace, err := namespaceFor(ctx, req.Namespace)
	if err != nil {
		return nil, err
	}
	return read(ctx, s, func(state *store.State) (*pb.ListVariablesResponse, error) {
		var list []*pb.Variable
		for v := range state.Variables() {
			if (namespace == "" || namespace == v.Key.Namespace) && strings.HasPrefix(v.Key.Path, strings.TrimLeft(req.Prefix, "/")) {
				list = append(list, variableView(v.Key, v.VariableRecord))
			}
		}
		list, next, err := page(req, list, func(v *pb.Variable) string { return sortKey(v.Namespace, v.Path) })
		return &pb.ListVariablesResponse{Variables: list, NextPageToken: next}, err
	})
}

func (s *Server) DeleteVariable(ctx context.Context, ref *pb.VariableRef) (*pb.DeleteVariableResponse, error) {
	key, err := variableKey(ctx, ref)
	if err != nil {
		return nil, err
	}
	if err := checkRequestID(ref.RequestId); err != nil {
		return nil, err
	}
	err = s.Store.DeleteVariable(ctx, key, actOf(ctx), store.NewRequestID(ref.RequestId, "delete variable", key.String()))
	if errors.Is(err, store.ErrNoVariable) {
		s.Store.View(func(state *store.State) { err = noSuchVariable(state, key) })
	}
	return &pb.DeleteVariableResponse{}, Status(err)
}
