package control

import (
	"maps"
	"net"
	"slices"
	"strconv"
	"strings"

	"muster/pb"
	"muster/store"
)

// This file says which words find each kind of item. They are those that the console shows of it.

const maxSearchWords = 8

// search holds the words that a person looks for, in lower case.
type search []string

func searchOf(req *pb.FindRequest) search {
	return firstN(strings.Fields(strings.ToLower(req.Text)), maxSearchWords)
}

// matches reports whether each word is in one of the fields.
func (s search) matches(fields ...string) bool {
	for _, word := range s {
		if !anyContains(word, fields...) {
			return false
		}
	}
	return true
}

// matchesWithID is matches for an item with an id, of which a word must be the start. Within one it would be found by chance.
func (s search) matchesWithID(id string, fields func() []string) bool {
	rest := slices.DeleteFunc(slices.Clone(s), func(word string) bool { return strings.HasPrefix(id, word) })
	return len(rest) == 0 || rest.matches(fields()...)
}

func anyContains(word string, fields ...string) bool {
	return slices.ContainsFunc(fields, func(field string) bool { return strings.Contains(strings.ToLower(field), word) })
}

func qualified(namespace, name string) string { return namespace + "/" + name }

// when returns the word if the condition holds.
func when(condition bool, word string) string {
	if condition {
		return word
	}
	return ""
}

func pairs(m map[string]string) []string {
	var all []string
	for key, value := range m {
		all = append(all, key+"="+value)
	}
	return all
}

// jobFields takes the job's worst problem, which may be nil.
func jobFields(job *store.Job, worst *pb.Problem) []string {
	return []string{
		qualified(job.Key.Namespace, job.Key.Name),
		job.Spec().Type.String(),
		jobState(job).String(),
		when(job.Record.Paused, "paused"),
		when(job.Spec().Periodic != nil && !job.Stopped() && !job.Record.Paused, "scheduled"),
		when(job.Deployment.GetState() == pb.Deployment_running && !job.Stopped(), "rolling out"),
		worst.Label(),
		worst.GetCause(),
	}
}

func nodeFields(state *store.State, n *store.Node) []string {
	view := nodeView(state, n)
	info := view.Info
	return append(pairs(info.GetLabels()),
		n.Name, view.State.String(), view.Role.String(), view.Cause, view.DiskPressure, view.Problem.Label(),
		info.GetAddress(), info.GetDatacenter(), info.GetClass(), info.GetVersion(), strings.Join(info.GetDrivers(), " "),
		when(view.Leader, "leader"),
		when(view.Cordoned, "cordoned"),
		when(view.Drain != nil && view.Allocs > 0, "draining"),
		when(view.Drain != nil && view.Allocs == 0, "drained"),
		when(view.DiskPressure == pb.DiskStalled, "disk stalled"),
		when(view.DiskPressure != "" && view.DiskPressure != pb.DiskStalled, "disk full"),
		when(n.Ready() && !view.Connected, "not connected"),
	)
}

func (s search) matchesAlloc(state *store.State, a *store.Alloc) bool {
	// In a large cluster most words are of these, which cost little.
	if s.matches(a.Placed.Node, a.Job.Key.Name) {
		return true
	}
	return s.matchesWithID(a.ID, func() []string {
		view := allocView(state, a)
		fields := []string{
			qualified(view.Namespace, view.Slot), view.NodeName, view.State.String(), view.Cause, view.Run[:min(8, len(view.Run))],
			when(view.Stopping, "stopping"),
			when(view.Canary, "canary"),
			when(a.Condition() == store.ConditionHealthy, "healthy"),
			when(view.Ailing && view.State == pb.Alloc_running, "unhealthy"),
			when(a.CrashingTask().GetRestartAt() != nil, "restarting"),
		}
		for _, task := range view.Tasks {
			fields = append(fields, task.Address)
		}
		return slices.Concat(fields, slices.Collect(maps.Keys(view.Ports)), slices.Collect(maps.Values(view.Ports)))
	})
}

func (s search) matchesRun(job store.JobKey, run *pb.Run) bool {
	return s.matchesWithID(run.Id, func() []string {
		return append(pairs(run.Meta),
			qualified(job.Namespace, job.Name), run.State.String(), when(run.Live(), "running"), run.Trigger.String(), run.By, run.Cause)
	})
}

func serviceFields(s *pb.ServiceSummary) []string {
	return append([]string{qualified(s.Namespace, s.Name)}, s.Tags...)
}

func instanceFields(i *pb.Instance) []string {
	return slices.Concat(pairs(i.Meta), i.Tags, []string{
		net.JoinHostPort(i.Address, strconv.Itoa(int(i.Port))), qualified(i.Namespace, i.Job), i.NodeName, i.Alloc, i.Cause,
		when(!i.Healthy, "un") + "healthy",
	})
}
