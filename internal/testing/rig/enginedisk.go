package rig

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"muster/internal/testing/expect"
)

// OwnDisk gives an engine that has not been started a small file system for its images. It returns where that is mounted.
func (e *Engine) OwnDisk(mebibytes int) string {
	e.tb.Helper()
	dir := e.path("data")
	expect.NoError(e.tb, os.Mkdir(dir, 0o700))
	err := unix.Mount("muster-rig", dir, "tmpfs", 0, fmt.Sprintf("size=%dm,mode=700", mebibytes))
	expect.SkipUnless(e.tb, !errors.Is(err, os.ErrPermission), "root, to mount a tmpfs")
	expect.NoError(e.tb, err)
	// A running engine has the mount in its own namespace too, and keeps that until it stops.
	e.tb.Cleanup(func() { expect.NoError(e.tb, unix.Unmount(dir, unix.MNT_DETACH)) })
	return dir
}
