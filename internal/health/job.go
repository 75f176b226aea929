package health

import (
	"cmp"
	"fmt"
	"maps"
	"slices"

	"google.golang.org/protobuf/types/known/timestamppb"

	"muster/internal/base/textfmt"
	"muster/internal/health/problem"
	"muster/pb"
	"muster/store"
)

// maxDetails is how many allocs a problem names.
const maxDetails = 3

// Job returns a job's problems, the worst first. waiting is job.Waiting, or that as the reconciler explains it.
// Without the explanation, which costs a look at every node, a lack of room has no cause.
func (j Judge) Job(job *store.Job, waiting []*pb.Waiting) []*pb.Problem {
	if job.Stopped() {
		return nil
	}
	var problems []*pb.Problem
	if p := rolloutProblem(job); p != nil {
		problems = append(problems, p)
	}
	for _, w := range waiting {
		problems = append(problems, problem.OfWaiting(refOf(job), w))
	}
	problems = append(problems, allocProblems(job)...)
	problems = append(problems, j.runProblems(job, problems)...)

	if isDown := !job.Spec().Batch() && job.InCondition(store.ConditionHealthy) == 0; isDown {
		for _, p := range problems {
			if problem.NeedsAttention(p) && p.Kind != pb.Problem_awaiting_promotion {
				p.Severity = pb.Problem_critical
			}
		}
	}
	if p := j.certificateProblem(job); p != nil {
		problems = append(problems, p)
	}
	return j.finish(problems, job.ToldProblems())
}

// certificateProblem returns nil if each of a job's hosts has the certificate that it should.
func (j Judge) certificateProblem(job *store.Job) *pb.Problem {
	troubles := j.State.CertificateTroubles(job)
	if len(troubles) == 0 {
		return nil
	}
	hosts := slices.Sorted(maps.Keys(troubles))
	first := troubles[hosts[0]]
	p := &pb.Problem{
		Kind:      pb.Problem_site_certificate,
		Severity:  pb.Problem_warning,
		Namespace: job.Key.Namespace,
		Job:       job.Key.Name,
		Summary:   job.Key.Name + " needs a certificate for " + textfmt.JoinFirst(hosts, 3),
		Cause:     first.Trouble,
		Cure:      first.Cure,
		RetryAt:   first.RetryAt,
		Link:      problem.Path("ingress"),
	}
	for _, host := range hosts[1:min(len(hosts), maxDetails)] {
		p.Details = append(p.Details, host+": "+troubles[host].Trouble)
	}
	return p
}

func refOf(job *store.Job) *pb.JobRef {
	return &pb.JobRef{Namespace: job.Key.Namespace, Name: job.Key.Name}
}

// IsWhole reports whether all the copies that a job asks for are healthy, or it has none to ask for.
// A job with no problem may still be starting.
func IsWhole(job *store.Job) bool {
	if job.Stopped() || job.Spec().Batch() {
		return true
	}
	healthy := job.InCondition(store.ConditionHealthy)
	if job.Spec().Type == pb.JobSpec_service {
		return healthy >= int(job.Spec().Slots())
	}
	return healthy >= job.LiveCount()-job.StoppingCount()
}

func rolloutProblem(job *store.Job) *pb.Problem {
	d := job.Deployment
	if d.GetChange() != job.Record.Change {
		return nil // The reconciler has yet to see the change.
	}
	if d.GetState() == pb.Deployment_awaiting_promotion && job.Promoted() {
		return nil
	}
	p := problem.OfDeployment(refOf(job), d)
	if p == nil {
		return nil
	}
	// A deployment's record has no time, but each change of its state is logged.
	for _, event := range slices.Backward(job.Events) {
		if event.Kind == pb.Event_deployment {
			p.Since = event.Time
			break
		}
	}
	return p
}

// allocProblem words the problem of the allocs in one condition.
type allocProblem struct {
	condition    store.Condition
	kind         pb.Problem_Kind
	severity     pb.Problem_Severity
	one, several string // what is wrong with them
	cure         string // has a verb for the alloc's id
}

