package proxy

import (
	"errors"
	"io"
	"log"
	"net/http"
	"net/http/httputil"
	"net/netip"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"muster/internal/base/loop"
)

const (
	// retryTime is how long after a first failure to connect a request is still tried elsewhere.
	retryTime = 3 * time.Second
	// retryPause comes before a try at an instance that has just failed, since there is no other.
	retryPause = 100 * time.Millisecond
	// flushInterval is how long a part of an answer of known length may wait for the rest. Any other is sent at once.
	flushInterval = 100 * time.Millisecond
	// statusClientGone is logged for a request whose client did not wait, as other servers do.
	statusClientGone = 499
)

// exchange is one request and its answer. It is the http.RoundTripper of its own httputil.ReverseProxy.
type exchange struct {
	*handler
	client    client
	in        *http.Request
	began     time.Time
	peer      netip.Addr
	isTrusted bool
	route     *route   // nil if none matches
	backend   *backend // nil unless it has been chosen, and not released
	body      *requestBody
	wasSent   atomic.Bool

	status  int
	latency time.Duration
}

func (e *exchange) setStatus(status int) {
	e.status = status
	e.latency = time.Since(e.began)
}

// answer is for a request that is not passed on.
func (e *exchange) answer(status int, text string) {
	e.setStatus(status)
	if e.in.ContentLength != 0 && !e.client.isHTTP2 {
		// The server would otherwise wait for the rest of the body.
		e.client.Header().Set("Connection", "close")
		e.client.limitRead(time.Now().Add(time.Second))
	}
	e.client.Header().Set("Content-Type", "text/plain; charset=utf-8")
	e.client.WriteHeader(status)
	_, _ = io.WriteString(&e.client, text) // The client may have gone.
}

// refuse says nothing but the status.
func (e *exchange) refuse(status int) { e.answer(status, http.StatusText(status)+"\n") }

// finish also runs if the answer is broken off, which is done by a panic.
func (e *exchange) finish() {
	e.client.detach()
	if e.route != nil {
		e.route.pool.traffic.add(e.status, e.latency)
	}
	if e.log != nil {
		e.log.write(e)
	}
	if e.backend != nil {
		e.table.release(e.backend)
	}
}

func (e *exchange) isGRPC() bool {
	kind := e.in.Header.Get("Content-Type")
	return e.client.isHTTP2 && strings.HasPrefix(kind, "application/grpc") && !strings.HasPrefix(kind, "application/grpc-web")
}

var discard = log.New(io.Discard, "", 0)

func (e *exchange) forward() {
	if e.in.ContentLength != 0 {
		// A stream of messages may be quiet for as long as it likes.
		e.body = &requestBody{body: e.in.Body, client: &e.client, mayPause: e.isGRPC()}
		_ = http.NewResponseController(e.client.ResponseWriter).EnableFullDuplex() // HTTP/2 always is.
	}
	proxy := httputil.ReverseProxy{
		Rewrite:        e.rewrite,
		Transport:      e,
		ModifyResponse: e.noteResponse,
		ErrorHandler:   e.fail,
		FlushInterval:  flushInterval,
		BufferPool:     &buffers,
		ErrorLog:       discard,
	}
	proxy.ServeHTTP(&e.client, e.in.WithContext(noteSending(e.in.Context(), &e.wasSent)))
}

// RoundTrip sends the request to an instance. It goes on to another only if it could not connect, so that none has been sent any of it.
func (e *exchange) RoundTrip(out *http.Request) (*http.Response, error) {
	transport := e.transports.http1
	if e.isGRPC() {
		transport = e.transports.http2
	}
	if e.body != nil {
		out.Body = e.body
	}

	var firstFailure time.Time
	for ctx := out.Context(); ; {
		b, target, err := e.table.choose(ctx, e.route.pool, e.began)
		if err != nil {
			return nil, err
		}
		e.backend = b
		if !firstFailure.IsZero() && b.isSuspended() {
			loop.Sleep(ctx, retryPause)
		}
		out.URL.Host = target
		response, err := transport.RoundTrip(out)
		if _, isUnsent := errors.AsType[dialError](err); !isUnsent || e.wasSent.Load() {
			return response, err
		}

		b.failedAt.Store(time.Now().UnixNano())
		if firstFailure.IsZero() {
			firstFailure = time.Now()
		} else if time.Since(firstFailure) > retryTime {
			return nil, err
		}
		e.backend = nil
		e.table.release(b)
		out = out.Clone(ctx) // The transport may still look at the last one.
	}
}

func (e *exchange) noteResponse(response *http.Response) error {
	e.setStatus(response.StatusCode)
	if _, isGiven := response.Header["Content-Type"]; !isGiven {
		e.client.Header()["Content-Type"] = nil // The server would guess one.
	}
	return nil
}

func (e *exchange) fail(_ http.ResponseWriter, _ *http.Request, err error) {
	switch {
	case e.body.hasStalled():
		e.refuse(http.StatusRequestTimeout)
	case e.in.Context().Err() != nil:
		e.setStatus(statusClientGone)
		panic(http.ErrAbortHandler) // A client that has only closed its sending side must not be told 200.
	case errors.Is(err, errNoInstance):
		e.refuse(http.StatusServiceUnavailable)
	default:
		e.refuse(http.StatusBadGateway)
	}
}

const bufferSize = 32 << 10

// bufferPool implements httputil.BufferPool.
type bufferPool struct{ pool sync.Pool }

var buffers = bufferPool{pool: sync.Pool{New: func() any { return new([bufferSize]byte) }}}

func (p *bufferPool) Get() []byte { return p.pool.Get().(*[bufferSize]byte)[:] }

func (p *bufferPool) Put(buffer []byte) { p.pool.Put((*[bufferSize]byte)(buffer)) }
