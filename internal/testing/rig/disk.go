package rig

import (
	"bufio"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"sync"

	"golang.org/x/sys/unix"

	"muster/internal/testing/expect"
)

// ownDiskInodes is how many inodes a node's own disk has. It is few, so that a task soon uses them up.
const ownDiskInodes = 8000

// OwnDisk gives a node that has not been started a small file system in memory for its data directory.
func (n *Node) OwnDisk(mebibytes int) {
	n.tb.Helper()
	err := unix.Mount("muster-rig", n.Dir, "tmpfs", 0, fmt.Sprintf("size=%dm,nr_inodes=%d,mode=755", mebibytes, ownDiskInodes))
	expect.SkipUnless(n.tb, !errors.Is(err, os.ErrPermission), "root, to mount a tmpfs")
	expect.NoError(n.tb, err)
	n.mounted = true
}

// OwnExt4Disk is OwnDisk with ext4 on a loop device, which StallDisk can stall.
func (n *Node) OwnExt4Disk(mebibytes int) {
	n.tb.Helper()
	_, err := exec.LookPath("mkfs.ext4")
	expect.SkipUnless(n.tb, err == nil && os.Geteuid() == 0, "root and mkfs.ext4, to make a disk")

	image := filepath.Join(TempDir(n.tb), "disk")
	size := fmt.Sprint(mebibytes, "M")
	expect.NoError(n.tb, run(exec.Command("mkfs.ext4", "-q", "-b", "4096", "-N", strconv.Itoa(ownDiskInodes), image, size)))
	expect.NoError(n.tb, run(exec.Command("mount", "-o", "loop", image, n.Dir)))
	n.mounted = true
}

func (n *Node) needOwnDisk() {
	n.tb.Helper()
	if !n.mounted {
		n.tb.Fatalf("node %s has no disk of its own", n.Name)
	}
}

// FillDisk leaves no room on a node's own disk. It can be repeated, to take what has come free.
func (n *Node) FillDisk() (free func()) {
	n.tb.Helper()
	n.needOwnDisk()
	path := filepath.Join(n.Dir, "ballast")
	ballast, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	expect.NoError(n.tb, err)
	defer ballast.Close()
	for _, size := range []int{1 << 20, 4 << 10} {
		block := make([]byte, size)
		for err = nil; err == nil; {
			_, err = ballast.Write(block)
		}
		if !errors.Is(err, unix.ENOSPC) {
			n.tb.Fatal(err)
		}
	}
	return func() { expect.NoError(n.tb, os.Remove(path)) }
}

// UseUpInodes leaves no inode on a node's own disk. It can be repeated.
func (n *Node) UseUpInodes() {
	n.tb.Helper()
	n.needOwnDisk()
	for {
		file, err := os.CreateTemp(n.Dir, "inode-")
		if errors.Is(err, unix.ENOSPC) {
			return
		}
		expect.NoError(n.tb, err)
		file.Close()
	}
}

// StallDisk has every write to a disk from OwnExt4Disk wait, until resume is called or the test ends.
func (n *Node) StallDisk() (resume func()) {
	n.tb.Helper()
	n.needOwnDisk()
	// The shell thaws the disk when its input ends, which it also does if this process is killed.
	cmd := exec.Command("sh", "-c", `trap '' INT TERM; fsfreeze -f "$0" && echo frozen && { read _; fsfreeze -u "$0"; }`, n.Dir)
	cmd.Stderr = os.Stderr
	input, err := cmd.StdinPipe()
	expect.NoError(n.tb, err)
	output, err := cmd.StdoutPipe()
	expect.NoError(n.tb, err)
	expect.NoError(n.tb, cmd.Start())

	resume = sync.OnceFunc(func() { expect.NoError(n.tb, errors.Join(input.Close(), cmd.Wait())) })
	n.tb.Cleanup(resume)
	_, err = bufio.NewReader(output).ReadString('\n')
	expect.NoError(n.tb, err)
	return resume
}

func (n *Node) unmount() {
	if n.mounted {
		expect.NoError(n.tb, unix.Unmount(n.Dir, unix.MNT_DETACH))
	}
}
