package docker

import (
	"context"
	"maps"
	"slices"

	"github.com/containerd/errdefs"
	"github.com/moby/moby/api/types/container"
	"github.com/moby/moby/client"

	"muster/nodeagent/internal/driver"
)

// PublishedPorts implements driver.PortPublisher.
func (d *Driver) PublishedPorts(t *driver.Task) []string {
	if joinsBridge(t) {
		return slices.Collect(maps.Keys(t.Ports))
	}
	spec := t.Spec.GetDocker()
	if mode := container.NetworkMode(spec.NetworkMode); mode.IsHost() || mode.IsNone() || mode.IsContainer() {
		return nil
	}
	return spec.Ports
}

// HoldsGroupPorts reports whether the alloc's pause container runs, or the engine does not say.
func (d *Driver) HoldsGroupPorts(ctx context.Context, allocID string) bool {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()

	found, err := d.engine().ContainerInspect(ctx, pauseContainerName(allocID), client.ContainerInspectOptions{})
	if err != nil {
		return !errdefs.IsNotFound(err)
	}
	return found.Container.State.Running
}
