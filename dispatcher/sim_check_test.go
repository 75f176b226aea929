package dispatcher

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"muster/pb"
	"muster/reconciler"
	"muster/store"
)

// The checks look at allocs, runs and model processes, and trust no index. They
// run as a process starts (checkStart), after each write (checkStore), on each
// plan (simLeader.plan), each second (checkProgress) and at the end
// (convergenceProblem).

// progressTimeout is how long a leader may leave something wrong, unless it has
// suspended its failure detector: the node's timeout, twice if a reconnect
// intervenes, and a few slow writes.
const progressTimeout = 2*simNodeTimeout + 5*maxWriteTime

// observations is what the checks remember of the history so far.
type observations struct {
	checkedRevision int64
	batchAttempts   store.Set[attempt] // those that have started
	// problemSince holds what checkProgress last found wrong, and since when it has been.
	problemSince map[string]time.Time
	// traced holds the state of each node, job and alloc as the trace last showed it.
	traced map[string]string

	// scheduleStart is the time after which each due time of the job "cron" must have a record.
	scheduleStart time.Time
	// scheduleStartUnknown says that the schedule began after the leader's clock
	// had been wrong, and has yet to be seen to follow the right one.
	scheduleStartUnknown bool

	rollouts map[string]*rolloutHistory // by job id
	dbData   map[uint32]*slotData       // by the index of a slot of the job "db"
	placedAt map[string]int64           // the revision at which each alloc of "db" was first seen
}

func newObservations() observations {
	return observations{
		batchAttempts: store.Set[attempt]{},
		traced:        map[string]string{},
		rollouts:      map[string]*rolloutHistory{},
		dbData:        map[uint32]*slotData{},
		placedAt:      map[string]int64{},
	}
}

// jobSlot names a slot in the whole cluster.
type jobSlot struct {
	jobID string
	slot  store.SlotID
}

func jobSlotOf(placed *pb.Placed) jobSlot {
	return jobSlot{jobID: placed.JobId, slot: store.SlotOf(placed)}
}

// attempt is one try at a slot of a batch job.
type attempt struct {
	jobSlot
	earlierStarts uint32
}

func describeAlloc(a *store.Alloc) string {
	return fmt.Sprintf("%s (%.6s) on %s", a.Job.SlotName(a.Slot()), a.ID, a.Placed.Node)
}

// sortedAllocs returns the store's allocs in an order that replays.
func (s *sim) sortedAllocs() []*store.Alloc {
	return slices.SortedFunc(s.store.Allocs(), func(a, b *store.Alloc) int { return strings.Compare(a.ID, b.ID) })
}

func (s *sim) agentOf(node string) *simAgent {
	return s.agents[slices.IndexFunc(s.agents, func(a *simAgent) bool { return a.name == node })]
}

// checkStart is called as a process starts, which is the only time at which
// there can come to be too many.
func (s *sim) checkStart(on *simAgent, alloc *simAlloc) {
	if alloc.spec.Batch() {
		s.checkAttempt(alloc)
	}
	s.checkStartsWithData(on, alloc)
	s.checkStartIsDecided(on, alloc)
	s.checkExclusive(on, alloc)

	var memory uint32
	for _, other := range on.allocs {
		if other.running {
			memory += other.Placed.Memory
		}
	}
	if memory > on.info.Capacity.Memory {
		s.fatalf("%s is overcommitted: its tasks hold %d MiB", on.name, memory)
	}
}

// checkAttempt checks that an attempt starts once, and that its job allows that many.
func (s *sim) checkAttempt(alloc *simAlloc) {
	this := attempt{jobSlot: jobSlotOf(alloc.Placed), earlierStarts: alloc.Placed.Starts}
	if s.observed.batchAttempts.Has(this) {
		s.fatalf("attempt %d of %s in run %.8s starts twice", this.earlierStarts+1, alloc, alloc.Placed.Run)
	}
	if retries := alloc.group().Reschedule.Attempts; this.earlierStarts > retries {
		s.fatalf("%s starts %d times, and its file allows %d retries", alloc, this.earlierStarts+1, retries)
	}
	s.observed.batchAttempts.Add(this)
}

// checkStartIsDecided checks that a node which is back starts nothing that the leader has yet to decide on.
func (s *sim) checkStartIsDecided(on *simAgent, alloc *simAlloc) {
	stored := s.store.Alloc(alloc.Alloc)
	hasSet := on.session != nil && on.lastUpdate > 0
	if !hasSet || stored == nil || stored.Intent.GetUnknownUntil() == nil {
		return
	}
	if stored.Intent == on.session.openingIntents[stored.ID] {
		s.fatalf("%s starts %s before the leader has decided whether it stays", on.name, alloc)
	}
}

