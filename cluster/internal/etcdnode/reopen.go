package etcdnode

import (
	"bytes"
	"errors"
	"io"
	"os"
	"runtime"
	"unsafe"

	"go.etcd.io/etcd/client/pkg/v3/fileutil"
	"go.etcd.io/etcd/server/v3/storage/wal"
	"go.etcd.io/etcd/server/v3/storage/wal/walpb"
	"golang.org/x/sys/unix"

	"muster/internal/base/diskroom"
)

// As etcd opens its log, it gives up blocks that were allocated ahead and asks for them again, and it fails if
// that does. A task may take them in between, and XFS and Btrfs refuse the request on a full disk even for blocks
// that a file still has. etcd has no setting for either of the two places where it asks.

// tightDisk is the free space below which etcd is kept from cutting its last file back.
const tightDisk = 256 << 20

// holdBackSegmentSize is for etcd's goroutine that gets the next files ready. That asks for as much as
// wal.SegmentSizeBytes was when the log was opened, so the size is zero until restore is called.
func (d Dir) holdBackSegmentSize() (restore func()) {
	if !diskroom.RefusesToAllocateAgain(string(d)) {
		return func() {}
	}
	wal.SegmentSizeBytes = 0
	return func() { wal.SegmentSizeBytes = segmentSize }
}

// keepingLogBlocks calls open, which starts etcd. To zero the end of its last file, etcd cuts that back to its records
// and then extends it. If the end is zeros already and the disk is tight, open runs on a thread on which those steps do nothing.
func (d Dir) keepingLogBlocks(open func()) {
	if d.checkFree(tightDisk) == nil {
		open()
		return
	}
	end, length, ok := markCleanEnd(d.lastSegment())
	if !ok {
		open()
		return
	}

	done := make(chan struct{})
	go func() {
		defer close(done)
		runtime.LockOSThread()          // The thread keeps its filter, so it ends with this goroutine.
		_ = ignoreResizing(end, length) // Without the filter, a start fails only if the disk is quite full.
		open()
	}()
	<-done
}

// markCleanEnd returns where the records in a file of the log end, and the file's length. It reports false
// if more than zeros follow them, as after a torn write, or if the database could be given either as its own length.
func markCleanEnd(path string) (end, length int64, ok bool) {
	file, err := os.OpenFile(path, os.O_RDWR, 0)
	if err != nil {
		return 0, 0, false
	}
	defer file.Close()

	decoder := wal.NewDecoder(fileutil.NewFileReader(file))
	var record walpb.Record
	for err == nil {
		err = decoder.Decode(&record)
		if err == nil && record.GetType() == wal.CrcType {
			decoder.UpdateCRC(record.GetCrc())
		}
	}
	end = decoder.LastOffset()
	rest, readErr := io.ReadAll(io.NewSectionReader(file, end, 1<<30))
	isClean := errors.Is(err, io.EOF) && readErr == nil && len(bytes.TrimLeft(rest, "\x00")) == 0
	// The database grows by whole pages, and by 16 MiB or more.
	couldBeDatabase := end%4096 == 0 && end >= 16<<20
	if !isClean || end == 0 || couldBeDatabase {
		return 0, 0, false
	}

	// To lengthen a file frees none of its blocks.
	length = end + int64(len(rest))
	if length%4096 == 0 {
		length += 8
		err = file.Truncate(length)
		return end, length, err == nil
	}
	return end, length, true
}

// ignoreResizing has the kernel answer two kinds of call on this thread by itself: ftruncate to
// either length succeeds, and fallocate with the mode zero is not supported. The room's own calls have another mode.
func ignoreResizing(first, second int64) error {
	const (
		load    = unix.BPF_LD | unix.BPF_W | unix.BPF_ABS
		ifEqual = unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K
		answer  = unix.BPF_RET | unix.BPF_K
		// These are offsets in struct seccomp_data.
		call           = 0
		secondArgument = 24
		itsHighHalf    = 28
	)
	filter := []unix.SockFilter{
		{Code: load, K: call},
		{Code: ifEqual, K: unix.SYS_FALLOCATE, Jf: 3},
		{Code: load, K: secondArgument},
		{Code: ifEqual, K: 0, Jf: 8},
		{Code: answer, K: unix.SECCOMP_RET_ERRNO | uint32(unix.EOPNOTSUPP)},

		{Code: ifEqual, K: unix.SYS_FTRUNCATE, Jf: 6},
		{Code: load, K: itsHighHalf},
		{Code: ifEqual, K: 0, Jf: 4},
		{Code: load, K: secondArgument},
		{Code: ifEqual, K: uint32(first), Jt: 1},
		{Code: ifEqual, K: uint32(second), Jf: 1},
		{Code: answer, K: unix.SECCOMP_RET_ERRNO}, // An error number of zero is success.

		{Code: answer, K: unix.SECCOMP_RET_ALLOW},
	}
	if err := unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0); err != nil {
		return err
	}
	program := unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
	_, _, errno := unix.Syscall(unix.SYS_PRCTL, unix.PR_SET_SECCOMP, unix.SECCOMP_MODE_FILTER, uintptr(unsafe.Pointer(&program)))
	if errno != 0 {
		return errno
	}
	return nil
}
