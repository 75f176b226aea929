package cli

import (
	"context"
	"fmt"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"muster/pb"
)

// changing adapts a command that changes a job. It says what the change did,
// and follows it to its end.
func changing(change func(*invocation, *client) (*pb.JobChange, error)) func(*invocation) error {
	return connected(func(in *invocation, c *client) error {
		result, err := change(in, c)
		if err != nil {
			return err
		}
		in.announce(result)
		if in.Bool("detach") {
			return nil
		}
		if run := result.Receipt.Run; run != "" {
			return in.followRun(c, run)
		}
		return in.follow(c, result)
	})
}

func (in *invocation) announce(change *pb.JobChange) {
	receipt, tell := change.Receipt, in.print
	what := receipt.Effect.String()
	switch receipt.Effect {
	case pb.Receipt_unchanged:
		what = fmt.Sprintf("unchanged, at version %d", receipt.Version)
	case pb.Receipt_new_version:
		what = fmt.Sprintf("version %d submitted", receipt.Version) + when(receipt.Run != "", ", as run "+receipt.Run)
	case pb.Receipt_started:
		what = fmt.Sprintf("started, unchanged, at version %d", receipt.Version)
	case pb.Receipt_stopped:
		what = "stopping"
	case pb.Receipt_restarted:
		what = fmt.Sprintf("restarting version %d", receipt.Version)
	case pb.Receipt_promoted:
		what = fmt.Sprintf("version %d promoted", receipt.Version)
	case pb.Receipt_launched:
		what = "launched run " + receipt.Run
	}
	if receipt.Run != "" && !in.Bool("detach") { // the result is what its tasks print
		tell = in.say
	}
	tell("%s: %s", change.Job.Name, what)
	in.warn(change.Warnings)
}

func (in *invocation) warn(warnings []string) {
	for _, warning := range warnings {
		in.say("warning: %s", warning)
	}
}

type jobCall func(pb.ControlClient, context.Context, *pb.JobRequest, ...grpc.CallOption) (*pb.JobChange, error)

func simpleChange(name, summary string, call jobCall) *command {
	return &command{
		name: name, words: "JOB", summary: summary, example: "muster " + name + " web", flags: changeFlags(),
		run: changing(func(in *invocation, c *client) (*pb.JobChange, error) {
			return call(c, in.ctx, &pb.JobRequest{Job: in.jobRef(in.arg(0)), RequestId: requestID()})
		}),
	}
}

func startCommand() *command {
	return &command{
		name: "start", words: "JOB", summary: "Start a stopped job", example: "muster start web", flags: changeFlags(abandonFlag(abandonIfStuck)),
		run: changing(func(in *invocation, c *client) (*pb.JobChange, error) {
			return c.StartJob(in.ctx, &pb.JobRequest{Job: in.jobRef(in.arg(0)), RequestId: requestID(), AbandonData: in.Bool("abandon-data")})
		}),
	}
}

func restartCommand() *command {
	return simpleChange("restart", "Replace a job's allocs, a few at a time", pb.ControlClient.RestartJob)
}

func promoteCommand() *command {
	return simpleChange("promote", "Let a rollout go on past its canaries", pb.ControlClient.PromoteJob)
}

func stopCommand() *command {
	return &command{
		name: "stop", words: "JOB", summary: "Stop a job's tasks, and keep the job", example: "muster stop web",
		flags: changeFlags(
			switchFlag("purge", "also remove the job, with its versions, events and logs"),
			abandonFlag("with --purge, forget which nodes hold its data, so that a new job of this name may start anywhere"),
		),
		run: connected(func(in *invocation, c *client) error {
			if in.Bool("abandon-data") && !in.Bool("purge") {
				return in.misuse("--abandon-data goes with --purge; a job that is only stopped keeps its data")
			}
			stop := func(purge bool) (*pb.JobChange, error) {
				result, err := c.StopJob(in.ctx, &pb.StopJobRequest{
					Job: in.jobRef(in.arg(0)), RequestId: requestID(), Purge: purge, AbandonData: purge && in.Bool("abandon-data"),
				})
				if err == nil && result.Receipt.Effect != pb.Receipt_unchanged {
					in.announce(result)
				} else if err == nil && in.Bool("detach") {
					in.print("%s: already stopped", result.Job.Name)
				}
				return result, err
			}
			// Once purged, a job cannot be followed, so the tasks end first.
			result, err := stop(in.Bool("purge") && in.Bool("detach"))
			if status.Code(err) == codes.NotFound && in.Bool("abandon-data") && !in.Bool("detach") { // it may be purged already
				_, err = stop(true)
				return err
			} else if err != nil || in.Bool("detach") {
				return err
			}
			if err = in.follow(c, result); err == nil && in.Bool("purge") {
				_, err = stop(true)
			}
			return err
		}),
	}
}

func scaleCommand() *command {
	return &command{
		name: "scale", words: "JOB [GROUP] N", summary: "Change how many copies of a group run", example: "muster scale web 5",
		flags: changeFlags(),
		run: changing(func(in *invocation, c *client) (*pb.JobChange, error) {
			count, err := wholeNumber("the count", in.arg(in.NArg()-1), 0)
			if err != nil {
				return nil, in.misuse("%v", err)
			}
			return c.ScaleJob(in.ctx, &pb.ScaleJobRequest{
				Job: in.jobRef(in.arg(0)), RequestId: requestID(), Group: when(in.NArg() == 3, in.arg(1)), Count: &count,
			})
		}),
	}
}

func revertCommand() *command {
	return &command{
		name: "revert", words: "JOB VERSION", summary: "Make a new version from an old one, named by its number or tag",
		example: "muster revert web 3", flags: changeFlags(abandonFlag(abandonIfStuck)),
		run: changing(func(in *invocation, c *client) (*pb.JobChange, error) {
			return c.RevertJob(in.ctx, &pb.RevertJobRequest{
				Job: in.jobRef(in.arg(0)), RequestId: requestID(), Version: in.arg(1), AbandonData: in.Bool("abandon-data"),
			})
		}),
	}
}
