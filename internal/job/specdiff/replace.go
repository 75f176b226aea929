package specdiff

import (
	"cmp"
	"slices"

	"google.golang.org/protobuf/proto"

	"muster/internal/job/constraint"
	"muster/pb"
)

// NeedsReplacement reports whether an alloc of old must be replaced to run as next.
func NeedsReplacement(old, next *pb.Group) bool {
	return old == nil || next == nil || !proto.Equal(fixedAtStart(old), fixedAtStart(next))
}

// fixedAtStart returns a copy of a group without the settings that apply in
// place. A change to one that is not cleared here restarts tasks, which is the
// safe default.
func fixedAtStart(group *pb.Group) *pb.Group {
	g := proto.CloneOf(group)
	g.Count = 0
	g.Reschedule = nil
	g.Update = nil
	g.Migrate = nil
	g.Services = connectedServices(g)
	g.ShutdownDelay = nil
	g.MaxRunDuration = nil
	g.Affinities = nil
	g.Spreads = nil

	// The planner checks each alloc's node against the other constraints, and
	// replaces only the allocs that fail. For a constraint that counts allocs it
	// cannot tell which one is too many, so a change to that replaces them all.
	g.Constraints = slices.DeleteFunc(g.Constraints, func(c *pb.Constraint) bool { return !constraint.CountsAllocs(c) })

	// The keeper is given stop_on_client_after as it starts a task, along with
	// how to stop the task when that time is up. Neither can be changed later.
	stopAfter := g.Disconnect.GetStopOnClientAfter()
	g.Disconnect = &pb.Disconnect{StopOnClientAfter: stopAfter}
	for _, task := range g.Tasks {
		task.Restart = nil
		task.ShutdownDelay = nil
		if stopAfter == nil {
			task.KillSignal = ""
			task.KillTimeout = nil
		}
	}

	// The order of these blocks makes no difference.
	slices.SortFunc(g.Tasks, func(a, b *pb.Task) int { return cmp.Compare(a.Name, b.Name) })
	slices.SortFunc(g.Ports, func(a, b *pb.Port) int { return cmp.Compare(a.Name, b.Name) })
	slices.SortFunc(g.Volumes, func(a, b *pb.Volume) int { return cmp.Compare(a.Name, b.Name) })
	return g
}

// connectedServices returns what a group's services put into its allocs' own networks and variables.
func connectedServices(g *pb.Group) []*pb.Service {
	var services []*pb.Service
	for _, s := range g.Services {
		if s.Connect != nil {
			services = append(services, &pb.Service{Port: s.Port, Connect: s.Connect})
		}
	}
	return services
}
