package cli

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"google.golang.org/grpc"

	"muster/pb"
)

// remainingOutputTimeout is how long a command waits for the rest of the output
// of a run that did not end by itself. The run's node may be gone.
const remainingOutputTimeout = 2 * time.Second

// awaitRun calls onStatus for each status of a run until the run has ended, and
// returns its last record. An error from onStatus ends the wait.
func (in *invocation) awaitRun(c *client, id string, onStatus func(*pb.RunStatus) error) (*pb.Run, error) {
	statuses := watchStream(in.ctx, c, func(ctx context.Context) (grpc.ServerStreamingClient[pb.RunStatus], error) {
		return c.WatchRun(ctx, &pb.IdRequest{Id: id})
	})
	defer statuses.stop()

	timeout := in.followTimeout()
	var jobName string
	for {
		select {
		case s := <-statuses.messages:
			if err := onStatus(s); err != nil {
				return nil, err
			}
			if !s.Run.Live() {
				return s.Run, nil
			}
			jobName = s.Job.Name
		case <-timeout:
			return nil, in.timeoutError("run "+shortID(id), "runs "+jobName)
		case err := <-statuses.done:
			if in.ctx.Err() != nil {
				in.notef("No longer following. The run goes on, unless you `muster cancel %s`.", shortID(id))
			}
			return nil, cmp.Or(err, in.ctx.Err())
		}
	}
}

// followRun prints a run's output as it comes, and exits as its task did.
func (in *invocation) followRun(c *client, id string) error {
	logsCtx, cancelLogs := context.WithCancel(in.ctx)
	var logsDone <-chan error // It is nil until the first status has come.
	defer func() {
		cancelLogs()
		if logsDone != nil {
			<-logsDone
		}
	}()

	display := newPlainProgressDisplay(in.stderr)
	run, err := in.awaitRun(c, id, func(s *pb.RunStatus) error {
		if logsDone == nil {
			target := &pb.JobRef{Namespace: s.Job.Namespace, Name: id}
			logsDone = in.startRunLogs(logsCtx, c, target, logStyle{raw: s.Alone, splitStreams: true})
		}
		return showRunProgress(display, s)
	})
	if err != nil {
		// A failure of Muster's own must not pass for a task's exit code of 1.
		if code, message := exitStatus(in.ctx, err); code == exitFailed {
			return exitf(exitNotRun, "%s", message)
		}
		return err
	}

	code, exited := runExitCode(run)
	if !exited {
		timer := time.AfterFunc(remainingOutputTimeout, cancelLogs)
		defer timer.Stop()
	}
	if err := <-logsDone; err != nil && logsCtx.Err() == nil {
		in.warnf("some output is missing: %v", err)
	}

	summary := fmt.Sprintf("run %s %s", shortID(id), describeRunState(run))
	switch {
	case run.State == pb.Run_succeeded:
		in.notef("%s%s", summary, textIf(run.Started != nil, " in "+formatRunDuration(run)))
		return nil
	case run.State == pb.Run_failed && code != 0:
		return exitf(code, "%s", summary)
	default:
		return exitf(exitNotRun, "%s", summary)
	}
}

// startRunLogs follows a run's output in the background. The channel receives
// the error, which may be nil, and is then closed.
func (in *invocation) startRunLogs(ctx context.Context, c *client, run *pb.JobRef, style logStyle) <-chan error {
	done := make(chan error, 1)
	go func() {
		defer close(done)
		done <- in.printLogs(ctx, c, run, &pb.LogOptions{Follow: true}, style)
	}()
	return done
}

// showRunProgress says why a run waits, and how many of its slots are done. A run
// that waits for its turn is still followed, but it is an error if no node suits it.
func showRunProgress(display *progressDisplay, s *pb.RunStatus) error {
	var holdups []holdup
	for _, w := range s.Waiting {
		line := describeWaiting(s.Job.Name, w)
		if w.Unsuited {
			return exitf(exitNoRoom, "%s\nThe run is accepted, and goes on when a node can take it.", line)
		}
		holdups = append(holdups, waitingHoldup(line))
	}

	var summary string
	if s.Run.Slots > 1 && s.Run.Live() {
		summary = fmt.Sprintf("%s: %d of %d done", s.Job.Name, s.Run.SlotsSucceeded, s.Run.Slots)
	}
	display.show(nil, summary, holdups)
	return nil
}
