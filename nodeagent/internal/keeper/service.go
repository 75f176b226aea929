package keeper

import (
	"context"
	"errors"
	"syscall"

	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"muster/internal/base/loop"
	"muster/internal/base/recordfile"
	"muster/nodeagent/internal/driver"
	"muster/pb"
)

var errClosing = status.Error(codes.Unavailable, "the keeper is exiting")

func (k *keeper) Attach(_ *pb.AttachRequest, stream pb.Keeper_AttachServer) error {
	k.mu.Lock()
	closing := k.closing
	k.attached, k.awaited = k.attached+1, true
	k.mu.Unlock()
	defer func() {
		k.mu.Lock()
		k.attached--
		k.mu.Unlock()
		loop.Poke(k.changed)
	}()
	if closing {
		return errClosing
	}
	if err := stream.Send(&pb.AttachResponse{NoLimits: k.cgroups.NoLimits}); err != nil {
		return err
	}
	<-stream.Context().Done()
	return nil
}

func (k *keeper) Start(ctx context.Context, req *pb.StartRequest) (*pb.Process, error) {
	key := driver.KeyOf(req.Ref)
	k.mu.Lock()
	p := k.tasks[key]
	// While an attempt is alive there is no second one, whatever its number.
	if !k.closing && (p == nil || p.record.Load().Attempt < req.Attempt && p.hasEnded()) {
		p = k.supervise(k.newRecord(req), func(p *process) *pb.Exit { return p.start(req) })
	}
	closing := k.closing
	k.mu.Unlock()
	if closing {
		return nil, errClosing
	}
	return await(ctx, p, p.started)
}

func (k *keeper) find(ref *pb.TaskRef) *process {
	k.mu.Lock()
	defer k.mu.Unlock()
	return k.tasks[driver.KeyOf(ref)]
}

func (k *keeper) Find(ctx context.Context, ref *pb.TaskRef) (*pb.Process, error) {
	p := k.find(ref)
	if p == nil {
		return &pb.Process{Ref: ref}, nil
	}
	return await(ctx, p, p.started)
}

func (k *keeper) Wait(ctx context.Context, ref *pb.TaskRef) (*pb.Process, error) {
	p := k.find(ref)
	if p == nil {
		return &pb.Process{Ref: ref, Exit: driver.Unseen()}, nil
	}
	return await(ctx, p, p.ended)
}

func (k *keeper) Stop(ctx context.Context, req *pb.StopRequest) (*pb.StopResponse, error) {
	p := k.find(req.Ref)
	if p == nil || p.record.Load().Attempt != req.Attempt {
		return &pb.StopResponse{}, nil
	}
	p.requestStop(syscall.Signal(req.Signal), req.Timeout.AsDuration())
	// The request is only in memory. By waiting, the caller repeats it if this keeper dies.
	_, err := await(ctx, p, p.ended)
	return &pb.StopResponse{}, err
}

// live returns a task's process while it runs.
func (k *keeper) live(ctx context.Context, ref *pb.TaskRef) (*process, error) {
	if p := k.find(ref); p != nil {
		if record, err := await(ctx, p, p.started); err != nil || record.Exit == nil {
			return p, err
		}
	}
	return nil, status.Error(codes.FailedPrecondition, "the task is not running")
}

func (k *keeper) Signal(ctx context.Context, req *pb.SignalRequest) (*pb.SignalResponse, error) {
	p, err := k.live(ctx, req.Ref)
	if err != nil {
		return nil, err
	}
	raw, err := p.pidfd.SyscallConn()
	if err == nil {
		closed := raw.Control(func(fd uintptr) { err = unix.PidfdSendSignal(int(fd), syscall.Signal(req.Signal), nil, 0) })
		err = errors.Join(err, closed)
	}
	return &pb.SignalResponse{}, err
}

func (k *keeper) Measure(ctx context.Context, ref *pb.TaskRef) (*pb.Meter, error) {
	p, err := k.live(ctx, ref)
	if err != nil {
		return nil, err
	}
	// A tree of its own, since the process's belongs to its goroutine.
	t := tree{scanner: &k.scanner, group: p.tree.group, tag: p.tree.tag, session: int(p.record.Load().Pid)}
	return t.measure(), nil
}

func (k *keeper) Forget(_ context.Context, ref *pb.TaskRef) (*pb.ForgetResponse, error) {
	p, key := k.find(ref), driver.KeyOf(ref)
	if p == nil {
		return &pb.ForgetResponse{}, nil
	}
	if !p.hasEnded() {
		return nil, status.Errorf(codes.FailedPrecondition, "task %s is still running", key)
	}
	err := k.records.Write(recordfile.Delete(key.String()))
	k.mu.Lock()
	delete(k.tasks, key)
	k.mu.Unlock()
	return &pb.ForgetResponse{}, err
}
