package store

import (
	"fmt"
	"iter"
	"maps"
	"slices"
	"strings"

	"muster/pb"
)

// This file keeps the jobs' after blocks free of cycles.
//
// Two submits must not each add half of a cycle. A guard on every job that the
// check has read would not fit in a transaction, so the changes that write an
// after block share a key lock for their namespace. That holds for a change that
// is built in ChangeJob, and not for one that is built first and given to Commit.

// maxCycleShown is how many jobs of a cycle a refusal names.
const maxCycleShown = 12

// after returns the after block of the job's current version, or nil.
func (j *Job) after() *pb.After {
	if j == nil || j.Record == nil {
		return nil
	}
	return j.Spec().GetAfter()
}

// indexFollower records that a job's after block has changed.
func (s *State) indexFollower(job JobKey, from, to *pb.After) {
	if from == to {
		return
	}
	for _, name := range from.GetJobs() {
		deleteMember(s.followers, JobKey{Namespace: job.Namespace, Name: name}, job.Name)
	}
	for _, name := range to.GetJobs() {
		addMember(s.followers, JobKey{Namespace: job.Namespace, Name: name}, job.Name)
	}
}

// checkChain refuses a spec whose after block names a job that has no runs, or would close a cycle.
func (c *Change) checkChain(spec *pb.JobSpec) error {
	var added []string
	for _, name := range spec.GetAfter().GetJobs() {
		key := JobKey{Namespace: c.Key.Namespace, Name: name}
		if earlier := c.state.Job(key); earlier != nil && !earlier.Spec().Batch() {
			return refusef("job %s is a %s job, and has no runs to come after", name, earlier.Spec().Type)
		}
		// The links that the job already has are known to close no cycle.
		if !c.state.followers[key].Has(c.Key.Name) {
			added = append(added, name)
		}
	}

	cycle := c.state.findCycle(c.Key, added)
	if cycle == nil {
		return nil
	}
	if hidden := len(cycle) - maxCycleShown; hidden > 1 {
		const half = maxCycleShown / 2
		cycle = slices.Replace(cycle, half, half+hidden, fmt.Sprintf("%d more jobs", hidden))
	}
	return Refusal("the job would have to run after itself: " + strings.Join(cycle, " after "))
}

// lockChain has a change that writes an after block hold its namespace's lock.
func (c *Change) lockChain(t *txn) {
	if c.Version.GetSpec().GetAfter() != nil {
		t.lock(chainLock(c.Key.Namespace))
	}
}

func chainLock(namespace string) string { return "chains/" + namespace }

// findCycle returns the cycle that a job would close by coming after the added
// jobs, from the job back to itself, or nil if there is none.
//
// Either of two searches can rule a cycle out: one through the jobs before this
// one, and one through those after it. They get the same growing budget, so the
// cost follows the smaller side, and is constant at either end of a chain.
func (s *State) findCycle(job JobKey, added []string) []string {
	if len(added) == 0 {
		return nil
	}
	earlier := func(name string) iter.Seq[string] {
		if name == job.Name {
			return slices.Values(added)
		}
		return slices.Values(s.Job(JobKey{Namespace: job.Namespace, Name: name}).after().GetJobs())
	}
	later := func(name string) iter.Seq[string] {
		return maps.Keys(s.followers[JobKey{Namespace: job.Namespace, Name: name}])
	}

	for budget := 4; ; budget *= 2 {
		reached, complete := followLinks(job.Name, later, budget)
		closesCycle := func(name string) bool { return name == job.Name || reached[name] != "" }
		if complete && !slices.ContainsFunc(added, closesCycle) {
			return nil
		}

		reached, complete = followLinks(job.Name, earlier, budget)
		if complete {
			return cycleThrough(job.Name, reached)
		}
	}
}

// followLinks follows at most budget links from a job, depth first. It maps each
// job that it reached to the one that led there, and reports whether it
// followed every link.
func followLinks(start string, links func(string) iter.Seq[string], budget int) (reached map[string]string, complete bool) {
	reached = map[string]string{}
	var visit func(name string) bool
	visit = func(name string) bool {
		for next := range links(name) {
			if budget == 0 {
				return false
			}
			budget--
			if reached[next] != "" {
				continue
			}
			reached[next] = name
			if next != start && !visit(next) {
				return false
			}
		}
		return true
	}
	complete = visit(start)
	return reached, complete
}

// cycleThrough returns the way by which a search came back to its start, or nil if it did not.
func cycleThrough(start string, reached map[string]string) []string {
	if reached[start] == "" {
		return nil
	}
	cycle := []string{start}
	for name := reached[start]; name != start; name = reached[name] {
		cycle = append(cycle, name)
	}
	cycle = append(cycle, start)
	slices.Reverse(cycle)
	return cycle
}
