package allocrunner

import (
	"context"

	"muster/nodeagent/internal/driver"
)

// dataDirHook keeps an alloc's directories from being made on the bare mount point of a data directory that has gone.
type dataDirHook struct{ noHook }

func (dataDirHook) prepareTask(_ context.Context, a *attempt) error { return a.config.CheckDataDir() }

// mountHook holds a task back until the host's file systems that it may write to are there. Those are
// all of its group's volumes, since a task that cannot mount one uses its path, and its own bind mounts.
type mountHook struct{ noHook }

func (mountHook) prepareTask(ctx context.Context, a *attempt) error {
	var paths []string
	if binder, ok := a.driver.Driver.(driver.HostBinder); ok {
		paths = binder.BoundPaths(a.task)
	}
	if len(paths) == 0 && len(a.alloc.Group.Volumes) == 0 {
		return nil
	}

	a.showHeldBack(true)
	defer a.showHeldBack(false)
	defer a.setWaiting("")
	for _, volume := range a.alloc.Group.Volumes {
		if a.config.Node.Info.HostVolumes[volume.Source] == nil {
			continue // hostVolumeHook refuses a task that mounts it
		}
		if err := a.config.HostVolumes.AwaitVolume(ctx, volume.Source, a.setWaiting); err != nil {
			return err
		}
	}
	for _, path := range paths {
		if err := a.config.HostVolumes.AwaitPath(ctx, path, a.setWaiting); err != nil {
			return err
		}
	}
	return nil
}
