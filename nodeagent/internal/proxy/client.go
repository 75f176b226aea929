package proxy

import (
	"errors"
	"io"
	"net/http"
	"os"
	"sync"
	"sync/atomic"
	"time"
)

// This file ends a request whose client stalls in the middle of a body.

// client is the http.ResponseWriter of an exchange.
type client struct {
	http.ResponseWriter
	isHTTP2 bool
	written int64
	// stall runs out while a write is blocked. It is for HTTP/2, where a client can stall one stream, and the kernel sees nothing.
	stall *time.Timer

	mu         sync.Mutex // guards isDetached, and is held while a deadline is set
	isDetached bool
}

// Unwrap is for http.ResponseController.
func (c *client) Unwrap() http.ResponseWriter { return c.ResponseWriter }

// detach is called before the handler returns. The connection then belongs to another request.
func (c *client) detach() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.isDetached = true
}

func (c *client) control(set func(*http.ResponseController) error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.isDetached {
		_ = set(http.NewResponseController(c.ResponseWriter)) // It fails only for a connection that is closed.
	}
}

func (c *client) limitRead(deadline time.Time) {
	c.control(func(rc *http.ResponseController) error { return rc.SetReadDeadline(deadline) })
}

// watchWrite returns a function to call when a write has ended.
func (c *client) watchWrite() (stop func() bool) {
	if c.stall != nil {
		c.stall.Reset(stallTimeout)
		return c.stall.Stop
	}
	c.stall = time.AfterFunc(stallTimeout, func() {
		c.control(func(rc *http.ResponseController) error { return rc.SetWriteDeadline(time.Unix(1, 0)) })
	})
	return c.stall.Stop
}

func (c *client) Write(p []byte) (int, error) {
	if c.isHTTP2 {
		defer c.watchWrite()()
	}
	n, err := c.ResponseWriter.Write(p)
	c.written += int64(n)
	return n, err
}

// FlushError is for http.ResponseController.
func (c *client) FlushError() error {
	if c.isHTTP2 {
		defer c.watchWrite()()
	}
	return http.NewResponseController(c.ResponseWriter).Flush()
}

// requestBody is what the transport reads. The transport closes it after each try, which leaves the client's open for the next.
type requestBody struct {
	body     io.Reader
	client   *client
	mayPause bool

	begun, stalled atomic.Bool
}

func (b *requestBody) Read(p []byte) (int, error) {
	b.begun.Store(true)
	if b.mayPause {
		return b.body.Read(p)
	}
	b.client.limitRead(time.Now().Add(stallTimeout))
	n, err := b.body.Read(p)
	if errors.Is(err, os.ErrDeadlineExceeded) {
		b.stalled.Store(true)
	} else {
		b.client.limitRead(time.Time{})
	}
	return n, err
}

func (b *requestBody) Close() error {
	// HTTP/2's transport closes a body to end a read of it that is under way.
	if closer, ok := b.body.(io.Closer); ok && b.begun.Load() && b.client.isHTTP2 {
		return closer.Close()
	}
	return nil
}

// hasStalled reports whether the client has run out of time. b may be nil.
func (b *requestBody) hasStalled() bool { return b != nil && b.stalled.Load() }
