package web

import (
	"context"
	"fmt"
	"strconv"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"

	"muster/internal/base/textfmt"
	"muster/pb"
)

// allActions is every action that has a URL.
var allActions = []*action{
	stopAction, startAction, restartAction, pauseAction, resumeAction,
	promoteAction, revertAction, scaleAction, triggerAction, runFileAction,
	cancelRunAction, stopAllocAction,
	cordonAction, drainAction, deadlineAction, undrainAction,
	newVariableAction, addItemAction, editItemAction, removeItemAction, deleteVariableAction,
}

// These are the actions on a job.
var (
	stopAction = &action{
		name:    "stop",
		label:   "Stop",
		style:   dangerButton,
		role:    pb.TokenRecord_operator,
		confirm: confirmStop,
		perform: stopJob,
	}
	startAction = &action{
		name:    "start",
		label:   "Start",
		style:   primaryButton,
		role:    pb.TokenRecord_operator,
		confirm: confirmStart,
		perform: startJob,
	}
	restartAction = &action{
		name:    "restart",
		label:   "Restart",
		role:    pb.TokenRecord_operator,
		confirm: confirmRestart,
		perform: changeJob(pb.ControlClient.RestartJob),
	}
	pauseAction = &action{
		name:    "pause",
		label:   "Pause",
		role:    pb.TokenRecord_operator,
		confirm: confirmText("job", "Pause %s?", "Nothing launches its runs until it is resumed, but for a trigger. Live runs go on."),
		perform: changeJob(pb.ControlClient.PauseJob),
	}
	resumeAction = &action{
		name:    "resume",
		label:   "Resume",
		style:   primaryButton,
		role:    pb.TokenRecord_operator,
		confirm: confirmText("job", "Resume %s?", "It launches runs again from now on, and makes up for none that it has passed over."),
		perform: changeJob(pb.ControlClient.ResumeJob),
	}
	promoteAction = &action{
		name:    "promote",
		label:   "Promote",
		style:   primaryButton,
		role:    pb.TokenRecord_operator,
		confirm: confirmPromote,
		perform: unlessJobChanged(changeJob(pb.ControlClient.PromoteJob)),
	}
	revertAction = &action{
		name:    "revert",
		label:   "Revert",
		role:    pb.TokenRecord_operator,
		confirm: confirmRevert,
		perform: unlessJobChanged(revertJob),
	}
	scaleAction = &action{
		name:    "scale",
		label:   "Scale",
		role:    pb.TokenRecord_operator,
		confirm: confirmScale,
		perform: scaleJob,
	}
	triggerAction = &action{
		name:    "trigger",
		label:   "Trigger",
		style:   primaryButton,
		role:    pb.TokenRecord_operator,
		confirm: confirmTrigger,
		perform: triggerJob,
	}
	runFileAction = &action{
		name:    "run-file",
		label:   "Run",
		style:   primaryButton,
		role:    pb.TokenRecord_operator,
		confirm: confirmRunFile,
		perform: runFile,
	}
)

// These are the actions on a run or an alloc.
var (
	cancelRunAction = &action{
		name:    "cancel",
		label:   "Cancel run",
		style:   dangerButton,
		role:    pb.TokenRecord_operator,
		confirm: confirmText("run", "Cancel run %.8s?", "Its tasks are stopped, and it is not tried again."),
		perform: cancelRun,
	}
	stopAllocAction = &action{
		name:  "stop-alloc",
		label: "Stop alloc",
		style: dangerButton,
		role:  pb.TokenRecord_operator,
		confirm: confirmText("alloc", "Stop alloc %.8s?", "Its tasks are stopped, and another alloc takes its slot. "+
			"On a silent node it is given up, though it may still be running. A slot with data stays on its node."),
		perform: stopAlloc,
	}
)

// These are the actions on a node.
var (
	cordonAction = &action{
		name:    "cordon",
		label:   "Cordon",
		role:    pb.TokenRecord_admin,
		confirm: confirmText("node", "Cordon %s?", "It gets no new work, apart from system jobs. What it runs stays."),
		perform: changeNode(pb.ChangeNodeRequest_cordon, "cordoned"),
	}
	drainAction = &action{
		name:    "drain",
		label:   "Drain",
		style:   dangerButton,
		role:    pb.TokenRecord_admin,
		confirm: confirmDrain,
		perform: changeNode(pb.ChangeNodeRequest_drain, "draining"),
	}
	deadlineAction = &action{
		name:    "deadline",
		label:   "Change deadline",
		role:    pb.TokenRecord_admin,
		confirm: confirmDeadline,
		perform: changeDeadline,
	}
	undrainAction = &action{
		name:    "undrain",
		label:   "Undrain",
		style:   primaryButton,
		role:    pb.TokenRecord_admin,
		confirm: confirmText("node", "Open %s for work?", "Its drain or cordon ends. Allocs that have left do not move back."),
		perform: changeNode(pb.ChangeNodeRequest_undrain, "open for work"),
	}
)

