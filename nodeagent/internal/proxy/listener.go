package proxy

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"os"
	"slices"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"muster/internal/base/loop"
)

// These bound what clients can take.
const (
	maxConnections         = 16_384 // on each port
	maxConnectionsOfClient = 4096
	maxStreams             = 250 // on one HTTP/2 connection
	maxRequests            = 32_768
	maxRequestsOfRoute     = 16_384
	maxRequestsOfClient    = 8192
	maxHeaderBytes         = 64 << 10
	headerTimeout          = 10 * time.Second
	idleTimeout            = 2 * time.Minute
	// stallTimeout is how long a client may send nothing of a body, or take nothing of an answer.
	stallTimeout = time.Minute
)

// firstInheritedFile is the descriptor of a successor's first socket.
const firstInheritedFile = 3

// listener is one of the proxy's ports. It closes at once a connection that is one too many.
type listener struct {
	*net.TCPListener
	hasTLS  bool
	trusted []netip.Prefix
	idle    chan struct{} // receives when its last connection has been closed

	mu       sync.Mutex // guards the fields below
	count    int
	byClient map[netip.Addr]int
}

// listen opens the ports, or takes them from the descriptors that a successor is given.
func listen(settings Settings, inherits bool) ([]*listener, error) {
	var listeners []*listener
	for i, address := range []string{settings.HTTP, settings.HTTPS} {
		if address == "" {
			continue
		}
		var socket net.Listener
		var err error
		if inherits {
			file := os.NewFile(uintptr(firstInheritedFile+len(listeners)), address)
			socket, err = net.FileListener(file)
			file.Close()
		} else {
			config := net.ListenConfig{Control: setUserTimeout(stallTimeout)}
			config.SetMultipathTCP(false) // It lacks that timeout.
			socket, err = config.Listen(context.Background(), "tcp", address)
		}
		if err != nil {
			return nil, err
		}
		listeners = append(listeners, &listener{
			TCPListener: socket.(*net.TCPListener),
			hasTLS:      i == 1,
			trusted:     settings.Trusted,
			idle:        make(chan struct{}, 1),
			byClient:    map[netip.Addr]int{},
		})
	}
	return listeners, nil
}

// setUserTimeout has the kernel end a connection whose other end takes none of what is sent for that long.
func setUserTimeout(timeout time.Duration) func(_, _ string, socket syscall.RawConn) error {
	return func(_, _ string, socket syscall.RawConn) (err error) {
		set := func(fd uintptr) {
			err = unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_USER_TIMEOUT, int(timeout.Milliseconds()))
		}
		controlErr := socket.Control(set)
		return errors.Join(controlErr, err)
	}
}

// file returns a copy of the socket. Unlike the listener's own method, it leaves the socket non-blocking.
func (l *listener) file() (*os.File, error) {
	socket, err := l.SyscallConn()
	if err != nil {
		return nil, err
	}
	var copied int
	controlErr := socket.Control(func(fd uintptr) { copied, err = unix.FcntlInt(fd, unix.F_DUPFD_CLOEXEC, 0) })
	if err := errors.Join(controlErr, err); err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(copied), "listener"), nil
}

func stopListening(l *net.TCPListener) error {
	socket, err := l.SyscallConn()
	if err != nil {
		return err
	}
	controlErr := socket.Control(func(fd uintptr) { err = unix.Shutdown(int(fd), unix.SHUT_RD) })
	return errors.Join(controlErr, err)
}

func isTrusted(trusted []netip.Prefix, peer netip.Addr) bool {
	return slices.ContainsFunc(trusted, func(p netip.Prefix) bool { return p.Contains(peer) })
}

// clientKey returns what a client's limits are counted by. One customer has a whole network of IPv6 addresses.
func clientKey(address netip.Addr) netip.Addr {
	if address.Is6() {
		return netip.PrefixFrom(address, 64).Masked().Addr()
	}
	return address
}

func (l *listener) Accept() (net.Conn, error) {
	for {
		conn, err := l.AcceptTCP()
		if err != nil {
			return nil, err
		}
		client := conn.RemoteAddr().(*net.TCPAddr).AddrPort().Addr().Unmap()
		isLimited := !isTrusted(l.trusted, client)
		client = clientKey(client)
		if l.admit(client, isLimited) {
			return &countedConn{TCPConn: conn, release: sync.OnceFunc(func() { l.release(client) })}, nil
		}
		conn.Close()
	}
}

func (l *listener) admit(client netip.Addr, isLimited bool) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.count >= maxConnections || (isLimited && l.byClient[client] >= maxConnectionsOfClient) {
		return false
	}
	l.count++
	l.byClient[client]++
	return true
}

func (l *listener) release(client netip.Addr) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.count--
	l.byClient[client]--
	if l.byClient[client] == 0 {
		delete(l.byClient, client)
	}
	if l.count == 0 {
		loop.Notify(l.idle)
	}
}

// awaitIdle returns when the listener has no connection, or ctx has ended.
func (l *listener) awaitIdle(ctx context.Context) {
	for ctx.Err() == nil {
		l.mu.Lock()
		count := l.count
		l.mu.Unlock()
		if count == 0 {
			return
		}
		select {
		case <-l.idle:
		case <-ctx.Done():
		}
	}
}

type countedConn struct {
	*net.TCPConn
	release func()
}

func (c *countedConn) Close() error {
	c.release()
	return c.TCPConn.Close()
}
