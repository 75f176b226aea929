package keeper

import (
	"errors"
	"fmt"
	"os"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"muster/nodeagent/internal/tasklog"
	"muster/pb"
)

const (
	bufferSize = 64 << 10
	// maxFinalReads bounds what is read from a FIFO after its task has ended. A FIFO holds
	// at most 1 MiB, but a process that has escaped the task's tree may write without end.
	maxFinalReads = 32
)

// outputStreams are in the order of their descriptors, 1 and 2.
var outputStreams = []pb.LogCursor_Stream{pb.LogCursor_stdout, pb.LogCursor_stderr}

// buffers are borrowed for one read at a time, so that a quiet task holds none.
var buffers = sync.Pool{New: func() any { return new([bufferSize]byte) }}

// openStdio returns the descriptors for the task's standard input, output and error.
//
// The task's FIFOs are open for reading as well as writing. So while there is no
// keeper, its output waits in them and it gets no SIGPIPE.
func (p *process) openStdio() ([]uintptr, error) {
	paths := []string{os.DevNull, os.DevNull, os.DevNull}
	if !p.record.Load().Logs.GetDisabled() {
		for i, stream := range outputStreams {
			paths[1+i] = p.fifoPath(stream)
		}
	}

	var fds []uintptr
	for _, path := range paths {
		fd, err := unix.Open(path, unix.O_RDWR|unix.O_CLOEXEC, 0)
		if err != nil {
			closeAll(fds)
			return nil, fmt.Errorf("opening %s: %w", path, err)
		}
		fds = append(fds, uintptr(fd))
	}
	return fds, nil
}

func closeAll(fds []uintptr) {
	for _, fd := range fds {
		unix.Close(int(fd))
	}
}

// output copies one FIFO to one log.
type output struct {
	fifo       *os.File
	raw        syscall.RawConn // of fifo
	log        *tasklog.Writer
	unrecorded *sync.RWMutex // the keeper's
	done       chan struct{} // closed when run has returned
	backlog    backlog
}

// openOutputs starts copying the task's FIFOs to its logs.
func (p *process) openOutputs() error {
	record := p.record.Load()
	if record.Logs.GetDisabled() {
		return nil
	}
	maxFiles := record.Logs.GetMaxFiles()
	maxSize := int64(record.Logs.GetMaxFileSize()) << 20

	for _, stream := range outputStreams {
		fifo, err := os.OpenFile(p.fifoPath(stream), os.O_RDWR|unix.O_NONBLOCK, 0)
		if err != nil {
			return err
		}
		raw, err := fifo.SyscallConn()
		if err != nil {
			return errors.Join(err, fifo.Close())
		}
		o := &output{
			fifo:       fifo,
			raw:        raw,
			log:        tasklog.NewWriter(record.LogDir, tasklog.Stream{Task: p.key.Task, Kind: stream}, maxFiles, maxSize),
			unrecorded: &p.keeper.unrecorded,
			done:       make(chan struct{}),
		}
		p.outputs = append(p.outputs, o)
		go o.run()
	}
	return nil
}

// run copies output as it comes, until close sets a deadline on the FIFO.
func (o *output) run() {
	defer close(o.done)
	for {
		if err := o.raw.Read(o.copyOnce); err != nil {
			return
		}
	}
}

// copyOnce moves what one read returns to the log. It returns false if the FIFO was empty.
func (o *output) copyOnce(fd uintptr) bool {
	o.unrecorded.RLock()
	defer o.unrecorded.RUnlock()
	buf := buffers.Get().(*[bufferSize]byte)
	defer buffers.Put(buf)

	n, err := unix.Read(int(fd), buf[:])
	if n > 0 {
		o.append(int(fd), buf[:n])
	}
	return n > 0 || errors.Is(err, unix.EINTR)
}

// append writes output to the log, and then whatever the task has written while the disk kept that waiting.
func (o *output) append(fd int, p []byte) {
	for dropped := 0; len(p) > 0 || dropped > 0; {
		o.backlog.watch(fd)
		o.log.Append(p)
		o.log.NoteDropped(dropped)
		p, dropped = o.backlog.take()
	}
}

// close ends run, copies what is left in the FIFO, and closes the log.
func (o *output) close() {
	_ = o.fifo.SetReadDeadline(time.Now())
	<-o.done

	_ = o.raw.Control(func(fd uintptr) {
		for range maxFinalReads {
			if more := o.copyOnce(fd); !more {
				return
			}
		}
	})
	o.log.Close()
	o.fifo.Close()
}
