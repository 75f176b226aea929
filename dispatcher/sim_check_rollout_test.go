package dispatcher

import (
	"slices"

	"muster/pb"
	"muster/reconciler"
	"muster/store"
)

// This file checks that what works is not given up for what has not been seen to work.

// rolloutHistory is what the checks have seen of one service's versions.
type rolloutHistory struct {
	// proven holds the versions that have had a healthy alloc, and have been promoted if they have canaries.
	proven []fingerprint

	// The rest is about one change of the job.
	change uint32
	// hasFallback says that another version had a healthy alloc each time that
	// the leader planned, until it had opened the deployment.
	hasFallback bool
	// initialSlots is how many slots had the change's version by then.
	initialSlots int
}

func (s *sim) rolloutHistoryOf(job *store.Job) *rolloutHistory {
	history := s.observed.rollouts[job.Record.Id]
	if history == nil {
		history = &rolloutHistory{}
		s.observed.rollouts[job.Record.Id] = history
	}
	return history
}

// fingerprint holds all that makes two of the simulation's versions differ for
// a rollout. It is much quicker to compare than they are.
type fingerprint struct {
	command string
	memory  uint32
	volumes int
}

func fingerprintOf(group *pb.Group) fingerprint {
	task := group.Tasks[0]
	return fingerprint{command: commandOf(task), memory: task.Resources.Memory, volumes: len(group.Volumes)}
}

// isHealthy reports whether an alloc serves. It goes by the alloc's own records,
// and not by what the store or the planner derive from them.
func (s *sim) isHealthy(a *store.Alloc) bool {
	node := s.store.Node(a.Placed.Node)
	if !a.Wanted() || node == nil || !node.Ready() {
		return false
	}
	request := a.Status.GetInputRestart()
	aboutToRestart := request.GetCause() != "" && request.Number <= a.Intent.GetRestartGranted()
	if aboutToRestart {
		return false
	}
	return a.Status.GetState() == pb.Status_running && a.Status.Health == pb.Status_healthy && a.Status.Checks[0].Passing
}

// countHealthySlots counts the wanted slots that have a healthy alloc, other than those in without.
func (s *sim) countHealthySlots(job *store.Job, without store.Set[string]) int {
	counts := func(a *store.Alloc) bool { return s.isHealthy(a) && !without.Has(a.ID) }
	n := 0
	for id, slot := range job.Slots {
		if id.Index < job.Spec().Groups[0].Count && slices.ContainsFunc(slot.Allocs, counts) {
			n++
		}
	}
	return n
}

// countSlotsWith counts the slots that have an alloc of a version which matches.
func countSlotsWith(job *store.Job, version fingerprint, matches func(*store.Alloc) bool) int {
	counts := func(a *store.Alloc) bool {
		return a.Group() != nil && fingerprintOf(a.Group()) == version && matches(a)
	}
	n := 0
	for _, slot := range job.Slots {
		if slices.ContainsFunc(slot.Allocs, counts) {
			n++
		}
	}
	return n
}

// checkAvailability checks that a plan takes down no more of a service's healthy
// allocs than the job allows. It judges by the state that the plan was made
// from, since a task may fail while the plan is on its way.
func (s *sim) checkAvailability(plan reconciler.Plan) {
	for _, c := range plan.Changes {
		job := s.store.Job(c.Key)
		if job.Spec().Type != pb.JobSpec_service {
			continue
		}
		// When a newer version drops a canary that stood in for an old alloc
		// which is down, the slot rightly loses its only healthy one.
		dropsCanary := func(stop store.Stop) bool { return stop.Why == pb.Intent_canary_dropped }
		if slices.ContainsFunc(c.Stop, dropsCanary) {
			continue
		}

		group := job.Spec().Groups[0]
		disrupted, mayBeDown := s.disruptions(c, group)
		for index := range group.Count {
			if job.Slots[store.SlotID{Group: "g", Index: index}] == nil {
				mayBeDown++ // The slot has never had an alloc to lose.
			}
		}
		before := s.countHealthySlots(job, nil)
		after := s.countHealthySlots(job, disrupted)
		if after < before && after < int(group.Count)-int(mayBeDown) {
			s.fatalf("a plan takes %s from %d to %d healthy copies of %d, and %d may be down",
				job.Key.Name, before, after, group.Count, mayBeDown)
		}
	}
}

