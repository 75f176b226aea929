package allocrunner

import (
	"google.golang.org/protobuf/proto"

	"muster/pb"
)

// backgroundSave is a save that the loop does not wait for.
type backgroundSave struct {
	progress *pb.AllocProgress
	stored   chan bool // receives whether it has worked
}

// save puts the alloc's progress on disk. If the disk fails the alloc goes on, and a later pass tries again.
//
// It waits for the disk unless all that has changed is what the checks have found. The next
// agent would find that out for itself, and the loop must be free to take the checks' next results.
func (r *reporter) save(status *pb.Status) {
	progress := &pb.AllocProgress{Status: status, Tasks: map[string]*pb.TaskProgress{}}
	for _, t := range r.group.tasks {
		progress.Tasks[t.name] = proto.CloneOf(t.progress)
	}
	if r.saving == nil && proto.Equal(progress, r.saved) {
		return
	}

	mustWait := r.saved == nil || !proto.Equal(withoutFindings(progress), withoutFindings(r.saved))
	if earlier := r.saving; earlier != nil {
		if !mustWait && len(earlier.stored) == 0 {
			return // Its helper wakes the loop when it is done.
		}
		r.saving = nil
		if <-earlier.stored {
			r.saved = earlier.progress
		}
		if proto.Equal(progress, r.saved) {
			return
		}
	}

	if !mustWait {
		r.saveInBackground(progress)
	} else if r.write(r.group.alloc.ID(), progress) {
		r.saved = progress
	}
}

func (r *reporter) saveInBackground(progress *pb.AllocProgress) {
	loop, id := r.group.loop, r.group.alloc.ID()
	saving := &backgroundSave{progress: progress, stored: make(chan bool, 1)}
	r.saving = saving
	loop.helpers.Go(func() {
		stored := r.write(id, progress)
		saving.stored <- stored
		if stored {
			loop.notify()
		}
	})
}

// write reports whether it has worked. Helpers may call it.
func (r *reporter) write(allocID string, progress *pb.AllocProgress) bool {
	err := r.group.config.Agent.SaveProgress(allocID, progress)
	if err != nil {
		r.group.config.Log.Error("cannot record an alloc", "alloc", allocID, "error", err)
	}
	return err == nil
}

// withoutFindings returns a copy that lacks the results of checks, and what follows from them alone.
func withoutFindings(progress *pb.AllocProgress) *pb.AllocProgress {
	progress = proto.CloneOf(progress)
	progress.Status.Checks = nil
	progress.Status.Services = nil
	if progress.Status.Health != pb.Status_unhealthy {
		progress.Status.Cause = ""
	}
	return progress
}
