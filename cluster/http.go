package cluster

import (
	"bytes"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"net"
	"os"
	"strconv"
	"sync"
	"syscall"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/test/bufconn"

	"muster/internal/auth/pki"
	"muster/internal/metrics"
	"muster/internal/server/httpapi"
	"muster/internal/server/web"
)

// HTTPConfig is how a node is to serve HTTP.
type HTTPConfig struct {
	// Listen is HOST:PORT, or empty for no HTTP at all.
	Listen string
	// CertFile and KeyFile, if set, are served in place of a certificate from the cluster's CA.
	CertFile, KeyFile string
}

// httpPort is a node's open HTTP port.
type httpPort struct {
	net.Listener
	host string // at which it is reached
	tls  *tls.Config
}

// listenHTTP returns nil for a node without HTTP.
func (n *node) listenHTTP() (*httpPort, error) {
	if n.HTTP.Listen == "" {
		return nil, nil
	}
	l, err := net.Listen("tcp", n.HTTP.Listen)
	if errors.Is(err, syscall.EADDRINUSE) {
		return nil, fmt.Errorf("%s is already in use; stop what is using it, or choose another port with --http", n.HTTP.Listen)
	} else if err != nil {
		return nil, fmt.Errorf("cannot listen on %s: %w; choose another address with --http", n.HTTP.Listen, errors.Unwrap(err))
	}
	p, bound := &httpPort{Listener: l}, l.Addr().(*net.TCPAddr).IP
	if p.host, _, _ = net.SplitHostPort(n.HTTP.Listen); bound.IsUnspecified() {
		p.host = n.addresses.peerURL.Hostname()
	}
	served := &servedCertificate{log: n.Log}
	switch {
	case n.HTTP.CertFile != "":
		served.make = n.HTTP.loadCertificate
		if _, err := served.get(nil); err != nil {
			return nil, errors.Join(err, l.Close())
		}
	case !bound.IsLoopback():
		served.make = n.httpIssuer(p.host)
	default:
		return p, nil
	}
	p.tls = &tls.Config{MinVersion: tls.VersionTLS12, GetCertificate: served.get}
	return p, nil
}

func (p *httpPort) url() string {
	scheme := "http://"
	if p.tls != nil {
		scheme = "https://"
	}
	return scheme + net.JoinHostPort(p.host, strconv.Itoa(p.Addr().(*net.TCPAddr).Port))
}

func (c HTTPConfig) loadCertificate() (tls.Certificate, error) {
	pair, err := tls.LoadX509KeyPair(c.CertFile, c.KeyFile)
	if err != nil {
		err = fmt.Errorf("--http-cert %s and --http-key %s must be a certificate and its key, in PEM: %w", c.CertFile, c.KeyFile, err)
	}
	return pair, err
}

// httpIssuer returns a function that gives the same certificate until the
// node's own is renewed, as a browser's exception holds for only one. One that
// was signed by a wrong clock is replaced once the clock is right.
func (n *node) httpIssuer(host string) func() (tls.Certificate, error) {
	hosts := []string{host, n.addresses.peerURL.Hostname(), "localhost", "127.0.0.1", "::1"}
	if name, err := os.Hostname(); err == nil {
		hosts = append(hosts, name)
	}
	var basis []byte
	var issued tls.Certificate
	return func() (tls.Certificate, error) {
		id := n.identity.record.Load()
		if !bytes.Equal(id.Credentials.Certificate, basis) || !pki.ValidAt(issued.Certificate[0], time.Now()) {
			fresh, err := pki.ForHTTP(id.Credentials, id.Key, n.Name, hosts, n.CertLifetime)
			if err != nil {
				return tls.Certificate{}, err
			}
			issued, basis = fresh, id.Credentials.Certificate
		}
		return issued, nil
	}
}

// servedCertificate makes a certificate anew when it is asked for, at most once
// a second. So a renewal, or a file that is replaced, needs no restart.
type servedCertificate struct {
	make func() (tls.Certificate, error)
	log  *slog.Logger

	mu      sync.Mutex // guards the fields below
	current *tls.Certificate
	tried   time.Time
	failing bool
}

func (s *servedCertificate) get(*tls.ClientHelloInfo) (*tls.Certificate, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.current != nil && time.Since(s.tried) < time.Second {
		return s.current, nil
	}
	next, err := s.make()
	switch {
	case err == nil:
		s.current = &next
	case s.current == nil:
		return nil, err
	case !s.failing:
		s.log.Warn("keeping the last good certificate for HTTP", "error", err)
	}
	s.tried, s.failing = time.Now(), err != nil
	return s.current, nil
}

// serveHTTP gives the HTTP side a way to the door of its own, on which a caller is a stranger.
func (d *door) serveHTTP(ctx context.Context, p *httpPort) error {
	inside := bufconn.Listen(window)
	server := d.newServer(stranger)
	var serving sync.WaitGroup
	defer serving.Wait()
	defer server.Stop()
	serving.Go(func() { _ = server.Serve(inside) }) // it ends only when it is stopped
	conn, err := grpc.NewClient("passthrough:///door", grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) { return inside.DialContext(ctx) }),
		grpc.WithStaticStreamWindowSize(window), grpc.WithStaticConnWindowSize(4*window),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(math.MaxInt32)))
	if err != nil {
		return err
	}
	defer conn.Close()
	d.Log.Info("serving HTTP", "url", p.url())
	return httpapi.Serve(ctx, p, httpapi.Config{
		Conn: conn, TLS: p.tls, Log: d.Log, Metrics: metrics.Gatherer(d.meter, d.reading), KnownViewer: d.knownViewer,
		Console: web.New(conn, d.identity.record.Load().Key, d.Log),
	})
}
