package reconciler

import (
	"maps"
	"slices"
	"time"

	"muster/internal/job/schedule"
	"muster/internal/job/specdiff"
	"muster/pb"
	"muster/reconciler/internal/placement"
	"muster/store"
)

// survey indexes a job's slots by what they need, so that one status report
// costs one slot's assessment however many slots there are.
type survey struct {
	state *store.State
	job   *store.Job
	now   time.Time
	basis basis
	// expired says that the survey is to be made anew, though its basis holds.
	expired bool
	// vacancies is the cluster's room as it is, with no plan laid over it.
	vacancies *placement.Ledger
	// hasVolumes is false if no slot's Home record can be out of date.
	hasVolumes bool

	groups map[groupID]*groupSurvey
	opened []*groupSurvey          // groups of runs whose fresh slots have yet to be assessed
	unseen []store.SlotID          // to assess, a bounded number at a time
	stale  store.Set[store.SlotID] // to assess again
	chores ordered[store.SlotID]
	fatal  ordered[store.SlotID] // slots that fail the deployment
	// lingering holds the slots that the job no longer has, and that serve on until others do.
	lingering ordered[store.SlotID]
	// bequests holds the slots of dropped groups whose homes wait for an heir. Each pass looks at them.
	bequests ordered[store.SlotID]

	stuck   []*groupSurvey          // what the last pass found no room for
	crowded store.Set[*groupSurvey] // per-node groups with a slot that is crowded out

	periodic *schedule.Periodic
	after    []store.JobKey
	backlog

	asks        map[versionGroup]*placement.Ask
	differences map[versionGroup]difference
}

type versionGroup struct {
	version uint32
	group   string
}

// difference is how a version of a group differs from the current one.
type difference struct {
	replaces bool // its tasks must be restarted
	checks   bool
}

// basis is what every slot's assessment depends on. When it changes, the survey
// is made anew.
type basis struct {
	id       string
	change   uint32
	version  uint32
	promoted bool
	failed   bool // the deployment of this change has
	proven   int  // groups of that deployment, among those with a fallback
	healthy  int  // groups of that deployment that have had a healthy alloc, if the job is per-node
	versions int  // an alloc whose version has been pruned counts as outdated
}

func basisOf(job *store.Job) basis {
	record := job.Record
	b := basis{id: record.Id, change: record.Change, version: record.Version, promoted: job.Promoted(), versions: len(job.Versions)}
	if d := job.Deployment; d.GetChange() == record.Change {
		b.failed = d.State == pb.Deployment_failed
		for _, progress := range d.Groups {
			if progress.FallbackVersion != nil && progress.Proof == pb.GroupProgress_proven {
				b.proven++
			}
			if progress.MostHealthy > 0 && job.Spec().PerNode() {
				b.healthy++
			}
		}
	}
	return b
}

func newSurvey(state *store.State, job *store.Job) *survey {
	s := &survey{
		state: state, job: job, basis: basisOf(job),
		groups: map[groupID]*groupSurvey{}, stale: store.Set[store.SlotID]{}, crowded: store.Set[*groupSurvey]{},
		asks: map[versionGroup]*placement.Ask{}, differences: map[versionGroup]difference{},
	}
	s.unseen = slices.AppendSeq(make([]store.SlotID, 0, len(job.Slots)), maps.Keys(job.Slots))
	spec := job.Spec()
	if spec.Batch() {
		s.periodic, s.cancelThrough = schedule.Of(spec.Periodic), job.Schedule.GetCancelThrough()
		s.runs, s.stirred = map[string]*runSurvey{}, store.Set[string]{}
		for _, name := range spec.After.GetJobs() {
			s.after = append(s.after, store.JobKey{Namespace: job.Key.Namespace, Name: name})
		}
		for _, run := range job.LiveRuns() {
			s.addRun(run)
		}
		return s
	}
	s.hasVolumes = job.HasVolumes()
	for _, group := range spec.Groups {
		g := s.addGroup(nil, job.Current(), group)
		g.formerNames = s.formerGroups(g)
		s.openGate(g)
	}
	s.unseen = slices.AppendSeq(s.unseen, state.HomeSlots(job.Key))
	for id := range state.UntrackedSlots(job.Key) {
		if id.Run == "" {
			s.unseen = append(s.unseen, id)
		}
	}
	return s
}

func (s *survey) group(name string) *groupSurvey { return s.groups[groupID{name: name}] }

func (s *survey) addGroup(run *runSurvey, version *pb.Version, group *pb.Group) *groupSurvey {
	g := &groupSurvey{ask: s.ask(version, group.Name), run: run, known: map[store.SlotID]slotState{}}
	s.groups[groupID{g.slot(0, "").Run, group.Name}] = g
	if !g.perNode() {
		g.size, g.fresh = group.Count, group.Count
		return g
	}
	for _, n := range s.state.Nodes() {
		s.unseen = append(s.unseen, g.slot(0, n.Name))
	}
	return g
}