// targetJob returns the job that an action is for.
func (r *request) targetJob() *pb.JobRef {
	return &pb.JobRef{Namespace: r.formValue("namespace"), Name: r.formValue("job")}
}

// requestID returns the id that came with the action's dialog.
func (r *request) requestID() string { return r.formValue("request_id") }

func (r *request) getTargetJob() (*pb.Job, error) {
	s, err := r.control.GetJob(r.ctx, &pb.GetJobRequest{Job: r.targetJob(), MaxAllocs: 1})
	return s.GetJob(), err
}

// currentVersion stands for the current version in a request that takes a version's number or tag.
const currentVersion = ""

func (r *request) getTargetSpec(version string) (*pb.JobSpec, error) {
	found, err := r.control.GetVersion(r.ctx, &pb.GetVersionRequest{Job: r.targetJob(), Version: version, HideSecrets: true})
	return found.GetVersion().GetSpec(), err
}

// confirmText is for a dialog that has only text. The title is a format for the
// target's name, which is in the parameter targetParam.
func confirmText(targetParam, title, effect string) confirmFunc {
	return func(r *request) (confirmation, error) {
		name := qualifiedName(r.formValue("namespace"), r.formValue(targetParam))
		return confirmation{Title: fmt.Sprintf(title, name), Effect: effect}, nil
	}
}

// jobCall is a method of pb.ControlClient that needs nothing but a job.
type jobCall func(pb.ControlClient, context.Context, *pb.JobRequest, ...grpc.CallOption) (*pb.JobChange, error)

func changeJob(call jobCall) performFunc {
	return func(r *request) (reply, error) {
		return replyForChange(call(r.control, r.ctx, &pb.JobRequest{Job: r.targetJob(), RequestId: r.requestID()}))
	}
}

// unlessJobChanged refuses an action if the job has changed since its dialog was
// shown, so that a user cannot promote or undo a version that they have not seen.
func unlessJobChanged(perform performFunc) performFunc {
	return func(r *request) (reply, error) {
		job, err := r.getTargetJob()
		if err != nil {
			return reply{}, err
		}
		if formatUint(job.Change) != r.formValue("change") {
			return reply{}, status.Errorf(codes.Aborted,
				"job %s has changed since this was asked, and is now at version %d; close this, and look again",
				job.Name, job.Version)
		}
		return perform(r)
	}
}

// replyForChange takes the results of a call that changes a job, and says what it did.
func replyForChange(change *pb.JobChange, err error) (reply, error) {
	if err != nil {
		return reply{}, err
	}
	return reply{Message: change.Job.Name + ": " + describeReceipt(change.Receipt)}, nil
}

func describeReceipt(receipt *pb.Receipt) string {
	switch receipt.Effect {
	case pb.Receipt_new_version:
		return fmt.Sprintf("version %d submitted", receipt.Version)
	case pb.Receipt_promoted:
		return fmt.Sprintf("version %d promoted", receipt.Version)
	case pb.Receipt_unchanged:
		return "nothing has changed, as it was so already"
	case pb.Receipt_stopped:
		return "stopping"
	case pb.Receipt_restarted:
		return "restarting"
	case pb.Receipt_launched:
		return "launched run " + shortID(receipt.Run)
	case pb.Receipt_cancelled:
		return "cancelling run " + shortID(receipt.Run)
	case pb.Receipt_alloc_stopped:
		return "the alloc is told to stop"
	default:
		return receipt.Effect.String()
	}
}

func confirmStop(r *request) (confirmation, error) {
	job, err := r.getTargetJob()
	if err != nil {
		return confirmation{}, err
	}
	effect := "It has no alloc to stop."
	if job.AllocsLive > 0 {
		effect = "This stops " + formatCount(job.AllocsLive, "alloc") + "."
	}
	if job.RunsLive > 0 {
		effect += " It cancels " + formatCount(job.RunsLive, "live run") + "."
	}
	if job.LaunchesItself {
		effect += " No more runs are launched."
	}
	return confirmation{
		Title:  fmt.Sprintf("Stop %s?", qualifiedName(job.Namespace, job.Name)),
		Effect: effect + " The job and its versions are kept, and it can be started again.",
	}, nil
}

