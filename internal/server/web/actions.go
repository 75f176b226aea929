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

	"muster/internal/job/specdiff"
	"muster/pb"
)

const (
	operator = pb.TokenRecord_operator
	admin    = pb.TokenRecord_admin
)

var (
	stop = &action{"stop", "Stop", operator, danger, asking("Stop %s?", "job", "Its tasks are stopped and its runs cancelled. The job and its versions are kept, and it can be started again."),
		func(v *visit) (reply, error) {
			return told(v.control.StopJob(v.ctx, &pb.StopJobRequest{Job: v.job(), RequestId: v.requestID()}))
		}}
	start   = &action{"start", "Start", operator, primary, asking("Start %s?", "job", "Its current version is placed again."), calling(pb.ControlClient.StartJob)}
	restart = &action{"restart", "Restart", operator, "", asking("Restart %s?", "job", "Its allocs are replaced, at the pace of its update block."), calling(pb.ControlClient.RestartJob)}
	pause   = &action{"pause", "Pause", operator, "", asking("Pause %s?", "job", "Its schedule launches nothing until it is resumed. Live runs go on."), calling(pb.ControlClient.PauseJob)}
	resume  = &action{"resume", "Resume", operator, primary, asking("Resume %s?", "job", "Its schedule starts again from now."), calling(pb.ControlClient.ResumeJob)}

	promote = &action{"promote", "Promote", operator, primary, askPromote, unlessChanged(calling(pb.ControlClient.PromoteJob))}
	revert  = &action{"revert", "Revert", operator, "", askRevert, unlessChanged(doRevert)}
	scale   = &action{"scale", "Scale", operator, "", askScale, doScale}
	trigger = &action{"trigger", "Trigger", operator, primary, askTrigger, doTrigger}

	cancelRun = &action{"cancel", "Cancel run", operator, danger, asking("Cancel run %.8s?", "run", "Its tasks are stopped, and it is not tried again."),
		func(v *visit) (reply, error) {
			return told(v.control.CancelRun(v.ctx, &pb.IdRequest{Id: v.param("run"), RequestId: v.requestID()}))
		}}
	stopAlloc = &action{"stop-alloc", "Stop alloc", operator, danger,
		asking("Stop alloc %.8s?", "alloc", "Its tasks are stopped, and another alloc takes its slot. On a silent node it is given up, though it may still be running. A slot with data stays on its node."),
		func(v *visit) (reply, error) {
			return told(v.control.StopAlloc(v.ctx, &pb.IdRequest{Id: v.param("alloc"), RequestId: v.requestID()}))
		}}

	cordon = &action{"cordon", "Cordon", admin, "", asking("Cordon %s?", "node", "It gets no new work, apart from system jobs. What it runs stays."),
		changingNode(pb.ChangeNodeRequest_cordon, "cordoned")}
	drain   = &action{"drain", "Drain", admin, danger, askDrain, changingNode(pb.ChangeNodeRequest_drain, "draining")}
	undrain = &action{"undrain", "Undrain", admin, primary, asking("Open %s for work?", "node", "Its drain or cordon ends. Allocs that have left do not move back."),
		changingNode(pb.ChangeNodeRequest_undrain, "open for work")}

	actions = []*action{stop, start, restart, pause, resume, promote, revert, scale, trigger, cancelRun, stopAlloc, cordon, drain, undrain}
)

func (v *visit) job() *pb.JobRef {
	return &pb.JobRef{Namespace: v.param("namespace"), Name: v.param("job")}
}

func (v *visit) requestID() string { return v.param("request_id") }

func (v *visit) getJob() (*pb.Job, error) {
	s, err := v.control.GetJob(v.ctx, &pb.GetJobRequest{Job: v.job(), MaxAllocs: 1})
	return s.GetJob(), err
}

// getSpec takes an empty version for the current one.
func (v *visit) getSpec(version string) (*pb.JobSpec, error) {
	found, err := v.control.GetVersion(v.ctx, &pb.GetVersionRequest{Job: v.job(), Version: version})
	return found.GetVersion().GetSpec(), err
}

// asking is for a question that needs nothing but the parameter that names its subject.
func asking(title, subject, effect string) func(*visit) (question, error) {
	return func(v *visit) (question, error) {
		return question{Title: fmt.Sprintf(title, named(v.param("namespace"), v.param(subject))), Effect: effect}, nil
	}
}

func calling(call func(pb.ControlClient, context.Context, *pb.JobRequest, ...grpc.CallOption) (*pb.JobChange, error)) func(*visit) (reply, error) {
	return func(v *visit) (reply, error) {
		return told(call(v.control, v.ctx, &pb.JobRequest{Job: v.job(), RequestId: v.requestID()}))
	}
}

// unlessChanged refuses if the question was about another state of the job.
func unlessChanged(do func(*visit) (reply, error)) func(*visit) (reply, error) {
	return func(v *visit) (reply, error) {
		job, err := v.getJob()
		if err != nil {
			return reply{}, err
		} else if strconv.Itoa(int(job.Change)) != v.param("change") {
			return reply{}, status.Errorf(codes.Aborted, "job %s has changed since this was asked, and is now at version %d; close this, and look again", job.Name, job.Version)
		}
		return do(v)
	}
}