// disruptions returns the allocs that a change chooses to restart or stop, and
// the highest max_parallel that applies to them.
func (s *sim) disruptions(c *store.Change, group *pb.Group) (allocs store.Set[string], maxParallel uint32) {
	allocs = store.Set[string]{}
	for _, grant := range c.GrantRestart {
		allocs.Add(grant.Alloc.ID)
		maxParallel = group.Update.MaxParallel
	}
	for _, stop := range c.Stop {
		a := s.store.Alloc(stop.Alloc.ID)
		switch stop.Why {
		case pb.Intent_replaced:
			allocs.Add(a.ID)
			maxParallel = max(maxParallel, group.Update.MaxParallel)
		case pb.Intent_drained:
			// After the drain's deadline the planner has no choice.
			deadline := s.store.Node(a.Placed.Node).Record.Drain.GetDeadline().AsTime()
			if deadline.After(s.leaderClock()) {
				allocs.Add(a.ID)
				maxParallel = max(maxParallel, group.Migrate.MaxParallel)
			}
		}
	}
	return allocs, maxParallel
}

// observeFallbacks is called as the leader plans. For each service whose
// deployment is yet to be opened, it records whether there is a version to fall back on.
func (s *sim) observeFallbacks() {
	for job := range s.store.Jobs() {
		if job.Spec().Type != pb.JobSpec_service || job.Deployment.GetChange() == job.Record.Change {
			continue
		}
		history := s.rolloutHistoryOf(job)
		current := fingerprintOf(job.Spec().Groups[0])
		// A change that keeps the last deployment's tasks keeps its fallback too, or its lack of one.
		deployed := job.Versions[job.Deployment.GetVersion()].GetSpec().Group("g")
		keepsTasks := deployed != nil && fingerprintOf(deployed) == current

		if history.change != job.Record.Change {
			history.change = job.Record.Change
			if !keepsTasks {
				history.hasFallback = true
			}
		}
		if !keepsTasks && !s.otherVersionServes(job, current) {
			history.hasFallback = false
		}
		history.initialSlots = countSlotsWith(job, current, func(*store.Alloc) bool { return true })
	}
}

// otherVersionServes reports whether the oldest wanted alloc of some slot is
// healthy, and of another version than current. An unpromoted canary does not count.
func (s *sim) otherVersionServes(job *store.Job, current fingerprint) bool {
	for _, slot := range job.Slots {
		i := slices.IndexFunc(slot.Allocs, (*store.Alloc).Wanted)
		if i < 0 {
			continue
		}
		a := slot.Allocs[i]
		unpromoted := a.Placed.Purpose == pb.Placed_canary && a.Placed.Change > job.Record.Promoted
		if s.isHealthy(a) && !unpromoted && fingerprintOf(a.Group()) != current {
			return true
		}
	}
	return false
}

// checkUnprovenVersion checks that a version keeps to a few slots until it has
// been seen to work, if there is one to fall back on.
func (s *sim) checkUnprovenVersion(job *store.Job) {
	if job.Spec().Type != pb.JobSpec_service {
		return
	}
	history := s.rolloutHistoryOf(job)
	group := job.Spec().Groups[0]
	current := fingerprintOf(group)
	if slices.Contains(history.proven, current) {
		return
	}

	awaitsPromotion := group.Update.Canary > 0 && !job.Promoted() && history.hasFallback
	if !awaitsPromotion && countSlotsWith(job, current, s.isHealthy) > 0 {
		history.proven = append(history.proven, current)
		return
	}
	if !history.hasFallback || history.change != job.Record.Change {
		return
	}

	allowed := max(int(group.Update.MaxParallel), int(group.Update.Canary), history.initialSlots)
	if has := countSlotsWith(job, current, (*store.Alloc).Wanted); has > allowed {
		s.fatalf("version %d of %s has %d slots before it has been seen to work, and may have %d",
			job.Record.Version, job.Key.Name, has, allowed)
	}
}
