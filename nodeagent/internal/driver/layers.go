package driver

import (
	"context"

	"muster/nodeagent/internal/diskuse"
	"muster/pb"
)

// LayerKeeper is a Driver that keeps files of its tasks outside their directories, and removes them when a task ends.
type LayerKeeper interface {
	// LayerDir returns the directory that holds those files, or "" if that is not known now. It is cheap enough to call each second.
	LayerDir(context.Context) string
	// LayerDiskName is what a person calls the disk of that directory.
	LayerDiskName() string
	// LayerUsage returns what a running task has written to that disk, and takes with it when it ends.
	// It is zero for a task that the driver does not run.
	LayerUsage(context.Context, *pb.TaskRef) diskuse.Usage
	// NoteLayerDiskFull is called about once a second while that disk is full.
	NoteLayerDiskFull()
}

// LayerKeepers returns the drivers that keep files of their tasks.
func (s *Set) LayerKeepers() []LayerKeeper {
	var keepers []LayerKeeper
	for _, d := range s.drivers {
		if keeper, ok := d.(LayerKeeper); ok {
			keepers = append(keepers, keeper)
		}
	}
	return keepers
}
