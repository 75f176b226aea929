package reconciler

import (
	"slices"
	"time"

	"muster/pb"
	"muster/reconciler/internal/placement"
	"muster/store"
)

// pass turns one job's index into one change. If the change fills up, the rest
// is left for the job's next pass.
//
// The index shows the state before the change. So where a rule must also count
// what the pass itself has done, the pass keeps that count.
type pass struct {
	*jobIndex
	*draft
	// keyLimit is about how many keys the pass may write.
	keyLimit int
	// preview lifts the limits of the update block, to show a whole rollout at once.
	preview bool
	// passedOver holds the outdated slots that a preview has found no room to replace. Each counts
	// as a key, or a rollout that fits nowhere would be tried whole in one view.
	passedOver []store.SlotID

	change *store.Change
	// deployment is the record as this pass will leave it. It is nil if the job has
	// none, and gets none.
	deployment *pb.Deployment
	pickers    map[*placement.Request]*placement.Picker

	// quotaUsed counts, by group, the slots that this pass gives to a guarded version.
	quotaUsed map[*groupIndex]int
	// takenDown counts, by group, the slots that it makes unavailable.
	takenDown map[*groupIndex]int
	// disrupted holds the slots whose allocs it replaces, moves or restarts under
	// the disruption budget.
	disrupted store.Set[store.SlotID]
	// evicted holds the allocs of other jobs that it preempts.
	evicted []*store.Alloc
	// endedRuns holds the ids of the runs that it ends.
	endedRuns store.Set[string]
	// filledGroups holds the groups whose empty slots it has tried to fill.
	filledGroups []*groupIndex

	// pullWaits holds, by group, the slots that it leaves waiting for pulls.
	pullWaits map[*groupIndex]pullWaits
	// pullsInUse holds the ids of the pulls that a slot waits for, or has just been replaced on the strength of.
	pullsInUse store.Set[string]
	// rehearsal places those slots as if they did not wait. It is nil until one is to move to another node.
	rehearsal *pass
	// notes ask for pulls, and end them.
	notes []store.Note

	// waiting says why the job's slots wait after this pass.
	waiting []*pb.Waiting
	// wakeTime is when the job needs its next pass even if nothing changes. It is zero for never.
	wakeTime time.Time
	// lostRoom says that the plan has taken room which the index counted on, so
	// another pass is needed.
	lostRoom bool
}

func newPass(ix *jobIndex, d *draft, keyLimit int) *pass {
	p := &pass{
		jobIndex:  ix,
		draft:     d,
		keyLimit:  keyLimit,
		pickers:   map[*placement.Request]*placement.Picker{},
		quotaUsed: map[*groupIndex]int{},
		takenDown: map[*groupIndex]int{},
		disrupted: store.Set[store.SlotID]{},
		endedRuns: store.Set[string]{},

		pullWaits:  map[*groupIndex]pullWaits{},
		pullsInUse: store.Set[string]{},
	}
	p.change = p.changeOf(ix.job.Key)
	return p
}

func (p *pass) run() {
	p.change.PruneVersions(p.state.KeepVersions(), p.keyLimit, p.neededVersions())
	if p.job.Spec().Batch() {
		p.reconcileBatch()
	} else {
		p.reconcileService()
	}
	p.endPulls()
	p.updateBlockedGroups()
	p.noteWaiting()
	p.logEvents()
}

// reconcileService is the pass of a service or a system job.
func (p *pass) reconcileService() {
	complete := p.writePendingUpdates()
	p.loadDeployment()
	if complete {
		indexOutdated := p.advanceDeployment()
		if !indexOutdated {
			p.reconcileGroups()
		}
	}
	p.saveDeployment()
}

// reconcileGroups takes the steps that need room, or that the update and migrate blocks limit.
func (p *pass) reconcileGroups() {
	held := p.stopOncePulled()
	for _, group := range p.job.Spec().Groups {
		g := p.serviceGroup(group.Name)
		if slices.Contains(held, g) {
			continue
		}
		g.resumeAfterPull()
		p.fillEmptySlots(g)
		p.startFallbacks(g)
		p.migrate(g)
		p.advanceRollout(g)
		p.grantRestarts(g)
	}
	p.stopRetained()
}