var allocProblemKinds = []allocProblem{
	{
		condition: store.ConditionCrashing, kind: pb.Problem_crash_loop, severity: pb.Problem_warning,
		one: "has crashed", several: "have crashed",
		cure: "`muster logs %.8s` shows its last words",
	},
	{
		condition: store.ConditionFailingCheck, kind: pb.Problem_failing_check, severity: pb.Problem_warning,
		one: "fails a check", several: "fail a check",
		cure: "`muster logs %.8s` shows its output; a check_restart block would restart it",
	},
	{
		condition: store.ConditionUnhealthy, kind: pb.Problem_unhealthy, severity: pb.Problem_warning,
		one: "is not healthy", several: "are not healthy",
		cure: "`muster alloc status %.8s` shows its tasks",
	},
	{
		condition: store.ConditionOutOfTouch, kind: pb.Problem_out_of_touch, severity: pb.Problem_warning,
		one: "is out of touch", several: "are out of touch",
		cure: "bring its node back, or give it up with `muster alloc stop %.8s`",
	},
	{
		condition: store.ConditionStarting, kind: pb.Problem_starting, severity: pb.Problem_notice,
		one: "is starting", several: "are starting",
	},
}

func allocProblems(job *store.Job) []*pb.Problem {
	var problems []*pb.Problem
	for _, kind := range allocProblemKinds {
		if count := job.InCondition(kind.condition); count > 0 {
			problems = append(problems, kind.of(job, count))
		}
	}
	return problems
}

// of returns the problem of a job that has that many allocs in the condition. The first gives the cause.
func (k allocProblem) of(job *store.Job, count int) *pb.Problem {
	allocs := job.FirstInCondition(k.condition, maxDetails)
	first := allocs[0]
	p := problem.New(refOf(job), k.kind, k.severity, Describe(first)+" "+k.one)
	p.Count = uint32(count)
	p.Cause = causeOf(first)
	p.Since = sinceOf(first)
	problem.SetAlloc(p, first.ID)
	if k.cure != "" {
		p.Cure = fmt.Sprintf(k.cure, first.ID)
	}
	if task := first.CrashingTask(); task != nil && k.condition == store.ConditionCrashing {
		p.RetryAt = task.RestartAt
		if task.Crashes > 1 {
			p.Summary += fmt.Sprintf(" %d times", task.Crashes)
		}
	}

	if count > 1 {
		p.Summary = fmt.Sprintf("%s of %s %s", textfmt.Count(count, "alloc"), job.Key.Name, k.several)
		for _, a := range allocs {
			p.Details = append(p.Details, Describe(a)+": "+causeOf(a))
		}
	}
	return p
}

// Describe names an alloc by its slot and its node, as in "web[2] on a".
func Describe(a *store.Alloc) string { return a.Job.SlotNameOn(a.Slot(), a.Placed.Node) }

// causeOf says why an alloc is in its condition.
func causeOf(a *store.Alloc) string {
	switch a.Condition() {
	case store.ConditionCrashing:
		return taskCause(a, a.CrashingTask())
	case store.ConditionFailingCheck:
		check := a.FailingCheck()
		return fmt.Sprintf("check %q: %s", check.Name, check.Output)
	}

	if cause := a.Cause(); cause != "" {
		return cause
	}
	for _, task := range a.Status.GetTasks() {
		if task.State != pb.TaskStatus_running && task.Cause != "" {
			return taskCause(a, task)
		}
	}
	for _, check := range a.Status.GetChecks() {
		if !check.Passing {
			return fmt.Sprintf("check %q has yet to pass", check.Name)
		}
	}
	return "not all of its tasks run"
}

func taskCause(a *store.Alloc, task *pb.TaskStatus) string {
	if len(a.Status.Tasks) > 1 {
		return fmt.Sprintf("task %s: %s", task.Name, task.Cause)
	}
	return task.Cause
}

// sinceOf returns when an alloc came to be in its condition, or nil if its records do not say.
func sinceOf(a *store.Alloc) *timestamppb.Timestamp {
	switch a.Condition() {
	case store.ConditionCrashing:
		return a.CrashingTask().Since
	case store.ConditionStarting:
		return cmp.Or(a.Status.GetStarted(), a.Placed.Time)
	default:
		return nil
	}
}
