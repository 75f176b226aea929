package cli

import (
	"strings"

	"muster/internal/base/textfmt"
	"muster/pb"
)

func whyCommand() *command {
	return &command{
		name: "why", words: "JOB", summary: "Explain what of a job is not running", example: "muster why web", flags: readFlags(),
		run: showing(func(in *invocation, c *client) (*pb.JobStatus, error) {
			return c.GetJob(in.ctx, &pb.GetJobRequest{Job: in.jobRef(in.arg(0)), MaxAllocs: troubleShown})
		}, (*invocation).printWhy),
	}
}

func (in *invocation) printWhy(s *pb.JobStatus) {
	job, d, found := s.Job, s.Deployment, troubles(s)
	for _, w := range s.Waiting {
		line := waitingLine(job.Name, w)
		if len(w.Obstacles) > 1 {
			line = strings.TrimSuffix(line, " "+w.Reason)
			for _, o := range w.Obstacles {
				line += "\n  " + o.Reason
			}
		}
		in.print("%s", line)
	}
	for _, t := range found {
		in.print("%s", printable(t.where+t.cause))
	}
	switch {
	case job.State == pb.Job_stopped:
		in.print("%s is stopped; `muster start %[1]s` brings it back", job.Name)
	case d.Active() || d.GetState() == pb.Deployment_failed:
		in.print("The deployment of version %d: %s", d.Version, deploymentLine(job, d))
	case job.Paused:
		in.print("%s is paused; `muster resume %[1]s` lets it run again", job.Name)
	case len(s.Waiting)+len(found) > 0:
	case job.RunsLive > 0 && job.AllocsLive == 0:
		in.print("%s: %s, about to be placed", job.Name, textfmt.Count(job.RunsLive, "run"))
	case job.RunsLive == 0 && len(s.Runs) > 0 && s.Runs[0].State != pb.Run_succeeded:
		in.print("The last run of %s, %s, %s%s", job.Name, shortID(s.Runs[0].Id), ending(s.Runs[0]), when(len(s.NextDue) > 0, "\nIt is next due "+dueLine(s.NextDue, s.TimeZone)))
	case job.RunsLive == 0 && len(s.NextDue) > 0:
		in.print("Nothing of %s is waiting: it is next due %s", job.Name, dueLine(s.NextDue, s.TimeZone))
	default:
		in.print("Nothing of %s is waiting: it is %s, with %s running%s", job.Name, job.State, textfmt.Count(job.AllocsRunning, "alloc"),
			when(len(s.NextDue) > 0, ", and next due "+dueLine(s.NextDue, s.TimeZone)))
	}
}
