package dispatcher

import (
	"context"
	"errors"
	"io"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"muster/pb"
	"muster/store"
)

// A node that has archived logs asks for the policy every minPolicyInterval, or in a large cluster every policyGap for each node.
const (
	minPolicyInterval = 5 * time.Second
	policyGap         = 10 * time.Millisecond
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

// ListLogs asks a node which ended allocs it may have logs of.
func (d *Dispatcher) ListLogs(ctx context.Context, node string, query *pb.LogQuery) (logs []*pb.AllocLog, err error) {
	err = d.ReadLogs(ctx, node, &pb.LogRequest{List: query}, func(reply *pb.LogReply) error {
		if reply.Listed.GetPlaced().GetNode() == node {
			logs = append(logs, reply.Listed)
		}
		return nil
	})
	return logs, err
}

// GetLogPolicy implements pb.DispatcherServer.
func (d *Dispatcher) GetLogPolicy(ctx context.Context, req *pb.LogPolicyRequest) (*pb.LogPolicy, error) {
	// A leader that has been deposed might take a new job for a purged one, or have a shorter retention.
	if err := d.store.ConfirmLeadership(ctx); err != nil {
		return nil, err
	}
	policy := &pb.LogPolicy{}
	d.store.View(func(state *store.State) {
		policy.Retention = durationpb.New(state.LogRetention())
		policy.AskAgainIn = durationpb.New(max(minPolicyInterval, time.Duration(len(state.Nodes()))*policyGap))
		for id, job := range req.Jobs {
			if !state.HasJob(store.JobKey{Namespace: job.GetNamespace(), Name: job.GetName()}, id) {
				policy.PurgedJobs = append(policy.PurgedJobs, id)
			}
		}
	})
	return policy, nil
}