// checkExclusive checks that a slot which allows only one process has no other.
func (s *sim) checkExclusive(on *simAgent, alloc *simAlloc) {
	if !s.isExclusive(alloc) {
		return
	}
	for _, a := range s.agents {
		for _, other := range a.allocs {
			// This goes by the job's name, because a job that was purged and submitted again has the same slots.
			sameSlot := other.spec.Name == alloc.spec.Name && store.SlotOf(other.Placed) == store.SlotOf(alloc.Placed)
			if other != alloc && other.running && sameSlot && s.isExclusive(other) {
				s.fatalf("%s starts on %s while %s runs on %s", alloc, on.name, other, a.name)
			}
		}
	}
}

// isExclusive reports whether an alloc must be its slot's only process. It leaves
// out the jobs that may have had a version which allowed two.
func (s *sim) isExclusive(alloc *simAlloc) bool {
	switch alloc.spec.Name {
	case "singleton":
		return true
	case "db":
		return len(alloc.group().Volumes) > 0
	case "leased":
		return !s.clockWasWrong // Its replacement waits by the leader's clock.
	default:
		return false
	}
}

// checkStore checks the store, if anything has been written since the last time.
func (s *sim) checkStore() {
	if s.observed.checkedRevision == s.store.Revision {
		return
	}
	s.observed.checkedRevision = s.store.Revision
	s.traceStore()

	s.checkCapacity()
	s.checkDueTimes()
	s.checkHomes()
	for job := range s.store.Jobs() {
		s.checkUnprovenVersion(job)
	}
}

// checkCapacity checks that no node is given more than it has.
func (s *sim) checkCapacity() {
	for _, node := range s.store.Nodes() {
		var memory uint32
		for a := range s.store.Allocs() {
			if a.Placed.Node == node.Name && a.Wanted() {
				memory += a.Placed.Memory
			}
		}
		if memory > node.Record.Info.GetCapacity().GetMemory() {
			s.fatalf("%s is overcommitted: its allocs hold %d MiB", node.Name, memory)
		}
	}
}

// observeSchedule is called when a user's request writes the schedule of the job "cron".
func (s *sim) observeSchedule(schedule *pb.ScheduleRecord) {
	startsAfresh := !pb.AsTime(schedule.Settled).Before(s.now)
	if startsAfresh || s.clockSkew != 0 {
		s.observed.scheduleStart = s.now
		s.observed.scheduleStartUnknown = s.clockWasWrong
	}
}

// checkDueTimes checks that each due time of the job "cron" has exactly one record.
func (s *sim) checkDueTimes() {
	job := s.job("cron")
	if job == nil {
		return
	}
	recorded := store.Set[int64]{} // by Unix time
	for run := range job.NewestRuns() {
		if run.Trigger != pb.Run_schedule {
			continue
		}
		// One record may stand for a span of due times.
		last := latest(run.Due.AsTime(), pb.AsTime(run.LastDue))
		for due := run.Due.AsTime(); !due.After(last); due = due.Add(cronPeriod) {
			tooEarly := due.After(s.now.Add(pb.LaunchLead)) && !s.clockWasWrong
			if recorded.Has(due.Unix()) || tooEarly {
				s.fatalf("the due time %s has a record too many", due.Sub(simEpoch))
			}
			recorded.Add(due.Unix())
		}
	}

	settled := job.Schedule.Settled.AsTime()
	if s.observed.scheduleStartUnknown {
		onTime := s.clockSkew == 0 && settled.Sub(s.now).Abs() < time.Second
		if !onTime {
			return
		}
		s.observed.scheduleStart = latest(s.now, settled)
		s.observed.scheduleStartUnknown = false
	}
	first := s.observed.scheduleStart.Truncate(cronPeriod).Add(cronPeriod)
	for due := first; !due.After(settled); due = due.Add(cronPeriod) {
		if !recorded.Has(due.Unix()) {
			s.fatalf("the due time %s has no record", due.Sub(simEpoch))
		}
	}
}

// checkDuplicateStops checks that a plan keeps the right alloc when a node is
// back with one that has been replaced.
func (s *sim) checkDuplicateStops(plan reconciler.Plan) {
	for _, c := range plan.Changes {
		for _, stop := range c.Stop {
			stopped := s.store.Alloc(stop.Alloc.ID)
			if stop.Why != pb.Intent_surplus || stopped.Job.Spec().Batch() {
				continue
			}
			original, replacement, ok := s.plainDuplicates(stopped.Job.Slots[stopped.Slot()])
			if !ok {
				continue
			}
			policy := stopped.Job.Spec().Groups[0].Disconnect.Reconcile
			if s.allocToKeep(original, replacement, policy) == stopped {
				s.fatalf("a node is back, and %s is stopped though it should win (reconcile is %s)", describeAlloc(stopped), policy)
			}
		}
	}
}

