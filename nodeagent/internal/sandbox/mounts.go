package sandbox

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"

	"muster/pb"
)

// pendingMount is something that is to appear at target: a detached mount tree or, if symlink is set, a symbolic link.
type pendingMount struct {
	target  string
	tree    int // a descriptor from open_tree(2)
	symlink string
	// onLink covers a target that is a symbolic link, and not what that leads to.
	onLink bool
}

// cloneMounts clones the source of each mount as a detached tree.
func cloneMounts(mounts ...*pb.Mount) ([]pendingMount, error) {
	var pending []pendingMount
	for _, m := range mounts {
		tree, err := cloneTree(m)
		if err != nil {
			return nil, err
		}
		pending = append(pending, pendingMount{target: m.Target, tree: tree})
	}
	return pending, nil
}

// cloneTree returns a descriptor for a detached copy of m's source and the mounts below it, with m's attributes.
func cloneTree(m *pb.Mount) (int, error) {
	tree, err := unix.OpenTree(unix.AT_FDCWD, m.Source, unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC|unix.AT_RECURSIVE)
	if err != nil {
		return 0, fmt.Errorf("%s: %w", m.Source, err)
	}

	attr := unix.MountAttr{Propagation: unix.MS_PRIVATE}
	switch m.Propagation {
	case pb.Mount_slave, pb.Mount_rslave:
		attr.Propagation = unix.MS_SLAVE
	case pb.Mount_shared, pb.Mount_rshared:
		attr.Propagation = unix.MS_SHARED
	}
	if m.Readonly {
		attr.Attr_set = unix.MOUNT_ATTR_RDONLY
	}
	// A container may make a device node in a directory that it shares with this task. The
	// container's cgroup keeps it from using the device, but nothing would keep this task from it.
	if !slices.Contains(devices, m.Source) {
		attr.Attr_set |= unix.MOUNT_ATTR_NODEV
	}

	if err := unix.MountSetattr(tree, "", unix.AT_EMPTY_PATH|unix.AT_RECURSIVE, &attr); err != nil {
		return 0, errors.Join(fmt.Errorf("%s: %w", m.Source, err), unix.Close(tree))
	}
	return tree, nil
}

// attachAll puts each mount at its target, in order.
func attachAll(mounts ...pendingMount) error {
	for _, m := range mounts {
		if err := m.attach(); err != nil {
			return fmt.Errorf("mounting %s: %w", m.target, err)
		}
	}
	return nil
}

func (m pendingMount) attach() error {
	if m.symlink != "" {
		return os.Symlink(m.symlink, m.target)
	}
	if m.onLink {
		return unix.MoveMount(m.tree, "", unix.AT_FDCWD, m.target, unix.MOVE_MOUNT_F_EMPTY_PATH)
	}
	if err := m.makeMountPoint(); err != nil {
		return err
	}
	return unix.MoveMount(m.tree, "", unix.AT_FDCWD, m.target, unix.MOVE_MOUNT_F_EMPTY_PATH|unix.MOVE_MOUNT_T_SYMLINKS)
}

// makeMountPoint makes the target if it is missing: a directory for a directory, and else an empty file.
func (m pendingMount) makeMountPoint() error {
	if _, err := os.Stat(m.target); err == nil {
		return nil
	}
	if m.isDir() {
		return os.MkdirAll(m.target, 0o755)
	}
	return errors.Join(os.MkdirAll(filepath.Dir(m.target), 0o755), unix.Mknod(m.target, unix.S_IFREG|0o644, 0))
}

func (m pendingMount) isDir() bool {
	var stat unix.Stat_t
	err := unix.Fstat(m.tree, &stat)
	return err == nil && stat.Mode&unix.S_IFMT == unix.S_IFDIR
}

// mountNew mounts a new filesystem of a kind that needs no device, such as tmpfs.
func mountNew(fsType, target string, flags uintptr, options string) error {
	if err := os.MkdirAll(target, 0o755); err != nil {
		return fmt.Errorf("mounting %s: %w", target, err)
	}
	if err := unix.Mount(fsType, target, fsType, flags|unix.MS_NOSUID, options); err != nil {
		return fmt.Errorf("mounting %s: %w", target, err)
	}
	return nil
}
