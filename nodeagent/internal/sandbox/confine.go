package sandbox

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"muster/pb"
)

// This file narrows what a confined task sees of the host.

// systemDirs are the top directories that a confined task is shown. They hold programs and their
// settings. Data, and the sockets of the host's servers, are in others.
var systemDirs = []string{"bin", "etc", "lib", "lib32", "lib64", "libx32", "sbin", "sys", "usr"}

// isInSystemDir reports whether a real path lies below one of systemDirs.
func isInSystemDir(path string) bool {
	top, rest, _ := strings.Cut(strings.TrimPrefix(path, "/"), "/")
	return rest != "" && slices.Contains(systemDirs, top)
}

// coverVolumes puts something empty over each host volume that would otherwise show. The mount namespace must be private.
func coverVolumes(paths []string) error {
	for _, given := range paths {
		// A volume that is absent now never shows, since the host's later mounts do not arrive here.
		path, err := filepath.EvalSymlinks(given)
		if err != nil || !isInSystemDir(path) {
			continue
		}
		info, err := os.Stat(path)
		if err != nil {
			return err
		}
		if info.IsDir() {
			err = mountNew("tmpfs", path, 0, smallTmpfs)
		} else {
			err = unix.Mount(os.DevNull, path, "", unix.MS_BIND, "")
		}
		if err != nil {
			return fmt.Errorf("hiding a host volume: %w", err)
		}
	}
	return nil
}

// resolverMounts returns the mount that lets the task read /etc/resolv.conf where that is a link
// to a directory which it is not shown, as with systemd-resolved.
func resolverMounts() []pendingMount {
	path, err := filepath.EvalSymlinks("/etc/resolv.conf")
	if err != nil || isInSystemDir(path) {
		return nil
	}
	// A resolver's own directory is shown whole, so that the task sees the file when it is replaced.
	if dir := filepath.Dir(path); filepath.Dir(dir) != "/" {
		path = dir
	}
	mounts, _ := cloneMounts(&pb.Mount{Source: path, Target: path, Readonly: true}) // The file has gone, so there is none to read.
	return mounts
}
