package web

import (
	"slices"

	"muster/pb"
)

// tone is the colour in which a state is shown. Its value is a class in the style sheet.
type tone string

const (
	toneGood    tone = "good"
	toneBusy    tone = "busy"
	toneWarning tone = "warn"
	toneBad     tone = "bad"
	toneIdle    tone = "idle"
)

// badge is a state as a page shows it. It always has words, so that nothing rests on colour.
type badge struct {
	Text string
	Tone tone
}

func (t tone) badge(text string) badge { return badge{Text: text, Tone: t} }

// jobBadge tells of a job's worst problem, if it has one.
func jobBadge(job *pb.Job) badge {
	text := job.State.String()
	switch {
	case job.State == pb.Job_stopped:
		return toneIdle.badge(text)
	case job.Paused && job.Problem != nil:
		return toneOf(job.Problem).badge("paused, " + job.Problem.Label())
	case job.Paused:
		return toneIdle.badge("paused")
	case job.State == pb.Job_failed:
		return toneBad.badge(text)
	case job.Problem != nil:
		return toneOf(job.Problem).badge(job.Problem.Label())
	case job.State == pb.Job_running:
		return toneGood.badge(text)
	case job.State == pb.Job_pending:
		return toneBusy.badge(text)
	default:
		return toneIdle.badge(text)
	}
}

// jobRowBadge is for a list of jobs. A row has room for nothing else, so its badge also tells of the job's rollout and its schedule.
func jobRowBadge(row *pb.JobRow) badge {
	job := row.Job
	switch {
	case job.State != pb.Job_running || job.Paused || job.Problem != nil:
		return jobBadge(job)
	case row.Deployment == pb.Deployment_running:
		return toneBusy.badge("rolling out")
	case job.RunsLive == 0 && row.NextDue != nil:
		return toneGood.badge("scheduled")
	default:
		return jobBadge(job)
	}
}

func serviceBadge(s *pb.ServiceSummary) badge {
	wanted := max(s.Wanted, s.Instances)
	text := formatNumber(s.Healthy) + " of " + formatNumber(wanted) + " healthy"
	switch s.Healthy {
	case wanted:
		return toneGood.badge(text)
	case 0:
		return toneBad.badge(text)
	default:
		return toneWarning.badge(text)
	}
}

func allocBadge(a *pb.Alloc) badge {
	isRestarting := func(t *pb.TaskStatus) bool { return t.State == pb.TaskStatus_restarting }
	text := a.State.String()
	switch {
	case a.State == pb.Alloc_unknown:
		return toneWarning.badge(text)
	case a.Stopping:
		return toneBusy.badge("stopping")
	case a.Ailing && slices.ContainsFunc(a.Tasks, isRestarting):
		return toneBad.badge("restarting")
	case a.State == pb.Alloc_running && a.Ailing:
		return toneBad.badge("unhealthy")
	case a.State == pb.Alloc_running && a.Health == pb.Status_healthy:
		return toneGood.badge("healthy")
	case a.Ailing:
		return toneWarning.badge(text)
	case a.State == pb.Alloc_pending, a.State == pb.Alloc_running:
		return toneBusy.badge(text)
	case a.State == pb.Alloc_failed, a.State == pb.Alloc_lost:
		return toneBad.badge(text)
	default:
		return toneIdle.badge(text)
	}
}

func taskBadge(state pb.TaskStatus_State) badge {
	text := state.String()
	switch state {
	case pb.TaskStatus_pending:
		return toneBusy.badge(text)
	case pb.TaskStatus_running:
		return toneGood.badge(text)
	case pb.TaskStatus_restarting:
		return toneWarning.badge(text)
	case pb.TaskStatus_failed, pb.TaskStatus_unstartable, pb.TaskStatus_lost:
		return toneBad.badge(text)
	default:
		return toneIdle.badge(text)
	}
}

func checkBadge(c *pb.CheckStatus) badge {
	switch {
	case c.Passing:
		return toneGood.badge("passing")
	case c.Warning:
		return toneWarning.badge("warning")
	case c.Output == "":
		return toneBusy.badge("pending")
	default:
		return toneBad.badge("failing")
	}
}

func deploymentBadge(state pb.Deployment_State) badge {
	text := state.String()
	switch state {
	case pb.Deployment_awaiting_promotion:
		return toneWarning.badge("awaits promotion")
	case pb.Deployment_running:
		return toneBusy.badge(text)
	case pb.Deployment_succeeded:
		return toneGood.badge(text)
	case pb.Deployment_failed:
		return toneBad.badge(text)
	default:
		return toneIdle.badge(text)
	}
}

func runBadge(state pb.Run_State) badge {
	text := state.String()
	switch state {
	case pb.Run_pending, pb.Run_running:
		return toneBusy.badge(text)
	case pb.Run_succeeded:
		return toneGood.badge(text)
	case pb.Run_failed, pb.Run_lost:
		return toneBad.badge(text)
	case pb.Run_missed:
		return toneWarning.badge(text)
	default:
		return toneIdle.badge(text)
	}
}

func nodeBadge(n *pb.Node) badge {
	switch {
	case n.State == pb.NodeRecord_down:
		return toneBad.badge("down")
	case n.State != pb.NodeRecord_ready:
		return toneWarning.badge(n.State.String())
	case n.Drain != nil && n.Allocs > 0:
		return toneBusy.badge("draining")
	case n.Drain != nil:
		return toneIdle.badge("drained")
	case n.DiskPressure == pb.DiskStalled:
		return toneWarning.badge("disk stalled")
	case n.DiskPressure != "":
		return toneWarning.badge("disk full")
	case n.Cordoned:
		return toneIdle.badge("cordoned")
	case n.Problem != nil:
		return toneOf(n.Problem).badge(n.Problem.Label())
	case !n.Connected:
		return toneWarning.badge("not connected")
	default:
		return toneGood.badge("ready")
	}
}
