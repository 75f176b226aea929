package rig

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"muster/internal/testing/expect"
)

// OwnDisk gives a node that has not been started a small file system for its data directory.
func (n *Node) OwnDisk(mebibytes int) {
	n.tb.Helper()
	err := unix.Mount("muster-rig", n.Dir, "tmpfs", 0, fmt.Sprintf("size=%dm,mode=755", mebibytes))
	expect.SkipUnless(n.tb, !errors.Is(err, os.ErrPermission), "root, to mount a tmpfs")
	expect.NoError(n.tb, err)
	n.mounted = true
}

// FillDisk leaves no room on a node's own disk.
func (n *Node) FillDisk() (free func()) {
	n.tb.Helper()
	if !n.mounted {
		n.tb.Fatalf("node %s has no disk of its own to fill", n.Name)
	}
	ballast, err := os.Create(filepath.Join(n.Dir, "ballast"))
	expect.NoError(n.tb, err)
	defer ballast.Close()
	block := make([]byte, 1<<20)
	for err == nil {
		_, err = ballast.Write(block)
	}
	if !errors.Is(err, unix.ENOSPC) {
		n.tb.Fatal(err)
	}
	n.full = true
	return func() {
		expect.NoError(n.tb, os.Remove(ballast.Name()))
		n.full = false
	}
}

// Supervise starts the agent again, as its service manager would, if a full
// disk has ended it and there is room now. The exit may come some time after
// the write that failed, so one call when the disk is freed is not enough.
func (n *Node) Supervise() {
	n.tb.Helper()
	if !n.mounted || n.full || n.Agent.Running() {
		return
	}
	end := n.Agent.Wait()
	if end.Code == 1 && strings.Contains(end.Stderr, unix.ENOSPC.Error()) {
		n.Start()
	}
}

func (n *Node) unmount() {
	if n.mounted {
		expect.NoError(n.tb, unix.Unmount(n.Dir, unix.MNT_DETACH))
	}
}
