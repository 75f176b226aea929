package docker

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/moby/moby/api/types/container"
	"github.com/moby/moby/api/types/mount"

	"muster/nodeagent/internal/allocdir"
	"muster/nodeagent/internal/driver"
	"muster/pb"
)

// MountedPaths returns the sources of the task's relative mounts.
func (d *Driver) MountedPaths(spec *pb.Task) []string {
	var paths []string
	for _, m := range spec.GetDocker().GetMounts() {
		if m.Type == pb.Mount_task {
			paths = append(paths, m.Source)
		}
	}
	return paths
}

// addMounts gives a container its own mounts, its volumes, and those of the task's directories whose place is still free.
func (d *Driver) addMounts(host *container.HostConfig, t *driver.Task) error {
	mounts := slices.Concat(t.Spec.GetDocker().Mounts, t.Volumes)
	for _, dir := range []string{allocdir.Shared, allocdir.Local, allocdir.Secrets} {
		target := "/" + dir
		if slices.ContainsFunc(mounts, func(m *pb.Mount) bool { return filepath.Clean(m.Target) == target }) {
			continue
		}
		// The label lets a container use the directory where SELinux is on, and means nothing elsewhere.
		mounts = append(mounts, &pb.Mount{Type: pb.Mount_task, Source: dir, Target: target, Create: true, SelinuxLabel: "z"})
	}

	for i, m := range mounts {
		converted, err := engineMount(t.Dir, m)
		if err == nil && m.Type == pb.Mount_task {
			converted.Source, err = d.steadySource(t, converted.Source, i)
		}
		if err != nil {
			return fmt.Errorf("the mount at %s: %w", m.Target, err)
		}
		// Only the older form of a bind mount makes a missing source and labels it, and that form cannot hold a colon.
		if converted.Type == mount.TypeBind && m.Create && !strings.Contains(converted.Source+converted.Target, ":") {
			host.Binds = append(host.Binds, converted.Source+":"+converted.Target+":"+bindFlags(m))
		} else {
			host.Mounts = append(host.Mounts, converted)
		}
	}
	return nil
}

// engineMount converts a mount to the engine's newer form.
func engineMount(dir allocdir.TaskDir, m *pb.Mount) (mount.Mount, error) {
	converted := mount.Mount{Type: mount.TypeBind, Source: m.Source, Target: m.Target, ReadOnly: m.Readonly}
	if m.Propagation != pb.Mount_no_propagation {
		converted.BindOptions = &mount.BindOptions{Propagation: mount.Propagation(m.Propagation.String())}
	}

	var err error
	switch m.Type {
	case pb.Mount_task:
		converted.Source, err = resolveTaskPath(dir, m)
	case pb.Mount_host:
		if !filepath.IsAbs(m.Source) {
			err = fmt.Errorf("%q is not an absolute path", m.Source)
		}
	case pb.Mount_volume:
		converted.Type = mount.TypeVolume
		converted.VolumeOptions = &mount.VolumeOptions{NoCopy: m.NoCopy, Labels: m.Labels}
		if m.Driver != "" || len(m.DriverOptions) > 0 {
			converted.VolumeOptions.DriverConfig = &mount.Driver{Name: m.Driver, Options: m.DriverOptions}
		}
	case pb.Mount_tmpfs:
		converted.Type = mount.TypeTmpfs
		converted.TmpfsOptions = &mount.TmpfsOptions{SizeBytes: int64(m.Size), Mode: fs.FileMode(m.Mode)}
	default:
		err = errors.New("this node does not know its type; upgrade it")
	}
	return converted, err
}

// bindFlags returns the last part of SOURCE:TARGET:FLAGS.
func bindFlags(m *pb.Mount) string {
	flags := []string{"rw"}
	if m.Readonly {
		flags = []string{"ro"}
	}
	if m.Propagation != pb.Mount_no_propagation {
		flags = append(flags, m.Propagation.String())
	}
	if m.SelinuxLabel != "" {
		flags = append(flags, m.SelinuxLabel)
	}
	return strings.Join(flags, ",")
}

// resolveTaskPath returns the real path of a mount's source in the task's directory.
// The engine would follow a link that a task has left there to anywhere on the host.
func resolveTaskPath(dir allocdir.TaskDir, m *pb.Mount) (string, error) {
	top, name := dir.Split(m.Source)
	if !filepath.IsLocal(name) {
		return "", fmt.Errorf("%s is outside the task's directory", m.Source)
	}
	root, err := os.OpenRoot(top)
	if err != nil {
		return "", err
	}
	defer root.Close()

	_, err = root.Stat(name)
	if errors.Is(err, fs.ErrNotExist) && m.Create {
		err = createForAnyUser(root, name)
	}
	if errors.Is(err, fs.ErrNotExist) {
		return "", fmt.Errorf("the task's directory has no %s", m.Source)
	}
	if err != nil {
		return "", fmt.Errorf("%s cannot be used: %w", m.Source, errors.Unwrap(err))
	}

	realTop, err := filepath.EvalSymlinks(top)
	if err != nil {
		return "", err
	}
	realPath, err := filepath.EvalSymlinks(filepath.Join(top, name))
	if err != nil {
		return "", err
	}
	if !strings.HasPrefix(realPath+"/", realTop+"/") {
		return "", fmt.Errorf("%s leads out of the task's directory", m.Source)
	}
	return realPath, nil
}

// createForAnyUser makes a directory that everyone can write to, since the image's user is not known.
func createForAnyUser(root *os.Root, name string) error {
	if err := root.MkdirAll(name, 0o755); err != nil {
		return err
	}
	return root.Chmod(name, 0o777)
}