// plainDuplicates returns a slot's two wanted allocs if one of them has just come
// back, and nothing but the job's policy or their statuses can tell them apart.
func (s *sim) plainDuplicates(slot *store.Slot) (original, replacement *store.Alloc, ok bool) {
	var wanted []*store.Alloc
	someReturned := false
	for _, a := range slot.Allocs {
		if !a.Wanted() {
			continue
		}
		node := s.store.Node(a.Placed.Node)
		plainNode := node != nil && node.Ready() && node.Record.Drain == nil && !node.Record.Flapping
		current := a.Placed.Change == a.Job.Record.Change && a.Version() == a.Job.Record.Version
		if !plainNode || !current || a.Placed.Purpose != pb.Placed_no_purpose {
			return nil, nil, false
		}
		wanted = append(wanted, a)
		someReturned = someReturned || a.State() == pb.Alloc_unknown
	}
	if len(wanted) != 2 || !someReturned {
		return nil, nil, false
	}
	return wanted[0], wanted[1], true
}

// allocToKeep returns the duplicate that must stay, or nil if either may.
func (s *sim) allocToKeep(original, replacement *store.Alloc, policy pb.Disconnect_Reconcile) *store.Alloc {
	runs := func(a *store.Alloc) bool { return a.Status.GetState() == pb.Status_running }
	switch {
	case runs(original) && !runs(replacement):
		return original
	case runs(replacement) && !runs(original):
		return replacement
	case policy == pb.Disconnect_keep_original:
		return original
	case policy == pb.Disconnect_keep_replacement:
		return replacement
	case s.isHealthy(original) && !s.isHealthy(replacement):
		return original
	case s.isHealthy(replacement) && !s.isHealthy(original):
		return replacement
	default:
		return nil
	}
}

// checkProgress looks, every second from its first call, for what may be wrong
// for a moment but must not stay so.
func (s *sim) checkProgress() {
	s.after(time.Second, s.checkProgress)
	previous := s.observed.problemSince
	since := map[string]time.Time{}
	s.observed.problemSince = since
	if s.leader == nil || s.leader.tracker.detector.inMassSilence() {
		return
	}

	for _, problem := range s.passingProblems() {
		since[problem] = cmp.Or(previous[problem], s.now)
	}
	for _, problem := range slices.Sorted(maps.Keys(since)) {
		lasted := s.now.Sub(latest(since[problem], s.leader.tracker.detector.resetAt))
		if lasted > progressTimeout {
			s.fatalf("%s for over %s", problem, progressTimeout)
		}
	}
}

// passingProblems describes the allocs that have not reached their nodes, and
// the slots that have two.
func (s *sim) passingProblems() []string {
	var problems []string
	wanted := map[jobSlot]int{}
	for a := range s.store.Allocs() {
		node := s.store.Node(a.Placed.Node)
		if !a.Wanted() || node == nil {
			continue
		}
		if a.State() == pb.Alloc_pending && s.agentOf(node.Name).allocByID(a.ID) == nil {
			problems = append(problems, describeAlloc(a)+" has been assigned and not delivered")
		}

		// An alloc that began as a successor serves as a canary if the drain is called off.
		deployment := a.Job.Deployment
		canary := a.Placed.Purpose != pb.Placed_no_purpose && deployment.Active() && deployment.Group("g").GetCanaries() > 0
		if canary || !node.Ready() || node.Record.Drain != nil {
			continue
		}
		slot := jobSlotOf(a.Placed)
		wanted[slot]++
		if wanted[slot] > 1 {
			problems = append(problems, a.Job.SlotName(a.Slot())+" has had a duplicate")
		}
	}
	return problems
}

// traceStore adds a line to the trace for each node, job and alloc whose state has changed.
func (s *sim) traceStore() {
	if !s.tracing {
		return
	}
	trace := func(what, state string) {
		if s.observed.traced[what] != state {
			s.observed.traced[what] = state
			s.tracef("    %s: %s", what, state)
		}
	}
	for _, node := range s.store.Nodes() {
		trace(node.Name, node.Record.State.String())
	}
	for _, j := range simJobs {
		if job := s.job(j.name); job != nil {
			trace(j.name, fmt.Sprintf("v%d, %d live runs, deployment %s %s",
				job.Record.Version, len(job.LiveRuns()), job.Deployment.GetState(), job.Deployment.GetCause()))
		}
	}
	for _, a := range s.sortedAllocs() {
		trace(describeAlloc(a), fmt.Sprintf("v%d %s %s, claimed %t, %s, %s",
			a.Version(), a.State(), a.Health(), a.Claimed(), a.Intent.GetStop(), a.Placed.Purpose))
	}
}
