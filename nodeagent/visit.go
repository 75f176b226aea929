package nodeagent

import (
	"context"
	"io"
	"math"
	"slices"
	"sync"
	"time"

	"muster/nodeagent/internal/driver"
	"muster/pb"
)

const (
	// measureSpan is the time over which a task's share of the CPU is taken.
	measureSpan = 250 * time.Millisecond
	// measurePatience covers two readings. A Docker engine may hold each back until its next sample, a second away.
	measurePatience = 5 * time.Second
)

// attend answers a visit on a stream of its own. The leader ends that when it has what it wants.
func (a *agent) attend(ctx context.Context, client pb.DispatcherClient, v *pb.Visit) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stream, err := client.Attend(ctx)
	if err != nil || stream.Send(&pb.VisitReply{Request: v.Id}) != nil {
		return
	}
	if v.Exec != nil {
		a.exec(ctx, stream, v)
	} else if stream.Send(&pb.VisitReply{Usage: a.usage(ctx, v.Alloc)}) == nil {
		_, _ = stream.Recv()
	}
}

// onLoop calls f on the loop of an alloc's runner, unless the alloc has ended.
func (a *agent) onLoop(ctx context.Context, id string, f func(*runner)) {
	var r *runner
	a.mu.Lock()
	if al := a.allocs[id]; al != nil {
		r = al.runner
	}
	a.mu.Unlock()
	if r == nil {
		return
	}
	done := make(chan struct{})
	select {
	case r.events <- func() { f(r); close(done) }:
		<-done
	case <-r.ended:
	case <-ctx.Done():
	}
}

func (a *agent) usage(ctx context.Context, id string) []*pb.TaskUsage {
	ctx, cancel := context.WithTimeout(ctx, measurePatience)
	defer cancel()
	var all []*pb.TaskUsage
	var measuring sync.WaitGroup
	a.onLoop(ctx, id, func(r *runner) {
		for _, t := range r.tasks {
			if t.status.State == pb.TaskStatus_running {
				usage := &pb.TaskUsage{Task: t.status.Name, MemoryLimitMib: driver.MemoryLimit(r.spec(t))}
				all = append(all, usage)
				ref, d := r.ref(t), r.driver(t)
				measuring.Go(func() { a.measure(ctx, d, ref, usage) })
			}
		}
	})
	measuring.Wait()
	return slices.DeleteFunc(all, func(u *pb.TaskUsage) bool { return u.Task == "" })
}

// measure fills usage in, or clears it.
func (a *agent) measure(ctx context.Context, d taskDriver, ref *pb.TaskRef, usage *pb.TaskUsage) {
	before, err := d.Measure(ctx, ref)
	began := time.Now()
	var after *pb.Meter
	if err == nil {
		time.Sleep(measureSpan)
		after, err = d.Measure(ctx, ref)
	}
	if err != nil {
		usage.Reset()
		return
	}
	cores := max(0, (after.Cpu.AsDuration()-before.Cpu.AsDuration()).Seconds()) / time.Since(began).Seconds()
	usage.CpuPercent, usage.CpuMhz = uint32(math.Round(100*cores)), uint32(math.Round(float64(a.coreShare())*cores))
	usage.MemoryMib = math.Round(float64(after.Memory)/(1<<20)*100) / 100
}

func (a *agent) exec(ctx context.Context, stream pb.Dispatcher_AttendClient, v *pb.Visit) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	var sending sync.Mutex // guards the stream's sending side
	send := func(output *pb.ExecOutput) error {
		sending.Lock()
		defer sending.Unlock()
		return stream.Send(&pb.VisitReply{Output: output})
	}
	stdin, input := io.Pipe()
	resized := make(chan *pb.TerminalSize, 1)
	command := driver.Command{Argv: v.Exec.Argv, Stdin: stdin, Stdout: &execWriter{send, false}, Stderr: &execWriter{send, true}}
	if v.Exec.Terminal != "" {
		command.Terminal = &driver.Terminal{Type: v.Exec.Terminal, Size: v.Exec.Size, Resized: resized}
	}
	var receiving sync.WaitGroup
	defer receiving.Wait()
	defer stdin.Close()
	receiving.Go(func() {
		defer cancel()
		receiveInput(stream, input, resized)
	})

	var run func(context.Context, driver.Command) (int32, error)
	a.onLoop(ctx, v.Alloc, func(r *runner) {
		if r.current.group.Task(v.Exec.Task) != nil {
			run = r.execIn(r.task(v.Exec.Task))
		}
	})
	end := &pb.ExecEnd{Error: driver.ErrNotRunning.Error()}
	if run != nil {
		a.Log.Info("running a command in a task", "alloc", v.Alloc, "task", v.Exec.Task, "by", v.By)
		code, err := run(ctx, command)
		if end = (&pb.ExecEnd{Code: code}); err != nil {
			end.Error = causeOf(err)
		}
	}
	_ = send(&pb.ExecOutput{End: end}) // else the user has gone
}

// receiveInput returns when the stream has ended.
func receiveInput(stream pb.Dispatcher_AttendClient, stdin *io.PipeWriter, resized chan *pb.TerminalSize) {
	defer stdin.Close()
	// A write that the command does not take must not hide that the user has gone.
	defer context.AfterFunc(stream.Context(), func() { stdin.Close() })()
	for {
		input, err := stream.Recv()
		if err != nil {
			return
		}
		if len(input.Stdin) > 0 {
			_, _ = stdin.Write(input.Stdin) // else the command has ended
		}
		if input.EndOfInput {
			stdin.Close()
		}
		if input.Size != nil {
			select {
			case <-resized: // the newer size stands in for it
			default:
			}
			resized <- input.Size
		}
	}
}

type execWriter struct {
	send   func(*pb.ExecOutput) error
	stderr bool
}

func (w *execWriter) Write(p []byte) (int, error) {
	if w.stderr {
		return len(p), w.send(&pb.ExecOutput{Stderr: slices.Clone(p)})
	}
	return len(p), w.send(&pb.ExecOutput{Stdout: slices.Clone(p)})
}
