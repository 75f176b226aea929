package control

import (
	"context"
	"iter"
	"slices"

	"muster/internal/health"
	"muster/pb"
	"muster/store"
)

func (s *Server) GetNetwork(ctx context.Context, req *pb.GetNetworkRequest) (*pb.GetNetworkResponse, error) {
	p, err := newPage(req)
	if err != nil {
		return nil, err
	}
	response := &pb.GetNetworkResponse{}
	nodes, err := read(ctx, s, func(state *store.State) (iter.Seq[*store.Node], error) {
		response.Range = state.NetworkRange().String()
		response.ClusterPorts = state.ClusterPorts()
		if req.Node == "" {
			return copyOf(state.NodesFrom(p.after)), nil
		}
		n, err := findNode(state, req.Node)
		return slices.Values([]*store.Node{n}), err
	})
	if err != nil {
		return nil, err
	}
	response.Nodes = scanPage(s, p, nodes, nodeName, s.nodeNetwork)
	response.NextPageToken = p.nextToken
	return response, nil
}

func (s *Server) nodeNetwork(state *store.State, n *store.Node) *pb.NodeNetwork {
	info := n.Record.Info
	view := &pb.NodeNetwork{
		Node:      n.Name,
		Subnet:    state.Subnet(n.Name).GetPrefix(),
		Endpoint:  state.TunnelEndpoint(n),
		Allocs:    uint32(n.PrivateAllocs),
		Unusable:  health.DescribeClash(state, n),
		Connected: n.Online,
		Tunnels:   s.Dispatcher.Tunnels(state, n.Name),
	}
	if n.HasInfo() && !info.HasPrivateNetwork() {
		view.Unusable = "it needs " + info.NetworkLack().Need()
	}
	for _, p := range judge(state).Network(n) {
		view.Warnings = append(view.Warnings, p.Summary+": "+p.Cause+"; "+p.Cure)
	}
	return view
}
