package control

import (
	"cmp"
	"net"
	"slices"
	"strconv"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	"muster/internal/job/schedule"
	"muster/pb"
	"muster/reconciler"
	"muster/store"
)

// How much of a batch job's past and future its status shows.
const (
	runsShown = 5
	dueShown  = 3
)

func jobView(job *store.Job) *pb.Job {
	spec := job.Spec()
	view := &pb.Job{
		Name: job.Key.Name, Namespace: job.Key.Namespace, Id: job.Record.Id, Type: spec.Type, Priority: spec.Priority,
		Version: job.Record.Version, Change: job.Record.Change, Submitted: job.Current().Time, Paused: job.Record.Paused, OneOff: spec.OneOff(),
		AllocsRunning: uint32(job.Count(pb.Alloc_running)), AllocsUnknown: uint32(job.Count(pb.Alloc_unknown)),
		AllocsLive: uint32(job.Live()), AllocsStopping: uint32(job.Stopping()), RunsLive: uint32(len(job.LiveRuns())),
	}
	var waiting, givenUp uint32
	for _, w := range job.Waiting {
		if w.Kind != pb.Waiting_no_room_to_replace && w.Kind != pb.Waiting_restart_held { // those slots have allocs
			waiting += w.Count
		}
		if w.Kind == pb.Waiting_gave_up {
			givenUp += w.Count
		}
	}
	if view.AllocsWanted = spec.Slots(); spec.Type != pb.JobSpec_service {
		view.AllocsWanted = view.AllocsLive - view.AllocsStopping + waiting
	}
	switch {
	case job.Stopped():
		view.State, view.AllocsWanted = pb.Job_stopped, 0
	case view.AllocsRunning > 0, view.AllocsWanted == 0 && spec.Type == pb.JobSpec_service:
		view.State = pb.Job_running
	case spec.Batch():
		view.State = batchState(job)
	case givenUp > 0 && givenUp == view.AllocsWanted:
		view.State = pb.Job_failed
	default:
		view.State = pb.Job_pending
	}
	return view
}

// batchState is for a job with nothing running just now. One that will launch again by itself, or on call, still runs.
func batchState(job *store.Job) pb.Job_State {
	spec, ended := job.Spec(), job.EndedRuns()
	p := spec.Periodic
	mayEnd := p.GetExpiresAt() != nil || slices.ContainsFunc(p.GetCrons(), schedule.MayEnd) // spares most jobs the parsing
	spent := spec.OneOff() || mayEnd && !p.Disabled && !job.Record.Paused && spec.Parameterized == nil && spec.After == nil && len(nextDue(job, 1)) == 0
	switch {
	case len(job.LiveRuns()) > 0 && (spent || job.Live() == 0 && len(job.Waiting) > 0):
		return pb.Job_pending
	case !spent:
		return pb.Job_running
	case len(ended) > 0 && ended[len(ended)-1].Outcome() == pb.Outcome_failure:
		return pb.Job_failed
	}
	return pb.Job_complete
}

func nextDue(job *store.Job, n int) (times []*timestamppb.Timestamp) {
	if job.Stopped() || job.Record.Paused {
		return nil
	}
	for _, due := range schedule.Of(job.Spec().Periodic).Upcoming(pb.AsTime(job.Schedule.GetSettled()), n) {
		times = append(times, pb.Time(due))
	}
	return times
}

// jobStatus has at most limit allocs, unless that is zero.
func jobStatus(state *store.State, job *store.Job, limit int) *pb.JobStatus {
	var byInterest [3][]*store.Alloc
	total := 0
	for _, slot := range job.Slots {
		for _, a := range slot.Allocs {
			i := interest(a, slot)
			byInterest[i] = append(byInterest[i], a)
			total++
		}
	}
	limit = min(cmp.Or(limit, total), total)
	var shown []*store.Alloc
	for _, allocs := range byInterest {
		shown = append(shown, firstInOrder(allocs, limit-len(shown))...)
	}
	deployment := job.Deployment
	if deployment.GetState() == pb.Deployment_awaiting_promotion && job.Promoted() {
		deployment = proto.CloneOf(deployment) // the reconciler has yet to see the promotion
		deployment.State = pb.Deployment_running
	}
	return &pb.JobStatus{
		Job: jobView(job), Deployment: deployment, Waiting: reconciler.Explain(state, job),
		Runs: runViews(job, runsShown), NextDue: nextDue(job, dueShown), TimeZone: job.Spec().Periodic.GetTimeZone(),
		Allocs: allocViews(state, shown), AllocsOmitted: uint32(total - limit),
	}
}

