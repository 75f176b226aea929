package dispatcher

import (
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	"muster/pb"
	"muster/store"
)

// graceFor returns where the job's current version gives an alloc longer to stop
// than its own does, or nil. Whoever raises a kill_timeout means it for the very next stop.
func graceFor(a *store.Alloc) *pb.StopGrace {
	if a.Version() == a.Job.Record.GetVersion() {
		return nil
	}
	own, current := a.Group(), a.Job.Spec().Group(a.Placed.Group)
	longer := func(next, was *durationpb.Duration) bool { return next.AsDuration() > was.AsDuration() }
	grace := &pb.StopGrace{ShutdownDelays: map[string]*durationpb.Duration{}, KillTimeouts: map[string]*durationpb.Duration{}}
	if longer(current.GetShutdownDelay(), own.GetShutdownDelay()) {
		grace.GroupShutdownDelay = current.ShutdownDelay
	}
	for _, was := range own.GetTasks() {
		next := current.Task(was.Name)
		if longer(next.GetShutdownDelay(), was.ShutdownDelay) {
			grace.ShutdownDelays[was.Name] = next.ShutdownDelay
		}
		if longer(next.GetKillTimeout(), was.KillTimeout) {
			grace.KillTimeouts[was.Name] = next.KillTimeout
		}
	}
	if proto.Size(grace) == 0 {
		return nil
	}
	return grace
}
