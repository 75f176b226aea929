package keeper

import (
	"errors"
	"os"
	"syscall"

	"golang.org/x/sys/unix"
)

// waitPidfd returns when the process has exited, which makes its pidfd readable.
func waitPidfd(pidfd *os.File) {
	raw, err := pidfd.SyscallConn()
	if err != nil {
		return
	}
	// Each time that the function returns false, Read parks this goroutine in Go's poller.
	_ = raw.Read(func(fd uintptr) (exited bool) {
		for {
			n, err := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, 0)
			if !errors.Is(err, unix.EINTR) {
				return n > 0
			}
		}
	})
}

// signalPidfd sends a signal to the process. It is safe while another goroutine closes pidfd.
func signalPidfd(pidfd *os.File, signal syscall.Signal) error {
	raw, err := pidfd.SyscallConn()
	if err != nil {
		return err
	}
	var sendErr error
	closedErr := raw.Control(func(fd uintptr) { sendErr = unix.PidfdSendSignal(int(fd), signal, nil, 0) })
	return errors.Join(sendErr, closedErr)
}
