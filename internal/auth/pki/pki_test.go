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
	name           string
	key, publicKey []byte
}

// newMember returns a member of the given cluster, or of a new one if that is nil.
func newMember(t *testing.T, cluster *pb.Credentials, name string) member {
	var err error
	if cluster == nil {
		cluster, err = NewCluster()
		expect.NoError(t, err)
	}

	m := member{name: name}
	m.key, err = NewKey()
	expect.NoError(t, err)
	m.publicKey, err = PublicKey(m.key)
	expect.NoError(t, err)
	m.Credentials, err = Issue(cluster, m.subject(), time.Hour)
	expect.NoError(t, err)
	return m
}

func (m member) subject() Subject { return Subject{Name: m.name, PublicKey: m.publicKey} }

// tlsWith returns the settings of a node that shows the given certificate, and trusts the given CA.
func (m member) tlsWith(t *testing.T, certificate, ca []byte) *tls.Config {
	config, err := NodeTLS(m.key, func() *pb.Credentials { return &pb.Credentials{Certificate: certificate, Ca: ca} })
	expect.NoError(t, err)
	return config
}

// handshake returns whom the server sees, or which end refused.
func handshake(t *testing.T, client, server *tls.Config) string {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	expect.NoError(t, err)
	defer listener.Close()
	clientEnd, err := net.Dial("tcp", listener.Addr().String())
	expect.NoError(t, err)
	defer clientEnd.Close()
	serverEnd, err := listener.Accept()
	expect.NoError(t, err)
	defer serverEnd.Close()

	clientResult := make(chan error)
	go func() { clientResult <- tls.Client(clientEnd, client).Handshake() }()
	conn := tls.Server(serverEnd, server)
	serverErr := conn.Handshake()
	if err := <-clientResult; err != nil {
		return "the client refuses: " + err.Error()
	}
	if serverErr != nil {
		return "the server refuses: " + serverErr.Error()
	}

	peer := PeerSubject(conn.ConnectionState())
	return fmt.Sprintf("the server sees %q, worker: %t, key: %x", peer.Name, peer.Worker, peer.PublicKey)
}

func TestWhoTrustsWhom(t *testing.T) {
	a := newMember(t, nil, "a")
	b := newMember(t, a.Credentials, "b")
	foreign := newMember(t, nil, "b")

	peer, err := IssuePeer(b.Credentials, b.subject(), memberName, time.Hour)
	expect.NoError(t, err)
	expired, err := Issue(a.Credentials, b.subject(), -time.Hour)
	expect.NoError(t, err)
	worker, err := Issue(a.Credentials, Subject{Name: "b", PublicKey: b.publicKey, Worker: true}, time.Hour)
	expect.NoError(t, err)
	if worker.CaKey != nil || worker.PeerCaKey != nil || worker.SecretKey != nil {
		t.Error("a worker was given a key of the cluster's")
	}

	server := a.tlsWith(t, a.Certificate, a.Ca)
	impostor := foreign.tlsWith(t, foreign.Certificate, a.Ca)
	behind := b.tlsWith(t, b.Certificate, b.Ca)
	behind.Time = func() time.Time { return time.Now().Add(-12 * time.Hour) }
	seesMemberB := fmt.Sprintf(`sees "b", worker: false, key: %x`, b.publicKey)

	for name, c := range map[string]struct {
		client, server *tls.Config
		want           string
	}{
		"two members":                       {b.tlsWith(t, b.Certificate, b.Ca), server, seesMemberB},
		"a worker":                          {b.tlsWith(t, worker.Certificate, b.Ca), server, `sees "b", worker: true`},
		"a worker that passes for a member": {server, b.tlsWith(t, worker.Certificate, b.Ca), "the client refuses"},
		"an expired certificate":            {b.tlsWith(t, expired.Certificate, b.Ca), server, "the server refuses"},
		"a member whose clock is behind":    {behind, server, `sees "b"`},
		"a client of another cluster":       {impostor, server, "the server refuses"},
		"a server of another cluster":       {server, impostor, "the client refuses"},
		"an etcd peer's certificate":        {b.tlsWith(t, peer, b.Ca), server, "the server refuses"},
		"a token's holder":                  {PinnedTLS(Hash(a.Ca)), server, `sees "",`},
		"another cluster's token":           {PinnedTLS(Hash(foreign.Ca)), server, ErrOtherCluster.Error()},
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
		der, err := IssuePeer(m.Credentials, m.subject(), host, time.Hour)
		expect.NoError(t, err)
		certificate, err := x509.ParseCertificate(der)
		expect.NoError(t, err)
		expect.NoError(t, errors.Join(certificate.CheckSignatureFrom(ca), certificate.VerifyHostname(host)))
	}
}

func TestDamagedInputIsAnError(t *testing.T) {
	m := newMember(t, nil, "a")
	junk := []byte("junk")

	_, err := Issue(m.Credentials, Subject{Name: "b", PublicKey: junk}, time.Hour)
	expect.Contains(t, fmt.Sprint(err), "public key")
	_, err = NodeTLS(junk, func() *pb.Credentials { return m.Credentials })
	expect.Contains(t, fmt.Sprint(err), "private key")
	_, err = NodeTLS(m.key, func() *pb.Credentials { return nil })
	expect.Contains(t, fmt.Sprint(err), "certificate")
}
