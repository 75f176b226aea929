package etcdnode

import (
	"runtime"
	"unsafe"

	"go.etcd.io/etcd/server/v3/storage/wal"
	"golang.org/x/sys/unix"

	"muster/internal/base/diskroom"
)

// etcd asks for the blocks of its log files with fallocate, and fails if that does. XFS and Btrfs refuse
// the call on a full disk even for blocks that the file has. The room has allocated those already,
// so there etcd is kept from asking. It has no setting for that, and asks in two places.

// holdBackSegmentSize is for the goroutine that gets the next files ready. That asks for as much as
// wal.SegmentSizeBytes was when the log was opened, so the size is zero until restore is called.
func (d Dir) holdBackSegmentSize() (restore func()) {
	if !diskroom.RefusesToAllocateAgain(string(d)) {
		return func() {}
	}
	wal.SegmentSizeBytes = 0
	return func() { wal.SegmentSizeBytes = segmentSize }
}

// withoutPreallocation is for the call that opens the log, which asks for all of the last file. It runs open
// on a thread to which the kernel says that it cannot preallocate, and etcd then only sets the file's length.
func withoutPreallocation(open func()) {
	done := make(chan struct{})
	go func() {
		defer close(done)
		runtime.LockOSThread()    // The thread keeps its filter, so it ends with this goroutine.
		_ = refusePreallocation() // Without the filter, a start fails only if the disk is quite full.
		open()
	}()
	<-done
}

// refusePreallocation has fallocate fail on this thread if its mode is zero. The room's own calls have another mode.
func refusePreallocation() error {
	const (
		load      = unix.BPF_LD | unix.BPF_W | unix.BPF_ABS
		ifEqual   = unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K
		answer    = unix.BPF_RET | unix.BPF_K
		callAt    = 0  // the offset of the system call's number in struct seccomp_data
		secondArg = 24 // the same for the low half of its second argument
	)
	filter := []unix.SockFilter{
		{Code: load, K: callAt},
		{Code: ifEqual, K: unix.SYS_FALLOCATE, Jf: 3},
		{Code: load, K: secondArg},
		{Code: ifEqual, K: 0, Jf: 1},
		{Code: answer, K: unix.SECCOMP_RET_ERRNO | uint32(unix.EOPNOTSUPP)},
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
