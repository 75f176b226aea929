package docker

import (
	"context"

	"github.com/moby/moby/client"

	"muster/nodeagent/internal/diskuse"
	"muster/pb"
)

// SharesDisk reports whether the engine's directory is on the disk of the node's.
func (d *Driver) SharesDisk(ctx context.Context) bool {
	if !d.Available() {
		return false
	}
	result, err := d.engine().Info(ctx, client.InfoOptions{})
	return err == nil && diskuse.SameDisk(result.Info.DockerRootDir, d.config.DataDir)
}

// LayerUsage measures a container's writable layer.
func (d *Driver) LayerUsage(ctx context.Context, ref *pb.TaskRef) diskuse.Usage {
	a, err := d.running(ctx, ref)
	if err != nil {
		return diskuse.Usage{}
	}
	result, err := d.engine().ContainerInspect(ctx, a.containerID(), client.ContainerInspectOptions{})
	if err != nil {
		return diskuse.Usage{}
	}
	if storage := result.Container.GraphDriver; storage != nil && storage.Data["UpperDir"] != "" {
		if usage := diskuse.Of(ctx, storage.Data["UpperDir"]); usage.Inodes > 0 {
			return usage
		}
	}

	// The engine's own figure has no inodes and counts holes, so it is only for a layer that this process cannot walk.
	result, err = d.engine().ContainerInspect(ctx, a.containerID(), client.ContainerInspectOptions{Size: true})
	if err != nil || result.Container.SizeRw == nil {
		return diskuse.Usage{}
	}
	return diskuse.Usage{Bytes: max(0, *result.Container.SizeRw)}
}
