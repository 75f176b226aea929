package unixsock

import (
	"context"
	"net"

	"golang.org/x/sys/unix"
)

// ListenerPID returns the pid of the process that listens on a socket, or 0.
func ListenerPID(path string) (pid int) {
	conn, err := Dial(context.Background(), path)
	if err != nil {
		return 0
	}
	defer conn.Close()

	raw, err := conn.(*net.UnixConn).SyscallConn()
	if err != nil {
		return 0
	}
	_ = raw.Control(func(fd uintptr) { // If it fails, pid stays 0.
		peer, err := unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED)
		if err == nil {
			pid = int(peer.Pid)
		}
	})
	return pid
}
