package allocrunner

import (
	"context"
	"fmt"
	"path/filepath"
	"slices"

	"muster/pb"
)

// hostVolumeHook turns a task's volume_mount blocks into mounts of the directories that the node offers.
type hostVolumeHook struct{ noHook }

func (hostVolumeHook) prepareTask(_ context.Context, a *attempt) error {
	volumes := a.alloc.Group.Volumes
	for _, mount := range a.spec.VolumeMounts {
		// The job's validation has checked that the group has the volume.
		volume := volumes[slices.IndexFunc(volumes, func(v *pb.Volume) bool { return v.Name == mount.Volume })]
		offered := a.config.Node.Info.HostVolumes[volume.Source]
		if offered == nil {
			return fmt.Errorf("this node has no host volume %q any more; give it --host-volume %[1]s=PATH", volume.Source)
		}
		a.volumes = append(a.volumes, &pb.Mount{
			Type:        pb.Mount_host,
			Source:      offered.Path,
			Target:      filepath.Join("/", a.currentEnv().Expand(mount.Destination)),
			Readonly:    mount.ReadOnly || offered.ReadOnly,
			Propagation: mount.PropagationMode,
		})
	}
	return nil
}

// driverHook describes the task to its driver, and has that make ready for the start, as
// by pulling an image. Hooks that add to a task's variables or mounts come before it.
type driverHook struct {
	noHook
	config *Config
}

func (driverHook) prepareTask(ctx context.Context, a *attempt) error {
	if err := a.measure(); err != nil {
		return err
	}
	a.task = a.driverTask(a.currentEnv(), a.user)
	a.task.Expand = func(text string) string { return a.currentEnv().Expand(text) }
	a.task.Attempt = a.number
	a.task.Volumes = a.volumes
	if a.alloc.LeaseLimit() > 0 {
		a.task.DisconnectLease = &pb.Tether{
			Limit:   a.alloc.Group.Disconnect.StopOnClientAfter,
			Signal:  signalNumber(a.spec.KillSignal),
			Timeout: a.spec.KillTimeout,
		}
	}

	a.setWaiting("") // what earlier hooks waited for is there
	a.dropLargeSecrets()
	return a.driver.Prepare(ctx, a.task, a.setWaiting)
}

// destroy leaves the drivers' records alone if they are all that the next agent could learn the alloc's end from.
func (h driverHook) destroy(ctx context.Context, alloc endedAlloc) {
	if !alloc.recorded {
		return
	}
	for _, t := range alloc.Group.Tasks {
		d := h.config.driverOf(t)
		if !d.ForgetEarly {
			continue
		}
		if err := d.Forget(ctx, &pb.TaskRef{Alloc: alloc.ID(), Task: t.Name}); err != nil && ctx.Err() == nil {
			h.config.Log.Warn("cannot drop the driver's record of a task", "alloc", alloc.ID(), "task", t.Name, "error", err)
		}
	}
}
