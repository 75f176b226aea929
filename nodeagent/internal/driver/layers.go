package driver

import (
	"context"

	"muster/nodeagent/internal/diskuse"
	"muster/pb"
)

// LayerKeeper is a Driver that keeps files of its tasks outside their directories, and removes them when a task ends.
type LayerKeeper interface {
	// SharesDisk reports whether what the driver keeps is on the disk of the node's data directory.
	SharesDisk(context.Context) bool
	// LayerUsage returns what a running task has written there. It is zero for a task that the driver does not run.
	LayerUsage(context.Context, *pb.TaskRef) diskuse.Usage
}

// SharingDisk returns the drivers that keep files on the disk of the node's data directory.
func (s *Set) SharingDisk(ctx context.Context) []LayerKeeper {
	var sharing []LayerKeeper
	for _, d := range s.drivers {
		if keeper, ok := d.(LayerKeeper); ok && keeper.SharesDisk(ctx) {
			sharing = append(sharing, keeper)
		}
	}
	return sharing
}
