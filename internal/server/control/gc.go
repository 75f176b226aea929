package control

import (
	"context"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"muster/pb"
	"muster/store"
)

const (
	// maxCollecting is how many nodes one call has collect garbage at a time.
	maxCollecting = 500
	// collectTimeout leaves the answer time to reach a command, which waits for a minute.
	collectTimeout = 50 * time.Second
	// maxImagesNamed bounds the images that one answer lists. Each node's count has them all.
	maxImagesNamed = 1000
)

// CollectGarbage has one node, or every node, free what it can. It answers for each, also for those that it has not reached.
func (s *Server) CollectGarbage(ctx context.Context, req *pb.CollectGarbageRequest) (*pb.CollectGarbageResponse, error) {
	nodes, err := read(ctx, s, func(state *store.State) ([]*store.Node, error) {
		if req.Node == "" {
			return slices.Clone(state.Nodes()), nil
		}
		n, err := findNode(state, req.Node)
		return []*store.Node{n}, err
	})
	if err != nil {
		return nil, err
	}

	where := "every node"
	if req.Node != "" {
		where = "node " + nodes[0].Name
	}
	if err := s.Store.Log(byCaller(ctx), "garbage collected on %s", where); err != nil {
		return nil, Status(err)
	}

	ctx, cancel := context.WithTimeout(ctx, collectTimeout)
	defer cancel()
	results := make([]*pb.Reclaimed, len(nodes))
	var calls errgroup.Group
	calls.SetLimit(maxCollecting)
	for i, n := range nodes {
		calls.Go(func() error {
			results[i] = s.collectOn(ctx, n.Name)
			return nil
		})
	}
	_ = calls.Wait() // Each failure is in its node's result.

	named := 0
	for _, result := range results {
		result.RemovedImages = result.RemovedImages[:min(len(result.RemovedImages), maxImagesNamed-named)]
		named += len(result.RemovedImages)
	}
	return &pb.CollectGarbageResponse{Nodes: results}, nil
}

func (s *Server) collectOn(ctx context.Context, node string) *pb.Reclaimed {
	if ctx.Err() != nil {
		return &pb.Reclaimed{Node: node, Error: "node " + node + " was not asked, as others took too long; run `muster gc` again"}
	}

	freed, err := s.Dispatcher.Reclaim(ctx, node)
	switch {
	case err == nil:
		freed.Node = node
		return freed
	case ctx.Err() != nil:
		return &pb.Reclaimed{Node: node, Error: "node " + node + " has not finished in time, and goes on by itself"}
	}
	return &pb.Reclaimed{Node: node, Error: err.Error()}
}
