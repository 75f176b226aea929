package dispatcher

import (
	"slices"

	"muster/pb"
	"muster/reconciler"
	"muster/store"
)

// This file checks that what works is not given up for what has not been seen to work.

// rollouts is what the checks have seen of one job's versions.
type rollouts struct {
	// worked holds the groups that have had a healthy alloc, and been promoted if they have canaries.
	worked []*pb.Group

	// These are for the job's current change.
	change uint32
	// protected says that another version had a healthy alloc whenever the leader looked, until it had opened the deployment.
	protected bool
	// head is how many slots the current version had by then.
	head int
}

func (s *sim) rolloutsOf(job *store.Job) *rollouts {
	if s.rollouts[job.Record.Id] == nil {
		s.rollouts[job.Record.Id] = &rollouts{}
	}
	return s.rollouts[job.Record.Id]
}

// tasksOf stands for all that tells two of the story's versions apart for a rollout, and is quick to compare.
type tasksOf struct {
	command string
	memory  uint32
	volumes int
}

func tasks(g *pb.Group) tasksOf {
	return tasksOf{g.Tasks[0].GetRawExec().Command, g.Tasks[0].Resources.Memory, len(g.Volumes)}
}

// healthy goes by the alloc's own keys.
func (s *sim) healthy(a *store.Alloc) bool {
	n, status := s.Node(a.Placed.Node), a.Status
	restart := status.GetInputRestart()
	restarting := restart.GetCause() != "" && restart.Number <= a.Intent.GetRestartGranted()
	return a.Wanted() && n != nil && n.Ready() && !restarting &&
		status.GetState() == pb.Status_running && status.Health == pb.Status_healthy && status.Checks[0].Passing
}

// healthySlots counts those that would have a healthy alloc without some allocs.
func (s *sim) healthySlots(job *store.Job, without store.Set[string]) (n int) {
	for id, slot := range job.Slots {
		stays := func(a *store.Alloc) bool { return s.healthy(a) && !without.Has(a.ID) }
		if id.Index < job.Spec().Groups[0].Count && slices.ContainsFunc(slot.Allocs, stays) {
			n++
		}
	}
	return n
}

// checkPace judges each plan by the state that it was made from, since a task may fail while it is on its way.
func (s *sim) checkPace(plan reconciler.Plan) {
	for _, c := range plan.Changes {
		job := s.Job(c.Key)
		if job.Spec().Type != pb.JobSpec_service {
			continue
		}
		g, losing := job.Spec().Groups[0], store.Set[string]{}
		var allowed uint32
		for _, grant := range c.Grant {
			losing.Add(grant.Alloc.ID)
			allowed = g.Update.MaxParallel
		}
		for _, stop := range c.Stop {
			switch a := s.Alloc(stop.Alloc.ID); stop.Why {
			case pb.Intent_replaced, pb.Intent_canary_dropped:
				losing.Add(a.ID)
				allowed = max(allowed, g.Update.MaxParallel)
			case pb.Intent_drained:
				if s.Node(a.Placed.Node).Record.Drain.GetDeadline().AsTime().After(s.wall()) {
					losing.Add(a.ID)
					allowed = max(allowed, g.Migrate.MaxParallel)
				}
			}
		}
		before, after := s.healthySlots(job, nil), s.healthySlots(job, losing)
		for index := range g.Count {
			if job.Slots[store.SlotID{Group: "g", Index: index}] == nil { // it has never had an alloc to lose
				allowed++
			}
		}
		// A slot whose old alloc is down loses the canary that stood in for it, if a newer version has come.
		dropsCanary := slices.ContainsFunc(c.Stop, func(stop store.Stop) bool { return stop.Why == pb.Intent_canary_dropped })
		if after < before && after < int(g.Count)-int(allowed) && !dropsCanary {
			s.fail("a plan takes %s from %d to %d healthy copies of %d, and %d may be down", job.Key.Name, before, after, g.Count, allowed)
		}
	}
}

// noteProtection is called as the leader plans.
func (s *sim) noteProtection() {
	for job := range s.Jobs() {
		if job.Spec().Type != pb.JobSpec_service || job.Deployment.GetChange() == job.Record.Change {
			continue
		}
		r, current := s.rolloutsOf(job), tasks(job.Spec().Groups[0])
		others := false
		for _, slot := range job.Slots {
			i := slices.IndexFunc(slot.Allocs, (*store.Alloc).Wanted)
			if i < 0 {
				continue
			}
			a := slot.Allocs[i]
			unpromoted := a.Placed.Purpose == pb.Placed_canary && a.Placed.Change > job.Record.Promoted
			others = others || s.healthy(a) && !unpromoted && tasks(a.Group()) != current
		}
		last := job.Versions[job.Deployment.GetVersion()].GetSpec().Group("g")
		if r.change != job.Record.Change {
			// A change that keeps the tasks keeps their protection too.
			r.change, r.protected = job.Record.Change, r.protected || last == nil || tasks(last) != current
			if last != nil && tasks(last) == current {
				others = true
			}
		} else if last != nil && tasks(last) == current {
			others = true
		}
		r.protected, r.head = r.protected && others, s.slotsWith(job, current, func(*store.Alloc) bool { return true })
	}
}

func (s *sim) slotsWith(job *store.Job, wanted tasksOf, counts func(*store.Alloc) bool) (n int) {
	for _, slot := range job.Slots {
		has := func(a *store.Alloc) bool { return a.Group() != nil && tasks(a.Group()) == wanted && counts(a) }
		if slices.ContainsFunc(slot.Allocs, has) {
			n++
		}
	}
	return n
}

// checkSpread follows every write.
func (s *sim) checkSpread(job *store.Job) {
	if job.Spec().Type != pb.JobSpec_service {
		return
	}
	r, g := s.rolloutsOf(job), job.Spec().Groups[0]
	current := tasks(g)
	if slices.ContainsFunc(r.worked, func(other *pb.Group) bool { return tasks(other) == current }) {
		return
	}
	if (g.Update.Canary == 0 || job.Promoted() || !r.protected) && s.slotsWith(job, current, s.healthy) > 0 {
		r.worked = append(r.worked, g)
		return
	}
	if !r.protected || r.change != job.Record.Change {
		return
	}
	allowed := max(int(g.Update.MaxParallel), int(g.Update.Canary), r.head)
	if has := s.slotsWith(job, current, (*store.Alloc).Wanted); has > allowed {
		s.fail("version %d of %s has %d slots before it has been seen to work, and may have %d", job.Record.Version, job.Key.Name, has, allowed)
	}
}

// checkReturn is called as a process starts. A node that is back starts nothing that the leader has yet to decide on.
func (s *sim) checkReturn(on *simAgent, c *simCopy) {
	a := s.Alloc(c.Alloc)
	if on.conn == nil || on.number == 0 || a == nil || a.Intent.GetUnknownUntil() == nil {
		return
	}
	if a.Intent == on.conn.undecided[a.ID] {
		s.fail("%s starts %s before the leader has decided whether it stays", on.name, c)
	}
}
