package dispatcher

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"muster/pb"
	"muster/reconciler"
	"muster/store"
)

// simNodeMemory is the capacity of an ordinary node, in MiB.
const simNodeMemory = 1000

// runScenario is one seed's history: requests and faults, and then a time
// without faults in which the cluster must converge.
func (s *sim) runScenario() {
	for range 2 + s.rng.IntN(4) {
		s.addNode(simNodeMemory)
	}
	if s.oneIn(4) {
		// A small limit stands for records that are larger than the planner thinks.
		s.store.MaxBytes = 24 << 10
	}
	s.elect()

	// A few jobs that meet many faults find more bugs than many that meet few.
	var jobs []simJob
	for range 2 + s.rng.IntN(3) {
		j := pick(s, simJobs...)
		jobs = append(jobs, j)
		s.submit(j)
	}
	s.runFor(s.between(0, 5*time.Second))
	s.checkProgress()

	faultOdds := pick(s, 2, 2, 8) // Some histories have few faults.
	for range 10 + s.rng.IntN(25) {
		switch {
		case s.oneIn(faultOdds):
			s.injectFault(pick(s, s.agents...))
		case s.leader == nil: // Nobody takes requests.
		case s.oneIn(4):
			s.randomNodeRequest(pick(s, s.agents...))
		default:
			s.randomJobRequest(pick(s, jobs...))
		}
		longest := pick(s, 20*time.Millisecond, time.Second, 5*time.Second, 12*time.Second)
		s.runFor(s.between(0, longest))
	}

	s.endFaults()
	s.awaitConvergence()
}

// job returns the job with a name, or nil.
func (s *sim) job(name string) *store.Job { return s.store.Job(jobKey(name)) }

func (s *sim) addNode(memory uint32) {
	a := newSimAgent(s, fmt.Sprint("n", s.nodesJoined), memory)
	s.nodesJoined++
	s.agents = append(s.agents, a)
	s.editNode(a, "joins", func(r *pb.NodeRecord) {
		r.Id = a.name
		r.State = pb.NodeRecord_disconnected
		r.Info = &pb.NodeInfo{}
	})
	a.setTimer(s.between(0, time.Second), a.start)
}

// editNode changes a node's record. what is for the trace.
func (s *sim) editNode(a *simAgent, what string, edit func(*pb.NodeRecord)) {
	s.tracef("%s %s", a.name, what)
	s.must(s.store.EditNodes(s.now, map[string]store.NodeEdit{a.name: func(r *pb.NodeRecord) (string, error) {
		edit(r)
		return "", nil
	}}))
}

// randomNodeRequest does something that an operator does to a node.
func (s *sim) randomNodeRequest(a *simAgent) {
	record := s.store.Node(a.name).Record
	switch {
	case record.Drain != nil || record.Cordoned:
		s.uncordon(a)
	case s.oneIn(6):
		s.replaceNode(a)
	case s.oneIn(5):
		s.editNode(a, "is cordoned", func(r *pb.NodeRecord) { r.Cordoned = true })
	default:
		deadline := s.now.Add(s.between(0, 30*time.Second))
		s.editNode(a, "is drained", func(r *pb.NodeRecord) {
			r.Drain = &pb.Drain{Began: pb.Time(s.now), Deadline: pb.Time(deadline)}
		})
	}
}

// uncordon lets a node take work again, and calls off any drain.
func (s *sim) uncordon(a *simAgent) {
	s.editNode(a, "is opened", func(r *pb.NodeRecord) {
		r.Drain = nil
		r.Cordoned = false
	})
}

// replaceNode removes a node and adds another, unless the removal is refused.
func (s *sim) replaceNode(a *simAgent) {
	removal := store.RemovalOptions{Force: true, AbandonData: s.oneIn(2)}
	err := s.store.RemoveNode(a.name, s.now, removal)
	if isRefusal(err) {
		return
	}
	s.must(err)
	s.tracef("%s is removed, abandoning: %t", a.name, removal.AbandonData)
	if removal.AbandonData {
		s.observeAbandoned(func(_ uint32, data *slotData) bool { return data.node == a.name })
	}

	a.powerOff()
	s.agents = slices.DeleteFunc(s.agents, func(other *simAgent) bool { return other == a })
	s.addNode(simNodeMemory)
}

func isRefusal(err error) bool {
	_, refused := errors.AsType[store.Refusal](err)
	return refused
}

// changeJob makes a user's request, and reports whether it was granted. what is for the trace.
func (s *sim) changeJob(name, what string, request jobRequest) bool {
	c := s.store.Change(jobKey(name), s.leaderClock(), "someone")
	_, err := request(c)
	if isRefusal(err) {
		return false
	}
	s.tracef("%s %s", what, name)
	s.must(err)
	if name == "cron" && c.Schedule != nil {
		s.observeSchedule(c.Schedule)
	}
	s.must(s.store.Commit(c))
	return true
}

