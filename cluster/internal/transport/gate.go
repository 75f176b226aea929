package transport

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"net"
	"sync"

	"google.golang.org/grpc/credentials"

	"muster/internal/auth/pki"
	"muster/pb"
)

// Gate is the TLS of a node's port. A certificate is checked only when a connection
// is made, so the Gate keeps the connections, and closes those whose authority is retired.
type Gate struct {
	credentials.TransportCredentials
	current func() *pb.Credentials

	mu    sync.Mutex // guards conns
	conns map[*gatedConn]struct{}
}

// NewGate takes settings from pki.NodeTLS, and the function that those were made with.
func NewGate(config *tls.Config, current func() *pb.Credentials) *Gate {
	return &Gate{TransportCredentials: credentials.NewTLS(config), current: current, conns: map[*gatedConn]struct{}{}}
}

// ServerHandshake implements credentials.TransportCredentials.
func (g *Gate) ServerHandshake(raw net.Conn) (net.Conn, credentials.AuthInfo, error) {
	conn, info, err := g.TransportCredentials.ServerHandshake(raw)
	if err != nil {
		return nil, nil, err
	}
	gated := &gatedConn{Conn: conn, raw: raw, gate: g, chains: info.(credentials.TLSInfo).State.VerifiedChains}
	if len(gated.chains) == 0 {
		return conn, info, nil // It has no rights that come from a certificate.
	}

	g.mu.Lock()
	defer g.mu.Unlock()
	if !pki.StillTrusts(g.current(), gated.chains) {
		conn.Close()
		return nil, nil, errors.New("the client's authority was retired during the handshake")
	}
	g.conns[gated] = struct{}{}
	return gated, info, nil
}

// CloseRetired closes the connections that would not be accepted now. A node of the cluster dials again.
func (g *Gate) CloseRetired() {
	g.mu.Lock()
	defer g.mu.Unlock()
	current := g.current()
	for conn := range g.conns {
		if !pki.StillTrusts(current, conn.chains) {
			conn.raw.Close() // Closing TLS would wait for the other end to read.
		}
	}
}

type gatedConn struct {
	net.Conn
	raw    net.Conn
	gate   *Gate
	chains [][]*x509.Certificate
}

func (c *gatedConn) Close() error {
	c.gate.mu.Lock()
	delete(c.gate.conns, c)
	c.gate.mu.Unlock()
	return c.Conn.Close()
}
