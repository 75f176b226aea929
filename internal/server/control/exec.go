package control

import (
	"context"
	"fmt"
	"iter"
	"slices"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"muster/internal/auth/caller"
	"muster/internal/base/textfmt"
	"muster/pb"
	"muster/store"
)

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
	place, err := s.findExecPlace(ctx, start)
	if err != nil {
		return err
	}
	if err := stream.Send(&pb.ExecOutput{Place: place}); err != nil {
		return err
	}
	// The command runs only once a second message has come, so a call that has not got this far can be repeated.
	if _, err := stream.Recv(); err != nil {
		return err
	}

	if err := s.auditExec(ctx, place, start.Argv); err != nil {
		return err
	}
	start.Task = place.Task
	request := &pb.Visit{Alloc: place.Alloc, Exec: start, By: caller.Of(ctx).User}
	if err := s.Dispatcher.Exec(place.NodeName, request, stream); err != nil {
		return status.Error(codes.Aborted, err.Error())
	}
	return nil
}

// auditExec records a command before it runs.
func (s *Server) auditExec(ctx context.Context, place *pb.ExecPlace, argv []string) error {
	job := store.JobKey{Namespace: place.Job.Namespace, Name: place.Job.Name}
	return Status(s.Store.Audit(ctx, store.JobSubject(job), store.Act{
		Attribution: byCaller(ctx),
		Class:       store.AuditExecs,
		Kind:        pb.Event_alloc,
		Message:     fmt.Sprintf("exec in task %s of %s (alloc %.8s) on %s", place.Task, place.Slot, place.Alloc, place.NodeName),
		Detail:      strings.Join(mapSlice(argv, pb.ShellWord), " "),
	}))
}

// findExecPlace takes the target for a job's name, and failing that for an alloc's id.
func (s *Server) findExecPlace(ctx context.Context, start *pb.ExecStart) (*pb.ExecPlace, error) {
	var job *store.Job
	var allocs iter.Seq[*store.Alloc]
	place, err := read(ctx, s, func(state *store.State) (_ *pb.ExecPlace, jobErr error) {
		job, jobErr = findJob(ctx, state, start.Target)
		if jobErr == nil {
			allocs = concat(job.Ranked(store.RankTroubled), job.Ranked(store.RankLive))
		}
		if !isNotFound(jobErr) {
			return nil, jobErr
		}

		a, err := findAlloc(ctx, state, start.Target.GetName())
		if isNotFound(err) {
			return nil, jobErr
		}
		if err != nil {
			return nil, err
		}
		return execPlaceIn(ctx, state, a, start.Task)
	})
	if job == nil {
		return place, err
	}
	return s.firstExecPlace(ctx, job.Key, allocs, start.Task)
}

// firstExecPlace picks the first of a job's slots whose alloc will do. If none
// will, it gives the reason of the first that at least has the task.
func (s *Server) firstExecPlace(ctx context.Context, job store.JobKey, allocs iter.Seq[*store.Alloc], task string) (*pb.ExecPlace, error) {
	type candidate struct {
		alloc *store.Alloc
		slot  store.SlotID
	}
	var candidates []candidate
	scanAll(s, allocs, func(_ *store.State, a *store.Alloc) {
		if a.Wanted() && a == a.Job.Slots[a.Slot()].Last() {
			candidates = append(candidates, candidate{alloc: a, slot: a.Slot()})
		}
	})
	slices.SortFunc(candidates, func(a, b candidate) int { return a.slot.Compare(b.slot) })
	inOrder := slices.Values(mapSlice(candidates, func(c candidate) *store.Alloc { return c.alloc }))

	var place *pb.ExecPlace
	var reason error
	store.Scan(s.Store.Mirror, inOrder, func(state *store.State, a *store.Alloc) bool {
		var err error
		place, err = execPlaceIn(ctx, state, a, task)
		if reason == nil || isNotFound(reason) {
			reason = err
		}
		return err != nil
	})
	switch {
	case place != nil:
		return place, nil
	case reason != nil:
		return nil, reason
	default:
		return nil, status.Errorf(codes.FailedPrecondition, "job %s has no running alloc; see `muster why %[1]s`", job.Name)
	}
}

// execPlaceIn checks that a command can run in an alloc's task, which is the default one if none is named.
func execPlaceIn(ctx context.Context, state *store.State, a *store.Alloc, task string) (*pb.ExecPlace, error) {
	tasks := a.Group().GetTasks()
	names := mapSlice(tasks, (*pb.Task).GetName)
	if task == "" {
		task = defaultTask(tasks)
	}
	slot, node := a.Job.SlotName(a.Slot()), state.Node(a.Placed.Node)
	isRunning := func(t *pb.TaskStatus) bool { return t.Name == task && t.State == pb.TaskStatus_running }

	switch {
	case task == "":
		return nil, status.Errorf(codes.InvalidArgument, "%s has the tasks %s; pick one with --task", slot, textfmt.JoinFirst(names, 10))
	case !slices.Contains(names, task):
		advice := textfmt.Suggest(task, names, "; it has "+textfmt.JoinFirst(names, 10))
		return nil, status.Errorf(codes.NotFound, "%s has no task %q%s", slot, task, advice)
	case a.Ended() || !slices.ContainsFunc(a.Status.GetTasks(), isRunning):
		return nil, status.Errorf(codes.FailedPrecondition, "task %s of %s is not running", task, slot)
	case node != nil && !node.Online && node.Stalled():
		return nil, status.Errorf(codes.FailedPrecondition, "%s is on node %s, whose disk does not answer", slot, a.Placed.Node)
	case node == nil || !node.Online:
		return nil, status.Errorf(codes.FailedPrecondition, "%s is on node %s, which is not connected", slot, a.Placed.Node)
	}
	if caller.Of(ctx).IsConfined() {
		if err := state.CheckMayEnter(a); err != nil {
			return nil, Status(err)
		}
	}
	return &pb.ExecPlace{Job: refOf(a.Job.Key), Alloc: a.ID, Slot: slot, Task: task, NodeName: a.Placed.Node}, nil
}

// defaultTask returns the name of a group's leader, or else of its only main task, or "".
func defaultTask(tasks []*pb.Task) string {
	var main []string
	for _, t := range tasks {
		if t.Leader {
			return t.Name
		}
		if t.Lifecycle == nil {
			main = append(main, t.Name)
		}
	}
	if len(main) == 1 {
		return main[0]
	}
	return ""
}
