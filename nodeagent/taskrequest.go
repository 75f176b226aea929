package nodeagent

import (
	"context"
	"io"
	"slices"
	"sync"

	"muster/nodeagent/internal/allocrunner"
	"muster/nodeagent/internal/driver"
	"muster/pb"
)

// answerTaskRequest runs a command in a task, measures an alloc's tasks, or frees disk space. It answers
// on a stream of its own, which the leader ends when it has what it wants.
func (a *agent) answerTaskRequest(ctx context.Context, client pb.DispatcherClient, req *pb.Visit) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stream, err := client.Attend(ctx)
	if err != nil {
		return
	}
	if err := stream.Send(&pb.VisitReply{Request: req.Id}); err != nil {
		return
	}

	if req.Exec != nil {
		a.exec(ctx, stream, req)
		return
	}
	reply := &pb.VisitReply{}
	if req.Reclaim {
		a.gc.awaitReleases(ctx)
		reply.Reclaimed = a.gc.reclaim(ctx)
	} else if runner, _ := a.allocs.lookup(req.Alloc); runner != nil {
		reply.Usage = runner.Usage(ctx)
	}
	if err := stream.Send(reply); err == nil {
		_, _ = stream.Recv() // hanging up first could overtake the answer
	}
}

// exec connects a command to the stream. It returns when the stream has ended.
func (a *agent) exec(ctx context.Context, stream pb.Dispatcher_AttendClient, req *pb.Visit) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()

	output := &execSender{stream: stream}
	stdin, stdinWriter := io.Pipe()
	resized := make(chan *pb.TerminalSize, 1)
	command := driver.Command{
		Argv:   req.Exec.Argv,
		Stdin:  stdin,
		Stdout: &execWriter{sender: output},
		Stderr: &execWriter{sender: output, stderr: true},
	}
	if req.Exec.Terminal != "" {
		command.Terminal = &driver.Terminal{Type: req.Exec.Terminal, Size: req.Exec.Size, Resized: resized}
	}

	var receiver sync.WaitGroup
	defer receiver.Wait()
	defer stdin.Close()
	receiver.Go(func() {
		defer cancel() // the command is killed when its user has gone
		receiveInput(stream, stdinWriter, resized)
	})

	end := a.runCommand(ctx, req, command)
	_ = output.send(&pb.ExecOutput{End: end}) // if this fails, the user has gone
}

func (a *agent) runCommand(ctx context.Context, req *pb.Visit, command driver.Command) *pb.ExecEnd {
	var exec allocrunner.ExecFunc
	if runner, _ := a.allocs.lookup(req.Alloc); runner != nil {
		exec = runner.Executor(ctx, req.Exec.Task)
	}
	if exec == nil {
		return &pb.ExecEnd{Error: driver.ErrNotRunning.Error()}
	}

	a.Log.Info("running a command in a task", "alloc", req.Alloc, "task", req.Exec.Task, "by", req.By)
	code, err := exec(ctx, command)
	end := &pb.ExecEnd{Code: code}
	if err != nil {
		end.Error = driver.Cause(err)
	}
	return end
}

// receiveInput passes on what the user types and the size of their terminal, until the stream ends.
func receiveInput(stream pb.Dispatcher_AttendClient, stdin *io.PipeWriter, resized chan *pb.TerminalSize) {
	defer stdin.Close()
	// A write that the command does not take must not hide that the user has gone.
	stop := context.AfterFunc(stream.Context(), func() { stdin.Close() })
	defer stop()

	for {
		input, err := stream.Recv()
		if err != nil {
			return
		}
		if len(input.Stdin) > 0 {
			_, _ = stdin.Write(input.Stdin) // if this fails, the command has ended
		}
		if input.EndOfInput {
			stdin.Close()
		}
		if input.Size != nil {
			select {
			case <-resized: // the newer size replaces it
			default:
			}
			resized <- input.Size
		}
	}
}

// execSender lets a command's two outputs share one stream.
type execSender struct {
	mu     sync.Mutex // guards the stream's sending side
	stream pb.Dispatcher_AttendClient
}

func (s *execSender) send(output *pb.ExecOutput) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.stream.Send(&pb.VisitReply{Output: output})
}

// execWriter is a command's stdout or stderr.
type execWriter struct {
	sender *execSender
	stderr bool
}

func (w *execWriter) Write(p []byte) (int, error) {
	if w.stderr {
		return len(p), w.sender.send(&pb.ExecOutput{Stderr: slices.Clone(p)})
	}
	return len(p), w.sender.send(&pb.ExecOutput{Stdout: slices.Clone(p)})
}
