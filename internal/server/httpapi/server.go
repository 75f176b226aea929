// Package httpapi is a node's HTTP side. It knows the cluster as any other
// client does: through gRPC, with the token that its own caller has shown.
//
//	server.go     connections, and how long a client may take
//	routes.go     what is served where, and tokens
//	gateway.go    /api/v1/, with query.go and the generated routes in pb/
//	discovery.go  the service routes of Nomad's API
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

// What a client may hold of the node.
const (
	maxConnections = 4096
	maxURL         = 8 << 10
	maxHeaders     = 32 << 10
	maxHead        = 128 << 10        // past which net/http refuses, with no reason in JSON
	readPatience   = 30 * time.Second // for a whole request
	writePatience  = 30 * time.Second // for each piece of an answer
	writePiece     = 64 << 10
	idlePatience   = 2 * time.Minute
)

// Config is what the HTTP side needs.
type Config struct {
	// Conn leads to the node's door. On it a call has no rights but those of the token that it carries.
	Conn grpc.ClientConnInterface
	// TLS is nil for plain HTTP.
	TLS *tls.Config
	// Console gets every path that is not the API's.
	Console http.Handler
	Metrics prometheus.Gatherer
	// KnownViewer reports whether the node itself knows that a token may see the whole cluster.
	KnownViewer func(token string) bool
	Log         *slog.Logger
}

// Serve answers on l until ctx ends.
func Serve(ctx context.Context, l net.Listener, config Config) error {
	server := &http.Server{
		Handler: impatient(config.routes(), writePatience), TLSConfig: config.TLS,
		MaxHeaderBytes: maxHead, ReadTimeout: readPatience, IdleTimeout: idlePatience,
		HTTP2:       &http.HTTP2Config{WriteByteTimeout: writePatience},
		BaseContext: func(net.Listener) context.Context { return ctx },
		ErrorLog:    slog.NewLogLogger(config.Log.Handler(), slog.LevelDebug), // mostly handshakes that clients gave up
	}
	defer server.Close()
	defer context.AfterFunc(ctx, func() { server.Close() })()
	var err error
	if l = netutil.LimitListener(l, maxConnections); config.TLS != nil {
		err = server.ServeTLS(l, "", "")
	} else {
		err = server.Serve(l)
	}
	if errors.Is(err, http.ErrServerClosed) {
		return nil
	}
	return err
}

// impatient drops a client that stops reading. The server's own WriteTimeout
// would also drop one that follows a quiet stream.
func impatient(next http.Handler, patience time.Duration) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		timed := timedWriter{w, http.NewResponseController(w), patience}
		defer timed.arm() // for what the server has yet to flush
		next.ServeHTTP(timed, r)
	})
}

type timedWriter struct {
	http.ResponseWriter
	control  *http.ResponseController
	patience time.Duration
}

// Setting a deadline fails only on a closed connection, which the write then reports.
func (w timedWriter) arm()    { _ = w.control.SetWriteDeadline(time.Now().Add(w.patience)) }
func (w timedWriter) disarm() { _ = w.control.SetWriteDeadline(time.Time{}) }

func (w timedWriter) Write(p []byte) (written int, err error) {
	defer w.disarm()
	for piece := range slices.Chunk(p, writePiece) {
		w.arm()
		n, err := w.ResponseWriter.Write(piece)
		if written += n; err != nil {
			return written, err
		}
	}
	return written, nil
}

func (w timedWriter) FlushError() error {
	w.arm()
	defer w.disarm()
	return w.control.Flush()
}

func (w timedWriter) Flush()                      { _ = w.FlushError() }
func (w timedWriter) Unwrap() http.ResponseWriter { return w.ResponseWriter }
