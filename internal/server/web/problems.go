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
	Tone          tone
	Subject, Link string
	What          string
	Why           []reason
	Retry         *timestamppb.Timestamp
	// Cure is one of Muster's own messages, and Buttons what the viewer can do here.
	Cure    string
	Buttons []button
}

type reason struct{ Where, Link, Text string }

// jobProblems takes a status with the few allocs that are to stand for the rest.
func (v *visit) jobProblems(s *pb.JobStatus) (all []problem) {
	j, d := s.Job, s.Deployment
	if j.State == pb.Job_stopped {
		return nil
	}
	var ailing []reason
	for _, a := range s.Allocs {
		if a.Ailing {
			ailing = append(ailing, reason{a.Slot + " on " + a.NodeName, link("allocs", a.Id), ailment(a)})
		}
	}
	switch {
	case d.GetState() == pb.Deployment_failed:
		p := problem{Tone: bad, What: fmt.Sprintf("The rollout of version %d failed", d.Version), Why: []reason{{Text: d.Cause}}, Cure: "run a version that mends it"}
		if d.Version > 0 {
			p.Cure += ", or revert to an earlier one"
		}
		if slices.ContainsFunc(ailing, func(r reason) bool { return strings.HasSuffix(d.Cause, r.Text) }) { // they say the same, with links
			p.Why, ailing = ailing, nil
		}
		all = append(all, p)
	case d.Active() && d.Rollback != nil:
		all = append(all, problem{Tone: warning, What: fmt.Sprintf("Rolling back, as version %d failed", d.Rollback.Version), Why: []reason{{Text: d.Rollback.Cause}}})
	case d.GetState() == pb.Deployment_awaiting_promotion:
		all = append(all, problem{
			Tone: warning, What: fmt.Sprintf("Version %d awaits promotion", d.Version), Why: []reason{{Text: "Its canaries are healthy. The other allocs are replaced once it is promoted."}},
			Buttons: v.offer(jobTarget(j), promote),
		})
	}
	for _, w := range s.Waiting {
		all = append(all, v.waitingProblem(j, w))
	}
	switch {
	case j.AllocsUnknown > 0:
		all = append(all, problem{Tone: warning, What: count(j.AllocsUnknown, "alloc") + " out of touch", Why: ailing})
	case len(ailing) == 1:
		all = append(all, problem{Tone: bad, What: "An alloc is not healthy", Why: ailing})
	case len(ailing) > 1:
		all = append(all, problem{Tone: bad, What: "Allocs are not healthy", Why: ailing})
	}
	if i := slices.IndexFunc(s.Runs, func(r *pb.Run) bool { return r.Outcome() != pb.Outcome_no_outcome }); i >= 0 && s.Runs[i].State != pb.Run_succeeded {
		r := s.Runs[i]
		what := map[pb.Run_State]string{pb.Run_failed: "The last run failed", pb.Run_lost: "The last run was lost", pb.Run_missed: "A due time was missed"}
		all = append(all, problem{Tone: bad, What: what[r.State], Why: []reason{{"run " + short(r.Id), link("runs", r.Id), r.Cause}}})
	}
	return all
}

func ailment(a *pb.Alloc) string {
	if a.Cause != "" {
		return a.Cause
	}
	for _, t := range a.Tasks {
		if t.State != pb.TaskStatus_running && t.Cause != "" {
			return fmt.Sprintf("task %s: %s", t.Name, t.Cause)
		}
	}
	for _, c := range a.Checks {
		if !c.Passing {
			return fmt.Sprintf("check %s: %s", c.Name, cmp.Or(c.Output, "has yet to pass"))
		}
	}
	return "not all of its tasks run"
}

func (v *visit) waitingProblem(j jobName, w *pb.Waiting) problem {
	which := count(w.Count, "alloc") + " of group " + w.Group
	if w.Run != "" {
		which += " in run " + short(w.Run)
	}
	p := problem{Tone: bad, Why: []reason{{Text: w.Reason}}}
	switch w.Kind {
	case pb.Waiting_backoff:
		p.What, p.Retry = which+" failed", w.RetryAt
	case pb.Waiting_gave_up:
		p.What, p.Buttons = which+" failed, with no attempts left", v.offer(jobTarget(j), restart)
	case pb.Waiting_restart_held:
		p.Tone, p.What = warning, which+" cannot restart for a changed input yet"
	case pb.Waiting_old_copy_stopping:
		p.Tone, p.What = warning, which+" cannot start yet"
	case pb.Waiting_node_silent:
		p.Tone, p.What = warning, which+" cannot be replaced yet"
	case pb.Waiting_no_room_to_replace:
		p.Tone, p.What, p.Why[0].Text = warning, "No room to replace "+which, "fits nowhere "+w.Reason
	default:
		p.What, p.Cure = "No room for "+which, "add a node, stop other work, or ask for less"
		if w.Unsuited {
			p.What, p.Cure = "No node suits "+which, "add a node that does, or change what the job asks for"
		}
	}
	if len(w.Obstacles) > 1 {
		p.Why = nil
		for _, o := range w.Obstacles {
			p.Why = append(p.Why, reason{Text: o.Reason})
		}
	}
	return p
}

func nodeProblems(s *pb.NodeStatus) (all []problem) {
	n := s.Node
	if n.State != pb.NodeRecord_ready {
		all = append(all, problem{
			Tone: nodeBadge(n).Tone, What: "The node is " + n.State.String(), Why: []reason{{Text: n.Cause}},
			Cure: "start its agent, or if it is gone for good, run `muster node remove " + n.Name + "`",
		})
	}
	if n.DiskPressure != "" {
		all = append(all, problem{Tone: warning, What: "The node takes no new work", Why: []reason{{Text: n.DiskPressure}}, Cure: "free some of its disk"})
	}
	if len(s.Holdups) > 0 {
		p := problem{Tone: warning, What: "The drain is held up"}
		for _, holdup := range s.Holdups {
			p.Why = append(p.Why, reason{Text: holdup})
		}
		all = append(all, p)
	}
	if len(n.Orphans) > 0 {
		var ids []string
		for _, o := range n.Orphans {
			ids = append(ids, short(o.Alloc)+" of "+o.Job)
		}
		all = append(all, problem{
			Tone: warning, What: count(uint32(len(ids)), "orphan") + " from before the restore", Why: []reason{{Text: strings.Join(ids, ", ")}},
			Cure: "submit their jobs again, and end each with `muster alloc stop ALLOC`",
		})
	}
	return all
}
