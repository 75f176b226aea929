package cli

import (
	"fmt"
	"slices"

	"muster/internal/job"
	"muster/pb"
)

// maxListedAllocs is how many allocs `status` lists without --all or --json.
const maxListedAllocs = 100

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
	t := newTable("JOB", "NAMESPACE", "TYPE", "VERSION", "STATE", "RUNNING", "CHANGED")
	for _, job := range list.Jobs {
		t.addRow(
			job.Name,
			textIf(showNamespace, job.Namespace),
			job.Type.String(),
			formatUint(job.Version),
			job.State.String()+textIf(job.Paused, ", paused"),
			fmt.Sprintf("%d/%d", job.AllocsRunning, job.AllocsWanted),
			formatAge(job.Submitted)+" ago",
		)
	}
	t.write(in.stdout)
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
	for _, w := range s.Waiting {
		t.addField("Waiting", describeWaiting(j.Name, w))
	}
	t.write(in.stdout)

	runTable(s.Runs).writeSection(in.stdout)
	allocTable(s.Allocs).writeSection(in.stdout)
	if s.AllocsOmitted > 0 {
		in.notef("%d more are not shown; add --all", s.AllocsOmitted)
	}
}

func describeJobState(job *pb.Job) string {
	text := job.State.String()
	if job.AllocsWanted > 0 {
		text += fmt.Sprintf(", %d of %d allocs running", job.AllocsRunning, job.AllocsWanted)
	}
	if job.AllocsUnknown > 0 {
		text += fmt.Sprintf(", %d unknown", job.AllocsUnknown)
	}
	if job.RunsLive > 1 {
		text += fmt.Sprintf(", %d live runs", job.RunsLive)
	}
	return text
}

func allocTable(allocs []*pb.Alloc) *table {
	t := newTable("ALLOC", "RUN", "SLOT", "NODE", "VERSION", "STATE", "HEALTH", "RESTARTS", "AGE", "PORTS", "CAUSE")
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
			a.Cause,
		)
	}
	return t
}
