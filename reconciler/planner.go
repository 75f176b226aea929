package reconciler

import (
	"maps"
	"math/rand/v2"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"

	"muster/pb"
	"muster/reconciler/internal/placement"
	"muster/store"
)

// A plan is one transaction. One job may fill only part of it, so that a huge
// job does not hold up a small one. A large record counts as several keys, which
// keeps a plan at about half of the bytes that etcd takes.
const (
	keysPerPlan = 2000
	keysPerJob  = 1000
	// slotsPerKey is about how many slots can be diffed in the time that it takes to write one key.
	slotsPerKey = 20
)

// Plan is what must change, as data.
type Plan struct {
	// Changes commit together or not at all.
	Changes []*store.Change
	// Notes are to be given to the store after the commit.
	Notes []store.Note

	// planned holds the jobs that had a pass, and writers those of them whose pass made a change.
	planned []queueItem
	writers []queueItem
}

// Planner makes plans. It remembers only an index of the state and how its last
// commits went, so a new Planner decides as an old one would. It is not safe
// for concurrent use.
type Planner struct {
	queue     workQueue
	alarms    alarms
	waitLists waitLists
	// waiters holds, by node, why the wait lists do not fit there.
	waiters map[string]*nodeWaiters

	indexes map[store.JobKey]*jobIndex
	// perNodeJobs holds the jobs that want a slot on each node now, and so must hear of
	// every change to one.
	perNodeJobs store.Set[store.JobKey]
	// dependents holds, for each job, the jobs whose after blocks name it.
	dependents map[store.JobKey]store.Set[store.JobKey]
	// lastPlanTime shows when the clock has been set back.
	lastPlanTime time.Time

	// isolated holds the jobs whose changes could not be committed.
	isolated map[store.JobKey]isolation
	// retryingConflict says that the last plan was stale, and is being made again
	// with the same limits.
	retryingConflict bool
	// maxWriters is how many jobs the next plan may change.
	maxWriters int

	// planLimit and jobLimit are keysPerPlan and keysPerJob, unless a test lowers them.
	planLimit int
	jobLimit  int
	// requestsTested counts the requests that wakeWaiters has tested against a node. Tests
	// of its cost read it.
	requestsTested int
}

// NewPlanner returns a planner that knows nothing yet. The first delta that it
// gets must name everything.
func NewPlanner() *Planner {
	return &Planner{
		queue:       newWorkQueue(),
		alarms:      newAlarms(),
		waitLists:   newWaitLists(),
		waiters:     map[string]*nodeWaiters{},
		indexes:     map[store.JobKey]*jobIndex{},
		perNodeJobs: store.Set[store.JobKey]{},
		dependents:  map[store.JobKey]store.Set[store.JobKey]{},
		isolated:    map[store.JobKey]isolation{},
		maxWriters:  keysPerPlan,
		planLimit:   keysPerPlan,
		jobLimit:    keysPerJob,
	}
}

// Plan returns the next plan. delta is what has changed since the last call.
// The caller must tell Done how the plan's commit went.
func (p *Planner) Plan(state *store.State, delta *store.Delta, now time.Time, rng *rand.Rand) Plan {
	p.observe(state, delta, now)

	b := planBuilder{Planner: p, state: state, now: now, draft: newDraft(state, rng), keysLeft: p.planLimit}
	for !b.full() {
		item, ok := p.queue.pop()
		if !ok {
			break
		}
		b.addJob(item)
		b.keysLeft-- // A job that writes nothing still takes time.
	}
	return b.finish()
}

// Next returns when to plan again if nothing changes, or false for never. The
// zero time means at once.
func (p *Planner) Next() (time.Time, bool) {
	if p.queue.len() > 0 {
		return time.Time{}, true
	}
	return p.alarms.next()
}

// planBuilder is the state of one call to Plan.
type planBuilder struct {
	*Planner
	state *store.State
	now   time.Time
	draft *draft
	plan  Plan

	keysLeft int
	// closed says that the plan is to take no further job, however many keys are left.
	closed bool

	// These jobs go back into the queue once the plan is made: at the front, at their own
	// places, and at the back.
	requeueFront []queueItem
	requeue      []queueItem
	requeueBack  []queueItem
}

func (b *planBuilder) full() bool {
	return b.closed || b.keysLeft <= 0 || len(b.plan.writers) >= b.maxWriters
}

// addJob gives a job its pass, or puts that off until a later plan.
func (b *planBuilder) addJob(item queueItem) {
	job := b.state.Job(item.job)
	if job == nil {
		b.forgetJob(item)
		for id := range b.state.PullsOf(item.job) {
			b.plan.Notes = append(b.plan.Notes, store.NotePullEnded(item.job, id))
		}
		return
	}
	if b.draft.changes[item.job] != nil {
		// The job has had a pass in this plan, or another job's pass has evicted one of its allocs.
		b.requeue = append(b.requeue, item)
		return
	}

	iso, isolated := b.isolated[item.job]
	if stillToCome(iso.pausedUntil, b.now, maxPause) {
		b.alarms.setForJob(item.job, iso.pausedUntil)
		return
	}
	if isolated && len(b.plan.writers) > 0 {
		b.requeueFront = append(b.requeueFront, item)
		return
	}

	keyLimit := max(1, min(b.keysLeft, b.jobLimit)>>iso.refusals)
	ix, complete := b.refreshIndex(job, keyLimit)
	if !complete {
		b.keysLeft -= keyLimit
		b.requeueBack = append(b.requeueBack, item)
		return
	}

	change := b.runPass(item, ix, keyLimit)
	if change.KeyCount() > 0 {
		b.plan.writers = append(b.plan.writers, item)
		// A new version holds a whole spec, which can be large.
		b.closed = isolated || change.Version != nil
	}
}

