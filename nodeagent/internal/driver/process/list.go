package process

import (
	"context"

	"muster/nodeagent/internal/keeper"
	"muster/pb"
)

// lister is shared, so that tasks with no cgroup share their searches of the host.
var lister = keeper.NewLister()

// Processes implements driver.ProcessLister.
func (d *Driver) Processes(ctx context.Context, ref *pb.TaskRef) ([]int, error) {
	record, err := d.Find(ctx, ref)
	if err != nil {
		return nil, err
	}
	return lister.Processes(record), nil
}
