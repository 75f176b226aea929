package cli

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"google.golang.org/grpc"

	"muster/internal/base/textfmt"
	"muster/pb"
)

// noRoomTimeout is how long work must fit nowhere before that is the outcome.
// Just after an election, for example, the nodes are still reconnecting.
const noRoomTimeout = time.Second

// printReceipt says what a change to a job has done.
func (in *invocation) printReceipt(change *pb.JobChange) {
	line := change.Job.Name + ": " + describeReceipt(change.Receipt)
	if change.Receipt.Run != "" && !in.Bool("detach") {
		in.notef("%s", line) // Standard output is for what the run's tasks print.
	} else {
		in.printf("%s", line)
	}
	in.printAddresses(change)
	in.printWarnings(change.Warnings)
}

func describeReceipt(r *pb.Receipt) string {
	switch r.Effect {
	case pb.Receipt_unchanged:
		return fmt.Sprintf("unchanged, at version %d", r.Version)
	case pb.Receipt_new_version:
		return fmt.Sprintf("version %d submitted", r.Version) + textIf(r.Run != "", ", as run "+r.Run)
	case pb.Receipt_started:
		return fmt.Sprintf("started, unchanged, at version %d", r.Version)
	case pb.Receipt_stopped:
		return "stopping"
	case pb.Receipt_restarted:
		return fmt.Sprintf("restarting version %d", r.Version)
	case pb.Receipt_promoted:
		return fmt.Sprintf("version %d promoted", r.Version)
	case pb.Receipt_launched:
		return "launched run " + r.Run
	default:
		return r.Effect.String()
	}
}

// followTimeout returns a channel that receives when --timeout has passed. It is
// nil, and so never receives, if there is no timeout.
func (in *invocation) followTimeout() <-chan time.Time {
	if d := in.Duration("timeout"); d > 0 {
		return time.After(d)
	}
	return nil
}

// timeoutError says that --timeout has passed, and which command shows the rest.
func (in *invocation) timeoutError(what, statusCommand string) error {
	return exitf(exitTimeout, "%s is not done after %s, and goes on; `muster %s` shows it",
		what, textfmt.Duration(in.Duration("timeout")), statusCommand)
}

// jobStatusStream opens a stream of a job's status, with enough allocs to tell its problems.
func jobStatusStream(c *client, job *pb.JobRef) openStream[pb.JobStatus] {
	return func(ctx context.Context) (grpc.ServerStreamingClient[pb.JobStatus], error) {
		return c.WatchJob(ctx, &pb.GetJobRequest{Job: job, MaxAllocs: maxProblemAllocs})
	}
}

// followJob shows the progress of a change until it has an outcome.
func (in *invocation) followJob(c *client, change *pb.JobChange) error {
	statuses := watchStream(in.ctx, c, jobStatusStream(c, change.Job))
	defer statuses.stop()
	display := newProgressDisplay(in.stderr)
	defer display.clear()

	name := change.Job.Name
	timeout := in.followTimeout()
	var noRoom <-chan time.Time // It is set while some of the job fits nowhere.
	var latest *pb.JobStatus
	for {
		select {
		case latest = <-statuses.messages:
		case <-noRoom:
			return exitf(exitNoRoom, "%s\nThe job is accepted, and goes on when there is room.",
				describeWaiting(name, findNoRoom(latest)))
		case <-timeout:
			return in.timeoutError(name, "status "+name)
		case err := <-statuses.done:
			if in.ctx.Err() != nil {
				display.clear()
				in.notef("No longer following. The change goes on; `muster status %s` shows it.", name)
			}
			return err
		}

		if isBatchType(latest.Job.Type) && latest.Job.State != pb.Job_stopped {
			statuses.stop()
			return in.finishBatchChange(c, name, latest)
		}

		result, err := changeOutcome(change.Receipt, latest)
		if err != nil {
			display.clear()
			if alloc := failedAlloc(change.Receipt, latest.Deployment); alloc != "" {
				in.printLastOutput(c, alloc)
			}
			return err
		}
		if result != "" {
			display.clear()
			in.printf("%s: %s", name, result)
			if w := findNoRoom(latest); w != nil {
				in.warnf("%s", describeWaiting(name, w))
			}
			return nil
		}

		display.showJob(latest)
		if findNoRoom(latest) == nil {
			noRoom = nil
		} else if noRoom == nil {
			noRoom = time.After(noRoomTimeout)
		}
	}
}

// findNoRoom returns the work that keeps a job waiting because it fits nowhere, or nil.
func findNoRoom(s *pb.JobStatus) *pb.Waiting {
	for _, w := range s.Waiting {
		blocksRollout := w.Kind == pb.Waiting_no_room_to_replace && s.Deployment.Active()
		if w.Kind == pb.Waiting_no_room || blocksRollout {
			return w
		}
	}
	return nil
}

// finishBatchChange ends a change to a batch job that launched no run, by saying
// when the job will run.
func (in *invocation) finishBatchChange(c *client, name string, s *pb.JobStatus) error {
	switch {
	case s.Job.Paused:
		in.printf("%s: paused until `muster resume %[1]s`", name)
		return nil
	case len(s.NextDue) > 0:
		in.printf("%s: next due %s", name, formatDueTimes(s.NextDue, s.TimeZone))
		return nil
	case !s.Job.OneOff || len(s.Runs) == 0:
		in.printf("%s: nothing is due; `muster trigger %[1]s` runs it now", name)
		return nil
	}

	// A one-off job has had its run. `muster run` of the same file ends as that
	// run does, so that a script can repeat the command.
	last := s.Runs[0]
	isRunCommand := in.command.name == "run"
	switch {
	case isRunCommand && last.Live():
		in.notef("%s: following run %s, which is still live", name, shortID(last.Id))
		return in.followRun(c, last.Id)
	case isRunCommand && last.State != pb.Run_succeeded:
		code, _ := runExitCode(last)
		return exitf(cmp.Or(code, exitNotRun), "%s is not run again, and its last run %s\n`muster trigger %[1]s` runs it again",
			name, describeRunState(last))
	default:
		in.printf("%s: not run again; its last run %s\n`muster trigger %[1]s` starts another", name, describeRunState(last))
		return nil
	}
}
