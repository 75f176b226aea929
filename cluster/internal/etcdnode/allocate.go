package etcdnode

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"go.etcd.io/etcd/server/v3/storage/wal"
	"golang.org/x/sys/unix"

	"muster/internal/base/diskroom"
	"muster/store"
)

// This file gives etcd's files their blocks. Blocks pass from one use to the next
// by a change of name, since any that were freed could be taken by a task at once.

const (
	// segmentSize is the size past which etcd begins another file of its log.
	segmentSize = 8 << 20
	// segmentRoom is what a file of the log is given. etcd looks at the size only after a write.
	segmentRoom = segmentSize + store.MaxTxnBytes
	// databaseRoom is what is allocated past the end of the database. It holds what two files of the log can bring.
	databaseRoom = 24 << 20
)

// etcd has no other way to set this. With its own 64 MB, a few files would take most of a small disk.
func init() { wal.SegmentSizeBytes = segmentSize }

// nextSegments are the files that etcd takes in turn for its log. It holds one ready at all times, and takes the
// other as soon as it has used that one. It uses them as they are if they exist, and passes over any other .tmp file.
var nextSegments = []string{"0.tmp", "1.tmp"}

const (
	// spareSegment takes the place of one of nextSegments that etcd has used.
	spareSegment = "spare.tmp"
	// heldPrefix marks a second name of one of nextSegments.
	heldPrefix = "held-"
)

func (d Dir) segmentPath(name string) string { return filepath.Join(d.walPath(), name) }

// lastSegment returns the path of the file that etcd writes to, or "" if it has no log.
func (d Dir) lastSegment() string {
	entries, _ := os.ReadDir(d.walPath()) // etcd says what is wrong with a log that cannot be read.
	for _, entry := range slices.Backward(entries) {
		if strings.HasSuffix(entry.Name(), ".wal") {
			return d.segmentPath(entry.Name())
		}
	}
	return ""
}

// allocate sees to the files in the order in which etcd will need them. It does nothing before etcd has a log.
func (d Dir) allocate() error {
	last := d.lastSegment()
	if last == "" {
		return nil
	}
	for _, name := range nextSegments {
		if _, err := os.Lstat(d.segmentPath(name)); errors.Is(err, fs.ErrNotExist) {
			_ = os.Rename(d.segmentPath(spareSegment), d.segmentPath(name)) // With no spare, the file is made below.
		}
	}

	if err := diskroom.Allocate(last, segmentRoom); err != nil {
		return err
	}
	database, err := os.Stat(d.databasePath())
	if err != nil {
		return err
	}
	if err := diskroom.Allocate(d.databasePath(), database.Size()+databaseRoom); err != nil {
		return err
	}
	for _, name := range slices.Concat(nextSegments, []string{spareSegment}) {
		if err := diskroom.Allocate(d.segmentPath(name), segmentRoom); err != nil {
			return err
		}
	}
	return nil
}

// checkFree returns the error of a full disk if less than that is free.
func (d Dir) checkFree(bytes int64) error {
	space, err := diskroom.SpaceAt(string(d))
	if err == nil && space.FreeBytes < bytes {
		return &fs.PathError{Op: "allocate", Path: d.walPath(), Err: unix.ENOSPC}
	}
	return err
}

// holdSegments gives each of nextSegments a second name, because etcd removes the one that it holds ready as it stops.
func (d Dir) holdSegments() {
	for _, name := range nextSegments {
		_ = os.Link(d.segmentPath(name), d.segmentPath(heldPrefix+name)) // If this fails, the next start allocates another.
	}
}

// recoverSegments undoes holdSegments, and puts back a file that etcd has removed. etcd must not be running.
func (d Dir) recoverSegments() {
	for _, name := range nextSegments {
		held := d.segmentPath(heldPrefix + name)
		// A file that has another name too may have become a part of the log.
		var stat unix.Stat_t
		if err := unix.Lstat(held, &stat); err == nil && stat.Nlink == 1 && isBlank(held) {
			_ = os.Rename(held, d.segmentPath(name))
		}
		_ = os.Remove(held)
	}

	// etcd starts with the first, so if only one has its blocks, it must be that.
	first, second := d.segmentPath(nextSegments[0]), d.segmentPath(nextSegments[1])
	if !hasBlocks(first) && hasBlocks(second) {
		_ = os.Rename(second, first) // If this fails, the first is allocated if there is room.
	}
}

func hasBlocks(segment string) bool {
	var stat unix.Stat_t
	return unix.Lstat(segment, &stat) == nil && stat.Blocks*512 >= segmentSize
}

// isBlank reports whether etcd has written no record to a file. Each begins with its length.
func isBlank(path string) bool {
	file, err := os.Open(path)
	if err != nil {
		return false
	}
	defer file.Close()
	var length [8]byte
	_, err = file.ReadAt(length[:], 0)
	return err == nil && length == [8]byte{}
}

// subdirs are the directories in which etcd makes files.
func (d Dir) subdirs() []string {
	return []string{string(d), filepath.Dir(d.walPath()), filepath.Dir(d.databasePath()), d.walPath()}
}

// probeName is the name that etcd gives its probes.
const probeName = ".touch"

// makeProbes makes the empty files with which etcd, as it starts, tries whether it can write to its directories.
// They are links to one that is kept for this, because on XFS even a new empty file needs free blocks.
func (d Dir) makeProbes() error {
	kept := filepath.Join(filepath.Dir(d.walPath()), "probe")
	if err := os.WriteFile(kept, nil, 0o600); err != nil {
		return err
	}
	for _, dir := range d.subdirs() {
		if err := os.Link(kept, filepath.Join(dir, probeName)); diskroom.IsNoRoom(err) {
			return err
		}
	}
	return nil
}

func (d Dir) removeProbes() {
	for _, dir := range d.subdirs() {
		_ = os.Remove(filepath.Join(dir, probeName)) // etcd has removed those that it used.
	}
}

// TrimSpares gives back the disk of unused log files that are larger than they need be. etcd must not be running.
func (d Dir) TrimSpares() {
	for _, name := range nextSegments {
		if info, err := os.Stat(d.segmentPath(name)); err == nil && info.Size() > segmentRoom {
			_ = os.Truncate(d.segmentPath(name), segmentRoom) // If this fails, the file serves as it is.
		}
	}
}
