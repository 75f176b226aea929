package web

import (
	"fmt"
	"strconv"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"muster/pb"
)

// This file holds the actions whose dialogs say what the leader's plan for them is.

// maxPlanSteps is how many of a plan's steps a dialog lists.
const maxPlanSteps = 8

// planView is the data of the template "plan".
type planView struct {
	// Facts are sentences, the most surprising first.
	Facts     []string
	Steps     []*pb.Step
	MoreSteps uint32
	Waiting   []problemView
}

var stepWords = map[pb.Step_Action]string{
	pb.Step_start:    "start",
	pb.Step_stop:     "stop",
	pb.Step_replace:  "replace",
	pb.Step_in_place: "update in place",
	pb.Step_preempt:  "preempt",
}

func newPlanView(plan *pb.PlanJobResponse) *planView {
	view := &planView{Steps: plan.Steps[:min(len(plan.Steps), maxPlanSteps)], Waiting: waitingProblems(plan.Job, plan.Waiting)}
	view.MoreSteps = uint32(len(plan.Steps) - len(view.Steps))
	add := func(applies bool, format string, args ...any) {
		if applies {
			view.Facts = append(view.Facts, fmt.Sprintf(format, args...))
		}
	}
	add(plan.StartsJob && plan.Effect != pb.Receipt_started, "the job is stopped, and this starts it")
	add(plan.NeedsPromotion, "the rollout stops at its canaries, until someone promotes it")
	add(plan.SkipCause != "", "the run will be skipped, since %s", strings.Replace(plan.SkipCause, " was ", " is ", 1))
	add(plan.CancelsRuns > 0, "this cancels %s", formatCount(plan.CancelsRuns, "live run"))
	view.Facts = append(view.Facts, plan.Warnings...)

	counts := map[pb.Step_Action]uint32{}
	for _, step := range plan.Steps {
		counts[step.Action]++
	}
	var parts []string
	for action := pb.Step_start; action <= pb.Step_preempt; action++ {
		if counts[action] > 0 {
			parts = append(parts, formatNumber(counts[action])+" to "+stepWords[action])
		}
	}
	add(len(parts) > 0, "allocs: %s", strings.Join(parts, ", "))
	return view
}

func (r *request) planChange(action pb.PlanChangeRequest_Action) (*pb.PlanJobResponse, error) {
	return r.views.PlanChange(r.ctx, &pb.PlanChangeRequest{Job: r.targetJob(), Action: action, Version: r.formValue("version")})
}

func confirmStart(r *request) (confirmation, error) {
	job, err := r.getTargetJob()
	if err != nil {
		return confirmation{}, err
	}
	plan, err := r.planChange(pb.PlanChangeRequest_start)
	if err != nil {
		return confirmation{}, err
	}

	effect := fmt.Sprintf("Version %d is placed again.", job.Version)
	switch {
	case plan.Effect == pb.Receipt_unchanged:
		effect = "It has been started already, so this does nothing."
	case len(plan.Steps)+len(plan.Waiting) == 0:
		effect = "This runs nothing now: " + whatRunsNext(job) + "."
	}
	return confirmation{Title: fmt.Sprintf("Start %s?", qualifiedName(job.Namespace, job.Name)), Effect: effect, Plan: newPlanView(plan)}, nil
}

// whatRunsNext is for a job that a start gives no alloc.
func whatRunsNext(job *pb.Job) string {
	switch {
	case job.Type == pb.JobSpec_service:
		return "its count is 0"
	case job.Type == pb.JobSpec_system:
		return "no node suits it"
	case job.Paused:
		return "it stays paused until it is resumed"
	case job.LaunchesItself:
		return "its next run comes when that is due"
	default:
		return "a run has to be triggered"
	}
}

func startJob(r *request) (reply, error) {
	change, err := r.control.StartJob(r.ctx, &pb.JobRequest{Job: r.targetJob(), RequestId: r.requestID()})
	result, err := replyForChange(change, err)
	if err != nil || change.Receipt.Effect != pb.Receipt_started {
		return result, err
	}
	if job, err := r.getTargetJob(); err == nil && job.AllocsWanted == 0 && job.Type != pb.JobSpec_system {
		result.Message += ", and nothing runs now: " + whatRunsNext(job)
	}
	return result, nil
}

func confirmRestart(r *request) (confirmation, error) {
	plan, err := r.planChange(pb.PlanChangeRequest_restart)
	if err != nil {
		return confirmation{}, err
	}
	effect := "Its allocs are replaced, at the pace of its update block."
	if len(plan.Steps) == 0 {
		effect = "No alloc can be replaced now."
	}
	title := fmt.Sprintf("Restart %s?", qualifiedName(plan.Job.Namespace, plan.Job.Name))
	return confirmation{Title: title, Effect: effect, Plan: newPlanView(plan)}, nil
}

func confirmRevert(r *request) (confirmation, error) {
	job, err := r.getTargetJob()
	if err != nil {
		return confirmation{}, err
	}
	plan, err := r.planChange(pb.PlanChangeRequest_revert)
	if err != nil {
		return confirmation{}, err
	}

	effect := fmt.Sprintf("A new version is made from it. This is what changes from version %d:", job.Version)
	if len(plan.Diff) == 0 {
		effect = fmt.Sprintf("It does not differ from version %d, which is the current one.", job.Version)
	}
	if plan.Effect == pb.Receipt_started {
		effect += " The job is stopped, and this starts it."
	}
	return confirmation{
		Title:     fmt.Sprintf("Revert %s to version %s?", qualifiedName(job.Namespace, job.Name), r.formValue("version")),
		Effect:    effect,
		JobChange: &job.Change,
		Diff:      newSettingDiffs(plan.Diff),
		Plan:      newPlanView(plan),
	}, nil
}

