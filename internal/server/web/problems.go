package web

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"google.golang.org/protobuf/types/known/timestamppb"

	"muster/pb"
)

// problem is one thing that is wrong: what, why, and what to do about it.
type problem struct {
	Tone tone
	// Subject and Link name the job or the node, on a page that has several.
	Subject, Link string
	Title         string
	Reasons       []reason
	// RetryAt is when the next attempt is made, if one is.
	RetryAt *timestamppb.Timestamp
	// Cure says what to do, in the style of Muster's error messages.
	Cure string
	// Buttons are the actions that may help.
	Buttons []button
}

// reason is a cause of a problem. If it has a source, such as an alloc, that is shown as a link.
type reason struct{ Source, Link, Text string }

func textReasons(texts ...string) []reason {
	var reasons []reason
	for _, text := range texts {
		reasons = append(reasons, reason{Text: text})
	}
	return reasons
}

// about returns the problem with its subject set.
func (p problem) about(subject, link string) problem {
	p.Subject = subject
	p.Link = link
	return p
}

// jobProblems returns what is wrong with a job. The few allocs in its status stand for the rest.
func (r *request) jobProblems(s *pb.JobStatus) []problem {
	job, d := s.Job, s.Deployment
	if job.State == pb.Job_stopped {
		return nil
	}
	allocReasons := ailingAllocReasons(s.Allocs)

	var problems []problem
	switch {
	case d.GetState() == pb.Deployment_failed:
		p := failedDeploymentProblem(d)
		// If an alloc says the same as the deployment, it is said once, with links.
		// The texts are compared because d.FailedAlloc would not tell: that alloc may
		// not be among the few here, or may have another cause by now.
		if slices.ContainsFunc(allocReasons, func(alloc reason) bool { return strings.HasSuffix(d.Cause, alloc.Text) }) {
			p.Reasons = allocReasons
			allocReasons = nil
		}
		problems = append(problems, p)
	case d.Active() && d.Rollback != nil:
		problems = append(problems, problem{
			Tone:    toneWarning,
			Title:   fmt.Sprintf("Rolling back, as version %d failed", d.Rollback.Version),
			Reasons: textReasons(d.Rollback.Cause),
		})
	case d.GetState() == pb.Deployment_awaiting_promotion:
		problems = append(problems, problem{
			Tone:    toneWarning,
			Title:   fmt.Sprintf("Version %d awaits promotion", d.Version),
			Reasons: textReasons("Its canaries are healthy. The other allocs are replaced once it is promoted."),
			Buttons: r.buttons(jobTarget(job), promoteAction),
		})
	}

	problems = append(problems, r.waitingProblems(job, s.Waiting)...)

	switch {
	case job.AllocsUnknown > 0:
		title := formatCount(job.AllocsUnknown, "alloc") + " out of touch"
		problems = append(problems, problem{Tone: toneWarning, Title: title, Reasons: allocReasons})
	case len(allocReasons) == 1:
		problems = append(problems, problem{Tone: toneBad, Title: "An alloc is not healthy", Reasons: allocReasons})
	case len(allocReasons) > 1:
		problems = append(problems, problem{Tone: toneBad, Title: "Allocs are not healthy", Reasons: allocReasons})
	}

	if run := lastRunWithOutcome(s.Runs); run != nil && run.State != pb.Run_succeeded {
		problems = append(problems, runProblem(run))
	}
	return problems
}

func failedDeploymentProblem(d *pb.Deployment) problem {
	p := problem{
		Tone:    toneBad,
		Title:   fmt.Sprintf("The rollout of version %d failed", d.Version),
		Reasons: textReasons(d.Cause),
		Cure:    "run a version that mends it",
	}
	if d.Version > 0 {
		p.Cure += ", or revert to an earlier one"
	}
	return p
}

func ailingAllocReasons(allocs []*pb.Alloc) []reason {
	var reasons []reason
	for _, a := range allocs {
		if a.Ailing {
			reasons = append(reasons, reason{Source: a.Slot + " on " + a.NodeName, Link: link("allocs", a.Id), Text: allocCause(a)})
		}
	}
	return reasons
}

// allocCause says why an alloc does not do its work, from the most telling source that has a cause.
func allocCause(a *pb.Alloc) string {
	if a.Cause != "" {
		return a.Cause
	}
	for _, task := range a.Tasks {
		if task.State != pb.TaskStatus_running && task.Cause != "" {
			return fmt.Sprintf("task %s: %s", task.Name, task.Cause)
		}
	}
	for _, check := range a.Checks {
		if !check.Passing {
			return fmt.Sprintf("check %s: %s", check.Name, cmp.Or(check.Output, "has yet to pass"))
		}
	}
	return "not all of its tasks run"
}

