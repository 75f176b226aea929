package docker

import (
	"context"
	"path"
	"slices"

	"github.com/moby/moby/api/types/container"
	"github.com/moby/moby/api/types/mount"
	"github.com/moby/moby/client"

	"muster/nodeagent/internal/diskuse"
	"muster/pb"
)

// LayerDir returns the engine's directory. It asks once, and again after the engine has been away.
func (d *Driver) LayerDir(ctx context.Context) string {
	if !d.Available() {
		return ""
	}
	if dir := d.layerDir.Load(); dir != nil {
		return *dir
	}

	ctx, cancel := context.WithTimeout(ctx, pingTimeout)
	defer cancel()
	result, err := d.engine().Info(ctx, client.InfoOptions{})
	if err != nil {
		return ""
	}
	dir := result.Info.DockerRootDir
	d.layerDir.Store(&dir)
	return dir
}

// LayerDiskName names the engine's disk.
func (d *Driver) LayerDiskName() string { return "the disk of its Docker engine" }

// LayerUsage measures a container's writable layer and its anonymous volumes.
func (d *Driver) LayerUsage(ctx context.Context, ref *pb.TaskRef) diskuse.Usage {
	a, err := d.running(ctx, ref)
	if err != nil {
		return diskuse.Usage{}
	}
	result, err := d.engine().ContainerInspect(ctx, a.containerID(), client.ContainerInspectOptions{})
	if err != nil {
		return diskuse.Usage{}
	}

	usage := d.writableLayerUsage(ctx, result.Container)
	for _, point := range result.Container.Mounts {
		if isAnonymousVolume(point, result.Container.HostConfig) && diskuse.SameDisk(point.Source, d.LayerDir(ctx)) {
			usage = usage.Plus(diskuse.Of(ctx, point.Source))
		}
	}
	return usage
}

func (d *Driver) writableLayerUsage(ctx context.Context, c container.InspectResponse) diskuse.Usage {
	if storage := c.GraphDriver; storage != nil && storage.Data["UpperDir"] != "" {
		if usage := diskuse.Of(ctx, storage.Data["UpperDir"]); usage.Inodes > 0 {
			return usage
		}
	}

	// The engine's own figure has no inodes and counts holes, so it is only for a layer that this process cannot walk.
	result, err := d.engine().ContainerInspect(ctx, c.ID, client.ContainerInspectOptions{Size: true})
	if err != nil || result.Container.SizeRw == nil {
		return diskuse.Usage{}
	}
	return diskuse.Usage{Bytes: max(0, *result.Container.SizeRw)}
}

// isAnonymousVolume reports whether a mount is a volume whose files go with its container. The engine names every
// volume, so what tells is whether the task has. One with driver options may be a view of files that outlast it.
func isAnonymousVolume(point container.MountPoint, host *container.HostConfig) bool {
	if point.Type != mount.TypeVolume || point.Driver != "local" || host == nil {
		return false
	}
	return !slices.ContainsFunc(host.Mounts, func(m mount.Mount) bool {
		hasOptions := m.VolumeOptions != nil && m.VolumeOptions.DriverConfig != nil && len(m.VolumeOptions.DriverConfig.Options) > 0
		return m.Source == point.Name || (hasOptions && path.Clean(m.Target) == point.Destination)
	})
}
