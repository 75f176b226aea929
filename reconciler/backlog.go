package reconciler

import (
	"cmp"
	"slices"

	"muster/pb"
	"muster/store"
)

// This file holds the survey's view of a batch job's live runs.
//
// A long backlog is mostly runs that nothing has happened to yet. Those stay
// dormant, with no groups, and are opened in order as the ones ahead get under way.

// openAhead is about how many groups, or for a per-node job slots, are open of runs that have not begun.
const openAhead = keysPerJob

type runSurvey struct {
	*store.Run
	groups []*groupSurvey // nil until it is opened
	// weight is what it adds to backlog.unbegun.
	weight int
}

// Compare puts the older run first.
func (r *runSurvey) Compare(other *runSurvey) int { return cmp.Compare(r.Number, other.Number) }

type backlog struct {
	runs    map[string]*runSurvey
	dormant ordered[*runSurvey]
	hungry  ordered[*runSurvey] // open ones with a slot that waits for an alloc
	stirred store.Set[string]   // runs that may have ended
	// unbegun sums the weights of the open runs that have had no alloc yet, and unbegunRuns counts them.
	unbegun, unbegunRuns int

	cancelThrough uint32
	// startedThrough is the number of a run up to which none needs to be reported as overdue.
	startedThrough uint32
}

func (s *survey) addRun(run *store.Run) {
	r := &runSurvey{Run: run}
	s.runs[run.Id] = r
	switch {
	case run.HasSlots():
		s.openRun(r)
	case run.Cancelled() != "":
		s.stirred.Add(run.Id)
	default:
		s.dormant.include(r, true)
	}
}

// runVersion has a run keep its version of a group, apart from changes that apply in place.
func (s *survey) runVersion(run *store.Run, group string) *pb.Version {
	if s.replaces(run.Version, group) {
		return s.job.Versions[run.Version]
	}
	return s.job.Current()
}

func (s *survey) openRun(r *runSurvey) {
	s.dormant.include(r, false)
	for _, group := range s.job.Versions[r.Version].Spec.Groups {
		r.groups = append(r.groups, s.addGroup(r, s.runVersion(r.Run, group.Name), group))
	}
	s.opened = append(s.opened, r.groups...)
	s.stirred.Add(r.Id)
}

// openBacklog opens dormant runs until enough of those that are open have not begun.
func (s *survey) openBacklog() {
	for r, ok := s.dormant.first(); ok && (s.unbegun < openAhead || s.unbegunRuns < explainedRuns); r, ok = s.dormant.first() {
		s.openRun(r)
		r.weight = len(r.groups)
		if s.job.Spec().PerNode() {
			r.weight *= max(1, len(s.state.Nodes()))
		}
		s.unbegun += r.weight
		s.unbegunRuns++
	}
}

// markBegun takes a run out of the count of those that have not begun.
func (s *survey) markBegun(r *runSurvey) {
	if r.weight > 0 {
		s.unbegun -= r.weight
		s.unbegunRuns--
		r.weight = 0
	}
}

func (s *survey) noteHunger(r *runSurvey) {
	waits := func(g *groupSurvey) bool { return g.count(empty, crowdedOut, backingOff) > 0 }
	s.hungry.include(r, slices.ContainsFunc(r.groups, waits))
}

// syncRuns surveys anew the runs whose records have changed, or that the schedule has cancelled.
func (s *survey) syncRuns() {
	changed := store.Set[string]{}
	for id := range s.stale {
		if id.Group == "" {
			changed.Add(id.Run)
			delete(s.stale, id)
		}
	}
	if through := s.job.Schedule.GetCancelThrough(); through != s.cancelThrough {
		for id, r := range s.runs {
			if r.Number <= through {
				changed.Add(id)
			}
		}
		s.cancelThrough = through
	}
	// A run that was foreseen and never committed may share its number with one that was.
	for id := range changed {
		s.dropRun(id)
	}
	for id := range changed {
		run := s.state.Run(id)
		if run == nil {
			continue
		}
		if run.Live() {
			s.addRun(run)
		}
		s.unseen = slices.AppendSeq(s.unseen, run.Slots())
	}
}

func (s *survey) dropRun(id string) {
	r := s.runs[id]
	if r == nil {
		return
	}
	for _, g := range r.groups {
		delete(s.groups, groupID{id, g.spec().Name})
		delete(s.crowded, g)
		g.unblock()
	}
	s.markBegun(r)
	s.hungry.include(r, false)
	s.dormant.include(r, false)
	delete(s.runs, id)
}
