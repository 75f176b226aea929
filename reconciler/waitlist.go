package reconciler

import (
	"cmp"
	"iter"

	"muster/store"
)

// waitLists holds the jobs that wait for room.
//
// Jobs that want the same shape of room are on one list. When room comes free
// only the head of each list gets a pass, and the next job only if the head has
// left. So a long backlog costs nothing while it waits.
type waitLists struct {
	byShape map[string]*waitList
	byJob   map[store.JobKey]waitListEntry
	// byGeneration holds a reference to each list, which finds those that have
	// changed since some time.
	byGeneration   orderedSet[waitListRef]
	lastGeneration uint64
}

type waitList struct {
	jobs orderedSet[queueItem]
	// generation is renewed whenever the head has had a pass, and so may wait for something else.
	generation uint64
}

// waitListEntry says which list a job is on, and where.
type waitListEntry struct {
	shape string
	item  queueItem
}

// waitListRef names a list in one of its generations.
type waitListRef struct {
	generation uint64
	shape      string
}

// Compare puts the older generation first. No two lists share one.
func (a waitListRef) Compare(b waitListRef) int { return cmp.Compare(a.generation, b.generation) }

func newWaitLists() waitLists {
	return waitLists{byShape: map[string]*waitList{}, byJob: map[store.JobKey]waitListEntry{}}
}

func (w *waitLists) isEmpty() bool { return len(w.byShape) == 0 }

// heads returns the first job of each list.
func (w *waitLists) heads() []queueItem {
	var heads []queueItem
	for _, list := range w.byShape {
		head, _ := list.jobs.first()
		heads = append(heads, head)
	}
	return heads
}

// head returns the first job of a list, or false if the list is gone or has a newer generation.
func (w *waitLists) head(ref waitListRef) (queueItem, bool) {
	list := w.byShape[ref.shape]
	if list == nil || list.generation != ref.generation {
		return queueItem{}, false
	}
	return list.jobs.first()
}

// newerThan yields the lists whose generation is later than the given one.
func (w *waitLists) newerThan(generation uint64) iter.Seq[waitListRef] {
	return w.byGeneration.from(waitListRef{generation: generation + 1})
}

// move takes a job off its list, if it is on one, and puts it on the list for a shape,
// unless that is empty. If that makes another job the head of the old list, it returns that job.
func (w *waitLists) move(item queueItem, shape string) (newHead queueItem, ok bool) {
	entry, wasWaiting := w.byJob[item.job]
	if !wasWaiting {
		w.add(item, shape)
		return queueItem{}, false
	}

	list := w.byShape[entry.shape]
	oldHead, _ := list.jobs.first()
	list.jobs.remove(entry.item)
	delete(w.byJob, item.job)
	w.add(item, shape) // This may put it back on the same list.

	newHead, ok = list.jobs.first()
	if !ok {
		w.byGeneration.remove(waitListRef{generation: list.generation})
		delete(w.byShape, entry.shape)
		return queueItem{}, false
	}
	return newHead, oldHead.job == item.job && newHead.job != item.job
}

// add puts a job on the list for a shape, unless the shape is empty.
func (w *waitLists) add(item queueItem, shape string) {
	if shape == "" {
		return
	}

	list := w.byShape[shape]
	if list == nil {
		list = &waitList{}
		w.byShape[shape] = list
	}
	list.jobs.add(item)
	w.byJob[item.job] = waitListEntry{shape: shape, item: item}

	if head, _ := list.jobs.first(); head.job == item.job {
		w.byGeneration.remove(waitListRef{generation: list.generation})
		w.lastGeneration++
		list.generation = w.lastGeneration
		w.byGeneration.add(waitListRef{generation: list.generation, shape: shape})
	}
}
