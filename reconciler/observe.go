package reconciler

import (
	"maps"
	"time"

	"muster/reconciler/internal/placement"
	"muster/store"
)

// observer turns one delta into work for the planner. It marks the slots that
// must be diffed again, and collects the jobs that need a pass.
type observer struct {
	*Planner
	state     *store.State
	delta     *store.Delta
	dirtyJobs store.Set[store.JobKey]
}

// observe queues the jobs that a delta, or the passing of time, bears on.
func (p *Planner) observe(state *store.State, delta *store.Delta, now time.Time) {
	o := observer{Planner: p, state: state, delta: delta, dirtyJobs: store.Set[store.JobKey]{}}
	o.markChangedSlots()
	o.markDueAlarms(now)
	o.markAllocsOnChangedNodes()
	o.recheckChangedJobs()

	clockSetBack := now.Before(p.lastPlanTime.Add(-clockSlack))
	p.lastPlanTime = now
	if clockSetBack {
		o.invalidateIndexes() // Their diffs were made for the wrong time.
	}
	if delta.Settings || clockSetBack {
		o.markAllJobs()
	}
	if delta.Settings || len(delta.Nodes) > 0 {
		o.retryAllWaiting()
	}
	if len(delta.Freed) > 0 {
		o.offerFreedRoom()
	}
	if len(delta.QuotaFreed) > 0 {
		o.offerFreedQuota()
	}

	for key := range o.dirtyJobs {
		if job := state.Job(key); job != nil {
			p.queue.push(queueItemOf(job))
		} else {
			p.queue.push(queueItem{job: key})
		}
	}
}

// mark has a job get a pass, and a slot of it diffed first unless slot is zero.
func (o *observer) mark(job store.JobKey, slot store.SlotID) {
	o.dirtyJobs.Add(job)
	if ix := o.indexes[job]; ix != nil && slot != (store.SlotID{}) {
		ix.dirtySlots.Add(slot)
	}
}

func (o *observer) markChangedSlots() {
	for job, slots := range o.delta.Jobs {
		o.dirtyJobs.Add(job)
		for slot := range slots {
			o.mark(job, slot)
			if isRunRecord(slot) { // The run may have ended, which may launch other jobs.
				maps.Copy(o.dirtyJobs, o.dependents[job])
			}
		}
	}
}

func (o *observer) markDueAlarms(now time.Time) {
	for {
		due, ok := o.alarms.popDue(now)
		if !ok {
			return
		}
		o.mark(due.job, due.slot)
	}
}

func (o *observer) markAllocsOnChangedNodes() {
	for node := range o.delta.Nodes {
		o.markAllocsOn(node)
		for _, pull := range o.state.PullsOn(node) {
			o.dirtyJobs.Add(pull.Job)
		}
	}
	// System jobs leave a drained node once all other allocs have.
	for node := range o.delta.AllocNodes {
		if n := o.state.Node(node); n != nil && n.Drained() {
			o.markAllocsOn(node)
		}
	}
}

func (o *observer) markAllocsOn(node string) {
	for _, a := range o.state.AssignedTo(node) {
		o.mark(a.Job.Key, a.Slot())
	}
}

// recheckChangedJobs handles the changes to a job that bear on other slots than those that changed.
func (o *observer) recheckChangedJobs() {
	for job := range o.delta.Jobs {
		ix := o.indexes[job]
		if ix == nil {
			continue
		}
		// Under a distinct constraint, an alloc that leaves one node may let the job onto another.
		if len(o.delta.Freed) > 0 && ix.hasDistinctConstraint() {
			ix.unblock()
		}
		if o.perNodeJobs.Has(job) {
			ix.markPerNodeSlots(o.delta)
		}
	}
}

func (o *observer) invalidateIndexes() {
	for _, ix := range o.indexes {
		ix.invalid = true
	}
}

func (o *observer) markAllJobs() {
	for job := range o.state.Jobs() {
		o.dirtyJobs.Add(job.Key)
	}
}

// retryAllWaiting handles a change to nodes or to the settings, which may make anything fit.
func (o *observer) retryAllWaiting() {
	for job := range o.perNodeJobs {
		marked := o.indexes[job].markPerNodeSlots(o.delta)
		if marked {
			o.dirtyJobs.Add(job)
		}
	}
	for _, head := range o.waitLists.heads() {
		o.retry(head)
	}

	// A threshold is valid only for the node's record and the settings that it was made with.
	for node := range o.delta.Nodes {
		delete(o.waiters, node)
	}
	if o.delta.Settings {
		clear(o.waiters)
	}
}

// offerFreedRoom wakes the jobs that may fit on the nodes where room has been given up.
func (o *observer) offerFreedRoom() {
	// A job whose index is still being built is on no wait list yet, but may have
	// found slots with no room.
	for job := range o.perNodeJobs {
		if ix := o.indexes[job]; len(ix.unindexed) > 0 {
			for node := range o.delta.Freed {
				ix.markBlockedSlotsOn(node)
			}
		}
	}

	if o.waitLists.isEmpty() {
		return
	}
	ledger := placement.NewLedger(o.state)
	for name := range o.delta.Freed {
		if n := o.state.Node(name); n != nil {
			o.wakeWaiters(ledger, n)
		}
	}
}

// offerFreedQuota wakes the jobs that wait in the namespaces where an alloc has given up quota. They may now fit on any node.
func (o *observer) offerFreedQuota() {
	for job := range o.perNodeJobs {
		if o.delta.QuotaFreed.Has(job.Namespace) && o.indexes[job].markPerNodeSlots(o.delta) {
			o.dirtyJobs.Add(job)
		}
	}
	for _, head := range o.waitLists.heads() {
		if o.delta.QuotaFreed.Has(head.job.Namespace) {
			o.retry(head)
		}
	}
}
