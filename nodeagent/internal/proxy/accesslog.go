package proxy

import (
	"context"
	"fmt"
	"io"
	"log/slog"
	"os"
	"path/filepath"
	"time"

	"gopkg.in/natefinch/lumberjack.v2"

	"muster/internal/base/logwriter"
	"muster/internal/base/textfmt"
)

const (
	accessLogMiB   = 100
	accessLogsKept = 3
	maxLoggedText  = 1024
)

// accessLog writes a line of JSON for each request. A disk that stalls costs lines, and no request waits for it.
type accessLog struct{ logger *slog.Logger }

// checkAccessLog makes the file if there is none. The library would move aside whatever is there that it cannot append to, even a directory.
func checkAccessLog(path string) error {
	if info, err := os.Lstat(path); err == nil && !info.Mode().IsRegular() {
		return fmt.Errorf("the access log %s must be a plain file, since it is renamed when it is full", path)
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	return file.Close()
}

func openAccessLog(path string) (*accessLog, error) {
	if err := checkAccessLog(path); err != nil {
		return nil, err
	}
	file := &lumberjack.Logger{Filename: path, MaxSize: accessLogMiB, MaxBackups: accessLogsKept}
	options := &slog.HandlerOptions{ReplaceAttr: func(_ []string, a slog.Attr) slog.Attr {
		if a.Key == slog.LevelKey || (a.Key == slog.MessageKey && a.Value.String() == "") {
			return slog.Attr{}
		}
		return a
	}}
	return &accessLog{logger: logwriter.NewLogger(file, func(w io.Writer) slog.Handler { return slog.NewJSONHandler(w, options) })}, nil
}

// write leaves out the query, which often holds a secret.
func (l *accessLog) write(e *exchange) {
	attributes := []slog.Attr{
		slog.String("client", e.clientAddress().String()),
		slog.String("method", textfmt.Truncate(e.in.Method, maxLoggedText)),
		slog.String("scheme", e.scheme()),
		slog.String("host", textfmt.Truncate(e.in.Host, maxLoggedText)),
		slog.String("path", textfmt.Truncate(e.in.URL.EscapedPath(), maxLoggedText)),
		slog.String("protocol", e.in.Proto),
		slog.Int("status", e.status),
		slog.Int64("bytes", e.client.written),
		slog.Float64("seconds", time.Since(e.began).Round(time.Microsecond).Seconds()),
		slog.String("user_agent", textfmt.Truncate(e.in.UserAgent(), maxLoggedText)),
	}
	if e.route != nil {
		attributes = append(attributes, slog.String("namespace", e.route.pool.key.namespace), slog.String("job", e.route.Job))
	}
	if e.backend != nil {
		attributes = append(attributes, slog.String("instance", e.backend.id))
	}
	l.logger.LogAttrs(context.Background(), slog.LevelInfo, "", attributes...)
}

func (l *accessLog) flush() { logwriter.Flush(l.logger) }
