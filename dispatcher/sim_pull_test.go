package dispatcher

import (
	"maps"
	"slices"
	"time"

	"muster/pb"
	"muster/reconciler"
	"muster/store"
)

// missingCommand stands for a version whose image no node can pull ahead. It is as unhealthy as unhealthyCommand.
const missingCommand = "missing"

// commandOf returns what a task of the simulation runs. A container's image is named after it.
func commandOf(task *pb.Task) string {
	if config, ok := task.DriverConfig().(*pb.Docker); ok {
		return config.Image
	}
	return task.GetRawExec().Command
}

// sendPulls sends what the agent lacks of its pulls.
func (s *simSession) sendPulls() {
	for _, message := range s.state.pulls.advance(s.store.State, s.agent.name) {
		s.toAgent(func() {
			if pull := message.GetPull(); pull != nil {
				s.agent.onPull(pull)
			} else {
				delete(s.agent.pulls, message.GetEndPull())
			}
		})
	}
}

func (s *simSession) onPullStatus(status *pb.PullStatus) {
	s.server.tracker.recordMessage(s.state, 0, s.now)
	s.server.note(store.NotePullStatus(s.agent.name, status))
}

// onPull begins a pull, or says again how it has gone. A pull outlasts its session, and not the agent's process.
func (a *simAgent) onPull(pull *pb.Pull) {
	if !a.info.HasFeature(pb.PullAhead) {
		a.fatalf("%s was asked for a pull, which it does not understand", a.name)
	}
	if status := a.pulls[pull.Id]; status != nil {
		a.sendPullStatus(status)
		return
	}

	began := &pb.PullStatus{Id: pull.Id}
	a.pulls[pull.Id] = began
	a.setTimer(a.between(0, 3*time.Second), func() {
		if a.pulls[pull.Id] != began {
			return
		}
		image := commandOf(pull.Spec.Group(pull.Group).Tasks[0])
		status := &pb.PullStatus{Id: pull.Id, State: pb.PullStatus_pulled}
		if image == missingCommand {
			status = &pb.PullStatus{Id: pull.Id, State: pb.PullStatus_failed, Cause: "not found"}
		} else {
			a.images.Add(image)
		}
		a.pulls[pull.Id] = status
		a.sendPullStatus(status)
	})
}

func (a *simAgent) sendPullStatus(status *pb.PullStatus) {
	if session := a.session; session != nil {
		session.toLeader(func() { session.onPullStatus(status) })
	}
}

// checkPulledFirst checks that a plan puts no alloc in the place of a healthy one before its node really has the image.
func (s *sim) checkPulledFirst(plan reconciler.Plan) {
	for _, c := range plan.Changes {
		job := s.store.Job(c.Key)
		for _, p := range c.Place {
			group := job.Versions[p.Placed.Version].Spec.Group(p.Placed.Group)
			i := slices.IndexFunc(s.agents, func(a *simAgent) bool { return a.name == p.Placed.Node })
			if !group.PullsImages() || i < 0 || !s.agents[i].info.HasFeature(pb.PullAhead) {
				continue
			}
			image := commandOf(group.Tasks[0])
			if s.losesLastCopy(c, job.Slots[store.SlotOf(p.Placed)]) && !s.agents[i].images.Has(image) {
				s.fatalf("%s is replaced on %s, which has %v and not %s",
					job.Key.Name, p.Placed.Node, slices.Sorted(maps.Keys(s.agents[i].images)), image)
			}
		}
	}
}

// losesLastCopy reports whether a change stops a slot's only wanted alloc, which is healthy, in order to replace it.
func (s *sim) losesLastCopy(c *store.Change, slot *store.Slot) bool {
	if slot == nil {
		return false
	}
	wanted := slices.DeleteFunc(slices.Clone(slot.Allocs), func(a *store.Alloc) bool { return !a.Wanted() })
	return len(wanted) == 1 && s.isHealthy(wanted[0]) && slices.ContainsFunc(c.Stop, func(stop store.Stop) bool {
		return stop.Alloc.ID == wanted[0].ID && stop.Why == pb.Intent_replaced
	})
}
