package reconciler

import (
	"maps"
	"math"
	"slices"
	"time"

	"muster/internal/job/schedule"
	"muster/pb"
	"muster/reconciler/internal/placement"
	"muster/store"
)

// jobIndex holds a job's slots by what they need, so that one status report
// costs one slot's diff however many slots there are.
type jobIndex struct {
	state *store.State
	job   *store.Job
	// now is the time of the last refresh.
	now time.Time
	// storedRoom is the cluster's room as of the last refresh, with no plan laid over it.
	storedRoom *placement.Ledger

	inputs indexInputs
	// invalid says that the index must be built anew, even if its inputs are the same.
	invalid bool
	// hasVolumes is false if no slot's Home record can be out of date.
	hasVolumes bool

	groups map[groupID]*groupIndex

	// unindexed holds slots that have yet to be diffed. There may be very many, so a refresh
	// takes a bounded number.
	unindexed []store.SlotID
	// dirtySlots holds the slots that the next refresh must diff again.
	dirtySlots store.Set[store.SlotID]
	// frozen holds the slots that a Preview has dealt with, which are not diffed again. A planner has none.
	frozen store.Set[store.SlotID]

	// pendingUpdates holds the slots whose diffs have updates to write.
	pendingUpdates orderedSet[store.SlotID]
	// failingDeployment holds the slots that fail the deployment.
	failingDeployment orderedSet[store.SlotID]
	// retained holds the slots that the job no longer has, and whose allocs
	// serve on until others do.
	retained orderedSet[store.SlotID]
	// inheritableHomes holds the slots of dropped groups whose homes another group may yet take
	// over. Each refresh diffs them.
	inheritableHomes orderedSet[store.SlotID]

	// blocked holds the groups that the last pass found no room for.
	blocked []*groupIndex
	// blockedPerNode holds the groups that have a slot in the state slotNoRoomOnNode.
	blockedPerNode store.Set[*groupIndex]

	// These are only for a batch job. periodic is nil if it has no schedule, and upstreamJobs are
	// those in its after block.
	periodic     *schedule.Periodic
	upstreamJobs []store.JobKey
	backlog

	// These cache the results of requestFor and diffVersion.
	requests     map[groupVersion]*placement.Request
	versionDiffs map[groupVersion]versionDiff
}

// indexInputs is what the diff of every slot of a job depends on. When it changes, the
// index is built anew.
type indexInputs struct {
	jobID    string
	change   uint32
	version  uint32
	promoted bool
	// keptVersions counts the job's versions, because an alloc whose version has been
	// pruned counts as outdated.
	keptVersions int
	confined     bool
	// namespace is replaced at each change, and is nil for the defaults.
	namespace *pb.NamespaceRecord

	// The rest describe the deployment of this change.
	deploymentFailed bool
	// provenGroups counts the groups that are proven, among those with a fallback.
	provenGroups int
	// onceHealthyGroups counts the groups that have had a healthy alloc, if the job is per-node.
	onceHealthyGroups int
}

func indexInputsOf(state *store.State, job *store.Job) indexInputs {
	inputs := indexInputs{
		jobID:        job.Record.Id,
		change:       job.Record.Change,
		version:      job.Record.Version,
		promoted:     job.Promoted(),
		keptVersions: len(job.Versions),
		confined:     job.Record.Confined,
		namespace:    state.Namespace(job.Key.Namespace),
	}
	deployment := job.Deployment
	if deployment.GetChange() != job.Record.Change {
		return inputs
	}

	inputs.deploymentFailed = deployment.State == pb.Deployment_failed
	for _, progress := range deployment.Groups {
		if progress.FallbackVersion != nil && progress.Proof == pb.GroupProgress_proven {
			inputs.provenGroups++
		}
		if progress.MostHealthy > 0 && job.Spec().PerNode() {
			inputs.onceHealthyGroups++
		}
	}
	return inputs
}

// newJobIndex returns an index in which every slot has yet to be diffed by refresh.
func newJobIndex(state *store.State, job *store.Job) *jobIndex {
	ix := &jobIndex{
		state:          state,
		job:            job,
		inputs:         indexInputsOf(state, job),
		groups:         map[groupID]*groupIndex{},
		unindexed:      slices.AppendSeq(make([]store.SlotID, 0, len(job.Slots)), maps.Keys(job.Slots)),
		dirtySlots:     store.Set[store.SlotID]{},
		blockedPerNode: store.Set[*groupIndex]{},
		requests:       map[groupVersion]*placement.Request{},
		versionDiffs:   map[groupVersion]versionDiff{},
	}
	if job.Spec().Batch() {
		ix.initBatch()
	} else {
		ix.initService()
	}
	return ix
}

