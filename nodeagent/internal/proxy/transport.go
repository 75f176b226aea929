package proxy

import (
	"context"
	"errors"
	"net"
	"net/http"
	"net/http/httptrace"
	"net/netip"
	"net/url"
	"strings"
	"sync/atomic"
	"syscall"
	"time"

	"muster/nodeagent/internal/network"
)

// This file connects to instances.

const (
	// privateMark begins the host of a URL that is on the private network.
	privateMark = "private."
	// dialTimeout allows for one lost packet.
	dialTimeout = 2 * time.Second
	// instanceTimeout is how long an instance may take none of what is sent to it, as when its host has died.
	instanceTimeout = 30 * time.Second
	// instanceIdleTimeout is less than any common server's own. A request is lost if it is sent just as the server closes the connection.
	instanceIdleTimeout = 1500 * time.Millisecond
	maxIdleOfInstance   = 512
)

// dialError says that no connection was made.
type dialError struct{ error }

// transports speak HTTP/1.1, and HTTP/2 without TLS, which is for gRPC.
type transports struct{ http1, http2 *http.Transport }

func newTransports(router network.Router) transports {
	newTransport := func() *http.Transport {
		return &http.Transport{
			DialContext:            func(ctx context.Context, _, target string) (net.Conn, error) { return dial(ctx, router, target) },
			Proxy:                  refuseSecondSending,
			DisableCompression:     true,
			IdleConnTimeout:        instanceIdleTimeout,
			MaxIdleConnsPerHost:    maxIdleOfInstance,
			MaxResponseHeaderBytes: 1 << 20,
			ExpectContinueTimeout:  time.Second,
		}
	}
	t := transports{http1: newTransport(), http2: newTransport()}
	t.http2.Protocols = new(http.Protocols)
	t.http2.Protocols.SetUnencryptedHTTP2(true)
	t.http2.IdleConnTimeout = time.Minute
	return t
}

var errWasSent = errors.New("the instance has closed the connection with no answer")

// wasSentKey finds, in a request's context, the flag that says that an instance may have had it.
type wasSentKey struct{}

// noteSending returns a context with which a request sets wasSent, and is not sent again after that.
func noteSending(ctx context.Context, wasSent *atomic.Bool) context.Context {
	return httptrace.WithClientTrace(context.WithValue(ctx, wasSentKey{}, wasSent), &httptrace.ClientTrace{WroteHeaders: func() { wasSent.Store(true) }})
}

// refuseSecondSending is asked before each try. The transport would by itself repeat a GET that got no answer.
// Even that may have had an effect, and one that has crashed an instance would crash them all.
func refuseSecondSending(r *http.Request) (*url.URL, error) {
	if r.Context().Value(wasSentKey{}).(*atomic.Bool).Load() {
		return nil, errWasSent
	}
	return nil, nil
}

func dial(ctx context.Context, router network.Router, target string) (net.Conn, error) {
	dialer := net.Dialer{Timeout: dialTimeout, Control: setUserTimeout(instanceTimeout)}
	address, isPrivate := strings.CutPrefix(target, privateMark)
	if _, err := netip.ParseAddrPort(address); isPrivate && err == nil {
		dialer.Control = func(network, address string, socket syscall.RawConn) error {
			return errors.Join(router.Adopt(socket), setUserTimeout(instanceTimeout)(network, address, socket))
		}
	} else {
		address = target
	}
	conn, err := dialer.DialContext(ctx, "tcp", address)
	if err != nil {
		return nil, dialError{error: err}
	}
	return conn, nil
}
