package allocrunner

import (
	"context"
	"math"
	"slices"
	"sync"
	"time"

	"muster/nodeagent/internal/driver"
	"muster/pb"
)

// This file holds what other goroutines can ask about a runner's tasks.

const (
	// measureSpan is the time over which a task's share of the CPU is taken.
	measureSpan = 250 * time.Millisecond
	// measureTimeout covers two readings. A driver may hold each back until its next sample, a second away.
	measureTimeout = 5 * time.Second
)

// ExecFunc runs a command inside a task, and returns its exit code.
type ExecFunc func(context.Context, driver.Command) (int32, error)

// Executor returns the way to run commands inside a task. It returns nil if the alloc has no such task, or has ended.
func (r *Runner) Executor(ctx context.Context, task string) ExecFunc {
	var exec ExecFunc
	r.loop.call(ctx, func() {
		if t := r.group.task(task); t != nil {
			exec = t.snapshot().exec
		}
	})
	return exec
}

// HasExited asks a task's driver whether the process with that pid has ended. The runner may not know yet.
func (r *Runner) HasExited(ctx context.Context, task string, pid uint32) bool {
	// The list of tasks, and each one's name and driver, never change.
	t := r.group.task(task)
	if t == nil {
		return false
	}
	process, err := t.driver.Find(ctx, &pb.TaskRef{Alloc: r.Alloc().ID(), Task: task})
	if err != nil {
		return false
	}
	return process.Pid != pid || process.Exit != nil
}

// Measure takes one reading of a task that runs.
func (r *Runner) Measure(ctx context.Context, task string) (*pb.Meter, error) {
	t := r.group.task(task)
	if t == nil {
		return nil, driver.ErrNotRunning
	}
	ctx, cancel := context.WithTimeout(ctx, measureTimeout)
	defer cancel()
	return t.driver.Measure(ctx, &pb.TaskRef{Alloc: r.Alloc().ID(), Task: task})
}

// Usage measures the tasks that run. It leaves out any that cannot be measured.
func (r *Runner) Usage(ctx context.Context) []*pb.TaskUsage {
	ctx, cancel := context.WithTimeout(ctx, measureTimeout)
	defer cancel()

	all := make([]*pb.TaskUsage, len(r.group.tasks))
	var measuring sync.WaitGroup
	r.loop.call(ctx, func() {
		for i, t := range r.group.tasks {
			if t.status.State != pb.TaskStatus_running {
				continue
			}
			ref, limit := t.ref(), driver.MemoryLimit(t.spec())
			measuring.Go(func() { all[i] = measure(ctx, r.group.config, t.driver, ref, limit) })
		}
	})
	measuring.Wait()
	return slices.DeleteFunc(all, func(usage *pb.TaskUsage) bool { return usage == nil })
}

// measure takes two readings of a task, and returns nil if it cannot.
func measure(ctx context.Context, config *Config, d driver.Driver, ref *pb.TaskRef, memoryLimit uint32) *pb.TaskUsage {
	before, err := d.Measure(ctx, ref)
	if err != nil {
		return nil
	}
	began := config.Clock.Now()
	config.Clock.Sleep(measureSpan)
	after, err := d.Measure(ctx, ref)
	if err != nil {
		return nil
	}

	used := max(0, after.Cpu.AsDuration()-before.Cpu.AsDuration())
	cores := used.Seconds() / config.Clock.Since(began).Seconds()
	return &pb.TaskUsage{
		Task:           ref.Task,
		CpuPercent:     uint32(math.Round(100 * cores)),
		CpuMhz:         uint32(math.Round(float64(config.CoreMHz) * cores)),
		MemoryMib:      math.Round(float64(after.Memory)/(1<<20)*100) / 100,
		MemoryLimitMib: memoryLimit,
	}
}