// initService adds the groups of a service or a system job.
func (ix *jobIndex) initService() {
	job := ix.job
	ix.hasVolumes = job.HasVolumes()
	for _, group := range job.Spec().Groups {
		g := ix.addGroup(nil, job.Current(), group)
		g.formerNames = ix.formerGroupNames(g)
		g.versionGuard = ix.guardOf(g)
	}

	// A slot that has no alloc on record is still not fresh if it has a home, an
	// orphan or a remnant.
	ix.unindexed = slices.AppendSeq(ix.unindexed, ix.state.HomeSlots(job.Key))
	for id := range ix.state.UntrackedSlots(job.Key) {
		if id.Run == "" {
			ix.unindexed = append(ix.unindexed, id)
		}
	}
}

// initBatch adds the schedule and the live runs of a batch job.
func (ix *jobIndex) initBatch() {
	job := ix.job
	ix.periodic = schedule.NewPeriodic(job.Spec().Periodic)
	for _, name := range job.Spec().After.GetJobs() {
		ix.upstreamJobs = append(ix.upstreamJobs, store.JobKey{Namespace: job.Key.Namespace, Name: name})
	}

	ix.backlog = backlog{
		runs:          map[string]*runIndex{},
		dirtyRuns:     store.Set[string]{},
		cancelThrough: job.Schedule.GetCancelThrough(),
	}
	for _, run := range job.LiveRuns() {
		ix.addRun(run)
	}
}

// addGroup adds a group that is to run a version. run is nil unless the job is a batch job.
func (ix *jobIndex) addGroup(run *runIndex, version *pb.Version, group *pb.Group) *groupIndex {
	g := &groupIndex{request: ix.requestFor(version, group.Name), run: run, slots: map[store.SlotID]slotSummary{}}
	ix.groups[g.id()] = g

	if g.perNode() {
		for _, n := range ix.state.Nodes() {
			ix.unindexed = append(ix.unindexed, g.slotOn(n.Name))
		}
	} else {
		g.size = group.Count
		g.freshCount = group.Count
	}
	return g
}

// validFor reports whether the index can be brought up to date with the job by diffing the
// slots that have changed.
func (ix *jobIndex) validFor(job *store.Job) bool {
	return !ix.invalid && ix.inputs == indexInputsOf(ix.state, job)
}

// groupOf returns a slot's group, or nil if the job has no such group, or no such live run.
func (ix *jobIndex) groupOf(id store.SlotID) *groupIndex { return ix.groups[groupIDOf(id)] }

// serviceGroup returns the named group of a service or a system job, or nil.
func (ix *jobIndex) serviceGroup(name string) *groupIndex { return ix.groups[groupID{name: name}] }

// markPerNodeSlots marks those of a per-node job's slots that a change to nodes,
// to the settings or to the job itself bears on. It reports whether there were any.
func (ix *jobIndex) markPerNodeSlots(delta *store.Delta) bool {
	// The settings, or room in a quota, may make a slot fit on any node. Under a distinct constraint,
	// so may a change to another node or to the job's allocs there.
	markVacant := delta.Settings || delta.QuotaFreed.Has(ix.job.Key.Namespace)
	if _, jobChanged := delta.Jobs[ix.job.Key]; jobChanged || len(delta.Nodes) > 0 {
		markVacant = markVacant || ix.hasDistinctConstraint()
	}

	before := len(ix.dirtySlots)
	for _, g := range ix.groups {
		for node := range delta.Nodes {
			ix.dirtySlots.Add(g.slotOn(node))
		}
		if markVacant {
			for id := range g.slotsIn(slotEmpty, slotNoRoomOnNode) {
				ix.dirtySlots.Add(id)
			}
		}
	}
	return len(ix.dirtySlots) > before
}

// markBlockedSlotsOn marks the per-node slots on a node that may have been waiting for room there.
func (ix *jobIndex) markBlockedSlotsOn(node string) {
	for g := range ix.blockedPerNode {
		ix.dirtySlots.Add(g.slotOn(node))
	}
}

// unblock has the next pass search again for the room that the last did not find.
func (ix *jobIndex) unblock() {
	for _, g := range ix.blocked {
		g.unblock()
	}
}

