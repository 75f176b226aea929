package dispatcher

import (
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	"muster/pb"
	"muster/store"
)

// stopGrace returns the shutdown delays and kill timeouts that are longer in
// the job's current version than in the alloc's own, or nil if none is. Whoever
// raises one means it for the very next stop, which is that of the old alloc.
func stopGrace(a *store.Alloc) *pb.StopGrace {
	if a.Version() == a.Job.Record.GetVersion() {
		return nil
	}
	own := a.Group()
	current := a.Job.Spec().Group(a.Placed.Group)

	grace := &pb.StopGrace{
		ShutdownDelays: map[string]*durationpb.Duration{},
		KillTimeouts:   map[string]*durationpb.Duration{},
	}
	if isLonger(current.GetShutdownDelay(), own.GetShutdownDelay()) {
		grace.GroupShutdownDelay = current.ShutdownDelay
	}
	for _, ownTask := range own.GetTasks() {
		currentTask := current.Task(ownTask.Name)
		if isLonger(currentTask.GetShutdownDelay(), ownTask.ShutdownDelay) {
			grace.ShutdownDelays[ownTask.Name] = currentTask.ShutdownDelay
		}
		if isLonger(currentTask.GetKillTimeout(), ownTask.KillTimeout) {
			grace.KillTimeouts[ownTask.Name] = currentTask.KillTimeout
		}
	}

	if proto.Size(grace) == 0 {
		return nil
	}
	return grace
}

func isLonger(a, b *durationpb.Duration) bool { return a.AsDuration() > b.AsDuration() }
