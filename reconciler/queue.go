package reconciler

import (
	"cmp"
	"time"

	"muster/store"
)

// queueItem is a job's place in the order in which jobs are planned, and so in
// which they get room: by priority, and then by how long they have wanted it.
type queueItem struct {
	// round overrides that order, and is zero for most jobs. It is positive for a job
	// that has been sent to the back of the queue, and negative for one sent to the front.
	round    int64
	priority uint32
	since    time.Time
	job      store.JobKey
}

// queueItemOf returns a job's place. Its age is that of its oldest live run, or else that of
// its current version.
func queueItemOf(job *store.Job) queueItem {
	item := queueItem{priority: job.Spec().Priority, since: job.Current().Time.AsTime(), job: job.Key}
	if runs := job.LiveRuns(); len(runs) > 0 {
		item.since = runs[0].Due.AsTime()
	}
	return item
}

// Compare puts the job that is to be planned first before the other.
func (a queueItem) Compare(b queueItem) int {
	return cmp.Or(
		cmp.Compare(a.round, b.round),
		cmp.Compare(b.priority, a.priority),
		a.since.Compare(b.since),
		compareJobKeys(a.job, b.job),
	)
}

func compareJobKeys(a, b store.JobKey) int {
	return cmp.Or(cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.Name, b.Name))
}

// workQueue holds the jobs that need a pass, each at most once. A job that is
// pushed while it is in the queue keeps the place that it has.
type workQueue struct {
	items     orderedSet[queueItem]
	queued    store.Set[store.JobKey]
	lastRound int64
}

func newWorkQueue() workQueue { return workQueue{queued: store.Set[store.JobKey]{}} }

func (q *workQueue) len() int { return q.items.len() }

// push adds a job at the place that its item gives it.
func (q *workQueue) push(item queueItem) {
	if !q.queued.Has(item.job) {
		q.queued.Add(item.job)
		q.items.add(item)
	}
}

// pushBack adds a job behind all others, whatever its priority. Jobs that are
// pushed this way again and again go round-robin, so that a huge one holds up none.
func (q *workQueue) pushBack(item queueItem) {
	q.lastRound++
	item.round = q.lastRound
	q.push(item)
}

// pushFront adds a job ahead of those that were pushed in any other way.
func (q *workQueue) pushFront(item queueItem) {
	item.round = -1
	q.push(item)
}

func (q *workQueue) pop() (queueItem, bool) {
	item, ok := q.items.first()
	if ok {
		q.items.remove(item)
		delete(q.queued, item.job)
	}
	return item, ok
}
