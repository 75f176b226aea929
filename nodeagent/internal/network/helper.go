package network

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"time"

	"github.com/miekg/dns"
	"golang.org/x/sys/unix"
	"golang.zx2c4.com/wireguard/conn"
	"golang.zx2c4.com/wireguard/device"
	"golang.zx2c4.com/wireguard/ipc"
	"golang.zx2c4.com/wireguard/tun"

	"muster/nodeagent/internal/nameserver"
)

// This file is the helper: a process that does WireGuard for a node, and takes its tasks' DNS queries.
// It has no state but what the agent gives it, and outlives the agent.

// HelperCommand is the hidden command that the helper runs.
const HelperCommand = "network-helper"

// helperReady is what the helper prints once it serves. Anything else is why it cannot.
const helperReady = "ready\n"

// helperTimeout bounds the wait for that.
const helperTimeout = 30 * time.Second

// RunHelper is the helper. It returns only if it fails.
func RunHelper(dataDir string, gateway netip.Addr, report io.WriteCloser) error {
	control, tunnel, err := layoutIn(dataDir).setUpHelper(gateway)
	if err != nil {
		fmt.Fprint(report, err)
		return err
	}
	fmt.Fprint(report, helperReady)
	report.Close()

	for {
		conn, err := control.Accept()
		if err != nil {
			return err
		}
		go tunnel.IpcHandle(conn)
	}
}

func (l layout) setUpHelper(gateway netip.Addr) (control net.Listener, tunnel *device.Device, err error) {
	// The descriptor stays open, and so the lock held, for the life of the process.
	lock, err := unix.Open(l.helperLock(), unix.O_RDWR|unix.O_CREAT|unix.O_CLOEXEC, 0o600)
	if err == nil {
		err = unix.FcntlFlock(uintptr(lock), unix.F_SETLK, &unix.Flock_t{Type: unix.F_WRLCK})
	}
	if err != nil {
		return nil, nil, fmt.Errorf("%s: %w", l.helperLock(), err)
	}

	relay := &nameRelay{socket: l.namesSocket(), last: map[relayKey]*dns.Msg{}}
	names := nameserver.New(nameserver.Config{Upstreams: nameserver.HostUpstreams, Enclosed: true, Local: relay.answer})
	// Only the device and the DNS port are in the router. The tunnel's UDP port, and the forwarded queries, are the host's.
	err = l.router().do(func() error {
		fd, err := openTUN(l.hostName())
		if err != nil {
			return err
		}
		link, _, err := tun.CreateUnmonitoredTUNFromFD(fd)
		if err != nil {
			return err
		}
		tunnel = device.NewDevice(link, conn.NewDefaultBind(), device.NewLogger(device.LogLevelSilent, ""))
		return names.Listen(netip.AddrPortFrom(gateway, 53).String())
	})
	if err != nil {
		return nil, nil, err
	}

	socket, err := ipc.UAPIOpen(l.hostName())
	if err != nil {
		return nil, nil, err
	}
	control, err = ipc.UAPIListen(l.hostName(), socket)
	return control, tunnel, errors.Join(err, tunnel.Up())
}

// helperPID returns the id of the node's helper, or 0 if none runs.
func (l layout) helperPID() int {
	file, err := os.Open(l.helperLock())
	if err != nil {
		return 0
	}
	defer file.Close()
	lock := unix.Flock_t{Type: unix.F_WRLCK}
	if unix.FcntlFlock(file.Fd(), unix.F_GETLK, &lock) != nil || lock.Type == unix.F_UNLCK {
		return 0
	}
	return int(lock.Pid)
}

// startHelper returns once a new helper serves.
func (l layout) startHelper(gateway netip.Addr) error {
	// This path leads to the running build, even if its file has been replaced.
	cmd := exec.Command("/proc/self/exe", HelperCommand, "--data-dir", filepath.Dir(string(l)), "--gateway", gateway.String())
	cmd.Args[0] = "muster"
	cmd.Dir = "/"
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	report, err := cmd.StdoutPipe()
	if err == nil {
		err = cmd.Start()
	}
	if err != nil {
		return err
	}

	defer time.AfterFunc(helperTimeout, func() { _ = cmd.Process.Kill() }).Stop()
	said, _ := io.ReadAll(report) // What could not be read is not "ready".
	go func() { _ = cmd.Wait() }()
	if string(said) != helperReady {
		return fmt.Errorf("the network's helper has not started: %s", said)
	}
	return nil
}

// awaitExit returns when a process, which need not be a child, has ended, or when ctx has.
func awaitExit(ctx context.Context, pid int) {
	fd, err := unix.PidfdOpen(pid, 0)
	if err != nil {
		return
	}
	_ = unix.SetNonblock(fd, true) // It fails only for a bad descriptor.
	process := os.NewFile(uintptr(fd), "process")
	defer process.Close()
	defer context.AfterFunc(ctx, func() { _ = process.SetDeadline(time.Unix(0, 1)) })()

	if raw, err := process.SyscallConn(); err == nil {
		_ = raw.Read(func(fd uintptr) bool { // An error is the end of ctx.
			ready, _ := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, 0)
			return ready > 0
		})
	}
}

// stopHelper ends the node's helper, if one runs.
func (l layout) stopHelper() {
	if pid := l.helperPID(); pid > 0 && unix.Kill(pid, unix.SIGKILL) == nil {
		awaitExit(context.Background(), pid)
	}
	_ = os.Remove(filepath.Join("/var/run/wireguard", l.hostName()+".sock")) // It may never have been made.
}
