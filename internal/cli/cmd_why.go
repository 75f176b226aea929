package cli

import (
	"muster/internal/base/textfmt"
	"muster/pb"
)

func whyCommand() *command {
	return &command{
		name:    "why",
		args:    "JOB",
		summary: "Explain what of a job is not running",
		example: "muster why web",
		flags:   queryFlags(),
		run:     withQuery(getJobProblems, (*invocation).printWhy),
	}
}

func getJobProblems(in *invocation, c *client) (*pb.JobStatus, error) {
	return c.GetJob(in.ctx, &pb.GetJobRequest{Job: in.jobArg(), MaxAllocs: maxProblemAllocs})
}

func (in *invocation) printWhy(s *pb.JobStatus) {
	job, d := s.Job, s.Deployment
	in.warnIfNotJudged(s)
	in.printProblems(s.Problems)

	switch {
	case job.State == pb.Job_stopped:
		in.printf("%s is stopped; `muster start %[1]s` brings it back", job.Name)
	case d.GetState() == pb.Deployment_running:
		in.printf("The deployment of version %d: %s", d.Version, describeDeployment(job, d))
	case job.Paused:
		in.printf("%s is paused; `muster resume %[1]s` lets it run again", job.Name)
	case len(s.Waiting) == 0 && len(s.Problems) == 0 && job.AllocsHealthy != nil:
		in.printNothingWaits(s)
	}
}

// warnIfNotJudged keeps a status with no problems from passing for a good one.
func (in *invocation) warnIfNotJudged(s *pb.JobStatus) {
	if s.Job.AllocsHealthy == nil {
		in.warnf("the leader lists no problems until it is upgraded; --json has what waits, and each alloc's cause")
	}
}

// printNothingWaits says what a job is doing when nothing holds it up.
func (in *invocation) printNothingWaits(s *pb.JobStatus) {
	job := s.Job
	nextDue := formatDueTimes(s.NextDue, s.TimeZone)
	switch {
	case job.RunsLive > 0 && job.AllocsLive == 0:
		in.printf("%s: %s, about to be placed", job.Name, textfmt.Count(job.RunsLive, "run"))
	case job.RunsLive == 0 && len(s.Runs) > 0 && s.Runs[0].State != pb.Run_succeeded:
		last := s.Runs[0]
		in.printf("The last run of %s, %s, %s%s", job.Name, shortID(last.Id), describeRunState(last),
			textIf(nextDue != "", "\nIt is next due "+nextDue))
	case job.RunsLive == 0 && nextDue != "":
		in.printf("Nothing of %s is waiting: it is next due %s", job.Name, nextDue)
	default:
		in.printf("Nothing of %s is waiting: it is %s, with %s running%s", job.Name, job.State,
			textfmt.Count(job.AllocsRunning, "alloc"), textIf(nextDue != "", ", and next due "+nextDue))
	}
}
