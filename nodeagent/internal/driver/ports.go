package driver

import (
	"context"

	"muster/pb"
)

// PortPublisher is a Driver whose tasks can have a network of their own, to which it forwards ports of the host.
type PortPublisher interface {
	// PublishedPorts returns the names of the ports that the driver holds on the host for a task while that runs.
	PublishedPorts(*Task) []string
	// HoldsGroupPorts reports whether the driver may hold all of an alloc's ports, for a network that outlasts its tasks.
	HoldsGroupPorts(ctx context.Context, allocID string) bool
}

// ProcessLister is a Driver whose tasks may have processes that do not descend from their main one.
type ProcessLister interface {
	// Processes returns the ids of all of a task's processes. There are none if it does not run.
	Processes(context.Context, *pb.TaskRef) ([]int, error)
}
