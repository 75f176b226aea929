// Package unixsock listens on and dials unix sockets at paths of any length.
// The kernel takes only 107 bytes, and a data directory may be deeper than that.
package unixsock

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
)

// maxPathBytes is the length up to which a path is used as it is.
const maxPathBytes = 100

// ShortPath returns a path to the same socket that the kernel accepts. Any process
// of this user can use it until release is called.
func ShortPath(path string) (short string, release func(), err error) {
	if len(path) <= maxPathBytes {
		return path, func() {}, nil
	}
	dir, err := os.Open(filepath.Dir(path))
	if err != nil {
		return "", nil, err
	}
	short = fmt.Sprintf("/proc/%d/fd/%d/%s", os.Getpid(), dir.Fd(), filepath.Base(path))
	return short, func() { dir.Close() }, nil
}

// Listen replaces any socket at path, so the caller must hold a lock that makes
// it the only listener. Only this user may connect. Close removes the socket.
func Listen(path string) (net.Listener, error) {
	short, release, err := ShortPath(path)
	if err != nil {
		return nil, err
	}
	if err := os.Remove(path); err != nil && !errors.Is(err, fs.ErrNotExist) {
		release()
		return nil, err
	}
	inner, err := net.Listen("unix", short)
	if err != nil {
		release()
		return nil, err
	}
	l := &listener{Listener: inner, release: release}
	if err := os.Chmod(path, 0o600); err != nil {
		return nil, errors.Join(err, l.Close())
	}
	return l, nil
}

// listener keeps a short path valid until Close has removed the socket through it.
type listener struct {
	net.Listener
	release func()
}

func (l *listener) Close() error {
	defer l.release()
	return l.Listener.Close()
}

// Dial connects to the socket at path.
func Dial(ctx context.Context, path string) (net.Conn, error) {
	short, release, err := ShortPath(path)
	if err != nil {
		return nil, err
	}
	defer release()
	return new(net.Dialer).DialContext(ctx, "unix", short)
}

// NewClient returns a gRPC connection to the socket at path.
func NewClient(path string, options ...grpc.DialOption) (*grpc.ClientConn, error) {
	dial := func(ctx context.Context, _ string) (net.Conn, error) { return Dial(ctx, path) }
	options = append(options, grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithContextDialer(dial))
	return grpc.NewClient("passthrough:///localhost", options...)
}
