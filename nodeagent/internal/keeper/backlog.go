package keeper

import (
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// stallTimeout is how long a write to a log may take before the disk counts as stalled.
	// Until then a task whose FIFO is full waits, so a disk that is only slow loses nothing.
	stallTimeout = time.Second
	// These bound the output that is held in memory during a stall, for one stream and for all.
	maxBacklog      = 4 << 20
	maxTotalBacklog = 64 << 20
	// backlogPoll is how soon a backlog notices that the stall is over.
	backlogPoll = 20 * time.Millisecond
)

// totalBacklog is how many bytes all the backlogs of this process hold.
var totalBacklog atomic.Int64

// backlog drains a FIFO while a write to its log is stalled, so that the task is not blocked
// on its output. One goroutine calls watch before each write, and take after it.
type backlog struct {
	timer    *time.Timer   // runs drain
	finished chan struct{} // receives when drain returns
	wanted   atomic.Bool   // the write has yet to return

	// These belong to drain between watch and take.
	fd      int
	held    []byte
	dropped int // bytes that came after held, and did not fit
}

// watch has the FIFO drained, unless take is called within stallTimeout.
func (b *backlog) watch(fd int) {
	b.fd = fd
	b.wanted.Store(true)
	if b.timer == nil {
		b.finished = make(chan struct{})
		b.timer = time.AfterFunc(time.Hour, b.drain)
	}
	b.timer.Reset(stallTimeout)
}

// take returns what has been drained since watch, and how many bytes after that were dropped.
func (b *backlog) take() (held []byte, dropped int) {
	if b.timer.Stop() {
		return nil, 0
	}
	b.wanted.Store(false)
	<-b.finished

	held, dropped = b.held, b.dropped
	b.held, b.dropped = nil, 0
	totalBacklog.Add(-int64(len(held)))
	return held, dropped
}

func (b *backlog) drain() {
	buf := buffers.Get().(*[bufferSize]byte)
	defer buffers.Put(buf)

	for b.wanted.Load() {
		n, _ := unix.Read(b.fd, buf[:])
		if n <= 0 {
			_, _ = unix.Poll([]unix.PollFd{{Fd: int32(b.fd), Events: unix.POLLIN}}, int(backlogPoll.Milliseconds()))
			continue
		}
		fits := len(b.held)+n <= maxBacklog && totalBacklog.Load()+int64(n) <= maxTotalBacklog
		if fits && b.dropped == 0 {
			b.held = append(b.held, buf[:n]...)
			totalBacklog.Add(int64(n))
		} else {
			b.dropped += n
		}
	}
	b.finished <- struct{}{}
}
