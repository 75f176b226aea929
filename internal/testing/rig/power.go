package rig

import (
	"os"
	"os/exec"
	"path/filepath"

	"golang.org/x/sys/unix"

	"muster/internal/testing/expect"
)

// These are EXT4_IOC_SHUTDOWN, and its argument for dropping whatever has not been synced.
const (
	ext4Shutdown   = 0x8004587d
	ext4NoLogFlush = 2
)

// PowerSwitch cuts the power of one node.
type PowerSwitch struct {
	node  *Node
	image string // the file that holds the node's disk
}

// PowerSwitch gives a node that has not been started an ext4 disk for its data directory, and returns its switch.
func (n *Node) PowerSwitch() *PowerSwitch {
	n.tb.Helper()
	_, err := exec.LookPath("mkfs.ext4")
	expect.SkipUnless(n.tb, err == nil && os.Geteuid() == 0, "root and mkfs.ext4, to cut a disk's power")

	s := &PowerSwitch{node: n, image: filepath.Join(TempDir(n.tb), "disk")}
	expect.NoError(n.tb, run(exec.Command("mkfs.ext4", "-q", "-E", "lazy_itable_init=1,lazy_journal_init=1", s.image, "4G")))
	s.mount()
	return s
}

func (s *PowerSwitch) mount() {
	s.node.tb.Helper()
	expect.NoError(s.node.tb, run(exec.Command("mount", "-o", "loop,noinit_itable", s.image, s.node.Dir)))
	s.node.mounted = true
}

// Cut ends all of the node's processes, and loses what they have not synced. The node can then be started again.
func (s *PowerSwitch) Cut() {
	n := s.node
	n.tb.Helper()
	n.Crash()
	dir, err := os.Open(n.Dir)
	expect.NoError(n.tb, err)
	expect.NoError(n.tb, unix.IoctlSetPointerInt(int(dir.Fd()), ext4Shutdown, ext4NoLogFlush))
	dir.Close()
	expect.NoError(n.tb, unix.Unmount(n.Dir, unix.MNT_DETACH))
	n.mounted = false

	// Another test's mount namespace may keep the dead file system on its loop device, so a copy is mounted.
	dead := s.image
	s.image += "+"
	expect.NoError(n.tb, run(exec.Command("cp", "--sparse=always", dead, s.image)))
	expect.NoError(n.tb, os.Remove(dead))
	s.mount()
	expect.NoError(n.tb, os.RemoveAll(filepath.Join(n.Dir, "lease")))
}
