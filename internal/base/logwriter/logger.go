package logwriter

import (
	"bytes"
	"io"
	"log/slog"
	"time"
)

// flushTimeout is how long a process that is about to end waits for its log.
const flushTimeout = 2 * time.Second

// NewLogger returns a logger that writes to out through a Writer, in the format of the handlers that newHandler makes.
func NewLogger(out io.Writer, newHandler func(io.Writer) slog.Handler) *slog.Logger {
	w := New(out, func(dropped int) []byte {
		var record bytes.Buffer
		slog.New(newHandler(&record)).Error("log records were dropped, because the log could not be written", "count", dropped)
		return record.Bytes()
	})
	return slog.New(handler{Handler: newHandler(w), writer: w})
}

// Flush gives a logger from NewLogger a moment to write what it holds. It does nothing to any other.
func Flush(log *slog.Logger) {
	if h, ok := log.Handler().(handler); ok {
		h.writer.Flush(flushTimeout)
	}
}

// handler is a slog.Handler that knows its Writer.
type handler struct {
	slog.Handler
	writer *Writer
}

func (h handler) WithAttrs(attrs []slog.Attr) slog.Handler {
	return handler{Handler: h.Handler.WithAttrs(attrs), writer: h.writer}
}

func (h handler) WithGroup(name string) slog.Handler {
	return handler{Handler: h.Handler.WithGroup(name), writer: h.writer}
}
