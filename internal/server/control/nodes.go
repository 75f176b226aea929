package control

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"muster/internal/auth/caller"
	"muster/internal/base/textfmt"
	"muster/pb"
	"muster/store"
)

func (s *Server) ListNodes(ctx context.Context, req *pb.ListNodesRequest) (*pb.ListNodesResponse, error) {
	return read(ctx, s, func(state *store.State) (*pb.ListNodesResponse, error) {
		nodes, next, err := page(req, state.Nodes(), func(n *store.Node) string { return n.Name })
		return &pb.ListNodesResponse{Nodes: viewsOf(nodes, func(n *store.Node) *pb.Node { return nodeView(state, n) }), NextPageToken: next}, err
	})
}

func (s *Server) GetNode(ctx context.Context, req *pb.GetNodeRequest) (*pb.NodeStatus, error) {
	return read(ctx, s, func(state *store.State) (*pb.NodeStatus, error) {
		n, err := findNode(state, req.Name)
		if err != nil {
			return nil, err
		}
		return &pb.NodeStatus{Node: nodeView(state, n), Allocs: allocViews(state, slices.Collect(maps.Values(n.Live))), Holdups: holdups(n)}, nil
	})
}

// holdups says what a drain waits for, other than successors that are starting.
func holdups(n *store.Node) []string {
	if n.Record.Drain == nil || len(n.Live) == 0 {
		return nil
	} else if !n.Ready() {
		return []string{fmt.Sprintf("node %s is %s; its tasks stop when it is back", n.Name, n.Record.State)}
	}
	found, seen := store.Set[string]{}, store.Set[*store.Job]{}
	for _, a := range n.Live {
		if !a.Wanted() || a.Resident() || seen.Has(a.Job) {
			continue
		}
		if seen.Add(a.Job); a.Placed.Run != "" {
			found.Add(a.Job.Key.Name + " is batch work, and has until the deadline to finish")
		}
		for _, w := range a.Job.Waiting {
			explained := func(other *pb.Waiting) bool {
				return other.Group == w.Group && other.Kind == pb.Waiting_no_room_to_replace
			}
			switch group := a.Job.GroupName(w.Group); {
			case w.Kind == pb.Waiting_no_room_to_replace:
				found.Add(fmt.Sprintf("%s fits nowhere %s", group, w.Reason))
			case w.Kind == pb.Waiting_no_room && w.Run == "" && !slices.ContainsFunc(a.Job.Waiting, explained):
				found.Add(fmt.Sprintf("%s has no room for all of its allocs as it is; `muster why %s` explains", group, a.Job.Key.Name))
			}
		}
	}
	return slices.Sorted(maps.Keys(found))
}

// nodeName resolves a name or an id.
func (s *Server) nodeName(ctx context.Context, name string) (string, error) {
	return read(ctx, s, func(state *store.State) (string, error) {
		n, err := findNode(state, name)
		if err != nil {
			return "", err
		}
		return n.Name, nil
	})
}

func (s *Server) ChangeNode(ctx context.Context, req *pb.ChangeNodeRequest) (*pb.NodeStatus, error) {
	if req.Action == pb.ChangeNodeRequest_no_action || req.Action > pb.ChangeNodeRequest_undrain || req.Deadline.AsDuration() < 0 {
		return nil, status.Error(codes.InvalidArgument, "give an action, and a deadline that is not negative")
	}
	name, err := s.nodeName(ctx, req.Name)
	if err != nil {
		return nil, err
	}
	now, by := time.Now(), " by "+caller.Of(ctx).User
	err = s.Store.EditNode(ctx, now, name, func(record *pb.NodeRecord) (string, error) {
		switch {
		case record.Id == "":
			return "", store.Refusal("node " + name + " has been removed")
		case req.Action == pb.ChangeNodeRequest_cordon:
			record.Cordoned = true
			return "cordoned" + by, nil
		case req.Action == pb.ChangeNodeRequest_undrain:
			record.Cordoned, record.Drain = false, nil
			return "opened for work" + by, nil
		case record.Drain == nil:
			record.Drain = &pb.Drain{Began: pb.Time(now)}
		}
		if record.Drain.Deadline = nil; req.Deadline != nil {
			record.Drain.Deadline = pb.Time(now.Add(req.Deadline.AsDuration()))
		}
		return "set to drain" + by, nil
	})
	if err != nil {
		return nil, Status(err)
	}
	return s.GetNode(ctx, &pb.GetNodeRequest{Name: name})
}

func (s *Server) RemoveNode(ctx context.Context, req *pb.RemoveNodeRequest) (*pb.RemoveNodeResponse, error) {
	if err := checkRequestID(req.RequestId); err != nil {
		return nil, err
	}
	answer, request := &pb.RemoveNodeResponse{}, store.NewRequestID(req.RequestId, "remove node", req.Name)
	if done, err := s.Store.Recall(ctx, request, answer); done || err != nil {
		return answer, Status(err)
	}
	how := store.Removal{Force: req.Force, AbandonData: req.AbandonData}
	name, err := read(ctx, s, func(state *store.State) (string, error) {
		n, err := findNode(state, req.Name)
		if err != nil {
			return "", err
		}
		answer.Warnings = s.removalWarnings(state, n)
		return n.Name, state.CheckRemoval(n, how)
	})
	if err == nil {
		err = s.Members.Unseat(ctx, name, func() error { return s.Store.RemoveNode(ctx, name, actOf(ctx), how, request, answer) })
	}
	return answer, Status(err)
}

// removalWarnings says what the cluster loses with a node.
func (s *Server) removalWarnings(state *store.State, n *store.Node) (warnings []string) {
	if data := state.DataOn(n.Name); len(data) > 0 {
		warnings = append(warnings, "abandoned: "+state.DescribeData(data))
	}
	if n.Record.Role == pb.NodeRecord_worker {
		return warnings
	}
	others := 0
	for _, other := range state.Nodes() {
		if other != n && other.Ready() && other.Record.Role != pb.NodeRecord_worker {
			others++
		}
	}
	if with, without := s.Members.Tolerance(others+1), s.Members.Tolerance(others); without < with {
		warnings = append(warnings, fmt.Sprintf("this lowers the failures that the cluster can take from %d to %d, as it has %s left in touch; "+
			"join another to raise that again", with, without, textfmt.Count(others, "member")))
	}
	return warnings
}
