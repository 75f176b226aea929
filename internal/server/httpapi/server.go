package httpapi

import (
	"context"
	"crypto/tls"
	"errors"
	"log/slog"
	"net"
	"net/http"
	"slices"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"golang.org/x/net/netutil"
	"google.golang.org/grpc"
)

// These limit how much of the node a client can hold, and for how long.
const (
	maxConnections = 4096
	maxURLBytes    = 8 << 10
	maxHeaderBytes = 32 << 10
	// maxRawHeaderBytes is where net/http itself refuses. It is well above the two
	// limits before, since its answer has no reason in JSON.
	maxRawHeaderBytes = 128 << 10

	// readTimeout is for a whole request.
	readTimeout = 30 * time.Second
	// writeTimeout is for each writeChunkBytes of a response.
	writeTimeout    = 30 * time.Second
	writeChunkBytes = 64 << 10
	idleTimeout     = 2 * time.Minute
)

// Config is what the HTTP server needs.
type Config struct {
	// Conn leads to the node's gRPC server. A call on it has no rights but those
	// of the token that it carries.
	Conn grpc.ClientConnInterface
	// TLS is nil for plain HTTP.
	TLS *tls.Config
	// Console gets every path that is not the API's.
	Console http.Handler
	Metrics prometheus.Gatherer
	// KnownViewer reports whether the node can tell, without asking the leader,
	// that a token may see the whole cluster.
	KnownViewer func(token string) bool
	Log         *slog.Logger
}

// Serve answers requests on listener until ctx ends.
func Serve(ctx context.Context, listener net.Listener, config Config) error {
	server := &http.Server{
		Handler:        withWriteTimeout(newRouter(config), writeTimeout),
		TLSConfig:      config.TLS,
		MaxHeaderBytes: maxRawHeaderBytes,
		ReadTimeout:    readTimeout,
		IdleTimeout:    idleTimeout,
		HTTP2:          &http.HTTP2Config{WriteByteTimeout: writeTimeout},
		BaseContext:    func(net.Listener) context.Context { return ctx },
		// What net/http logs is mostly handshakes that clients gave up.
		ErrorLog: slog.NewLogLogger(config.Log.Handler(), slog.LevelDebug),
	}
	defer server.Close()
	stop := context.AfterFunc(ctx, func() { server.Close() })
	defer stop()

	listener = netutil.LimitListener(listener, maxConnections)
	var err error
	if config.TLS != nil {
		err = server.ServeTLS(listener, "", "")
	} else {
		err = server.Serve(listener)
	}
	if errors.Is(err, http.ErrServerClosed) {
		return nil
	}
	return err
}

// withWriteTimeout drops a client that stops reading. The server's own
// WriteTimeout covers a whole response, so it would also drop a client that
// follows a quiet stream.
func withWriteTimeout(next http.Handler, timeout time.Duration) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		timed := timeoutWriter{ResponseWriter: w, controller: http.NewResponseController(w), timeout: timeout}
		defer timed.setDeadline() // It covers what the server flushes after the handler has returned.
		next.ServeHTTP(timed, r)
	})
}

// timeoutWriter has a write deadline only while it writes.
type timeoutWriter struct {
	http.ResponseWriter
	controller *http.ResponseController
	timeout    time.Duration
}

// setDeadline ignores its error. It fails only on a closed connection, which the write then reports.
func (w timeoutWriter) setDeadline() { _ = w.controller.SetWriteDeadline(time.Now().Add(w.timeout)) }

func (w timeoutWriter) clearDeadline() { _ = w.controller.SetWriteDeadline(time.Time{}) }

func (w timeoutWriter) Write(p []byte) (int, error) {
	defer w.clearDeadline()
	written := 0
	for chunk := range slices.Chunk(p, writeChunkBytes) {
		w.setDeadline()
		n, err := w.ResponseWriter.Write(chunk)
		written += n
		if err != nil {
			return written, err
		}
	}
	return written, nil
}

// FlushError is what http.ResponseController calls to flush.
func (w timeoutWriter) FlushError() error {
	w.setDeadline()
	defer w.clearDeadline()
	return w.controller.Flush()
}

func (w timeoutWriter) Flush() { _ = w.FlushError() }

func (w timeoutWriter) Unwrap() http.ResponseWriter { return w.ResponseWriter }
