package control

import (
	"context"
	"fmt"
	"iter"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"muster/internal/base/textfmt"
	"muster/internal/health"
	"muster/internal/health/problem"
	"muster/pb"
	"muster/store"
)

func (s *Server) ListNodes(ctx context.Context, req *pb.ListNodesRequest) (*pb.ListNodesResponse, error) {
	p, err := newPage(req)
	if err != nil {
		return nil, err
	}
	nodes, err := read(ctx, s, func(state *store.State) (iter.Seq[*store.Node], error) {
		return copyOf(state.NodesFrom(p.after)), nil
	})
	if err != nil {
		return nil, err
	}
	views := scanPage(s, p, nodes, nodeName, nodeView)
	return &pb.ListNodesResponse{Nodes: views, NextPageToken: p.nextToken}, nil
}

func (s *Server) GetNode(ctx context.Context, req *pb.GetNodeRequest) (*pb.NodeStatus, error) {
	var allocs pendingAllocs
	view, err := read(ctx, s, func(state *store.State) (*pb.NodeStatus, error) {
		n, err := findNode(state, req.Name)
		if err != nil {
			return nil, err
		}
		allocs = beginAllocs(state, assignedTo(n), len(n.Assigned))
		return &pb.NodeStatus{
			Node:     nodeView(state, n),
			Holdups:  health.DrainHoldups(n),
			Problems: judge(state).Node(n),
			Usage:    nodeRow(n),
		}, nil
	})
	if err != nil {
		return nil, err
	}
	view.Allocs = allocs.finish(s)
	s.addNodeUse(view.Usage)
	view.Usage.History = s.Dispatcher.UsageTable.NodeHistory(view.Node.Name, time.Now())
	return view, nil
}

func nodeView(state *store.State, n *store.Node) *pb.Node {
	r := n.Record
	return &pb.Node{
		Name:         n.Name,
		Id:           r.Id,
		State:        r.State,
		Role:         r.Role,
		Leader:       n.Name == state.Leader.GetNode(),
		Connected:    n.Online,
		Cause:        r.Cause,
		Info:         r.Info,
		Cordoned:     r.Cordoned,
		Drain:        r.Drain,
		DiskPressure: r.DiskPressure,
		Used:         &pb.Resources{Cpu: uint32(n.Used.CPU), Memory: uint32(n.Used.Memory)},
		Allocs:       uint32(len(n.Assigned)),
		Orphans:      r.Orphans,
		Flapping:     r.Flapping,
		Problem:      problem.Worst(judge(state).Node(n)),
	}
}

func (s *Server) ChangeNode(ctx context.Context, req *pb.ChangeNodeRequest) (*pb.NodeStatus, error) {
	badAction := req.Action == pb.ChangeNodeRequest_no_action || req.Action > pb.ChangeNodeRequest_undrain
	if badAction || req.Deadline.AsDuration() < 0 {
		return nil, status.Error(codes.InvalidArgument, "give an action, and a deadline that is not negative")
	}
	n, err := read(ctx, s, func(state *store.State) (*store.Node, error) { return findNode(state, req.Name) })
	if err != nil {
		return nil, err
	}

	who := byCaller(ctx)
	err = s.Store.EditNode(ctx, who, n.Name, func(record *pb.NodeRecord) (string, error) {
		if record.Id == "" {
			return "", store.Refusal("node " + n.Name + " has been removed")
		}
		return applyNodeAction(record, req, who.Time), nil
	})
	if err != nil {
		return nil, Status(err)
	}
	return s.GetNode(ctx, &pb.GetNodeRequest{Name: n.Name})
}

// applyNodeAction edits a node's record, and says what it has done.
func applyNodeAction(record *pb.NodeRecord, req *pb.ChangeNodeRequest, now time.Time) string {
	switch req.Action {
	case pb.ChangeNodeRequest_cordon:
		record.Cordoned = true
		return "cordoned"
	case pb.ChangeNodeRequest_undrain:
		record.Cordoned = false
		record.Drain = nil
		return "opened for work"
	}

	if record.Drain == nil {
		record.Drain = &pb.Drain{Began: pb.Time(now)}
	}
	record.Drain.Deadline = nil
	if req.Deadline != nil {
		record.Drain.Deadline = pb.Time(now.Add(req.Deadline.AsDuration()))
		return "set to drain within " + req.Deadline.AsDuration().String()
	}
	return "set to drain"
}

func (s *Server) RemoveNode(ctx context.Context, req *pb.RemoveNodeRequest) (*pb.RemoveNodeResponse, error) {
	if err := checkRequestID(req.RequestId); err != nil {
		return nil, err
	}
	answer := &pb.RemoveNodeResponse{}
	request := store.NewRequestID(req.RequestId, "remove node", req.Name)
	if done, err := s.Store.LookupRequest(ctx, request, answer); done || err != nil {
		return answer, Status(err)
	}

	how := store.RemovalOptions{Force: req.Force, AbandonData: req.AbandonData}
	var isMember bool
	var nodes iter.Seq[*store.Node]
	n, err := read(ctx, s, func(state *store.State) (*store.Node, error) {
		n, err := findNode(state, req.Name)
		if err != nil {
			return nil, err
		}
		if data := state.DataOn(n.Name); len(data) > 0 {
			answer.Warnings = append(answer.Warnings, "abandoned: "+state.DescribeData(data))
		}
		isMember = n.Record.Role != pb.NodeRecord_worker
		nodes = copyOf(state.Nodes())
		return n, state.CheckRemoval(n, how)
	})
	if err != nil {
		return nil, err
	}
	if isMember {
		answer.Warnings = append(answer.Warnings, s.toleranceWarnings(n, nodes)...)
		answer.Warnings = append(answer.Warnings, s.exposureWarnings(n.Name)...)
		answer.RotatesKeys = true
	}

	err = s.Members.RemoveMember(ctx, n.Name, func() error {
		return s.Store.RemoveNode(ctx, n.Name, byCaller(ctx), how, request, answer)
	})
	return answer, Status(err)
}

// toleranceWarnings warns if the cluster can take fewer failures without a member.
func (s *Server) toleranceWarnings(member *store.Node, nodes iter.Seq[*store.Node]) []string {
	others := 0
	scanAll(s, nodes, func(_ *store.State, n *store.Node) {
		if n != member && n.Ready() && n.Record.Role != pb.NodeRecord_worker {
			others++
		}
	})
	with, without := s.Members.Tolerance(others+1), s.Members.Tolerance(others)
	if without >= with {
		return nil
	}
	return []string{fmt.Sprintf("this lowers the failures that the cluster can take from %d to %d, as it has %s left in touch; "+
		"join another to raise that again", with, without, textfmt.Count(others, "member"))}
}
