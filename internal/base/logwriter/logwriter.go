// Package logwriter writes a log to a file or pipe that may stall, without stalling its callers.
package logwriter

import (
	"bytes"
	"io"
	"sync"
	"time"
)

const (
	// stallTimeout is how long one record may take before the destination counts as stalled.
	stallTimeout = 50 * time.Millisecond
	// maxQueued bounds the bytes that wait for a stalled destination.
	maxQueued = 1 << 20
)

// Writer passes records on in order. As a rule a record is out when Write returns, so the
// last words of a process are not lost. Once the destination stalls, Write returns at once until
// that has caught up: records wait in memory, and those that do not fit are dropped and counted.
type Writer struct {
	out    io.Writer
	notice func(dropped int) []byte

	mu      sync.Mutex // guards the fields below, and is never held across I/O
	queue   [][]byte
	queued  int           // the bytes in queue
	dropped int           // records that came after those in queue
	idle    chan struct{} // closed when the goroutine that writes has ended; nil while there is none
	stalled bool
}

// New returns a Writer to out. notice makes the record which says how many were dropped.
func New(out io.Writer, notice func(dropped int) []byte) *Writer {
	return &Writer{out: out, notice: notice}
}

// Write takes one record. It never fails, since a log has nowhere to report that.
func (w *Writer) Write(record []byte) (int, error) {
	idle, stalled := w.enqueue(record)
	if stalled {
		return len(record), nil
	}

	select {
	case <-idle:
	case <-time.After(stallTimeout):
		w.mu.Lock()
		w.stalled = w.idle != nil
		w.mu.Unlock()
	}
	return len(record), nil
}

// Flush waits until all records are out, or the timeout has passed.
func (w *Writer) Flush(timeout time.Duration) {
	w.mu.Lock()
	idle := w.idle
	w.mu.Unlock()
	if idle == nil {
		return
	}
	select {
	case <-idle:
	case <-time.After(timeout):
	}
}

func (w *Writer) enqueue(record []byte) (idle <-chan struct{}, stalled bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.dropped > 0 || w.queued >= maxQueued {
		w.dropped++
	} else {
		w.queue = append(w.queue, bytes.Clone(record))
		w.queued += len(record)
	}
	if w.idle == nil {
		w.idle = make(chan struct{})
		go w.drain() // Nothing may wait for this without a timeout.
	}
	return w.idle, w.stalled
}

func (w *Writer) drain() {
	for {
		records, dropped := w.take()
		if len(records) == 0 {
			return
		}
		if dropped > 0 {
			records = append(records, w.notice(dropped))
		}
		for _, record := range records {
			_, _ = w.out.Write(record)
		}
	}
}

// take empties the queue. If that is empty already, the Writer is idle from then on.
func (w *Writer) take() (records [][]byte, dropped int) {
	w.mu.Lock()
	defer w.mu.Unlock()
	records, dropped = w.queue, w.dropped
	w.queue, w.queued, w.dropped = nil, 0, 0
	if len(records) == 0 {
		close(w.idle)
		w.idle = nil
		w.stalled = false
	}
	return records, dropped
}