// alarmFunc is told when a slot's diff will change with no write to the store.
type alarmFunc func(store.SlotID, time.Time)

// refresh diffs the dirty slots, and at most maxUnindexed of the unindexed
// ones. It reports whether the index is then complete. A pass needs one that is.
func (ix *jobIndex) refresh(now time.Time, maxUnindexed int, setAlarm alarmFunc) bool {
	ix.now = now
	ix.storedRoom = placement.NewLedger(ix.state)

	ix.reloadChangedRuns()
	ix.indexDirtySlots(setAlarm)
	complete := ix.indexNewSlots(maxUnindexed, setAlarm)
	if complete {
		ix.indexFreshSlots(setAlarm)
	}
	return complete
}

// refreshAll is refresh with no bound and no alarms.
func (ix *jobIndex) refreshAll(now time.Time) {
	ix.refresh(now, math.MaxInt, func(store.SlotID, time.Time) {})
}

func (ix *jobIndex) indexDirtySlots(setAlarm alarmFunc) {
	for id := range ix.inheritableHomes.all {
		ix.dirtySlots.Add(id)
	}
	if len(ix.dirtySlots) == 0 {
		return
	}

	for id := range ix.dirtySlots {
		ix.indexSlot(id, setAlarm)
	}
	ix.dirtySlots = store.Set[store.SlotID]{} // A cleared map would keep its memory.
}

// indexNewSlots diffs at most limit unindexed slots, and reports whether that leaves none.
// Diffing them may let more runs be opened, which may add further slots.
func (ix *jobIndex) indexNewSlots(limit int, setAlarm alarmFunc) bool {
	for {
		ix.openNextRuns()
		if len(ix.unindexed) == 0 {
			return true
		}

		for len(ix.unindexed) > 0 {
			if limit == 0 {
				return false
			}
			limit--
			ix.indexSlot(ix.unindexed[0], setAlarm)
			ix.unindexed = ix.unindexed[1:]
		}
		ix.unindexed = nil // This lets go of the array.
	}
}

// indexFreshSlots updates the state of the fresh slots: those of a run once, when it is opened, and
// those of a service each time.
func (ix *jobIndex) indexFreshSlots(setAlarm alarmFunc) {
	if !ix.job.Spec().Batch() {
		for _, g := range ix.groups {
			ix.diffFreshSlots(g, setAlarm)
		}
		return
	}

	for _, g := range ix.newlyOpened {
		if ix.runs[g.run.Id] == g.run { // Otherwise the run has been dropped or reloaded since.
			ix.diffFreshSlots(g, setAlarm)
			ix.updateUnplaced(g.run)
		}
	}
	ix.newlyOpened = nil
}

// diffFreshSlots diffs the first of a group's fresh slots, which stands for them all.
func (ix *jobIndex) diffFreshSlots(g *groupIndex, setAlarm alarmFunc) {
	for id := range g.freshSlots {
		diff := ix.diffSlot(id)
		if !diff.expires.IsZero() {
			setAlarm(id, diff.expires)
		}
		g.freshSummary = diff.slotSummary
		return
	}
}

// indexSlot diffs a slot, and files it under what it needs.
func (ix *jobIndex) indexSlot(id store.SlotID, setAlarm alarmFunc) {
	if ix.frozen.Has(id) {
		return
	}
	if run := ix.runs[id.Run]; run != nil && ix.job.Slots[id] != nil {
		ix.removeFromLookahead(run) // It has had an alloc.
		if run.groups == nil {
			ix.openRun(run)
		}
	}

	diff := ix.diffSlot(id)
	ix.pendingUpdates.setMember(id, diff.hasUpdates())
	ix.failingDeployment.setMember(id, diff.failure != "")
	ix.retained.setMember(id, diff.retained)
	if !diff.expires.IsZero() {
		setAlarm(id, diff.expires)
	}
	if id.Run != "" {
		ix.dirtyRuns.Add(id.Run)
	}

	g := ix.groupOf(id)
	if g == nil {
		ix.inheritableHomes.setMember(id, ix.hasInheritableHome(id))
		ix.unindexed = append(ix.unindexed, ix.renamedSlots(id)...)
		return
	}

	g.update(id, &diff)
	if g.count(slotNoRoomOnNode) > 0 {
		ix.blockedPerNode.Add(g)
	} else {
		delete(ix.blockedPerNode, g)
	}
	if g.run != nil {
		ix.updateUnplaced(g.run)
	}
}
