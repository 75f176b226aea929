package dispatcher

import (
	"cmp"
	"slices"
	"time"

	"muster/pb"
	"muster/store"
)

// convergenceTimeout is how long the cluster has to come right once the faults are over.
const convergenceTimeout = 5 * time.Minute

// fault is a kind of thing that goes wrong. Its value is for the trace.
type fault string

const (
	faultPartition     fault = "partition"
	faultBlockSend     fault = "block-send"
	faultBlockReceive  fault = "block-receive"
	faultFlap          fault = "flap"
	faultPartitionAll  fault = "partition-all"
	faultAgentCrash    fault = "agent-crash"
	faultReboot        fault = "reboot"
	faultShutdown      fault = "shutdown"
	faultTaskFailure   fault = "task-failure"
	faultTaskRestart   fault = "task-restart"
	faultDepose        fault = "depose"
	faultDeposeMidPlan fault = "depose-mid-plan"
	faultWrongClock    fault = "wrong-clock"
)

// faults lists each fault as often as it should happen.
var faults = []fault{
	faultPartition, faultPartition, faultPartition, faultBlockSend, faultBlockReceive, faultFlap, faultPartitionAll,
	faultAgentCrash, faultReboot, faultShutdown,
	faultTaskFailure, faultTaskRestart,
	faultDepose, faultDeposeMidPlan, faultDeposeMidPlan, faultWrongClock,
}

// injectFault has something go wrong for a while, on a's node if it concerns just one.
func (s *sim) injectFault(a *simAgent) {
	longest := pick(s, 8*time.Second, 20*time.Second, 45*time.Second)
	length := s.between(time.Second, longest)
	until := s.now.Add(length)
	kind := pick(s, faults...)
	s.tracef("fault: %s %s for %s", kind, a.name, length)

	switch kind {
	case faultPartition:
		a.partition(until)
	case faultBlockSend:
		a.sendBlockedUntil = until
	case faultBlockReceive:
		a.receiveBlockedUntil = until
	case faultFlap:
		a.flap(length)
	case faultPartitionAll:
		for _, each := range s.agents {
			each.partition(until)
		}

	case faultAgentCrash:
		a.restartAfter(length)
	case faultReboot:
		a.powerOff()
		a.restartAfter(length)
	case faultShutdown:
		if session := a.session; session != nil {
			session.toLeader(session.onGoodbye)
			a.session = nil
		}
		a.restartAfter(length)

	case faultTaskFailure:
		if alloc := a.findAlloc(func(alloc *simAlloc) bool { return alloc.running }); alloc != nil {
			a.exit(alloc, pb.Status_failed)
		}
	case faultTaskRestart:
		isServing := func(alloc *simAlloc) bool { return alloc.running && !alloc.killed && !alloc.spec.Batch() }
		if alloc := a.findAlloc(isServing); alloc != nil {
			a.crashAndRestart(alloc)
		}

	case faultDepose:
		if s.leader != nil {
			s.depose(pick(s, 200*time.Millisecond, time.Second, 2*time.Second, length))
		}
	case faultDeposeMidPlan:
		s.deposeMidPlan = true
	case faultWrongClock:
		s.skewClock(length)
	}
}

// flap partitions a node twice for the same length, with a moment's contact in between.
func (a *simAgent) flap(length time.Duration) {
	a.partition(a.now.Add(length))
	a.setTimer(length, func() {
		a.hangUp()
		a.dial()
		a.sendHeartbeat()
		a.setTimer(a.between(0, 40*time.Millisecond), func() { a.partition(a.now.Add(length)) })
	})
}

// restartAfter stops the agent now, and starts it again later.
func (a *simAgent) restartAfter(d time.Duration) {
	a.stop()
	a.setTimer(d, a.start)
}

// skewClock has the leader's clock be wrong for a while, unless it is already.
func (s *sim) skewClock(length time.Duration) {
	if s.clockSkew != 0 {
		return
	}
	s.clockSkew = pick(s, 25*time.Second, 10*time.Minute, 10*time.Minute, -10*time.Minute)
	s.clockWasWrong = true
	s.tracef("the leader's clock is %s ahead", s.clockSkew)
	s.after(length, func() {
		s.tracef("the leader's clock is right")
		s.clockSkew = 0
	})
}

// endFaults takes away every reason for the cluster not to converge.
func (s *sim) endFaults() {
	s.tracef("the faults are over")
	s.faultsOver = true
	s.deposeMidPlan = false
	for s.leader == nil || s.clockSkew != 0 {
		s.runFor(time.Second)
	}
	for _, a := range s.agents {
		s.uncordon(a)
	}
	s.addNode(100 * simNodeMemory) // It has room for everything.
	for _, j := range simJobs {
		s.repairJob(j)
	}
}

// repairJob replaces an input or a version with which a job's task cannot keep running.
func (s *sim) repairJob(j simJob) {
	if s.inputs[j.name] < 0 {
		s.setInput(j.name, s.nextID())
	}
	job := s.job(j.name)
	if job == nil || job.Spec().Batch() {
		return
	}
	if len(job.Record.ScaledGroups) > 0 && job.Spec().Slots() == 0 {
		s.scale(j.name, 2) // Its rollout waits for a slot.
	}
	for _, v := range job.Versions {
		if fingerprintOf(v.Spec.Groups[0]).command == crashingCommand {
			s.submit(j)
			return
		}
	}
}

// awaitConvergence fails unless the cluster comes to run what its jobs ask for.
// Meanwhile it does the things that only a user may do.
func (s *sim) awaitConvergence() {
	var problem string
	deadline := s.now.Add(convergenceTimeout)
	for s.now.Before(deadline) {
		if s.job("web") != nil {
			s.changeJob("web", "promote", (*store.Change).Promote)
		}
		s.abandonFullHomes()
		problem = cmp.Or(s.nodeProblem(), s.convergenceProblem())
		if problem == "" {
			return
		}
		s.runFor(1100 * time.Millisecond)
	}
	s.fatalf("%s after the faults, %s", convergenceTimeout, problem)
}

// abandonFullHomes gives up the data of slots that wait for room at their
// homes, which a new node cannot give them.
func (s *sim) abandonFullHomes() {
	job := s.job("db")
	lacksRoom := func(w *pb.Waiting) bool { return w.Kind == pb.Waiting_no_room }
	if job == nil || s.nodeProblem() != "" || !slices.ContainsFunc(job.Waiting, lacksRoom) {
		return
	}
	for index := range job.Spec().Groups[0].Count {
		id := store.SlotID{Group: "g", Index: index}
		if last := job.Slots[id].Last(); last != nil && last.Assigned() {
			continue
		}
		s.observeSlotAbandoned(index)
		s.changeJob("db", "abandon a slot of", func(c *store.Change) (pb.Receipt_Effect, error) {
			c.AbandonData(id)
			return pb.Receipt_unchanged, nil
		})
	}
}
