package cli

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"muster/internal/base/textfmt"
	"muster/internal/job/jobspec"
	"muster/pb"
)

// allocsShown is how many allocs `status` lists without --all or --json.
const allocsShown = 100

func statusCommand() *command {
	return &command{
		name: "status", words: "[JOB]", summary: "List the jobs, or show one with its allocs", example: "muster status web",
		flags: readFlags(switchFlag("all", "list every alloc of a large job")),
		run: connected(func(in *invocation, c *client) error {
			if in.NArg() == 0 {
				list, err := c.ListJobs(in.ctx, &pb.ListJobsRequest{Namespace: in.String("namespace")})
				if err != nil {
					return err
				}
				return in.show(list, func() { in.printJobs(list.Jobs) })
			}
			req := &pb.GetJobRequest{Job: in.jobRef(in.arg(0))}
			if !in.Bool("all") && !in.Bool("json") {
				req.MaxAllocs = allocsShown
			}
			s, err := c.GetJob(in.ctx, req)
			if err != nil {
				return err
			}
			return in.show(s, func() { in.printJob(s) })
		}),
	}
}

func (in *invocation) printJobs(jobs []*pb.Job) {
	if len(jobs) == 0 {
		namespace := in.String("namespace")
		in.say("There are no jobs%s. Start one with `muster run FILE`.", when(namespace != "", " in the namespace "+namespace))
		return
	}
	several := slices.ContainsFunc(jobs, func(j *pb.Job) bool { return j.Namespace != jobspec.DefaultNamespace })
	t := newTable("JOB", "NAMESPACE", "TYPE", "VERSION", "STATE", "RUNNING", "CHANGED")
	for _, j := range jobs {
		t.add(j.Name, when(several, j.Namespace), j.Type.String(), number(j.Version), j.State.String()+when(j.Paused, ", paused"),
			fmt.Sprintf("%d/%d", j.AllocsRunning, j.AllocsWanted), age(j.Submitted)+" ago")
	}
	t.write(in.out)
}

func (in *invocation) printJob(s *pb.JobStatus) {
	j, t := s.Job, newTable()
	t.field("Job", j.Name)
	t.field("Namespace", unlessDefault(j.Namespace))
	t.field("Type", j.Type.String())
	t.field("Version", number(j.Version))
	t.field("Priority", when(j.Priority != jobspec.DefaultPriority, number(j.Priority)))
	t.field("State", j.State.String()+when(j.AllocsWanted > 0, fmt.Sprintf(", %d of %d allocs running", j.AllocsRunning, j.AllocsWanted))+
		when(j.AllocsUnknown > 0, fmt.Sprintf(", %d unknown", j.AllocsUnknown))+when(j.RunsLive > 1, fmt.Sprintf(", %d live runs", j.RunsLive)))
	t.field("Schedule", when(j.Paused, "paused until `muster resume "+j.Name+"`"))
	t.field("Next due", dueLine(s.NextDue, s.TimeZone))
	if d := s.Deployment; d != nil && j.State != pb.Job_stopped {
		t.field("Deployment", deploymentLine(j, d))
		if r := d.Rollback; r != nil {
			t.field("Rolled back", fmt.Sprintf("version %d failed: %s", r.Version, r.Cause))
		}
	}
	for _, w := range s.Waiting {
		t.field("Waiting", waitingLine(j.Name, w))
	}
	t.write(in.out)
	runTable(s.Runs).section(in.out)
	allocTable(s.Allocs).section(in.out)
	if s.AllocsOmitted > 0 {
		in.say("%d more are not shown; add --all", s.AllocsOmitted)
	}
}

func deploymentLine(j *pb.Job, d *pb.Deployment) string {
	switch d.State {
	case pb.Deployment_running:
		return "running, " + groupSummary(totals(d))
	case pb.Deployment_awaiting_promotion:
		return fmt.Sprintf("the canaries are healthy and await `muster promote %s`", j.Name)
	default:
		return d.State.String() + when(d.Cause != "", ": "+d.Cause)
	}
}

func waitingLine(job string, w *pb.Waiting) string {
	which := fmt.Sprintf("%s of %s.%s", textfmt.Count(w.Count, "alloc"), job, w.Group) + when(w.Run != "", " in run "+shortID(w.Run))
	switch w.Kind {
	case pb.Waiting_backoff:
		sooner := when(w.Run == "", " or with `muster restart`")
		return fmt.Sprintf("%s failed, next attempt in %s%s: %s", which, textfmt.Roughly(time.Until(w.RetryAt.AsTime())), sooner, w.Reason)
	case pb.Waiting_gave_up:
		return fmt.Sprintf("%s failed, with no attempts left until `muster restart`: %s", which, w.Reason)
	case pb.Waiting_restart_held:
		return fmt.Sprintf("%s %s to restart for a changed input: %s", which, "wait"+when(w.Count == 1, "s"), w.Reason)
	case pb.Waiting_old_copy_stopping:
		return fmt.Sprintf("%s cannot start yet: %s", which, w.Reason)
	case pb.Waiting_node_silent:
		return fmt.Sprintf("%s cannot be replaced yet: %s", which, w.Reason)
	case pb.Waiting_no_room_to_replace:
		return fmt.Sprintf("%s fits nowhere %s", which, w.Reason)
	default:
		return fmt.Sprintf("%s %s nowhere: %s", which, "fit"+when(w.Count == 1, "s"), w.Reason)
	}
}

func allocTable(allocs []*pb.Alloc) *table {
	t := newTable("ALLOC", "RUN", "SLOT", "NODE", "VERSION", "STATE", "HEALTH", "RESTARTS", "AGE", "PORTS", "CAUSE")
	for _, a := range allocs {
		var restarts uint32
		for _, task := range a.Tasks {
			restarts += task.Restarts
		}
		t.add(shortID(a.Id), shortID(a.Run), a.Slot+when(a.Canary, " canary"), a.NodeName, number(a.Version), allocState(a), health(a),
			when(restarts > 0, number(restarts)), age(a.Created), when(a.State == pb.Alloc_running, pairs(a.Ports)), a.Cause)
	}
	return t
}

func allocState(a *pb.Alloc) string {
	if a.Stopping && a.State != pb.Alloc_unknown {
		return "stopping"
	}
	return a.State.String()
}

func health(a *pb.Alloc) string { return when(a.Health != pb.Status_undecided, a.Health.String()) }

func pairs(m map[string]string) string {
	var list []string
	for _, key := range slices.Sorted(maps.Keys(m)) {
		list = append(list, key+"="+m[key])
	}
	return strings.Join(list, " ")
}
