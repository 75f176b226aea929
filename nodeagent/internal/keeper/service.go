package keeper

import (
	"context"
	"syscall"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"muster/internal/base/loop"
	"muster/internal/base/recordfile"
	"muster/nodeagent/internal/driver"
	"muster/pb"
)

var (
	// errClosing has the code on which the client retries, so the call reaches the next keeper.
	errClosing    = status.Error(codes.Unavailable, "the keeper is exiting")
	errNotRunning = status.Error(codes.FailedPrecondition, "the task is not running")
)

// Attach keeps the keeper alive until the agent closes the stream.
func (k *keeper) Attach(_ *pb.AttachRequest, stream pb.Keeper_AttachServer) error {
	k.mu.Lock()
	closing := k.closing
	k.attached++
	k.mayExit = true
	k.mu.Unlock()
	defer k.detach()

	if closing {
		return errClosing
	}
	k.reclaimCgroups()
	if err := stream.Send(&pb.AttachResponse{NoLimits: k.cgroups.NoLimits, InService: k.cgroups.InService()}); err != nil {
		return err
	}
	<-stream.Context().Done()
	return nil
}

func (k *keeper) detach() {
	k.mu.Lock()
	k.attached--
	k.mu.Unlock()
	loop.Notify(k.maybeIdle)
}

// Start starts the attempt, unless the task has had it or a later one, or an earlier
// one still runs. It returns the record of the task's latest attempt.
func (k *keeper) Start(ctx context.Context, req *pb.StartRequest) (*pb.Process, error) {
	p, err := k.startOnce(req)
	if err != nil {
		return nil, err
	}
	return p.recordAfter(ctx, p.started)
}

// startOnce begins the requested attempt, unless the task has already had that
// one or a later one, or an earlier one is still alive. It returns the latest.
func (k *keeper) startOnce(req *pb.StartRequest) (*process, error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.closing {
		return nil, errClosing
	}
	if latest := k.tasks[driver.KeyOf(req.Ref)]; latest != nil {
		if latest.record.Load().Attempt >= req.Attempt || !latest.hasEnded() {
			return latest, nil
		}
	}
	record := k.newRecordLocked(req)
	start := func(p *process) *pb.Exit {
		// This function lives as long as the task, and the request may be large.
		defer func() { req = nil }()
		return p.start(req)
	}
	return k.superviseLocked(record, start), nil
}

// Find returns the record of the task's latest attempt, or one with attempt zero if it has had none.
func (k *keeper) Find(ctx context.Context, ref *pb.TaskRef) (*pb.Process, error) {
	p := k.lookup(ref)
	if p == nil {
		return &pb.Process{Ref: ref}, nil
	}
	return p.recordAfter(ctx, p.started)
}

// Wait returns the record of the task's latest attempt once it has ended.
func (k *keeper) Wait(ctx context.Context, ref *pb.TaskRef) (*pb.Process, error) {
	p := k.lookup(ref)
	if p == nil {
		return &pb.Process{Ref: ref, Exit: driver.Unseen()}, nil
	}
	return p.recordAfter(ctx, p.ended)
}

// Stop stops an attempt, and returns once it has ended.
func (k *keeper) Stop(ctx context.Context, req *pb.StopRequest) (*pb.StopResponse, error) {
	p := k.lookup(req.Ref)
	if p == nil || p.record.Load().Attempt != req.Attempt {
		return &pb.StopResponse{}, nil
	}
	p.requestStop(syscall.Signal(req.Signal), req.Timeout.AsDuration())

	// The request is only in memory. Keeping the call open makes the client repeat it if this keeper dies.
	_, err := p.recordAfter(ctx, p.ended)
	return &pb.StopResponse{}, err
}

// Signal sends a signal to the task's main process.
func (k *keeper) Signal(ctx context.Context, req *pb.SignalRequest) (*pb.SignalResponse, error) {
	p, err := k.lookupRunning(ctx, req.Ref)
	if err != nil {
		return nil, err
	}
	return &pb.SignalResponse{}, signalPidfd(p.pidfd, syscall.Signal(req.Signal))
}

// Measure returns the CPU time and the memory that the task's processes use.
func (k *keeper) Measure(ctx context.Context, ref *pb.TaskRef) (*pb.Meter, error) {
	p, err := k.lookupRunning(ctx, ref)
	if err != nil {
		return nil, err
	}
	// Listing a tree changes it, and p.tree belongs to the attempt's goroutine. So this call uses a tree of its own.
	t := tree{scanner: k.scanner, group: p.tree.group, tag: p.tree.tag, mainPid: int(p.record.Load().Pid)}
	return t.measure(), nil
}

// Forget deletes the record of a task that has ended.
func (k *keeper) Forget(_ context.Context, ref *pb.TaskRef) (*pb.ForgetResponse, error) {
	p := k.lookup(ref)
	if p == nil {
		return &pb.ForgetResponse{}, nil
	}
	if !p.hasEnded() {
		return nil, status.Errorf(codes.FailedPrecondition, "task %s is still running", p.key)
	}

	err := k.records.Write(recordfile.Delete(p.key.String()))
	k.mu.Lock()
	delete(k.tasks, p.key)
	k.mu.Unlock()
	return &pb.ForgetResponse{}, err
}

// lookup returns the task's latest attempt, or nil if there is none.
func (k *keeper) lookup(ref *pb.TaskRef) *process {
	k.mu.Lock()
	defer k.mu.Unlock()
	return k.tasks[driver.KeyOf(ref)]
}

// lookupRunning returns the task's latest attempt if it is running. It waits for a start that is under way.
func (k *keeper) lookupRunning(ctx context.Context, ref *pb.TaskRef) (*process, error) {
	p := k.lookup(ref)
	if p == nil {
		return nil, errNotRunning
	}
	record, err := p.recordAfter(ctx, p.started)
	if err != nil {
		return nil, err
	}
	if record.Exit != nil {
		return nil, errNotRunning
	}
	return p, nil
}
