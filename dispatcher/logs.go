package dispatcher

import (
	"context"
	"errors"
	"io"

	"muster/pb"
)

// ReadLogs asks a node for logs, and calls handle with each reply.
func (d *Dispatcher) ReadLogs(ctx context.Context, node string, req *pb.LogRequest, handle func(*pb.LogReply) error) error {
	newRequest := func(id string) *pb.LeaderMessage {
		req.Id = id
		return &pb.LeaderMessage{Message: &pb.LeaderMessage_Logs{Logs: req}}
	}
	return withReverseStream(ctx, d, node, newRequest, func(stream pb.Dispatcher_SendLogsServer) error {
		for {
			reply, err := stream.Recv()
			if errors.Is(err, io.EOF) {
				return nil
			}
			if err != nil {
				return disconnectedError(node)
			}
			if err := handle(reply); err != nil {
				return err
			}
		}
	})
}

// SendLogs implements pb.DispatcherServer. A node calls it to answer ReadLogs.
func (d *Dispatcher) SendLogs(stream pb.Dispatcher_SendLogsServer) error {
	first, err := stream.Recv()
	if err != nil {
		return err
	}
	return d.acceptReverseStream(first.Request, stream)
}