func stopJob(r *request) (reply, error) {
	return replyForChange(r.control.StopJob(r.ctx, &pb.StopJobRequest{Job: r.targetJob(), RequestId: r.requestID()}))
}

func confirmPromote(r *request) (confirmation, error) {
	job, err := r.getTargetJob()
	if err != nil {
		return confirmation{}, err
	}
	return confirmation{
		Title:     fmt.Sprintf("Promote version %d of %s?", job.Version, qualifiedName(job.Namespace, job.Name)),
		Effect:    "The rollout goes on past its canaries, and replaces the other allocs.",
		JobChange: &job.Change,
	}, nil
}

func confirmScale(r *request) (confirmation, error) {
	spec, err := r.getTargetSpec(currentVersion)
	if err != nil {
		return confirmation{}, err
	}
	return confirmation{
		Title:  fmt.Sprintf("Scale %s?", qualifiedName(spec.Namespace, spec.Name)),
		Effect: "This makes a new version. Allocs that stay are not restarted.",
		Groups: spec.Groups,
	}, nil
}

func scaleJob(r *request) (reply, error) {
	count, err := strconv.ParseUint(strings.TrimSpace(r.formValue("count")), 10, 32)
	if err != nil {
		return reply{}, status.Errorf(codes.InvalidArgument, "the count must be a whole number, not %.20q", r.formValue("count"))
	}
	return replyForChange(r.control.ScaleJob(r.ctx, &pb.ScaleJobRequest{
		Job:       r.targetJob(),
		RequestId: r.requestID(),
		Group:     r.formValue("group"),
		Count:     new(uint32(count)),
	}))
}

func cancelRun(r *request) (reply, error) {
	return replyForChange(r.control.CancelRun(r.ctx, &pb.IdRequest{Id: r.formValue("run"), RequestId: r.requestID()}))
}

func stopAlloc(r *request) (reply, error) {
	return replyForChange(r.control.StopAlloc(r.ctx, &pb.IdRequest{Id: r.formValue("alloc"), RequestId: r.requestID()}))
}

func confirmDrain(r *request) (confirmation, error) {
	name := r.formValue("node")
	s, err := r.control.GetNode(r.ctx, &pb.GetNodeRequest{Name: name})
	if err != nil {
		return confirmation{}, err
	}
	return confirmation{
		Title: fmt.Sprintf("Drain %s?", name),
		Effect: fmt.Sprintf("It has %s. Its work moves to other nodes, and it gets no more until it is undrained.",
			formatCount(s.Node.Allocs, "alloc")),
		AskDeadline: true,
	}, nil
}

func confirmDeadline(r *request) (confirmation, error) {
	name := r.formValue("node")
	s, err := r.control.GetNode(r.ctx, &pb.GetNodeRequest{Name: name})
	if err != nil {
		return confirmation{}, err
	}
	current := "It has no deadline."
	if deadline := s.Node.Drain.GetDeadline(); deadline != nil {
		current = fmt.Sprintf("The deadline is in %s.", textfmt.CoarseDuration(time.Until(deadline.AsTime())))
	}
	return confirmation{
		Title:       fmt.Sprintf("Change the deadline of the drain of %s?", name),
		Effect:      fmt.Sprintf("It has %s left. %s The new one counts from now.", formatCount(s.Node.Allocs, "alloc"), current),
		AskDeadline: true,
	}, nil
}

// changeDeadline does not drain a node that has been opened again since the dialog was shown.
func changeDeadline(r *request) (reply, error) {
	s, err := r.control.GetNode(r.ctx, &pb.GetNodeRequest{Name: r.formValue("node")})
	if err != nil {
		return reply{}, err
	}
	if s.Node.Drain == nil {
		return reply{}, status.Errorf(codes.Aborted, "node %s is no longer being drained", s.Node.Name)
	}
	return changeNode(pb.ChangeNodeRequest_drain, "the drain has its new deadline")(r)
}

// changeNode returns a function that makes a change to a node, and replies with result.
func changeNode(change pb.ChangeNodeRequest_Action, result string) performFunc {
	return func(r *request) (reply, error) {
		req := &pb.ChangeNodeRequest{Name: r.formValue("node"), Action: change}
		if text := r.formValue("deadline"); text != "" {
			deadline, err := time.ParseDuration(text)
			if err != nil {
				return reply{}, status.Errorf(codes.InvalidArgument, "the deadline must be a duration such as 1h, not %.20q", text)
			}
			req.Deadline = durationpb.New(deadline)
		}

		if _, err := r.control.ChangeNode(r.ctx, req); err != nil {
			return reply{}, err
		}
		return reply{Message: req.Name + ": " + result}, nil
	}
}
