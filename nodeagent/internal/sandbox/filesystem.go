package sandbox

import (
	"errors"
	"fmt"
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"muster/pb"
)

// smallTmpfs are the options of a tmpfs that holds only mount points and links.
const smallTmpfs = "mode=755,size=64k"

// devices are those of the host's that an isolated task gets.
var devices = []string{"/dev/full", "/dev/null", "/dev/random", "/dev/tty", "/dev/urandom", "/dev/zero"}

// hideOnly leaves the host's files as they are, except that of the hidden directory only the kept paths show.
func hideOnly(box *pb.Sandbox) error {
	var kept []pendingMount
	for _, path := range box.Kept {
		// cloneTree would need a later kernel.
		tree, err := unix.OpenTree(unix.AT_FDCWD, path, unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC|unix.AT_RECURSIVE)
		if err != nil {
			return fmt.Errorf("%s: %w", path, err)
		}
		kept = append(kept, pendingMount{target: path, tree: tree})
	}
	if box.ResolvConf != "" {
		tree, err := cloneTree(&pb.Mount{Source: box.ResolvConf, Readonly: true})
		if err != nil {
			return err
		}
		// The host's resolver may replace the file that a link leads to, and a mount on that would go with it.
		kept = append(kept, pendingMount{target: "/etc/resolv.conf", tree: tree, onLink: true})
	}
	if err := hideDir(box.Hidden, unix.MS_SLAVE); err != nil {
		return err
	}
	return attachAll(kept...)
}

// hideDir covers dir with an empty tmpfs. It first sets the propagation of every mount, so that
// none made here reaches the host. With MS_SLAVE, the host's later mounts still arrive here.
func hideDir(dir string, propagation uintptr) error {
	unix.Umask(0o022)
	if err := unix.Mount("", "/", "", unix.MS_REC|propagation, ""); err != nil {
		return err
	}
	return mountNew("tmpfs", dir, 0, smallTmpfs)
}

// isolate makes the task's directory the root, with the host's files showing through, read-only.
//
// Everything that the task is to see is first cloned as a detached tree, and is
// attached only after the change of root. So no symbolic link that an earlier
// attempt has left in the task's directory can lead a mount to the host's files.
func isolate(box *pb.Sandbox) error {
	taskDir, err := os.OpenRoot(box.Isolation.Root)
	if err != nil {
		return err
	}
	defer taskDir.Close()

	// These sources may be in the hidden directory, so they are cloned before it is covered.
	root, err := cloneTree(&pb.Mount{Source: box.Isolation.Root})
	if err != nil {
		return err
	}
	requested, err := cloneMounts(slices.Concat(deviceMounts(), box.Isolation.Mounts)...)
	if err != nil {
		return err
	}
	if err := hideDir(box.Hidden, unix.MS_PRIVATE); err != nil {
		return err
	}

	host := hostView{taskDir: taskDir, confined: box.Isolation.Confined}
	if host.confined {
		if err := coverVolumes(box.Isolation.HostVolumes); err != nil {
			return err
		}
		requested = slices.Concat(resolverMounts(), requested)
	}
	for _, m := range requested {
		if err := host.makeRoomFor(m); err != nil {
			return err
		}
	}
	hostMounts, err := host.mounts("/")
	if err != nil {
		return err
	}

	if err := pivotRoot(pendingMount{target: box.Hidden, tree: root}); err != nil {
		return err
	}
	return errors.Join(
		attachAll(hostMounts...),
		mountDev(),
		attachAll(requested...),
		mountNew("proc", "/proc", unix.MS_NODEV|unix.MS_NOEXEC, ""),
	)
}

func deviceMounts() []*pb.Mount {
	var mounts []*pb.Mount
	for _, path := range devices {
		mounts = append(mounts, &pb.Mount{Source: path, Target: path})
	}
	return mounts
}

// pivotRoot attaches root, makes it the root of this mount namespace, and detaches the old one.
func pivotRoot(root pendingMount) error {
	if err := errors.Join(attachAll(root), os.Chdir(root.target)); err != nil {
		return err
	}
	// This stacks the old root on top of the new one, from where it can be unmounted.
	if err := unix.PivotRoot(".", "."); err != nil {
		return fmt.Errorf("changing the root: %w", err)
	}
	return errors.Join(unix.Unmount(".", unix.MNT_DETACH), os.Chdir("/"))
}

// mountDev makes a /dev with the usual links, and with terminals and shared memory of its own.
func mountDev() error {
	if err := mountNew("tmpfs", "/dev", 0, smallTmpfs); err != nil {
		return err
	}
	links := []pendingMount{
		{target: "/dev/ptmx", symlink: "pts/ptmx"},
		{target: "/dev/fd", symlink: "/proc/self/fd"},
		{target: "/dev/stdin", symlink: "/proc/self/fd/0"},
		{target: "/dev/stdout", symlink: "/proc/self/fd/1"},
		{target: "/dev/stderr", symlink: "/proc/self/fd/2"},
	}
	return errors.Join(
		attachAll(links...),
		mountNew("devpts", "/dev/pts", unix.MS_NOEXEC, "newinstance,ptmxmode=666"),
		mountNew("tmpfs", "/dev/shm", unix.MS_NODEV, "mode=1777"),
	)
}