// refreshIndex brings a job's index up to date, in about the time that it would
// take to write keyLimit keys. It reports whether that was enough.
func (b *planBuilder) refreshIndex(job *store.Job, keyLimit int) (ix *jobIndex, complete bool) {
	ix = b.indexOf(b.state, job)
	setAlarm := func(slot store.SlotID, at time.Time) { b.alarms.addForSlot(job.Key, slot, at) }
	complete = ix.refresh(b.now, keyLimit*slotsPerKey, setAlarm)
	if !complete && job.Spec().PerNode() {
		b.perNodeJobs.Add(job.Key) // The slots that are indexed already must follow their nodes meanwhile.
	}
	return ix, complete
}

// runPass runs a job's pass and returns its change. It queues the job again if the pass
// has left work to do.
func (b *planBuilder) runPass(item queueItem, ix *jobIndex, keyLimit int) *store.Change {
	protectsVictims := b.draft.ledger.ProtectsVictims()
	pass := newPass(ix, b.draft, keyLimit)
	pass.run()
	b.recordPass(pass)

	b.keysLeft -= pass.keys()
	if pass.full() {
		b.requeueBack = append(b.requeueBack, item)
	}

	// What earlier passes of this plan have placed or changed can be evicted only by a later plan.
	mayEvictLater := len(ix.blocked) > 0 && ix.anyRequest(protectsVictims)
	if mayEvictLater {
		ix.unblock()
	}
	if mayEvictLater || pass.lostRoom {
		b.requeue = append(b.requeue, item)
	}
	return pass.change
}

// recordPass remembers what a job waits for after its pass: a time, room, or a change to a node.
func (b *planBuilder) recordPass(pass *pass) {
	job := pass.job
	item := queueItemOf(job)
	if run, ok := pass.unplacedRuns.first(); ok {
		item.since = run.Due.AsTime()
	}
	b.plan.planned = append(b.plan.planned, item)

	b.plan.Notes = append(b.plan.Notes, pass.notes...)
	sameWaiting := func(x, y *pb.Waiting) bool { return proto.Equal(x, y) }
	if !slices.EqualFunc(job.Waiting, pass.waiting, sameWaiting) {
		b.plan.Notes = append(b.plan.Notes, store.NoteWaiting(job.Key, pass.waiting))
	}

	b.alarms.setForJob(job.Key, pass.wakeTime)
	b.setWaitList(item, pass.waitShape())
	if job.Spec().PerNode() && len(pass.groups) > 0 {
		b.perNodeJobs.Add(job.Key)
	} else {
		delete(b.perNodeJobs, job.Key)
	}
}

// finish queues the jobs that were put off, and returns the plan.
func (b *planBuilder) finish() Plan {
	for _, item := range b.requeueFront {
		b.queue.pushFront(item)
	}
	for _, item := range b.requeue {
		b.queue.push(item)
	}
	for _, item := range b.requeueBack {
		b.queue.pushBack(item)
	}

	for _, key := range slices.SortedFunc(maps.Keys(b.draft.changes), compareJobKeys) {
		if c := b.draft.changes[key]; c.KeyCount() > 0 {
			b.plan.Changes = append(b.plan.Changes, c)
		}
	}
	return b.plan
}

// draft is what the passes of one plan share.
type draft struct {
	ledger  *placement.Ledger
	rng     *rand.Rand
	changes map[store.JobKey]*store.Change
}

func newDraft(state *store.State, rng *rand.Rand) *draft {
	return &draft{ledger: placement.NewLedger(state), rng: rng, changes: map[store.JobKey]*store.Change{}}
}

// setWaitList puts a job on the wait list for a shape, or with "" on none. A
// job that becomes the head of a list by that gets to look for room.
func (p *Planner) setWaitList(item queueItem, shape string) {
	newHead, ok := p.waitLists.move(item, shape)
	if ok {
		p.retry(newHead)
	}
}

// retry queues a job, and has it search again for the room that it did not find.
func (p *Planner) retry(item queueItem) {
	p.indexes[item.job].unblock()
	p.queue.push(item)
}

// indexOf returns a job's index. It starts a new one if there is none that is still valid.
func (p *Planner) indexOf(state *store.State, job *store.Job) *jobIndex {
	if ix := p.indexes[job.Key]; ix != nil && ix.validFor(job) {
		return ix
	}

	p.dropIndex(job.Key)
	ix := newJobIndex(state, job)
	p.indexes[job.Key] = ix
	for _, upstream := range ix.upstreamJobs {
		if p.dependents[upstream] == nil {
			p.dependents[upstream] = store.Set[store.JobKey]{}
		}
		p.dependents[upstream].Add(job.Key)
	}
	return ix
}

func (p *Planner) dropIndex(job store.JobKey) {
	if ix := p.indexes[job]; ix != nil {
		for _, upstream := range ix.upstreamJobs {
			delete(p.dependents[upstream], job)
			if len(p.dependents[upstream]) == 0 {
				delete(p.dependents, upstream)
			}
		}
	}
	delete(p.indexes, job)
	delete(p.perNodeJobs, job)
}

// forgetJob drops what is remembered of a job that has been purged.
func (p *Planner) forgetJob(item queueItem) {
	p.dropIndex(item.job)
	p.setWaitList(item, "")
	p.alarms.setForJob(item.job, time.Time{})
	delete(p.isolated, item.job)
}
