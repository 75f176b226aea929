package docker

import (
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/containerd/errdefs"
	"github.com/moby/moby/api/types/container"
	"github.com/moby/moby/api/types/network"
	"github.com/moby/moby/client"
	"golang.org/x/sys/unix"

	"muster/internal/base/loop"
	"muster/nodeagent/internal/driver"
	"muster/pb"
)

// The network namespace of a bridge group belongs to one more container, the pause
// container, which outlasts the restarts of the tasks. On the engine's bridge it publishes
// the group's ports. On the private network the engine leaves it alone (private.go).

// destroyNetworkTimeout is how long an alloc's end waits for the engine to remove its pause container.
const destroyNetworkTimeout = 10 * time.Second

// joinsBridge reports whether a task uses its group's namespace. One with a network_mode of its own does not.
func joinsBridge(t *driver.Task) bool {
	return t.Network.GetBridge() && t.Spec.JoinsGroupNetwork()
}

func pauseContainerName(allocID string) string { return "muster-" + allocID }

// pauseCommand has an argument only so that the process can be told from any other.
func pauseCommand(allocID string) []string { return []string{pausePath, allocID} }

// CreateNetwork sees to it that the alloc's pause container runs.
func (d *Driver) CreateNetwork(ctx context.Context, t *driver.Task) error {
	if !joinsBridge(t) {
		return nil
	}
	return d.ensurePauseContainer(ctx, t)
}

func (d *Driver) ensurePauseContainer(ctx context.Context, t *driver.Task) error {
	err := d.calls.do(ctx, pauseContainerName(t.Ref.Alloc), func() error { return d.startPauseContainer(t) })
	if err != nil {
		return errors.New("cannot set up the group's network: " + engineMessage(err))
	}
	return nil
}

// DestroyNetwork removes the alloc's pause container.
func (d *Driver) DestroyNetwork(ctx context.Context, allocID string) {
	ctx, cancel := context.WithTimeout(ctx, destroyNetworkTimeout)
	defer cancel()
	_ = removeContainer(ctx, d.engine(), pauseContainerName(allocID)) // if this fails, it is removed as a stray
}

// startPauseContainer takes no context of the caller's. If it were given up halfway,
// the container might start after the alloc has ended.
func (d *Driver) startPauseContainer(t *driver.Task) error {
	ctx, cancel := context.WithTimeout(d.ctx, callTimeout)
	defer cancel()

	name := pauseContainerName(t.Ref.Alloc)
	found, err := d.engine().ContainerInspect(ctx, name, client.ContainerInspectOptions{})
	if err == nil && found.Container.State.Running {
		return nil
	}
	if err != nil && !errdefs.IsNotFound(err) {
		return err
	}
	if err := d.calls.do(ctx, pauseImage, func() error { return d.ensurePauseImage(ctx) }); err != nil {
		return err
	}

	options := client.ContainerCreateOptions{
		Name: name,
		Config: &container.Config{
			Image:      pauseImage,
			Entrypoint: pauseCommand(t.Ref.Alloc),
			User:       "65534",
			StopSignal: "SIGKILL",
			Hostname:   t.Network.Hostname,
			Labels:     d.allocLabels(t),
		},
		HostConfig: &container.HostConfig{
			CapDrop:   []string{"ALL"},
			LogConfig: container.LogConfig{Type: "none"},
		},
	}
	if t.PrivateAddress.IsValid() {
		// This also spares the engine the larger part of its work for a start.
		options.Config.NetworkDisabled = true
		options.HostConfig.NetworkMode = network.NetworkNone
	} else {
		options.HostConfig.ExtraHosts = groupExtraHosts(t)
		d.publishPorts(&options, t, slices.Sorted(maps.Keys(t.Ports)))
		if err := d.setDNS(ctx, options.HostConfig, t.Network.Dns); err != nil {
			return err
		}
	}

	id, err := d.createOrReplace(ctx, options)
	if err != nil {
		return err
	}
	_, err = d.engine().ContainerStart(ctx, id, client.ContainerStartOptions{})
	return err
}

// groupExtraHosts returns the extra_hosts of all the group's tasks, which share one /etc/hosts.
func groupExtraHosts(t *driver.Task) []string {
	var hosts []string
	for _, task := range t.GroupTasks {
		for _, host := range task.GetDocker().GetExtraHosts() {
			hosts = append(hosts, t.Expand(host))
		}
	}
	return hosts
}

// joinBridge puts a container in the namespace of its alloc's pause container, and notes that one's id and address in record.
func (d *Driver) joinBridge(ctx context.Context, t *driver.Task, host *container.HostConfig, record *pb.Container) error {
	found, err := d.engine().ContainerInspect(ctx, pauseContainerName(t.Ref.Alloc), client.ContainerInspectOptions{})
	if err != nil {
		return err
	}
	pause := found.Container
	record.Holder = pause.ID
	record.Process.Address = addressOf(pause)
	host.NetworkMode = container.NetworkMode("container:" + pause.ID)

	if t.PrivateAddress.IsValid() {
		record.Process.Address = t.PrivateAddress.String()
		return d.mountNameFiles(ctx, host, t, pause.Config.Hostname)
	}
	own := t.Spec.GetDocker().Dns
	if own == nil {
		return nil
	}
	return mountResolvConf(host, t, pause.ResolvConfPath, mergeDNS(own, t.Network.Dns))
}

// killIfNetworkLost kills the container if its pause container ends, so that its restart brings a new network.
func (a *attempt) killIfNetworkLost(ctx context.Context) {
	pauseID := a.record.Load().Holder
	if pauseID == "" {
		return
	}
	for {
		a.waitContainer(ctx, pauseID)
		// The wait also returns if the engine goes away, so only its own word counts.
		found, err := a.engine().ContainerInspect(ctx, pauseID, client.ContainerInspectOptions{})
		stopped := err == nil && !found.Container.State.Running
		if stopped || isGone(err) {
			a.config.Log.Warn("the container that held a task's network has ended, so the task is killed", "task", a.key)
			_ = a.send(ctx, uint32(unix.SIGKILL))
			return
		}
		if !loop.Sleep(ctx, time.Second) {
			return
		}
	}
}