// reconcileBatch is the pass of a batch or a sysbatch job.
func (p *pass) reconcileBatch() {
	p.endRuns()
	complete := p.writePendingUpdates()
	if !complete {
		return
	}
	if p.scheduleIsAhead() {
		p.setScheduleBack()
		return // The commit brings the next pass, which starts from the corrected schedule.
	}

	p.reportOverdue()
	p.launchScheduled()
	p.launchAfter()
	p.indexLaunchedRuns()
	p.fillRuns()
	p.pruneRuns()
}

// changeOf returns the plan's change to a job, and begins one if there is none.
func (p *pass) changeOf(job store.JobKey) *store.Change {
	if p.changes[job] == nil {
		p.changes[job] = p.state.Change(job, p.now, "")
	}
	return p.changes[job]
}

// keys returns about how many keys the pass has written. Evictions are in the changes of other
// jobs, so they are counted apart.
func (p *pass) keys() int {
	const keysPerEviction = 2
	return p.change.Weight() + keysPerEviction*len(p.evicted) + len(p.passedOver)
}

func (p *pass) full() bool { return p.keys() >= p.keyLimit }

// wakeAt has the job get another pass no later than a time.
func (p *pass) wakeAt(at time.Time) { p.wakeTime = earliest(p.wakeTime, at) }

// neededVersions returns the versions that must not be pruned because a slot may yet be given them,
// even if none has them now.
func (p *pass) neededVersions() []uint32 {
	if p.job.Spec().Batch() {
		return nil
	}

	var versions []uint32
	if d := p.job.Deployment; d != nil {
		versions = append(versions, d.Version) // The next deployment may fall back on it.
	}
	for _, g := range p.groups {
		if g.fallbackVersion != nil {
			versions = append(versions, *g.fallbackVersion)
		}
	}
	return versions
}

// writePendingUpdates adds the slots' pending updates to the change, and reports
// whether they all fitted in.
func (p *pass) writePendingUpdates() bool {
	for id := range p.pendingUpdates.all {
		if p.full() {
			return false
		}
		diff := p.diffSlot(id)
		p.writeUpdates(id, &diff.slotUpdates)
	}
	return true
}

func (p *pass) writeUpdates(id store.SlotID, u *slotUpdates) {
	for _, stop := range u.stops {
		p.stop(stop)
	}
	for _, a := range u.moves {
		p.moveInPlace(a, p.groupOf(id).request.Version)
	}

	c := p.change
	c.GrantRestart = append(c.GrantRestart, u.grants...)
	c.WriteHomes(u.homes)
	c.Unknown = append(c.Unknown, u.unknown...)
	c.Reconnect = append(c.Reconnect, u.returns...)
	c.Collect = append(c.Collect, u.collect...)

	// The last record of a run that ends in this pass already has the slot's result.
	if u.record != nil && !p.endedRuns.Has(id.Run) {
		c.Slots = append(c.Slots, *u.record)
	}
}

// stop stops an alloc, and lets the rest of the plan have its room.
func (p *pass) stop(stop store.Stop) {
	if a := p.state.Alloc(stop.Alloc.ID); a.Wanted() {
		p.ledger.Release(a)
	}
	p.change.Stop = append(p.change.Stop, stop)
}

// moveInPlace takes an alloc to another version without restarting it.
func (p *pass) moveInPlace(a *store.Alloc, to *pb.Version) {
	p.ledger.Protect(a)
	p.change.Move = append(p.change.Move, store.Move{Alloc: store.AllocRefOf(a), Version: to})
}

// updateBlockedGroups brings the index's list of the groups that wait for room up to date.
func (p *pass) updateBlockedGroups() {
	for _, g := range p.filledGroups {
		if g.isBlocked() && !slices.Contains(p.blocked, g) {
			p.blocked = append(p.blocked, g)
		}
	}
	p.blocked = slices.DeleteFunc(p.blocked, func(g *groupIndex) bool { return !g.isBlocked() })
}