func revertJob(r *request) (reply, error) {
	before, err := r.getTargetJob()
	if err != nil {
		return reply{}, err
	}
	req := &pb.RevertJobRequest{Job: r.targetJob(), RequestId: r.requestID(), Version: r.formValue("version")}
	change, err := r.control.RevertJob(r.ctx, req)
	return replyForVersion(before, change, err)
}

// replyForVersion takes the job as it was, if it existed, and the results of a call that may have given it a version.
func replyForVersion(before *pb.Job, change *pb.JobChange, err error) (reply, error) {
	result, err := replyForChange(change, err)
	if err != nil {
		return reply{}, err
	}
	if before.GetState() == pb.Job_stopped && change.Receipt.Effect == pb.Receipt_new_version {
		result.Message += ", and the job started"
	}
	result.Location = jobLink(change.Job)
	return result, nil
}

func confirmTrigger(r *request) (confirmation, error) {
	spec, err := r.getTargetSpec(currentVersion)
	if err != nil {
		return confirmation{}, err
	}
	plan, err := r.planChange(pb.PlanChangeRequest_trigger)
	if err != nil {
		return confirmation{}, err
	}
	effect := "This launches one run of the current version."
	if plan.SkipCause != "" {
		effect = "Nothing will run."
	}
	return confirmation{
		Title:  fmt.Sprintf("Run %s now?", qualifiedName(spec.Namespace, spec.Name)),
		Effect: effect,
		Inputs: spec.Parameterized,
		Plan:   newPlanView(plan),
	}, nil
}

func triggerJob(r *request) (reply, error) {
	req := &pb.TriggerJobRequest{
		Job:       r.targetJob(),
		RequestId: r.requestID(),
		Meta:      map[string]string{},
		Payload:   []byte(r.httpRequest.FormValue("payload")), // A payload need not be UTF-8.
	}
	for field := range r.httpRequest.PostForm {
		if key, isMeta := strings.CutPrefix(field, "meta."); isMeta && r.formValue(field) != "" {
			req.Meta[toValidUTF8(key)] = r.formValue(field)
		}
	}

	change, err := r.control.TriggerJob(r.ctx, req)
	result, err := replyForChange(change, err)
	if err != nil {
		return reply{}, err
	}
	result.Location = link("runs", change.Receipt.Run)
	if s, err := r.getRun(change.Receipt.Run); err == nil && s.Run.State == pb.Run_skipped {
		result.Message = fmt.Sprintf("%s: run %s was skipped, since %s", change.Job.Name, shortID(s.Run.Id), s.Run.Cause)
		result.Warning = true
	}
	return result, nil
}

// editedFile returns the job file that is in the form.
func (r *request) editedFile() *pb.Source {
	return &pb.Source{Filename: r.formValue("job") + ".hcl", Text: r.formValue("text"), Namespace: r.formValue("namespace")}
}

func confirmRunFile(r *request) (confirmation, error) {
	plan, err := r.control.PlanJob(r.ctx, &pb.PlanJobRequest{Source: r.editedFile()})
	if err != nil {
		return confirmation{}, err
	}
	// What the user has edited must not land on another job, or undo a change that they have not seen.
	name := qualifiedName(plan.Job.Namespace, plan.Job.Name)
	isSameJob := plan.Job.Namespace == r.formValue("namespace") && plan.Job.Name == r.formValue("job")
	if !isSameJob && plan.CurrentVersion != nil {
		return confirmation{}, status.Errorf(codes.FailedPrecondition, "the file now names %s, which exists; edit that job on its own page", name)
	}

	c := confirmation{Plan: newPlanView(plan), Fields: map[string]string{"text": r.formValue("text")}}
	if plan.CurrentVersion == nil {
		c.Title = fmt.Sprintf("Run %s?", name)
		c.Effect = "It is a new job."
		return c, nil
	}

	current := formatUint(*plan.CurrentVersion)
	c.Title = fmt.Sprintf("Run this file as %s?", name)
	c.Fields["if_version"] = current
	c.Diff = newSettingDiffs(plan.Diff)
	switch plan.Effect {
	case pb.Receipt_new_version:
		c.Effect = fmt.Sprintf("It becomes version %d. This is what changes from version %s:", *plan.CurrentVersion+1, current)
	case pb.Receipt_started:
		c.Effect = fmt.Sprintf("It does not differ from version %s. The job is stopped, and this starts it.", current)
	default:
		c.Effect = fmt.Sprintf("It does not differ from version %s, so this does nothing.", current)
	}
	if seen := r.formValue("seen_version"); seen != current {
		warning := fmt.Sprintf("the job has gone from version %s to %s while you edited, and this undoes that", seen, current)
		c.Plan.Facts = append([]string{warning}, c.Plan.Facts...)
	}
	return c, nil
}

func runFile(r *request) (reply, error) {
	req := &pb.SubmitJobRequest{Source: r.editedFile(), RequestId: r.requestID()}
	var before *pb.Job
	if version, err := strconv.ParseUint(r.formValue("if_version"), 10, 32); err == nil {
		req.IfVersion = new(uint32(version))
		before, _ = r.getTargetJob() // The submit says what is wrong.
	}
	change, err := r.control.SubmitJob(r.ctx, req)
	return replyForVersion(before, change, err)
}