// randomJobRequest does something that a user does to a job.
func (s *sim) randomJobRequest(j simJob) {
	what := pick(s, "submit", "submit", "submit", "submit", "submit", "stop", "start", "restart", "promote", "purge",
		"trigger", "trigger", "scale", "scale", "revert", "input", "input", "stop alloc", "abandon")
	job := s.job(j.name)
	switch {
	case job == nil:
		what = "submit"
	case job.Stopped() && what != "submit" && what != "purge":
		what = "start"
	}

	switch what {
	case "submit":
		s.submit(j)
	case "stop":
		s.changeJob(j.name, what, (*store.Change).StopJob)
	case "start":
		s.changeJob(j.name, what, (*store.Change).Start)
	case "restart":
		s.changeJob(j.name, what, (*store.Change).Restart)
	case "promote":
		s.changeJob(j.name, what, (*store.Change).Promote)
	case "purge":
		s.purge(j.name)
	case "trigger":
		s.trigger(j.name)
	case "scale":
		s.scale(j.name, pick[uint32](s, 0, 1, 2, 3, 3, 4))
	case "revert":
		s.revert(job)
	case "input":
		s.setInput(j.name, pick(s, 0, s.nextID(), s.nextID(), -s.nextID()))
	case "stop alloc":
		s.stopAlloc(job)
	case "abandon":
		s.abandonStuckData(job)
	}
}

func (s *sim) submit(j simJob) {
	spec := s.randomVersion(j)
	s.changeJob(j.name, "submit", func(c *store.Change) (pb.Receipt_Effect, error) {
		effect, err := c.Submit(fmt.Sprint("job", s.nextID()), spec, nil)
		if effect == pb.Receipt_new_version && spec.OneOff() {
			return triggerRun(c)
		}
		return effect, err
	})
}

func (s *sim) purge(name string) {
	abandonData := s.oneIn(4)
	if abandonData && name == "db" {
		s.observeAbandoned(func(uint32, *slotData) bool { return true })
	}
	s.changeJob(name, fmt.Sprint("purge, abandoning: ", abandonData), func(c *store.Change) (pb.Receipt_Effect, error) {
		return c.PurgeJob(abandonData)
	})
}

// trigger launches a run. The job "queue" gets a backlog of large ones, which fill a transaction.
func (s *sim) trigger(name string) {
	if name != "queue" {
		s.changeJob(name, "trigger", triggerRun)
		return
	}
	for range 20 {
		s.changeJob(name, "trigger", func(c *store.Change) (pb.Receipt_Effect, error) {
			return c.Trigger(&pb.Run{Trigger: pb.Run_manual, Meta: map[string]string{"m": strings.Repeat("m", 2<<10)}})
		})
	}
}

func (s *sim) scale(name string, count uint32) {
	s.changeJob(name, fmt.Sprint("scale to ", count), func(c *store.Change) (pb.Receipt_Effect, error) {
		return c.Scale("g", count)
	})
}

func (s *sim) revert(job *store.Job) {
	to := job.Versions[pick(s, job.VersionNumbers()...)]
	s.changeJob(job.Key.Name, fmt.Sprint("revert to ", to.Version), func(c *store.Change) (pb.Receipt_Effect, error) {
		return c.Revert(to)
	})
}

// setInput changes the value that a job's templates read. Each agent notices within a second.
func (s *sim) setInput(name string, value int) {
	s.tracef("the input of %s is %d", name, value)
	s.inputs[name] = value
	for _, a := range s.agents {
		a.setTimer(s.between(0, time.Second), a.advance)
	}
}

// stopAlloc stops one of a job's allocs. It keeps to nodes that are connected,
// because for a silent one the request is a promise that the alloc does not run.
func (s *sim) stopAlloc(job *store.Job) {
	var candidates []*store.Alloc
	for _, a := range s.sortedAllocs() {
		outOfReach := a.Ended() || a.State() == pb.Alloc_unknown
		mayStillRun := a.Assigned() && outOfReach
		if a.Job == job && !mayStillRun {
			candidates = append(candidates, a)
		}
	}
	if len(candidates) == 0 {
		return
	}

	a := pick(s, candidates...)
	abandonData := s.oneIn(3)
	what := fmt.Sprintf("stop %s, abandoning: %t, of", describeAlloc(a), abandonData)
	granted := s.changeJob(job.Key.Name, what, func(c *store.Change) (pb.Receipt_Effect, error) {
		return c.StopAlloc(a, abandonData)
	})
	if granted && abandonData && job.Key.Name == "db" {
		s.observeSlotAbandoned(a.Placed.Index)
	}
}

// abandonStuckData gives up the data of a job's slots that cannot run at their homes.
func (s *sim) abandonStuckData(job *store.Job) {
	s.changeJob(job.Key.Name, "abandon", func(c *store.Change) (pb.Receipt_Effect, error) {
		// This reads the warnings, and not the change, because the check is
		// that no data is left behind but what the user has been told of.
		for _, warning := range reconciler.AbandonData(c) {
			s.observeAbandoned(func(index uint32, _ *slotData) bool {
				return strings.Contains(warning, fmt.Sprintf("db[%d]", index))
			})
		}
		return pb.Receipt_unchanged, nil
	})
}
