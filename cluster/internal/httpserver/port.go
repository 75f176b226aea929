// Package httpserver opens a node's HTTP port, and gives it a certificate. What the
// port serves is in internal/server.
//
// The port uses TLS unless it is on loopback and has been given no certificate.
package httpserver

import (
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"strconv"
	"syscall"
	"time"

	"muster/cluster/internal/identity"
)

// Config says where and how a node serves HTTP.
type Config struct {
	// Listen is HOST:PORT.
	Listen string
	// CertFile and KeyFile, if set, are served in place of a certificate from the cluster's CA.
	CertFile, KeyFile string
	// NodeHost is the host at which other nodes reach this one.
	NodeHost string
	Log      *slog.Logger
}

// Port is a node's open HTTP port.
type Port struct {
	net.Listener
	host     string // at which the port is reached
	nodeHost string
	useTLS   bool
	// fromFiles holds the user's own certificate. It is nil if there is none.
	fromFiles *certificateCache
	log       *slog.Logger
}

// Listen opens the port, and checks the certificate in the files, if there is one.
func Listen(config Config) (*Port, error) {
	listener, err := net.Listen("tcp", config.Listen)
	if errors.Is(err, syscall.EADDRINUSE) {
		return nil, fmt.Errorf("%s is already in use; stop what is using it, or choose another port with --http", config.Listen)
	}
	if err != nil {
		return nil, fmt.Errorf("cannot listen on %s: %w; choose another address with --http", config.Listen, errors.Unwrap(err))
	}

	bound := listener.Addr().(*net.TCPAddr).IP
	host, _, _ := net.SplitHostPort(config.Listen)
	if bound.IsUnspecified() {
		host = config.NodeHost
	}
	port := &Port{
		Listener: listener,
		host:     host,
		nodeHost: config.NodeHost,
		useTLS:   config.CertFile != "" || !bound.IsLoopback(),
		log:      config.Log,
	}

	if config.CertFile != "" {
		load := func() (tls.Certificate, error) { return loadCertificate(config.CertFile, config.KeyFile) }
		port.fromFiles = &certificateCache{load: load, log: config.Log}
		if _, err := port.fromFiles.get(nil); err != nil {
			return nil, errors.Join(err, listener.Close())
		}
	}
	return port, nil
}

// URL returns where the port is reached.
func (p *Port) URL() string {
	scheme := "http://"
	if p.useTLS {
		scheme = "https://"
	}
	return scheme + net.JoinHostPort(p.host, strconv.Itoa(p.Addr().(*net.TCPAddr).Port))
}

// TLS returns the port's settings, or nil if it serves plain HTTP. Without a
// certificate from files, it serves one of the node's, with the given lifetime.
func (p *Port) TLS(id *identity.Identity, lifetime time.Duration) *tls.Config {
	if !p.useTLS {
		return nil
	}
	cache := p.fromFiles
	if cache == nil {
		issuer := newIssuer(id, lifetime, p.host, p.nodeHost)
		cache = &certificateCache{load: issuer.certificate, log: p.log}
	}
	return &tls.Config{MinVersion: tls.VersionTLS12, GetCertificate: cache.get}
}
