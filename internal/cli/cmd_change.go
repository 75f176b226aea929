package cli

// This file has the commands that change a job without a job file.

import (
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"muster/pb"
)

// jobRequest returns a request to change the job that the arguments name.
func (in *invocation) jobRequest() *pb.JobRequest {
	return &pb.JobRequest{Job: in.jobArg(), RequestId: newRequestID()}
}

func startCommand() *command {
	return &command{
		name:    "start",
		args:    "JOB",
		summary: "Start a stopped job",
		example: "muster start web",
		flags:   jobChangeFlags(abandonOnStartFlag()),
		run: withJobChange(func(in *invocation, c *client) (*pb.JobChange, error) {
			req := in.jobRequest()
			req.AbandonData = in.Bool("abandon-data")
			return c.StartJob(in.ctx, req)
		}),
	}
}

func restartCommand() *command {
	return &command{
		name:    "restart",
		args:    "JOB",
		summary: "Replace a job's allocs, a few at a time",
		example: "muster restart web",
		flags:   jobChangeFlags(),
		run: withJobChange(func(in *invocation, c *client) (*pb.JobChange, error) {
			return c.RestartJob(in.ctx, in.jobRequest())
		}),
	}
}

func promoteCommand() *command {
	return &command{
		name:    "promote",
		args:    "JOB",
		summary: "Let a rollout go on past its canaries",
		example: "muster promote web",
		flags:   jobChangeFlags(),
		run: withJobChange(func(in *invocation, c *client) (*pb.JobChange, error) {
			return c.PromoteJob(in.ctx, in.jobRequest())
		}),
	}
}

func stopCommand() *command {
	return &command{
		name:    "stop",
		args:    "JOB",
		summary: "Stop a job's tasks, and keep the job",
		example: "muster stop web",
		flags: jobChangeFlags(
			boolFlag("purge", "also remove the job, with its versions, events and logs"),
			abandonFlag("with --purge, forget which nodes hold its data, so that a new job of this name may start anywhere"),
		),
		run: withClient(runStop),
	}
}

func runStop(in *invocation, c *client) error {
	purge, abandon := in.Bool("purge"), in.Bool("abandon-data")
	if abandon && !purge {
		return in.argsErrorf("--abandon-data goes with --purge; a job that is only stopped keeps its data")
	}
	if in.Bool("detach") {
		_, err := in.stopJob(c, purge)
		return err
	}

	// A purged job cannot be followed, so it is first only stopped.
	change, err := in.stopJob(c, false)
	switch {
	case abandon && status.Code(err) == codes.NotFound:
		// The job may be purged already, and still have data to abandon.
	case err != nil:
		return err
	default:
		if err := in.followJob(c, change); err != nil {
			return err
		}
	}

	if !purge {
		return nil
	}
	_, err = in.stopJob(c, true)
	return err
}

// stopJob stops or purges the job, and says what that did.
func (in *invocation) stopJob(c *client, purge bool) (*pb.JobChange, error) {
	change, err := c.StopJob(in.ctx, &pb.StopJobRequest{
		Job:         in.jobArg(),
		RequestId:   newRequestID(),
		Purge:       purge,
		AbandonData: purge && in.Bool("abandon-data"),
	})
	if err != nil {
		return nil, err
	}

	switch {
	case change.Receipt.Effect != pb.Receipt_unchanged:
		in.printReceipt(change)
	case in.Bool("detach"): // Otherwise following the job says that it is stopped.
		in.printf("%s: already stopped", change.Job.Name)
	}
	return change, nil
}

func scaleCommand() *command {
	return &command{
		name:    "scale",
		args:    "JOB [GROUP] N",
		summary: "Change how many copies of a group run",
		example: "muster scale web 5",
		flags:   jobChangeFlags(),
		run:     withJobChange(scaleJob),
	}
}

func scaleJob(in *invocation, c *client) (*pb.JobChange, error) {
	count, err := parseUint(in.arg(in.NArg()-1), 0)
	if err != nil {
		return nil, in.argsErrorf("the count %v", err)
	}
	req := &pb.ScaleJobRequest{Job: in.jobArg(), RequestId: newRequestID(), Count: &count}
	if in.NArg() == 3 {
		req.Group = in.arg(1)
	}
	return c.ScaleJob(in.ctx, req)
}

func revertCommand() *command {
	return &command{
		name:    "revert",
		args:    "JOB VERSION",
		summary: "Make a new version from an old one, named by its number or tag",
		example: "muster revert web 3",
		flags:   jobChangeFlags(abandonOnStartFlag()),
		run:     withJobChange(revertJob),
	}
}

func revertJob(in *invocation, c *client) (*pb.JobChange, error) {
	return c.RevertJob(in.ctx, &pb.RevertJobRequest{
		Job:         in.jobArg(),
		RequestId:   newRequestID(),
		Version:     in.arg(1),
		AbandonData: in.Bool("abandon-data"),
	})
}
