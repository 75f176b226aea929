package sandbox

import (
	"errors"
	"io"
	"os"

	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/encoding/protodelim"

	"muster/pb"
)

// readyByte is what each end sends when the other may go on. No error's text begins with it.
const readyByte = 0

// Link is a socket pair between a helper and its parent.
type Link struct {
	near *os.File
	// Far is the end for the helper to inherit.
	Far *os.File
}

// NewLink returns a link, which must be closed.
func NewLink() (*Link, error) {
	ends, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	return &Link{near: os.NewFile(uintptr(ends[0]), "link"), Far: os.NewFile(uintptr(ends[1]), "link")}, nil
}

// Close closes both ends, which makes a helper exit if it has not yet become its program.
func (l *Link) Close() {
	l.near.Close()
	l.Far.Close()
}

// Launch sends the request to a helper that has been started, and returns once
// the helper has become the program or has failed. It calls beforeExec when the
// mounts are in place, so that a cgroup joined then is not charged for the helper.
func (l *Link) Launch(req *pb.StartRequest, beforeExec func() error) error {
	l.Far.Close()
	_, _ = protodelim.MarshalTo(l.near, req) // If this fails, so does the read.

	first, err := byteReader{l.near}.ReadByte()
	if err != nil {
		return errors.New("the sandbox ended before it was set up; the task's log may say why")
	}
	if first != readyByte {
		return l.readError([]byte{first})
	}

	if err := beforeExec(); err != nil {
		return err
	}
	if _, err := l.near.Write([]byte{readyByte}); err != nil {
		return err
	}
	return l.readError(nil)
}

// readError reads until the helper's exec or exit closes the link. It returns the error
// that the helper sent, if any, of which prefix has been read already.
func (l *Link) readError(prefix []byte) error {
	rest, _ := io.ReadAll(l.near)
	if text := string(prefix) + string(rest); text != "" {
		return errors.New(text)
	}
	return nil
}

// byteReader adds ReadByte to a reader. Unlike a bufio.Reader, it never reads ahead.
type byteReader struct{ io.Reader }

func (r byteReader) ReadByte() (byte, error) {
	var b [1]byte
	_, err := io.ReadFull(r, b[:])
	return b[0], err
}
