package etcdnode

import (
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// snapSink takes the small .snap file that etcd writes at each snapshot.
//
// etcd never reads that file, since it starts from its log and its database, but it ends the
// process if it cannot write it. Room cannot be allocated ahead for it either, because etcd
// truncates the file as it opens it. So for that moment its name is a link to a file in memory.
type snapSink struct {
	dir    string
	memory *os.File
	inUse  string // the link's path while etcd writes to it; only etcd's applying goroutine uses this
}

func newSnapSink(d Dir) (*snapSink, error) {
	fd, err := unix.MemfdCreate("etcd-snap", unix.MFD_CLOEXEC)
	if err != nil {
		return nil, os.NewSyscallError("memfd_create", err)
	}
	s := &snapSink{dir: filepath.Dir(d.databasePath()), memory: os.NewFile(uintptr(fd), "etcd-snap")}
	s.removeLinks()
	return s, nil
}

// idlePath is where the link waits. Moving it takes no inode and no block, unlike making it.
func (s *snapSink) idlePath() string { return filepath.Join(s.dir, "sink") }

// removeLinks removes the link, wherever this process or an earlier one has left it.
func (s *snapSink) removeLinks() {
	entries, _ := os.ReadDir(s.dir) // A new member has no directory yet.
	for _, entry := range entries {
		if entry.Type() == fs.ModeSymlink && entry.Name() != "db" {
			_ = os.Remove(filepath.Join(s.dir, entry.Name()))
		}
	}
}

// link makes the link, unless it exists. It does nothing if this process may not follow it, or before etcd has its directory.
func (s *snapSink) link() error {
	target := fmt.Sprintf("/proc/%d/fd/%d", os.Getpid(), s.memory.Fd())
	if unix.Access(target, unix.W_OK) != nil {
		return nil
	}
	err := os.Symlink(target, s.idlePath())
	if os.IsExist(err) || os.IsNotExist(err) {
		return nil
	}
	return err
}

// divert puts the link in the place of the file of that snapshot, and reports whether it could.
func (s *snapSink) divert(term, index uint64) bool {
	s.inUse = filepath.Join(s.dir, fmt.Sprintf("%016x-%016x.snap", term, index))
	if err := os.Rename(s.idlePath(), s.inUse); err != nil {
		s.inUse = ""
	}
	return s.inUse != ""
}

// restore takes the link back, for the next time.
func (s *snapSink) restore() {
	if s.inUse != "" {
		_ = os.Rename(s.inUse, s.idlePath()) // If this fails, the next snapshot goes to the disk.
		s.inUse = ""
	}
}

func (s *snapSink) close() {
	s.removeLinks()
	s.memory.Close()
}
