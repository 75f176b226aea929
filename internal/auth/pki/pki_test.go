package pki

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"testing"
	"time"

	"muster/internal/testing/expect"
	"muster/pb"
)

type member struct {
	*pb.Credentials
	key, publicKey []byte
}

func newMember(t *testing.T, cluster *pb.Credentials, name string) (m member) {
	var err error
	if cluster == nil {
		cluster, err = NewCluster()
		expect.NoError(t, err)
	}
	m.key, err = NewKey()
	expect.NoError(t, err)
	m.publicKey, err = PublicKey(m.key)
	expect.NoError(t, err)
	m.Credentials, err = Issue(cluster, Holder{Name: name, PublicKey: m.publicKey}, time.Hour)
	expect.NoError(t, err)
	return m
}

// showing returns the settings of a node that shows that certificate, and trusts that CA.
func (m member) showing(t *testing.T, certificate, ca []byte) *tls.Config {
	config, err := NodeTLS(m.key, func() *pb.Credentials { return &pb.Credentials{Certificate: certificate, Ca: ca} })
	expect.NoError(t, err)
	return config
}

// handshake returns whom the server sees, or which end refused.
func handshake(t *testing.T, client, server *tls.Config) string {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	expect.NoError(t, err)
	defer l.Close()
	near, err := net.Dial("tcp", l.Addr().String())
	expect.NoError(t, err)
	defer near.Close()
	far, err := l.Accept()
	expect.NoError(t, err)
	defer far.Close()

	dialled := make(chan error)
	go func() { dialled <- tls.Client(near, client).Handshake() }()
	conn := tls.Server(far, server)
	refused := conn.Handshake()
	if err := <-dialled; err != nil {
		return "the client refuses: " + err.Error()
	} else if refused != nil {
		return "the server refuses: " + refused.Error()
	}
	h := HolderOf(conn.ConnectionState())
	return fmt.Sprintf("the server sees %q, worker: %t, key: %x", h.Name, h.Worker, h.PublicKey)
}

func TestWhoTrustsWhom(t *testing.T) {
	a, stranger := newMember(t, nil, "a"), newMember(t, nil, "b")
	b := newMember(t, a.Credentials, "b")
	peer, err := IssuePeer(b.Credentials, Holder{Name: "b", PublicKey: b.publicKey}, memberName, time.Hour)
	expect.NoError(t, err)
	expired, err := Issue(a.Credentials, Holder{Name: "b", PublicKey: b.publicKey}, -time.Hour)
	expect.NoError(t, err)
	worker, err := Issue(a.Credentials, Holder{"b", b.publicKey, true}, time.Hour)
	if worker.CaKey != nil || worker.PeerCaKey != nil || worker.SecretKey != nil {
		t.Error("a worker was given a key of the cluster's")
	}
	expect.NoError(t, err)
	server, impostor := a.showing(t, a.Certificate, a.Ca), stranger.showing(t, stranger.Certificate, a.Ca)
	behind := b.showing(t, b.Certificate, b.Ca)
	behind.Time = func() time.Time { return time.Now().Add(-12 * time.Hour) }

	for name, c := range map[string]struct {
		client, server *tls.Config
		want           string
	}{
		"two members":                       {b.showing(t, b.Certificate, b.Ca), server, fmt.Sprintf(`sees "b", worker: false, key: %x`, b.publicKey)},
		"a worker":                          {b.showing(t, worker.Certificate, b.Ca), server, `sees "b", worker: true`},
		"a worker that passes for a member": {server, b.showing(t, worker.Certificate, b.Ca), "the client refuses"},
		"an expired certificate":            {b.showing(t, expired.Certificate, b.Ca), server, "the server refuses"},
		"a member whose clock is behind":    {behind, server, `sees "b"`},
		"a client of another cluster":       {impostor, server, "the server refuses"},
		"a server of another cluster":       {server, impostor, "the client refuses"},
		"an etcd peer's certificate":        {b.showing(t, peer, b.Ca), server, "the server refuses"},
		"a token's holder":                  {PinnedTLS(Hash(a.Ca)), server, `sees "",`},
		"another cluster's token":           {PinnedTLS(Hash(stranger.Ca)), server, ErrOtherCluster.Error()},
		"a server that only has the CA":     {PinnedTLS(Hash(a.Ca)), impostor, "the client refuses"},
	} {
		t.Run(name, func(t *testing.T) { expect.Contains(t, handshake(t, c.client, c.server), c.want) })
	}
}

func TestPeerCertificateIsForItsHost(t *testing.T) {
	m := newMember(t, nil, "a")
	ca, err := x509.ParseCertificate(m.PeerCa)
	expect.NoError(t, err)
	for _, host := range []string{"127.0.0.1", "::1", "a.test"} {
		der, err := IssuePeer(m.Credentials, Holder{Name: "a", PublicKey: m.publicKey}, host, time.Hour)
		expect.NoError(t, err)
		certificate, err := x509.ParseCertificate(der)
		expect.NoError(t, err)
		expect.NoError(t, errors.Join(certificate.CheckSignatureFrom(ca), certificate.VerifyHostname(host)))
	}
}

func TestDamagedInputIsAnError(t *testing.T) {
	m, junk := newMember(t, nil, "a"), []byte("junk")
	_, err := Issue(m.Credentials, Holder{Name: "b", PublicKey: junk}, time.Hour)
	expect.Contains(t, fmt.Sprint(err), "public key")
	_, err = NodeTLS(junk, func() *pb.Credentials { return m.Credentials })
	expect.Contains(t, fmt.Sprint(err), "private key")
	_, err = NodeTLS(m.key, func() *pb.Credentials { return nil })
	expect.Contains(t, fmt.Sprint(err), "certificate")
}
