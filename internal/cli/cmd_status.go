package cli

import (
	"fmt"
	"slices"

	"muster/internal/base/textfmt"
	"muster/internal/job"
	"muster/pb"
)

// maxListedAllocs is how many allocs `status` lists without --all or --json.
const maxListedAllocs = 100

// maxListedCause is how many bytes of a cause a list of jobs has room for.
const maxListedCause = 120

func statusCommand() *command {
	return &command{
		name:    "status",
		args:    "[JOB]",
		summary: "List the jobs, or show one with its allocs",
		example: "muster status web",
		flags:   queryFlags(boolFlag("all", "list every alloc of a large job")),
		run:     runStatus,
	}
}

func runStatus(in *invocation) error {
	if in.NArg() == 0 {
		return withQuery(listJobs, (*invocation).printJobs)(in)
	}
	return withQuery(getJob, (*invocation).printJob)(in)
}

func listJobs(in *invocation, c *client) (*pb.ListJobsResponse, error) {
	return c.ListJobs(in.ctx, &pb.ListJobsRequest{Namespace: in.String("namespace")})
}

func (in *invocation) printJobs(list *pb.ListJobsResponse) {
	if len(list.Jobs) == 0 {
		namespace := in.String("namespace")
		in.notef("There are no jobs%s. Start one with `muster run FILE`.", textIf(namespace != "", " in the namespace "+namespace))
		return
	}

	showNamespace := slices.ContainsFunc(list.Jobs, func(j *pb.Job) bool { return j.Namespace != job.DefaultNamespace })
	t := newTable("JOB", "NAMESPACE", "TYPE", "VERSION", "STATE", "RUNNING", "CHANGED", "HEALTHY", "PROBLEM")
	for _, job := range list.Jobs {
		t.addRow(
			job.Name,
			textIf(showNamespace, job.Namespace),
			job.Type.String(),
			formatUint(job.Version),
			job.State.String()+textIf(job.Paused, ", paused"),
			fmt.Sprintf("%d/%d", job.AllocsRunning, job.AllocsWanted),
			formatAge(job.Submitted)+" ago",
			textIf(hasHealth(job), fmt.Sprintf("%d/%d", job.GetAllocsHealthy(), job.AllocsWanted)),
			describeWorstProblem(job.Problem),
		)
	}
	t.write(in.stdout)
}

// hasHealth reports whether a job's allocs are to be counted as healthy or not.
func hasHealth(j *pb.Job) bool {
	isBatch := j.Type == pb.JobSpec_batch || j.Type == pb.JobSpec_sysbatch
	return !isBatch && j.AllocsHealthy != nil && j.AllocsWanted > 0
}

// describeWorstProblem is for a row of a list. p may be nil.
func describeWorstProblem(p *pb.Problem) string {
	return p.Label() + textIf(p.GetCause() != "", ": "+textfmt.Truncate(p.GetCause(), maxListedCause))
}

func getJob(in *invocation, c *client) (*pb.JobStatus, error) {
	req := &pb.GetJobRequest{Job: in.jobArg()}
	if !in.Bool("all") && !in.Bool("json") {
		req.MaxAllocs = maxListedAllocs
	}
	return c.GetJob(in.ctx, req)
}

func (in *invocation) printJob(s *pb.JobStatus) {
	j := s.Job
	t := newTable()
	t.addField("Job", j.Name)
	t.addField("Namespace", formatNamespace(j.Namespace))
	t.addField("Type", j.Type.String())
	t.addField("Version", formatUint(j.Version))
	if j.Priority != job.DefaultPriority {
		t.addField("Priority", formatUint(j.Priority))
	}
	t.addField("State", describeJobState(j))
	if j.Paused {
		t.addField("Schedule", "paused until `muster resume "+j.Name+"`")
	}
	t.addField("Next due", formatDueTimes(s.NextDue, s.TimeZone))
	if d := s.Deployment; d != nil && j.State != pb.Job_stopped {
		t.addField("Deployment", describeDeployment(j, d))
		if d.Rollback != nil {
			t.addField("Rolled back", fmt.Sprintf("version %d failed: %s", d.Rollback.Version, d.Rollback.Cause))
		}
	}
	t.addProblems(s.Problems)
	t.write(in.stdout)
	in.warnIfNotJudged(s)

	runTable(s.Runs).writeSection(in.stdout)
	allocTable("ALLOC", slices.DeleteFunc(slices.Clone(s.Allocs), hasEnded)).writeSection(in.stdout)
	allocTable("ENDED", slices.DeleteFunc(slices.Clone(s.Allocs), func(a *pb.Alloc) bool { return !hasEnded(a) })).writeSection(in.stdout)
	if s.AllocsOmitted > 0 {
		in.notef("%d more are not shown; add --all", s.AllocsOmitted)
	}
}

func describeJobState(job *pb.Job) string {
	text := job.State.String()
	if job.AllocsWanted > 0 {
		text += fmt.Sprintf(", %d of %d allocs running", job.AllocsRunning, job.AllocsWanted)
	}
	if hasHealth(job) {
		text += fmt.Sprintf(", %d healthy", job.GetAllocsHealthy())
	}
	if job.AllocsUnknown > 0 {
		text += fmt.Sprintf(", %d unknown", job.AllocsUnknown)
	}
	if job.RunsLive > 1 {
		text += fmt.Sprintf(", %d live runs", job.RunsLive)
	}
	return text
}

// allocTable takes the heading of the ids.
func allocTable(heading string, allocs []*pb.Alloc) *table {
	t := newTable(heading, "RUN", "SLOT", "NODE", "VERSION", "STATE", "HEALTH", "RESTARTS", "AGE", "PORTS", "CAUSE")
	for _, a := range allocs {
		var restarts uint32
		for _, task := range a.Tasks {
			restarts += task.Restarts
		}
		t.addRow(
			shortID(a.Id),
			shortID(a.Run),
			a.Slot+textIf(a.Canary, " canary"),
			a.NodeName,
			formatUint(a.Version),
			describeAllocState(a),
			describeAllocHealth(a),
			formatNonZero(restarts),
			formatAge(a.Created),
			textIf(a.State == pb.Alloc_running, formatPairs(a.Ports)),
			a.Cause+restartCountdown(a),
		)
	}
	return t
}
