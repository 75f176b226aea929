package httpserver

import (
	"bytes"
	"crypto/tls"
	"fmt"
	"log/slog"
	"os"
	"slices"
	"sync"
	"time"

	"muster/cluster/internal/identity"
	"muster/internal/auth/pki"
)

// reloadInterval is how long a certificateCache serves a certificate without loading it again.
const reloadInterval = time.Second

// certificateCache loads a certificate again when it is asked for it, at most once
// in each reloadInterval. So a renewal, or a file that is replaced, needs no restart.
type certificateCache struct {
	load func() (tls.Certificate, error)
	log  *slog.Logger

	mu       sync.Mutex // held during load, and guards the fields below
	current  *tls.Certificate
	loadedAt time.Time // when load was last called
	failing  bool      // whether that call failed
}

// get returns the last good certificate. It fails only if there has never been one.
func (c *certificateCache) get(*tls.ClientHelloInfo) (*tls.Certificate, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.current != nil && time.Since(c.loadedAt) < reloadInterval {
		return c.current, nil
	}

	loaded, err := c.load()
	switch {
	case err == nil:
		c.current = &loaded
	case c.current == nil:
		return nil, err
	case !c.failing:
		c.log.Warn("keeping the last good certificate for HTTP", "error", err)
	}
	c.loadedAt = time.Now()
	c.failing = err != nil
	return c.current, nil
}

func loadCertificate(certFile, keyFile string) (tls.Certificate, error) {
	pair, err := tls.LoadX509KeyPair(certFile, keyFile)
	if err != nil {
		return tls.Certificate{}, fmt.Errorf("--http-cert %s and --http-key %s must be a certificate and its key, in PEM: %w",
			certFile, keyFile, err)
	}
	return pair, nil
}

// issuer makes certificates for HTTP from a node's credentials. It is not safe for concurrent use.
type issuer struct {
	identity *identity.Identity
	lifetime time.Duration
	hosts    []string

	issued tls.Certificate
	basis  []byte // the node's own certificate at the time that issued was made
}

// newIssuer returns an issuer for the given hosts, and for the names by which any host knows itself.
func newIssuer(id *identity.Identity, lifetime time.Duration, hosts ...string) *issuer {
	hosts = slices.Concat(hosts, []string{"localhost", "127.0.0.1", "::1"})
	if name, err := os.Hostname(); err == nil {
		hosts = append(hosts, name)
	}
	return &issuer{identity: id, lifetime: lifetime, hosts: hosts}
}

// certificate returns the same certificate until the node's own is renewed, because an exception
// in a browser holds for only one. One that was signed by a wrong clock is replaced once the clock is right.
func (i *issuer) certificate() (tls.Certificate, error) {
	credentials := i.identity.Credentials()
	if bytes.Equal(credentials.Certificate, i.basis) && pki.ValidAt(i.issued.Certificate[0], time.Now()) {
		return i.issued, nil
	}

	issued, err := pki.ForHTTP(credentials, i.identity.Key(), i.identity.Name(), i.hosts, i.lifetime)
	if err != nil {
		return tls.Certificate{}, err
	}
	i.issued = issued
	i.basis = credentials.Certificate
	return issued, nil
}
