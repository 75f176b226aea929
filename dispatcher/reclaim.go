package dispatcher

import (
	"context"
	"fmt"

	"muster/pb"
)

// Reclaim has a node free what it can now, and returns what that was.
func (d *Dispatcher) Reclaim(ctx context.Context, node string) (*pb.Reclaimed, error) {
	var freed *pb.Reclaimed
	err := d.taskRequest(ctx, node, &pb.Visit{Reclaim: true}, func(stream taskStream) error {
		reply, err := stream.Recv()
		if err != nil {
			return disconnectedError(node)
		}
		// An agent that does not know the request takes it for one about the usage of no alloc.
		if reply.Reclaimed == nil {
			return fmt.Errorf("node %s runs an older muster, which cannot do this; upgrade it", node)
		}
		freed = reply.Reclaimed
		return nil
	})
	return freed, err
}
