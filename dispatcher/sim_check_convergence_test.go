package dispatcher

import (
	"fmt"
	"slices"
	"time"

	"muster/pb"
	"muster/reconciler"
	"muster/store"
)

// This file checks that the cluster comes right once the faults are over. Each
// ...Problem function describes the first thing that is still wrong, or returns "".

// nodeProblem looks for a node that has not recovered.
func (s *sim) nodeProblem() string {
	for _, a := range s.agents {
		node := s.store.Node(a.name)
		if !node.Ready() || !node.Online || a.session == nil || a.partitioned() {
			return a.name + " is not back"
		}
	}
	return ""
}

// convergenceProblem looks for a difference between the cluster and what its jobs ask for.
func (s *sim) convergenceProblem() string {
	processes := map[jobSlot]int{}
	for _, a := range s.agents {
		for _, alloc := range a.allocs {
			if !alloc.running {
				continue
			}
			if stored := s.store.Alloc(alloc.Alloc); stored == nil || !stored.Wanted() {
				return fmt.Sprintf("%s runs on %s, and is not wanted", alloc, a.name)
			}
			processes[jobSlotOf(alloc.Placed)]++
		}
	}

	assigned := map[jobSlot]int{}
	for _, a := range s.sortedAllocs() {
		if !a.Assigned() {
			continue
		}
		slot := jobSlotOf(a.Placed)
		assigned[slot]++
		if a.State() != pb.Alloc_running || assigned[slot] > processes[slot] {
			return fmt.Sprintf("%s is %s, and its slot has %d processes", describeAlloc(a), a.State(), processes[slot])
		}
	}

	for _, j := range simJobs {
		if problem := s.jobProblem(s.job(j.name), processes); problem != "" {
			return problem
		}
	}
	for remnant := range s.store.Remnants() {
		return "a remnant of " + remnant.Job.Name + " is left"
	}

	plan := reconciler.NewPlanner().Plan(s.store.State, s.store.FullDelta(), s.now, s.rng)
	if len(plan.Changes) > 0 {
		return fmt.Sprintf("a new leader would make the change %+v", *plan.Changes[0])
	}
	return ""
}

func (s *sim) jobProblem(job *store.Job, processes map[jobSlot]int) string {
	switch {
	case job == nil:
		return ""
	case job.Spec().Batch():
		return s.batchProblem(job)
	default:
		return s.serviceProblem(job, processes)
	}
}

// batchProblem looks for a run that has not ended, or a schedule that does not keep up.
func (s *sim) batchProblem(job *store.Job) string {
	spec := job.Spec()
	for _, run := range job.LiveRuns() {
		justLaunched := run.Trigger == pb.Run_schedule && s.now.Sub(run.Due.AsTime()) <= 2*cronPeriod
		if !justLaunched {
			return fmt.Sprintf("run %d of %s has not ended", run.Number, spec.Name)
		}
	}

	if spec.Periodic == nil || job.Stopped() {
		return ""
	}
	if s.now.Sub(job.Schedule.Settled.AsTime()) > cronPeriod {
		return "the schedule of " + spec.Name + " is behind"
	}
	if !hasRunDueAt(job, s.now.Truncate(cronPeriod)) {
		return "the schedule of " + spec.Name + " is silent"
	}
	return ""
}

// hasRunDueAt reports whether a job has a run for a due time, and has not missed it.
func hasRunDueAt(job *store.Job, due time.Time) bool {
	for run := range job.NewestRuns() {
		if run.Due.AsTime().Equal(due) && run.State != pb.Run_missed {
			return true
		}
	}
	return false
}

// serviceProblem looks for a slot of a service or system job that does not have
// exactly one process, with the current version and input.
func (s *sim) serviceProblem(job *store.Job, processes map[jobSlot]int) string {
	name := job.Spec().Name
	slots := s.wantedSlots(job)
	for _, id := range slots {
		if n := processes[jobSlot{jobID: job.Record.Id, slot: id}]; n != 1 {
			return fmt.Sprintf("%s has %d copies; waiting: %v", job.SlotName(id), n, reconciler.Explain(s.store.State, job))
		}
	}
	if job.LiveCount() != len(slots) || job.Deployment.Active() {
		return fmt.Sprintf("%s has %d allocs for %d slots, and its deployment is %s",
			name, job.LiveCount(), len(slots), job.Deployment.GetState())
	}

	// Restarts for an input may rightly wait while a slot is unhealthy.
	isUnhealthy := func(id store.SlotID) bool { return !slices.ContainsFunc(job.Slots[id].Allocs, s.isHealthy) }
	allHealthy := !slices.ContainsFunc(slots, isUnhealthy)
	for _, a := range s.agents {
		for _, alloc := range a.allocs {
			if !alloc.running || alloc.Placed.JobId != job.Record.Id {
				continue
			}
			if allHealthy && alloc.input != s.inputs[name] {
				return fmt.Sprintf("%s has not been restarted for its input", alloc)
			}
			if job.Deployment.State == pb.Deployment_succeeded && alloc.Version != job.Record.Version {
				return fmt.Sprintf("%s runs version %d, after version %d was rolled out", alloc, alloc.Version, job.Record.Version)
			}
		}
	}
	return ""
}

// wantedSlots returns the slots that a service or system job asks for.
func (s *sim) wantedSlots(job *store.Job) []store.SlotID {
	var slots []store.SlotID
	switch {
	case job.Stopped():
	case job.Spec().PerNode():
		for _, a := range s.agents {
			slots = append(slots, store.SlotID{Group: "g", Node: a.name})
		}
	default:
		for index := range job.Spec().Groups[0].Count {
			slots = append(slots, store.SlotID{Group: "g", Index: index})
		}
	}
	return slots
}
