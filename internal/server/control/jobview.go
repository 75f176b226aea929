package control

import (
	"cmp"
	"iter"
	"slices"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	"muster/internal/health/problem"
	"muster/internal/job/schedule"
	"muster/pb"
	"muster/reconciler"
	"muster/store"
)

// This file turns a job into its summary and its status.

// How much of a batch job's past and future its status shows.
const (
	runsShown = 5
	dueShown  = 3
)

// jobView sums a job up, from the store's running totals.
func jobView(job *store.Job, problems []*pb.Problem) *pb.Job {
	spec := job.Spec()
	view := &pb.Job{
		Name:           job.Key.Name,
		Namespace:      job.Key.Namespace,
		Id:             job.Record.Id,
		Type:           spec.Type,
		Priority:       spec.Priority,
		Version:        job.Record.Version,
		Change:         job.Record.Change,
		Submitted:      job.Current().Time,
		Paused:         job.Record.Paused,
		LaunchesItself: spec.Periodic != nil || spec.After != nil,
		OneOff:         spec.OneOff(),
		AllocsWanted:   allocsWanted(job),
		AllocsRunning:  uint32(job.Count(pb.Alloc_running)),
		AllocsUnknown:  uint32(job.Count(pb.Alloc_unknown)),
		AllocsLive:     uint32(job.LiveCount()),
		AllocsStopping: uint32(job.StoppingCount()),
		RunsLive:       uint32(len(job.LiveRuns())),
		AllocsHealthy:  new(uint32(job.InCondition(store.ConditionHealthy))),
		Problem:        problem.Worst(problems),
	}
	view.State = jobState(job)
	return view
}

func allocsWanted(job *store.Job) uint32 {
	if job.Stopped() {
		return 0
	}
	if spec := job.Spec(); spec.Type == pb.JobSpec_service {
		return spec.Slots()
	}
	wanted := uint32(job.LiveCount() - job.StoppingCount())
	for _, w := range job.Waiting {
		if !w.HaveAllocs() {
			wanted += w.Count
		}
	}
	return wanted
}

func jobState(job *store.Job) pb.Job_State {
	var givenUp uint32
	for _, w := range job.Waiting {
		if w.Kind == pb.Waiting_gave_up {
			givenUp += w.Count
		}
	}
	spec, wanted := job.Spec(), allocsWanted(job)
	scaledToZero := spec.Type == pb.JobSpec_service && wanted == 0

	switch {
	case job.Stopped():
		return pb.Job_stopped
	case job.Count(pb.Alloc_running) > 0 || scaledToZero:
		return pb.Job_running
	case spec.Batch():
		return batchState(job)
	case givenUp > 0 && givenUp == wanted:
		return pb.Job_failed
	default:
		return pb.Job_pending
	}
}

// batchState is for a job with nothing running just now. One that will launch again by itself, or on call, still runs.
func batchState(job *store.Job) pb.Job_State {
	lastLaunch := job.Spec().OneOff() || scheduleHasRunOut(job)
	if len(job.LiveRuns()) > 0 {
		allWaiting := job.LiveCount() == 0 && len(job.Waiting) > 0
		if lastLaunch || allWaiting {
			return pb.Job_pending
		}
	}
	if !lastLaunch {
		return pb.Job_running
	}
	if ended := job.EndedRuns(); len(ended) > 0 && ended[len(ended)-1].Outcome() == pb.Outcome_failure {
		return pb.Job_failed
	}
	return pb.Job_complete
}

// scheduleHasRunOut reports whether only its schedule launches a job, and that has no due time left.
func scheduleHasRunOut(job *store.Job) bool {
	spec := job.Spec()
	p := spec.Periodic
	// Most schedules cannot end, which spares them the parsing.
	mayEnd := p.GetExpiresAt() != nil || slices.ContainsFunc(p.GetCrons(), schedule.MayEnd)
	if !mayEnd || p.Disabled || job.Record.Paused {
		return false
	}
	return spec.Parameterized == nil && spec.After == nil && len(nextDue(job, 1)) == 0
}

// nextDue returns a job's next due times, up to n of them.
func nextDue(job *store.Job, n int) []*timestamppb.Timestamp {
	if job.Stopped() || job.Record.Paused {
		return nil
	}
	settled := pb.AsTime(job.Schedule.GetSettled())
	return mapSlice(schedule.NewPeriodic(job.Spec().Periodic).Upcoming(settled, n), pb.Time)
}

// pendingStatus is a job's status that has been begun inside a view, and is to be finished outside it.
type pendingStatus struct {
	status *pb.JobStatus
	allocs pendingAllocs
}

// beginJobStatus begins a status with at most limit allocs, unless that is zero.
func beginJobStatus(state *store.State, job *store.Job, limit int) *pendingStatus {
	total := job.AllocCount()
	limit = min(cmp.Or(limit, total), total)

	deployment := job.Deployment
	if deployment.GetState() == pb.Deployment_awaiting_promotion && job.Promoted() {
		deployment = proto.CloneOf(deployment) // the reconciler has yet to see the promotion
		deployment.State = pb.Deployment_running
	}
	waiting := reconciler.Explain(state, job)
	problems := judge(state).Job(job, waiting)
	return &pendingStatus{
		status: &pb.JobStatus{
			Job:           jobView(job, problems),
			Deployment:    deployment,
			Waiting:       waiting,
			Problems:      problems,
			Runs:          mapSlice(slices.Collect(take(job.NewestRuns(), runsShown)), recordOfRun),
			NextDue:       nextDue(job, dueShown),
			TimeZone:      job.Spec().Periodic.GetTimeZone(),
			AllocsOmitted: uint32(total - limit),
		},
		allocs: beginAllocs(state, statusCandidates(job, limit), limit),
	}
}

func recordOfRun(run *store.Run) *pb.Run { return run.Run }

func (p *pendingStatus) finish(s *Server) *pb.JobStatus {
	p.status.Runs = mapSlice(p.status.Runs, s.withProgress)
	p.status.Allocs = p.allocs.finish(s)
	return p.status
}

// statusCandidates returns a snapshot of at most twice limit allocs, which
// include the limit that come first by RankWithFailures and then in order.
func statusCandidates(job *store.Job, limit int) iter.Seq[*store.Alloc] {
	afterTroubled := limit - job.RankedCount(store.RankTroubled)
	afterLive := afterTroubled - job.RankedCount(store.RankLive)
	byRank := concat(
		take(job.Ranked(store.RankTroubled), limit),
		take(job.Ranked(store.RankLive), afterTroubled),
		take(job.Ranked(store.RankEnded), afterLive),
	)
	failures := take(job.PastFailures(), limit)

	// The past failures are also among the ended, and must not come twice.
	return func(yield func(*store.Alloc) bool) {
		seen := store.Set[*store.Alloc]{}
		for a := range failures {
			seen.Add(a)
			if !yield(a) {
				return
			}
		}
		for a := range byRank {
			if !seen.Has(a) && !yield(a) {
				return
			}
		}
	}
}
