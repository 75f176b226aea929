package cli

import (
	"strings"
	"time"

	"github.com/urfave/cli/v2"
	"google.golang.org/protobuf/types/known/timestamppb"

	"muster/internal/job/schedule"
	"muster/pb"
)

func scheduleChange(name, summary, already string, call jobCall) *command {
	return &command{
		name: name, words: "JOB", summary: summary, example: "muster " + name + " backup", flags: []cli.Flag{namespaceFlag(), dataDirFlag()},
		run: connected(func(in *invocation, c *client) error {
			change, err := call(c, in.ctx, &pb.JobRequest{Job: in.jobRef(in.arg(0)), RequestId: requestID()})
			if err != nil {
				return err
			}
			if change.Receipt.Effect == pb.Receipt_unchanged {
				in.print("%s: %s", change.Job.Name, already)
			} else {
				in.announce(change)
			}
			return in.printNextDue(c, change.Job)
		}),
	}
}

func pauseCommand() *command {
	return scheduleChange("pause", "Stop a job's schedule, and leave its live runs alone", "already paused", pb.ControlClient.PauseJob)
}

func resumeCommand() *command {
	return scheduleChange("resume", "Start a paused schedule again, from now", "not paused", pb.ControlClient.ResumeJob)
}

func (in *invocation) printNextDue(c *client, job *pb.JobRef) error {
	s, err := c.GetJob(in.ctx, &pb.GetJobRequest{Job: job, MaxAllocs: 1})
	if len(s.GetNextDue()) > 0 {
		in.print("%s: next due %s", job.Name, dueLine(s.NextDue, s.TimeZone))
	}
	return err
}

// printUpcoming is for a spec that the cluster may not have.
func (in *invocation) printUpcoming(spec *pb.JobSpec) {
	var times []*timestamppb.Timestamp
	for _, due := range schedule.Of(spec.Periodic).Upcoming(time.Now(), 3) {
		times = append(times, pb.Time(due))
	}
	if len(times) > 0 {
		in.print("Next due: %s", dueLine(times, spec.Periodic.TimeZone))
	} else if spec.Periodic.GetDisabled() {
		in.print("Its schedule is not enabled.")
	}
}

// dueLine gives times in the schedule's own zone, where its author can check them.
func dueLine(times []*timestamppb.Timestamp, zoneName string) string {
	zone, err := schedule.LoadZone(zoneName)
	if err != nil {
		zone = time.UTC
	}
	var parts []string
	for _, t := range times {
		parts = append(parts, t.AsTime().In(zone).Format("Mon "+time.DateTime+" MST"))
	}
	return strings.Join(parts, ", ")
}