// lastRunWithOutcome takes the newest run first, and returns the first that counts as a success or a failure, or nil.
func lastRunWithOutcome(runs []*pb.Run) *pb.Run {
	for _, run := range runs {
		if run.Outcome() != pb.Outcome_no_outcome {
			return run
		}
	}
	return nil
}

func runProblem(run *pb.Run) problem {
	p := problem{
		Tone:    toneBad,
		Reasons: []reason{{Source: "run " + shortID(run.Id), Link: link("runs", run.Id), Text: run.Cause}},
	}
	switch run.State {
	case pb.Run_failed:
		p.Title = "The last run failed"
	case pb.Run_lost:
		p.Title = "The last run was lost"
	case pb.Run_missed:
		p.Title = "A due time was missed"
	}
	return p
}

func (r *request) waitingProblems(job namedJob, waiting []*pb.Waiting) []problem {
	var problems []problem
	for _, w := range waiting {
		problems = append(problems, r.waitingProblem(job, w))
	}
	return problems
}

func (r *request) waitingProblem(job namedJob, w *pb.Waiting) problem {
	allocs := formatCount(w.Count, "alloc") + " of group " + w.Group
	if w.Run != "" {
		allocs += " in run " + shortID(w.Run)
	}

	var p problem
	switch w.Kind {
	case pb.Waiting_backoff:
		p = problem{Tone: toneBad, Title: allocs + " failed", RetryAt: w.RetryAt}
	case pb.Waiting_gave_up:
		p = problem{Tone: toneBad, Title: allocs + " failed, with no attempts left"}
		p.Buttons = r.buttons(jobTarget(job), restartAction)
	case pb.Waiting_restart_held:
		p = problem{Tone: toneWarning, Title: allocs + " cannot restart for a changed input yet"}
	case pb.Waiting_pulling:
		p = problem{Tone: toneWarning, Title: allocs + " will be replaced once the images have been pulled"}
	case pb.Waiting_old_copy_stopping:
		p = problem{Tone: toneWarning, Title: allocs + " cannot start yet"}
	case pb.Waiting_node_silent:
		p = problem{Tone: toneWarning, Title: allocs + " cannot be replaced yet"}
	case pb.Waiting_no_room_to_replace:
		p = problem{Tone: toneWarning, Title: "No room to replace " + allocs}
	default:
		p = problem{Tone: toneBad, Title: "No room for " + allocs, Cure: "add a node, stop other work, or ask for less"}
		if w.Unsuited {
			p.Title = "No node suits " + allocs
			p.Cure = "add a node that does, or change what the job asks for"
		}
	}
	p.Reasons = waitingReasons(w)
	return p
}

// waitingReasons lists each obstacle if there are several, and otherwise their summary.
func waitingReasons(w *pb.Waiting) []reason {
	if len(w.Obstacles) > 1 {
		var reasons []reason
		for _, obstacle := range w.Obstacles {
			reasons = append(reasons, reason{Text: obstacle.Reason})
		}
		return reasons
	}
	if w.Kind == pb.Waiting_no_room_to_replace {
		return textReasons("fits nowhere " + w.Reason)
	}
	return textReasons(w.Reason)
}

func nodeProblems(s *pb.NodeStatus) []problem {
	n := s.Node
	var problems []problem
	if n.State != pb.NodeRecord_ready {
		problems = append(problems, problem{
			Tone:    nodeBadge(n).Tone,
			Title:   "The node is " + n.State.String(),
			Reasons: textReasons(n.Cause),
			Cure:    "start its agent, or if it is gone for good, run `muster node remove " + n.Name + "`",
		})
	}
	if n.DiskPressure != "" {
		cure := "free some of its disk"
		if n.DiskPressure == pb.DiskStalled {
			cure = "look for the disk's fault in the node's kernel log"
		}
		problems = append(problems, problem{
			Tone:    toneWarning,
			Title:   "The node takes no new work",
			Reasons: textReasons(n.DiskPressure),
			Cure:    cure,
		})
	}
	if len(s.Holdups) > 0 {
		problems = append(problems, problem{Tone: toneWarning, Title: "The drain is held up", Reasons: textReasons(s.Holdups...)})
	}
	if len(n.Orphans) > 0 {
		var orphans []string
		for _, o := range n.Orphans {
			orphans = append(orphans, shortID(o.Alloc)+" of "+o.Job)
		}
		problems = append(problems, problem{
			Tone:    toneWarning,
			Title:   formatCount(uint32(len(orphans)), "orphan") + " from before the restore",
			Reasons: textReasons(strings.Join(orphans, ", ")),
			Cure:    "submit their jobs again, and end each with `muster alloc stop ALLOC`",
		})
	}
	return problems
}
