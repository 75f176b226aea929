package nodeagent

import (
	"os"
	"slices"
	"time"

	"muster/internal/base/loop"
	"muster/internal/base/recordfile"
	"muster/pb"
)

// keepEnded bounds the ended allocs whose files a node keeps, for `muster logs`.
// They also go when the cluster collects their records.
const keepEnded = 1000

// clearLitter removes what is no longer needed, apart from the session so that
// a large directory holds nothing up.
func (a *agent) clearLitter() {
	for {
		select {
		case <-a.litter:
		case <-a.life.Done():
			return
		}
		began, expired := time.Now(), a.expired()
		for id, status := range expired {
			if time.Since(began) < time.Second { // it must keep up, however long the rush
				a.rush.Yield()
			}
			if err := os.RemoveAll(a.allocDir(id)); err != nil {
				a.Log.Warn("cannot remove an alloc's files", "alloc", id, "error", err)
			}
			a.forgetTasks(id, status)
		}
		if err := a.drop(expired); err != nil {
			a.Log.Warn("cannot drop the records of ended allocs", "error", err)
		}
		// Looking costs as much as there are allocs, and none of this is urgent.
		loop.Sleep(a.life, 200*time.Millisecond)
	}
}

// expired returns the allocs whose files are to go. Only one
// that has left the set can, or the next set would start it again.
func (a *agent) expired() map[string]*pb.Status {
	a.mu.Lock()
	defer a.mu.Unlock()
	kept := a.endedAllocs()
	slices.SortFunc(kept, func(x, y string) int {
		return a.allocs[y].held.Assignment.Placed.Time.AsTime().Compare(a.allocs[x].held.Assignment.Placed.Time.AsTime())
	})
	expired := map[string]*pb.Status{}
	for i, id := range kept {
		if al := a.allocs[id]; i >= keepEnded || al.held.Forgotten {
			expired[id] = al.status
		}
	}
	return expired
}

// drop forgets allocs whose files are gone, apart from any that a restore has brought back into the set meanwhile.
func (a *agent) drop(expired map[string]*pb.Status) error {
	a.recording.Lock()
	defer a.recording.Unlock()
	var writes []recordfile.Write
	a.mu.Lock()
	for id := range expired {
		if a.allocs[id].litter() {
			delete(a.allocs, id)
			writes = append(writes, recordfile.Delete(heldPrefix+id), recordfile.Delete(progressPrefix+id))
		}
	}
	a.mu.Unlock()
	return a.records.Write(writes...)
}

// litter reports whether an alloc has ended and left the set.
func (al *alloc) litter() bool { return al.runner == nil && (al.held.Released || al.held.Orphan) }

// endedAllocs returns those that have ended and left the set. The caller holds a.mu.
func (a *agent) endedAllocs() []string {
	var ids []string
	for id, al := range a.allocs {
		if al.litter() {
			ids = append(ids, id)
		}
	}
	return ids
}

// forgetTasks has the drivers drop their records of an alloc whose end is on disk here.
func (a *agent) forgetTasks(id string, status *pb.Status) {
	for _, task := range status.GetTasks() {
		ref := &pb.TaskRef{Alloc: id, Task: task.Name}
		if err := a.drivers.holding(ref).Forget(a.life, ref); err != nil && a.life.Err() == nil {
			a.Log.Warn("cannot drop the driver's record of a task", "alloc", id, "task", task.Name, "error", err)
		}
	}
}
