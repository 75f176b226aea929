package control

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"muster/pb"
	"muster/store"
)

func (s *Server) GetVariableHistory(ctx context.Context, ref *pb.VariableRef) (*pb.VariableHistory, error) {
	key, versions, err := s.findVariable(ctx, ref)
	if err != nil {
		return nil, err
	}

	history := &pb.VariableHistory{Namespace: key.Namespace, Path: key.Path}
	var previous *pb.Variable
	for _, version := range versions {
		v, err := s.open(key, version)
		if err != nil {
			return nil, err
		}
		entry := &pb.VariableVersion{Version: v.Version, Time: v.Time, By: v.By, Keys: slices.Sorted(maps.Keys(v.Items)), Readers: v.Readers}
		if previous != nil || v.Version == 0 {
			entry.Change = describeVariableChange(previous, v)
		}
		history.Versions = append(history.Versions, entry)
		previous = v
	}
	slices.Reverse(history.Versions)
	return history, nil
}

func (s *Server) RevertVariable(ctx context.Context, req *pb.RevertVariableRequest) (*pb.Variable, error) {
	key, err := variableKey(ctx, req.Variable)
	if err != nil {
		return nil, err
	}
	if req.Version == nil {
		return nil, status.Error(codes.InvalidArgument, "give the version to go back to")
	}
	id := cmp.Or(req.RequestId, req.Variable.GetRequestId())
	if err := checkRequestID(id); err != nil {
		return nil, err
	}

	edit := func(state *store.State, versions []store.VariableVersion) (store.VariableWrite, error) {
		if len(versions) == 0 {
			return store.VariableWrite{}, noSuchVariable(state, key)
		}
		version, err := findVariableVersion(key, versions, *req.Version)
		if err != nil {
			return store.VariableWrite{}, err
		}
		current, currentErr := s.openCurrent(key, versions)
		earlier, earlierErr := s.open(key, version)
		if err := errors.Join(currentErr, earlierErr); err != nil {
			return store.VariableWrite{}, err
		}
		return s.writeOver(ctx, state, key, current, earlier, fmt.Sprintf("reverted to version %d", version.Number))
	}
	written, err := s.Store.PutVariable(ctx, key, byCaller(ctx), store.NewRequestID(id, "revert variable", key.String()), edit)
	return written, Status(err)
}

func findVariableVersion(key store.VariableKey, versions []store.VariableVersion, number uint32) (store.VariableVersion, error) {
	i := slices.IndexFunc(versions, func(v store.VariableVersion) bool { return v.Number == number })
	if i < 0 {
		return store.VariableVersion{}, status.Errorf(codes.NotFound, "the variable %s has no version %d; it keeps those from %d to %d",
			key.Path, number, versions[0].Number, versions[len(versions)-1].Number)
	}
	return versions[i], nil
}

// describeVariableChange names the items that differ between two versions, and no value. It returns "" if nothing does.
// old is nil for the first version.
func describeVariableChange(old, next *pb.Variable) string {
	var added, changed, removed []string
	for _, name := range slices.Sorted(maps.Keys(next.Items)) {
		switch value, had := old.GetItems()[name]; {
		case !had:
			added = append(added, name)
		case value != next.Items[name]:
			changed = append(changed, name)
		}
	}
	for _, name := range slices.Sorted(maps.Keys(old.GetItems())) {
		if _, kept := next.Items[name]; !kept {
			removed = append(removed, name)
		}
	}

	var parts []string
	add := func(verb string, names []string) {
		if len(names) > 0 {
			parts = append(parts, verb+" "+strings.Join(names, ", "))
		}
	}
	add("added", added)
	add("changed", changed)
	add("removed", removed)
	switch {
	case slices.Equal(old.GetReaders(), next.Readers):
	case len(next.Readers) == 0:
		parts = append(parts, "closed to other jobs")
	default:
		add("opened to", next.Readers)
	}
	return strings.Join(parts, "; ")
}