func told(change *pb.JobChange, err error) (reply, error) {
	if err != nil {
		return reply{}, err
	}
	receipt, what := change.Receipt, change.Receipt.Effect.String()
	switch receipt.Effect {
	case pb.Receipt_new_version:
		what = fmt.Sprintf("version %d submitted", receipt.Version)
	case pb.Receipt_promoted:
		what = fmt.Sprintf("version %d promoted", receipt.Version)
	case pb.Receipt_stopped:
		what = "stopping"
	case pb.Receipt_restarted:
		what = "restarting"
	case pb.Receipt_launched:
		what = "launched run " + short(receipt.Run)
	case pb.Receipt_cancelled:
		what = "cancelling run " + short(receipt.Run)
	case pb.Receipt_alloc_stopped:
		what = "the alloc is told to stop"
	}
	return reply{Message: change.Job.Name + ": " + what}, nil
}

func askPromote(v *visit) (question, error) {
	job, err := v.getJob()
	if err != nil {
		return question{}, err
	}
	return question{
		Title:  fmt.Sprintf("Promote version %d of %s?", job.Version, named(job.Namespace, job.Name)),
		Effect: "The rollout goes on past its canaries, and replaces the other allocs.", Change: &job.Change,
	}, nil
}

func askRevert(v *visit) (q question, err error) {
	job, err := v.getJob()
	if err != nil {
		return q, err
	}
	current, err := v.getSpec(strconv.Itoa(int(job.Version)))
	if err != nil {
		return q, err
	}
	old, err := v.getSpec(v.param("version"))
	if err != nil {
		return q, err
	}
	q = question{
		Title:  fmt.Sprintf("Revert %s to version %s?", named(job.Namespace, job.Name), v.param("version")),
		Effect: fmt.Sprintf("A new version is made from it, and rolled out. This is what changes from version %d:", job.Version),
		Change: &job.Change, Changes: changesOf(specdiff.Diff(current, old)),
	}
	if len(q.Changes) == 0 {
		q.Effect = fmt.Sprintf("It does not differ from version %d, which is the current one.", job.Version)
	}
	return q, nil
}

func doRevert(v *visit) (reply, error) {
	change, err := v.control.RevertJob(v.ctx, &pb.RevertJobRequest{Job: v.job(), RequestId: v.requestID(), Version: v.param("version")})
	done, err := told(change, err)
	done.Location = jobLink(change.GetJob())
	return done, err
}

func askScale(v *visit) (question, error) {
	spec, err := v.getSpec("")
	return question{
		Title:  fmt.Sprintf("Scale %s?", named(spec.GetNamespace(), spec.GetName())),
		Effect: "This makes a new version. Allocs that stay are not restarted.", Groups: spec.GetGroups(),
	}, err
}

func doScale(v *visit) (reply, error) {
	n, err := strconv.ParseUint(strings.TrimSpace(v.param("count")), 10, 32)
	if err != nil {
		return reply{}, status.Errorf(codes.InvalidArgument, "the count must be a whole number, not %.20q", v.param("count"))
	}
	return told(v.control.ScaleJob(v.ctx, &pb.ScaleJobRequest{Job: v.job(), RequestId: v.requestID(), Group: v.param("group"), Count: new(uint32(n))}))
}

func askTrigger(v *visit) (question, error) {
	spec, err := v.getSpec("")
	return question{
		Title:  fmt.Sprintf("Run %s now?", named(spec.GetNamespace(), spec.GetName())),
		Effect: "This launches one run of the current version.", Inputs: spec.GetParameterized(),
	}, err
}

func doTrigger(v *visit) (reply, error) {
	req := &pb.TriggerJobRequest{Job: v.job(), RequestId: v.requestID(), Meta: map[string]string{}, Payload: []byte(v.request.FormValue("payload"))}
	for field := range v.request.PostForm {
		if key, isMeta := strings.CutPrefix(field, "meta."); isMeta && v.param(field) != "" {
			req.Meta[valid(key)] = v.param(field)
		}
	}
	change, err := v.control.TriggerJob(v.ctx, req)
	done, err := told(change, err)
	if run := change.GetReceipt().GetRun(); run != "" {
		done.Location = link("runs", run)
	}
	return done, err
}

func askDrain(v *visit) (question, error) {
	s, err := v.control.GetNode(v.ctx, &pb.GetNodeRequest{Name: v.param("node")})
	return question{
		Title:  fmt.Sprintf("Drain %s?", v.param("node")),
		Effect: fmt.Sprintf("It has %s. Its work moves to other nodes, and it gets no more until it is undrained.", count(s.GetNode().GetAllocs(), "alloc")), Deadline: true,
	}, err
}

func changingNode(how pb.ChangeNodeRequest_Action, result string) func(*visit) (reply, error) {
	return func(v *visit) (reply, error) {
		req := &pb.ChangeNodeRequest{Name: v.param("node"), Action: how}
		if text := v.param("deadline"); text != "" {
			deadline, err := time.ParseDuration(text)
			if err != nil {
				return reply{}, status.Errorf(codes.InvalidArgument, "the deadline must be a duration such as 1h, not %.20q", text)
			}
			req.Deadline = durationpb.New(deadline)
		}
		_, err := v.control.ChangeNode(v.ctx, req)
		return reply{Message: req.Name + ": " + result}, err
	}
}
