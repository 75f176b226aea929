package docker

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"time"

	"github.com/containerd/errdefs"
	"github.com/moby/moby/api/types/container"
	"github.com/moby/moby/api/types/mount"
	"github.com/moby/moby/client"
	"golang.org/x/sys/unix"

	"muster/internal/base/loop"
	"muster/nodeagent/internal/driver"
	"muster/pb"
)

// A bridge group's network namespace belongs to one more container, the holder,
// which publishes the ports and outlasts the restarts of the tasks.

// releasePatience is how long an alloc's end waits for the engine to remove its holder.
const releasePatience = 10 * time.Second

func onBridge(t *driver.Task) bool {
	return t.Network.GetBridge() && t.Spec.GetDocker().NetworkMode == ""
}

func holderName(alloc string) string { return "muster-" + alloc }

// raiseBridge sees to it that the alloc's holder runs.
func (d *Driver) raiseBridge(ctx context.Context, t *driver.Task) error {
	name := holderName(t.Ref.Alloc)
	err := d.turns.share(ctx, name, func() error {
		// Not given up halfway, or the holder might start after the alloc has ended.
		ctx, cancel := context.WithTimeout(d.life, callPatience)
		defer cancel()
		switch found, err := d.engine.ContainerInspect(ctx, name, client.ContainerInspectOptions{}); {
		case err == nil && found.Container.State.Running:
			return nil
		case err != nil && !errdefs.IsNotFound(err):
			return err
		}
		if err := d.turns.share(ctx, holderImage, func() error { return d.importHolder(ctx) }); err != nil {
			return err
		}
		options := client.ContainerCreateOptions{
			Name: name,
			Config: &container.Config{
				Image: holderImage, Entrypoint: []string{holderProgram}, User: "65534", StopSignal: "SIGKILL", Hostname: t.Network.Hostname, Labels: d.labels(t),
			},
			HostConfig: &container.HostConfig{CapDrop: []string{"ALL"}, ExtraHosts: t.ExtraHosts, LogConfig: container.LogConfig{Type: "none"}},
		}
		publish(&options, t, slices.Sorted(maps.Keys(t.Ports)))
		if err := d.setDNS(ctx, options.HostConfig, t.Network.Dns); err != nil {
			return err
		}
		id, err := d.createAnew(ctx, options)
		if err == nil {
			_, err = d.engine.ContainerStart(ctx, id, client.ContainerStartOptions{})
		}
		return err
	})
	if err != nil {
		return errors.New("cannot set up the group's network: " + said(err))
	}
	return nil
}

func (d *Driver) joinBridge(ctx context.Context, t *driver.Task, host *container.HostConfig, record *pb.Container) error {
	found, err := d.engine.ContainerInspect(ctx, holderName(t.Ref.Alloc), client.ContainerInspectOptions{})
	if err != nil {
		return err
	}
	holder := found.Container
	record.Holder, record.Process.Address = holder.ID, addressOf(holder)
	host.NetworkMode = container.NetworkMode("container:" + holder.ID)
	if own := t.Spec.GetDocker().Dns; own != nil {
		return ownResolver(host, t, holder.ResolvConfPath, layered(own, t.Network.Dns))
	}
	return nil
}

// ownResolver is for a container in another's namespace, for which the engine takes no DNS settings.
func ownResolver(host *container.HostConfig, t *driver.Task, base string, dns *pb.Dns) error {
	if dns == nil {
		return nil
	}
	if _, err := os.Stat(base); err != nil { // the engine's files are closed to an agent that is not root
		base = driver.HostResolver
	}
	host.Mounts = append(host.Mounts, mount.Mount{Type: mount.TypeBind, Source: t.Dirs.Resolver(), Target: driver.HostResolver, ReadOnly: true})
	if err := t.Dirs.WriteResolver(base, dns); err != nil {
		return fmt.Errorf("cannot write its resolv.conf: %w", err)
	}
	return nil
}

// dieWithBridge kills a container whose network has gone, so that its restart brings a new one.
func (a *attempt) dieWithBridge(ctx context.Context) {
	holder := a.record.Load().Holder
	for holder != "" {
		a.awaitExit(ctx, holder)
		found, err := a.engine.ContainerInspect(ctx, holder, client.ContainerInspectOptions{})
		if errdefs.IsNotFound(err) && !unanswered(err) || err == nil && !found.Container.State.Running {
			a.Log.Warn("the container that held a task's network has ended, so the task is killed", "task", a.key)
			_ = a.signal(ctx, uint32(unix.SIGKILL))
			return
		}
		if !loop.Sleep(ctx, time.Second) {
			return
		}
	}
}

// Release frees the ports of a bridge group whose tasks have ended.
func (d *Driver) Release(ctx context.Context, alloc string) {
	ctx, cancel := context.WithTimeout(ctx, releasePatience)
	defer cancel()
	_ = remove(ctx, d.engine, holderName(alloc)) // else it goes as a stray
}