func (s *survey) ask(version *pb.Version, group string) *placement.Ask {
	key := versionGroup{version.Version, group}
	if s.asks[key] == nil {
		s.asks[key] = placement.NewAsk(s.job, version, group)
	}
	return s.asks[key]
}

func (s *survey) difference(version uint32, group string) difference {
	key := versionGroup{version, group}
	d, known := s.differences[key]
	if !known && version != s.job.Record.Version {
		old, current := s.job.Versions[version].GetSpec().Group(group), s.job.Spec().Group(group)
		d = difference{replaces: specdiff.Replaces(old, current), checks: !old.SameChecks(current)}
		s.differences[key] = d
	}
	return d
}

// replaces reports whether an alloc of that version must be restarted to run the current one.
func (s *survey) replaces(version uint32, group string) bool {
	return s.difference(version, group).replaces
}

// changesHealth reports whether an alloc that was healthy on that version might not be on the current one.
func (s *survey) changesHealth(version uint32, group string) bool {
	return s.difference(version, group) != difference{}
}

// limited reports whether where the job's allocs fit depends on where its others are.
func (s *survey) limited() bool {
	for _, ask := range s.asks {
		if ask.Limited() {
			return true
		}
	}
	return false
}

// markNodes marks those of a per-node job's slots that a change to nodes, to
// the settings or to the job itself bears on, and reports whether there were any.
func (s *survey) markNodes(delta *store.Delta) bool {
	before := len(s.stale)
	_, own := delta.Jobs[s.job.Key]
	for _, g := range s.groups {
		for node := range delta.Nodes {
			s.stale.Add(g.slot(0, node))
		}
		if delta.Settings || (own || len(delta.Nodes) > 0) && s.limited() {
			for id := range g.each(empty, crowdedOut) {
				s.stale.Add(id)
			}
		}
	}
	return len(s.stale) > before
}

// markNode marks the slots on a node that are crowded out.
func (s *survey) markNode(node string) {
	for g := range s.crowded {
		s.stale.Add(g.slot(0, node))
	}
}

// refresh assesses the stale slots and at most budget unseen ones, and reports
// whether that leaves none. It calls wake for each slot that time will change.
func (s *survey) refresh(now time.Time, budget int, wake func(store.SlotID, time.Time)) bool {
	s.now, s.vacancies = now, placement.NewLedger(s.state)
	s.syncRuns()
	for id := range s.bequests.all {
		s.stale.Add(id)
	}
	for id := range s.stale {
		s.file(id, wake)
	}
	if len(s.stale) > 0 {
		s.stale = store.Set[store.SlotID]{}
	}
	for s.openBacklog(); len(s.unseen) > 0; s.openBacklog() {
		for ; len(s.unseen) > 0; s.unseen = s.unseen[1:] {
			if budget--; budget < 0 {
				return false
			}
			s.file(s.unseen[0], wake)
		}
		s.unseen = nil
	}

	for _, g := range s.opened {
		if s.runs[g.run.Id] == g.run {
			s.assessFresh(g, wake)
			s.noteHunger(g.run)
		}
	}
	s.opened = nil
	if !s.job.Spec().Batch() {
		for _, g := range s.groups {
			s.assessFresh(g, wake)
		}
	}
	return true
}

// assessFresh assesses one of a group's fresh slots, for all of them.
func (s *survey) assessFresh(g *groupSurvey, wake func(store.SlotID, time.Time)) {
	for id := range g.freshSlots {
		f := s.assess(id)
		if !f.wake.IsZero() {
			wake(id, f.wake)
		}
		g.freshState = f.slotState
		return
	}
}

func (s *survey) file(id store.SlotID, wake func(store.SlotID, time.Time)) {
	if r := s.runs[id.Run]; r != nil && s.job.Slots[id] != nil {
		s.markBegun(r)
		if r.groups == nil {
			s.openRun(r)
		}
	}
	f := s.assess(id)
	s.chores.include(id, f.hasChores())
	s.fatal.include(id, f.fatal != "")
	s.lingering.include(id, f.lingers)
	if !f.wake.IsZero() {
		wake(id, f.wake)
	}
	if id.Run != "" {
		s.stirred.Add(id.Run)
	}
	g := s.groups[groupID{id.Run, id.Group}]
	if g == nil {
		s.bequests.include(id, s.isBequest(id))
		s.unseen = append(s.unseen, s.heirs(id)...)
		return
	}
	g.file(id, &f)
	if g.count(crowdedOut) > 0 {
		s.crowded.Add(g)
	} else {
		delete(s.crowded, g)
	}
	if g.run != nil {
		s.noteHunger(g.run)
	}
}

func (s *survey) unblock() {
	for _, g := range s.stuck {
		g.unblock()
	}
}
