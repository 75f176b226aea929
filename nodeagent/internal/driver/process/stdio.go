package process

import (
	"errors"
	"io"
	"os"
	"os/exec"
	"slices"
	"sync"
	"time"

	"github.com/creack/pty"
	"golang.org/x/sys/unix"

	"muster/nodeagent/internal/driver"
	"muster/pb"
)

const (
	// drainTimeout is how long more output is waited for after a command has ended,
	// in case something that it started still holds its pipe.
	drainTimeout = 100 * time.Millisecond
	// maxDrainReads bounds the reads after a command's end. They take more than a
	// pipe holds, so any further output is from a process that it left behind.
	maxDrainReads = 64
)

// stdio connects a child process to the streams of a driver.Command.
type stdio struct {
	childEnds, ownEnds []*os.File
	// feeders pass input to the child. Nothing waits for them, since a read of the command's Stdin cannot be interrupted.
	feeders []func()
	outputs map[*os.File]io.Writer // where to copy what is read from each of our ends

	exited  chan struct{} // closed when the child has ended
	copying sync.WaitGroup
}

func newStdio() *stdio {
	return &stdio{outputs: map[*os.File]io.Writer{}, exited: make(chan struct{})}
}

// connectPipes gives the child a pipe for each stream. Outputs that go to the same writer share one, which keeps their order.
func (s *stdio) connectPipes(cmd *exec.Cmd, c driver.Command) error {
	stdout, err := s.outputPipe(c.Stdout)
	if err != nil {
		return err
	}
	stderr := stdout
	if c.Stderr != c.Stdout {
		stderr, err = s.outputPipe(c.Stderr)
		if err != nil {
			return err
		}
	}
	cmd.Stdout = stdout
	cmd.Stderr = stderr
	if c.Stdin == nil {
		return nil
	}

	childEnd, ownEnd, err := os.Pipe()
	if err != nil {
		return err
	}
	s.childEnds = append(s.childEnds, childEnd)
	s.ownEnds = append(s.ownEnds, ownEnd)
	cmd.Stdin = childEnd
	s.feeders = append(s.feeders, func() {
		_, _ = io.Copy(ownEnd, c.Stdin)
		ownEnd.Close()
	})
	return nil
}

// outputPipe returns the child's end of a pipe whose content goes to w.
func (s *stdio) outputPipe(w io.Writer) (*os.File, error) {
	ownEnd, childEnd, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	s.childEnds = append(s.childEnds, childEnd)
	s.ownEnds = append(s.ownEnds, ownEnd)
	s.outputs[ownEnd] = w
	return childEnd, nil
}

// connectTerminal gives the child a pseudo-terminal as all three streams, and as its controlling terminal.
func (s *stdio) connectTerminal(cmd *exec.Cmd, c driver.Command) error {
	blocking, childEnd, err := pty.Open()
	if err != nil {
		return err
	}
	defer blocking.Close()
	s.childEnds = append(s.childEnds, childEnd)

	// A non-blocking copy is one that Go's poller waits on, so that a read of it can be interrupted.
	fd, err := unix.FcntlInt(blocking.Fd(), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return err
	}
	_ = unix.SetNonblock(fd, true)
	terminal := os.NewFile(uintptr(fd), "terminal")
	s.ownEnds = append(s.ownEnds, terminal)
	s.outputs[terminal] = c.Stdout

	cmd.Stdin, cmd.Stdout, cmd.Stderr = childEnd, childEnd, childEnd
	cmd.SysProcAttr.Setctty = true
	resize(terminal, c.Terminal.Size)

	passInput := func() { _, _ = io.Copy(terminal, c.Stdin) }
	passSizes := func() {
		for {
			select {
			case size := <-c.Terminal.Resized:
				resize(terminal, size)
			case <-s.exited:
				return
			}
		}
	}
	s.feeders = append(s.feeders, passInput, passSizes)
	return nil
}

// resize goes through SyscallConn, because Fd would put the file back in blocking mode.
func resize(terminal *os.File, size *pb.TerminalSize) {
	raw, err := terminal.SyscallConn()
	if err != nil {
		return
	}
	winsize := &unix.Winsize{Row: uint16(size.GetRows()), Col: uint16(size.GetColumns())}
	_ = raw.Control(func(fd uintptr) { _ = unix.IoctlSetWinsize(int(fd), unix.TIOCSWINSZ, winsize) })
}

// start begins to copy, once the child has been started and so has its own ends.
func (s *stdio) start() {
	for _, file := range s.childEnds {
		file.Close()
	}
	for _, feed := range s.feeders {
		go feed()
	}
	for pipe, w := range s.outputs {
		s.copying.Go(func() { _, _ = io.Copy(w, &drainingReader{pipe: pipe}) })
	}
}

// drain waits for the rest of the output, once the child has ended.
func (s *stdio) drain() {
	close(s.exited)
	for pipe := range s.outputs {
		_ = pipe.SetReadDeadline(time.Now()) // this tells the drainingReader
	}
	s.copying.Wait()
}

func (s *stdio) close() {
	for _, file := range slices.Concat(s.ownEnds, s.childEnds) {
		file.Close()
	}
}

// drainingReader takes all that a process has left in a pipe, however slowly that is passed on.
// Once the pipe's deadline has passed, it ends when the pipe has been empty for drainTimeout.
type drainingReader struct {
	pipe      *os.File
	lateReads int
}

func (r *drainingReader) Read(p []byte) (int, error) {
	n, err := r.pipe.Read(p)
	if !errors.Is(err, os.ErrDeadlineExceeded) || r.lateReads >= maxDrainReads {
		return n, err
	}
	r.lateReads++
	_ = r.pipe.SetReadDeadline(time.Now().Add(drainTimeout))
	return r.pipe.Read(p)
}
