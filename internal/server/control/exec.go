package control

import (
	"context"
	"fmt"
	"slices"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"muster/internal/auth/caller"
	"muster/internal/base/textfmt"
	"muster/pb"
	"muster/store"
)

// usagePatience is how long an alloc's status waits for the figures from its node. It outlasts the node's own wait.
const usagePatience = 6 * time.Second

func (s *Server) addUsage(ctx context.Context, view *pb.AllocStatus) {
	if view.Alloc.State != pb.Alloc_running {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, usagePatience)
	defer cancel()
	var err error
	if view.Usage, err = s.Dispatcher.Usage(ctx, view.Alloc.NodeName, view.Alloc.Id); ctx.Err() != nil {
		view.NoUsage = fmt.Sprintf("node %s does not answer", view.Alloc.NodeName)
	} else if err != nil {
		view.NoUsage = err.Error()
	}
}

func (s *Server) Exec(stream pb.Control_ExecServer) error {
	first, err := stream.Recv()
	if err != nil {
		return err
	}
	start := first.GetStart()
	if len(start.GetArgv()) == 0 {
		return status.Error(codes.InvalidArgument, "there is no command to run")
	}
	ctx := stream.Context()
	place, err := read(ctx, s, func(state *store.State) (*pb.ExecPlace, error) { return findPlace(ctx, state, start) })
	if err != nil {
		return err
	}
	if err := stream.Send(&pb.ExecOutput{Place: place}); err != nil {
		return err
	}
	if _, err := stream.Recv(); err != nil {
		return err
	}
	start.Task = place.Task
	if err := s.Dispatcher.Exec(place.NodeName, &pb.Visit{Alloc: place.Alloc, Exec: start, By: caller.Of(ctx).User}, stream); err != nil {
		return status.Error(codes.Aborted, err.Error())
	}
	return nil
}

// findPlace takes the target for a job, of which it picks the first alloc that will do, and failing that for an alloc.
func findPlace(ctx context.Context, state *store.State, start *pb.ExecStart) (*pb.ExecPlace, error) {
	job, err := findJob(ctx, state, start.Target)
	if status.Code(err) == codes.NotFound {
		if a, noAlloc := findAlloc(ctx, state, start.Target.GetName()); noAlloc == nil {
			return placeIn(state, a, start.Task)
		} else if status.Code(noAlloc) != codes.NotFound {
			err = noAlloc
		}
	}
	if err != nil {
		return nil, err
	}
	var allocs []*store.Alloc
	for _, slot := range job.Slots {
		if a := slot.Last(); a != nil && a.Wanted() {
			allocs = append(allocs, a)
		}
	}
	slices.SortFunc(allocs, func(a, b *store.Alloc) int { return a.Slot().Compare(b.Slot()) })
	err = status.Errorf(codes.FailedPrecondition, "job %s has no running alloc; see `muster why %[1]s`", job.Key.Name)
	for i, a := range allocs {
		place, unfit := placeIn(state, a, start.Task)
		if unfit == nil {
			return place, nil
		} else if i == 0 || status.Code(err) == codes.NotFound {
			err = unfit
		}
	}
	return nil, err
}

// placeIn takes the named task, or else the group's leader or its only main task.
func placeIn(state *store.State, a *store.Alloc, task string) (*pb.ExecPlace, error) {
	var all, main []string
	for _, t := range a.Group().GetTasks() {
		if all = append(all, t.Name); t.Leader && task == "" {
			task = t.Name
		} else if t.Lifecycle == nil {
			main = append(main, t.Name)
		}
	}
	if task == "" && len(main) == 1 {
		task = main[0]
	}
	slot, node := a.Job.SlotName(a.Slot()), state.Node(a.Placed.Node)
	runs := func(t *pb.TaskStatus) bool { return t.Name == task && t.State == pb.TaskStatus_running }
	switch {
	case task == "":
		return nil, status.Errorf(codes.InvalidArgument, "%s has the tasks %s; pick one with --task", slot, textfmt.Some(all, 10))
	case !slices.Contains(all, task):
		return nil, status.Errorf(codes.NotFound, "%s has no task %q%s", slot, task, textfmt.Suggest(task, all, "; it has "+textfmt.Some(all, 10)))
	case a.Ended() || !slices.ContainsFunc(a.Status.GetTasks(), runs):
		return nil, status.Errorf(codes.FailedPrecondition, "task %s of %s is not running", task, slot)
	case node == nil || !node.Online:
		return nil, status.Errorf(codes.FailedPrecondition, "%s is on node %s, which is not connected", slot, a.Placed.Node)
	}
	return &pb.ExecPlace{Alloc: a.ID, Slot: slot, Task: task, NodeName: a.Placed.Node}, nil
}
