package dispatcher

import (
	"context"

	"muster/pb"
)

// A task request asks a node to run a command in an alloc, or to say what the
// alloc's tasks use. On the wire it is a pb.Visit, which the node answers by
// calling Attend.

// taskStream is the reverse stream on which a node answers a task request.
type taskStream = pb.Dispatcher_AttendServer

// taskRequest sends a request to a node, and calls use with the stream that answers it.
func (d *Dispatcher) taskRequest(ctx context.Context, node string, req *pb.Visit, use func(taskStream) error) error {
	newRequest := func(id string) *pb.LeaderMessage {
		req.Id = id
		return &pb.LeaderMessage{Message: &pb.LeaderMessage_Visit{Visit: req}}
	}
	return withReverseStream(ctx, d, node, newRequest, use)
}

// Attend implements pb.DispatcherServer. A node calls it to answer a task request.
func (d *Dispatcher) Attend(stream pb.Dispatcher_AttendServer) error {
	first, err := stream.Recv()
	if err != nil {
		return err
	}
	return d.acceptReverseStream(first.Request, stream)
}

// Usage asks a node what an alloc's running tasks use.
func (d *Dispatcher) Usage(ctx context.Context, node, alloc string) ([]*pb.TaskUsage, error) {
	var usage []*pb.TaskUsage
	err := d.taskRequest(ctx, node, &pb.Visit{Alloc: alloc}, func(stream taskStream) error {
		reply, err := stream.Recv()
		if err != nil {
			return disconnectedError(node)
		}
		usage = reply.Usage
		return nil
	})
	return usage, err
}

// Exec has a node run the request's command, and connects the command to the
// user's stream until it has ended.
func (d *Dispatcher) Exec(node string, req *pb.Visit, user pb.Control_ExecServer) error {
	return d.taskRequest(user.Context(), node, req, func(stream taskStream) error {
		// This ends with the two streams, which close once Exec has returned.
		go forwardInput(user, stream)

		for {
			reply, err := stream.Recv()
			if err != nil {
				return disconnectedError(node)
			}
			if err := user.Send(reply.Output); err != nil {
				return err
			}
			if reply.Output.GetEnd() != nil {
				return nil
			}
		}
	})
}

// forwardInput passes a user's input to the node, until either stream ends.
func forwardInput(user pb.Control_ExecServer, node taskStream) {
	for {
		input, err := user.Recv()
		if err != nil {
			return
		}
		if err := node.Send(input); err != nil {
			return
		}
	}
}