// interest ranks allocs in trouble first, then the other live ones, then history.
func interest(a *store.Alloc, slot *store.Slot) int {
	switch {
	case a.State() == pb.Alloc_unknown, ailing(a), a.Status.GetCause() != "" && a.Intent.GetStop() == pb.Intent_no_stop && (!a.Ended() || a == slot.Last()):
		return 0
	case !a.Ended():
		return 1
	default:
		return 2
	}
}

// firstInOrder returns the n first, without sorting a huge job to show a few of its allocs.
func firstInOrder(allocs []*store.Alloc, n int) []*store.Alloc {
	if n >= len(allocs) {
		return allocs
	}
	first := make([]*store.Alloc, 0, n+1)
	for _, a := range allocs {
		if len(first) < n || n > 0 && compareAllocs(a, first[n-1]) < 0 {
			i, _ := slices.BinarySearchFunc(first, a, compareAllocs)
			first = slices.Insert(first, i, a)
			first = first[:min(len(first), n)]
		}
	}
	return first
}

// compareAllocs lists by job, run and slot, with the newest run and a slot's newest alloc first.
func compareAllocs(a, b *store.Alloc) int {
	if a.Job != b.Job {
		return cmp.Or(cmp.Compare(a.Job.Key.Namespace, b.Job.Key.Namespace), cmp.Compare(a.Job.Key.Name, b.Job.Key.Name))
	}
	if a.Placed.Run != b.Placed.Run {
		return cmp.Or(cmp.Compare(a.Job.RunNumber(b.Placed.Run), a.Job.RunNumber(a.Placed.Run)), cmp.Compare(a.Placed.Run, b.Placed.Run))
	}
	return cmp.Or(a.Slot().Compare(b.Slot()), cmp.Compare(b.Placed.Attempt, a.Placed.Attempt))
}

func allocViews(state *store.State, allocs []*store.Alloc) []*pb.Alloc {
	slices.SortFunc(allocs, compareAllocs)
	views := make([]*pb.Alloc, len(allocs))
	for i, a := range allocs {
		views[i] = allocView(state, a)
	}
	return views
}

func allocView(state *store.State, a *store.Alloc) *pb.Alloc {
	p := a.Placed
	view := &pb.Alloc{
		Id: a.ID, Namespace: a.Job.Key.Namespace, Job: a.Job.Key.Name, Group: p.Group, Index: p.Index,
		Slot: a.Job.SlotName(a.Slot()), Attempt: p.Attempt, NodeName: p.Node, Version: a.Version(),
		State: a.State(), Stopping: !a.Ended() && !a.Wanted(), Cause: a.Cause(), Created: p.Time,
		Tasks: a.Status.GetTasks(), Score: p.Score, Run: p.Run, PreemptedBy: a.Intent.GetPreemptedBy(),
	}
	if view.Ailing = ailing(a); a.Wanted() {
		allocs := a.Job.Slots[a.Slot()].Allocs
		view.Canary = p.Purpose == pb.Placed_canary && allocs[slices.IndexFunc(allocs, (*store.Alloc).Wanted)] != a
	}
	if a.Wanted() && view.State != pb.Alloc_unknown {
		view.Health, view.Checks = a.Health(), a.Status.GetChecks()
	}
	if n := state.Node(p.Node); n != nil && len(p.Ports) > 0 {
		view.Ports = map[string]string{}
		for label, port := range p.Ports {
			view.Ports[label] = net.JoinHostPort(p.Host(label, n.Record.GetInfo()), strconv.Itoa(int(port)))
		}
	}
	return view
}

func nodeView(state *store.State, n *store.Node) *pb.Node {
	r := n.Record
	return &pb.Node{
		Name: n.Name, Id: r.Id, State: r.State, Role: r.Role, Leader: n.Name == state.Leader.GetNode(),
		Connected: n.Online, Cause: r.Cause, Info: r.Info, Cordoned: r.Cordoned, Drain: r.Drain, DiskPressure: r.DiskPressure,
		Used: &pb.Resources{Cpu: uint32(n.Used.CPU), Memory: uint32(n.Used.Memory)}, Allocs: uint32(len(n.Live)), Orphans: r.Orphans,
		Flapping: r.Flapping,
	}
}
