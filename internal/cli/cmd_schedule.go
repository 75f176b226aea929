package cli

// This file has the commands that pause and resume a job's schedule.

import (
	"github.com/urfave/cli/v2"

	"muster/pb"
)

func pauseCommand() *command {
	return &command{
		name:    "pause",
		args:    "JOB",
		summary: "Stop a job's schedule, and leave its live runs alone",
		example: "muster pause backup",
		flags:   []cli.Flag{namespaceFlag(), dataDirFlag()},
		run:     withClient(pauseJob),
	}
}

func pauseJob(in *invocation, c *client) error {
	change, err := c.PauseJob(in.ctx, in.jobRequest())
	if err != nil {
		return err
	}
	return in.printScheduleChange(c, change, "already paused")
}

func resumeCommand() *command {
	return &command{
		name:    "resume",
		args:    "JOB",
		summary: "Start a paused schedule again, from now",
		example: "muster resume backup",
		flags:   []cli.Flag{namespaceFlag(), dataDirFlag()},
		run:     withClient(resumeJob),
	}
}

func resumeJob(in *invocation, c *client) error {
	change, err := c.ResumeJob(in.ctx, in.jobRequest())
	if err != nil {
		return err
	}
	return in.printScheduleChange(c, change, "not paused")
}

// printScheduleChange says what a change did, or prints ifUnchanged, and then when the job is next due.
func (in *invocation) printScheduleChange(c *client, change *pb.JobChange, ifUnchanged string) error {
	if change.Receipt.Effect == pb.Receipt_unchanged {
		in.printf("%s: %s", change.Job.Name, ifUnchanged)
	} else {
		in.printReceipt(change)
	}

	s, err := c.GetJob(in.ctx, &pb.GetJobRequest{Job: change.Job, MaxAllocs: 1})
	if err != nil {
		return err
	}
	if len(s.NextDue) > 0 {
		in.printf("%s: next due %s", change.Job.Name, formatDueTimes(s.NextDue, s.TimeZone))
	}
	return nil
}
