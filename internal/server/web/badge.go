package web

import (
	"cmp"
	"slices"

	"muster/pb"
)

// tone is how a state should feel. Its value is a class in the style sheet.
type tone string

const (
	good    tone = "good"
	busy    tone = "busy"
	warning tone = "warn"
	bad     tone = "bad"
	idle    tone = "idle"
)

// badge is a state as a page shows it: always in words, so that nothing rests on colour.
type badge struct {
	Text string
	Tone tone
}

func jobBadge(j *pb.Job) badge {
	if j.Paused && j.State == pb.Job_running {
		return badge{"paused", idle}
	}
	tones := map[pb.Job_State]tone{pb.Job_pending: warning, pb.Job_running: good, pb.Job_failed: bad}
	return badge{j.State.String(), cmp.Or(tones[j.State], idle)}
}

func rowBadge(row *pb.JobRow) badge {
	switch j := row.Job; {
	case j.State != pb.Job_running && j.State != pb.Job_pending:
	case row.Deployment == pb.Deployment_awaiting_promotion:
		return badge{"awaits promotion", warning}
	case row.Deployment == pb.Deployment_failed:
		return badge{"rollout failed", bad}
	case row.LastRun != pb.Run_no_state && row.LastRun != pb.Run_succeeded:
		return badge{"last run " + row.LastRun.String(), bad}
	case j.State == pb.Job_pending:
	case row.Troubled:
		return badge{"needs attention", warning}
	case row.Deployment == pb.Deployment_running:
		return badge{"rolling out", busy}
	case j.RunsLive == 0 && row.NextDue != nil:
		return badge{"scheduled", good}
	}
	return jobBadge(row.Job)
}

func allocBadge(a *pb.Alloc) badge {
	switch {
	case a.State == pb.Alloc_unknown:
		return badge{"unknown", warning}
	case a.Stopping:
		return badge{"stopping", busy}
	case a.Ailing && slices.ContainsFunc(a.Tasks, func(t *pb.TaskStatus) bool { return t.State == pb.TaskStatus_restarting }):
		return badge{"restarting", bad}
	case a.State == pb.Alloc_running && a.Ailing:
		return badge{"unhealthy", bad}
	case a.State == pb.Alloc_running && a.Health == pb.Status_healthy:
		return badge{"healthy", good}
	case a.Ailing:
		return badge{a.State.String(), warning}
	}
	tones := map[pb.Alloc_State]tone{pb.Alloc_pending: busy, pb.Alloc_running: busy, pb.Alloc_failed: bad, pb.Alloc_lost: bad}
	return badge{a.State.String(), cmp.Or(tones[a.State], idle)}
}

func taskBadge(state pb.TaskStatus_State) badge {
	tones := map[pb.TaskStatus_State]tone{
		pb.TaskStatus_pending: busy, pb.TaskStatus_running: good, pb.TaskStatus_restarting: warning,
		pb.TaskStatus_failed: bad, pb.TaskStatus_unstartable: bad, pb.TaskStatus_lost: bad,
	}
	return badge{state.String(), cmp.Or(tones[state], idle)}
}

func checkBadge(c *pb.CheckStatus) badge {
	switch {
	case c.Passing:
		return badge{"passing", good}
	case c.Warning:
		return badge{"warning", warning}
	case c.Output == "":
		return badge{"pending", busy}
	}
	return badge{"failing", bad}
}

func rolloutBadge(state pb.Deployment_State) badge {
	if state == pb.Deployment_awaiting_promotion {
		return badge{"awaits promotion", warning}
	}
	tones := map[pb.Deployment_State]tone{pb.Deployment_running: busy, pb.Deployment_succeeded: good, pb.Deployment_failed: bad}
	return badge{state.String(), cmp.Or(tones[state], idle)}
}

func runBadge(state pb.Run_State) badge {
	tones := map[pb.Run_State]tone{
		pb.Run_pending: busy, pb.Run_running: busy, pb.Run_succeeded: good, pb.Run_failed: bad, pb.Run_lost: bad, pb.Run_missed: warning,
	}
	return badge{state.String(), cmp.Or(tones[state], idle)}
}

func nodeBadge(n *pb.Node) badge {
	switch {
	case n.State == pb.NodeRecord_down:
		return badge{"down", bad}
	case n.State != pb.NodeRecord_ready:
		return badge{n.State.String(), warning}
	case n.Drain != nil && n.Allocs > 0:
		return badge{"draining", busy}
	case n.Drain != nil:
		return badge{"drained", idle}
	case n.DiskPressure != "":
		return badge{"disk full", warning}
	case n.Cordoned:
		return badge{"cordoned", idle}
	case !n.Connected:
		return badge{"not connected", warning}
	}
	return badge{"ready", good}
}

// maxPips is how many of one job's allocs on a node are drawn one by one.
const maxPips = 6

type pipRow struct {
	Tones []tone
	// Total is set if there are more allocs than pips.
	Total uint32
	Words string
}

func pips(share *pb.JobShare) (row pipRow) {
	var total uint32
	for _, kind := range []struct {
		n    uint32
		tone tone
		word string
	}{{share.Troubled, bad, "in trouble"}, {share.Changing, busy, "starting or stopping"}, {share.Running, good, "running"}} {
		if kind.n == 0 {
			continue
		} else if total > 0 {
			row.Words += ", "
		}
		row.Words, total = row.Words+number(kind.n)+" "+kind.word, total+kind.n
		for range min(int(kind.n), maxPips-len(row.Tones)) {
			row.Tones = append(row.Tones, kind.tone)
		}
	}
	if total > maxPips {
		row.Total = total
	}
	return row
}
