package pki

import (
	"bytes"
	"cmp"
	"crypto/ecdsa"
	"crypto/tls"
	"crypto/x509"
	"encoding/hex"
	"errors"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"muster/pb"
)

// ErrOtherCluster says that a server is not of the cluster that a token names.
var ErrOtherCluster = errors.New("it belongs to another cluster than the token does")

// A client says two things by offering protocols that are never chosen.
const (
	// pinProtocol, with the start of a CA's hash, asks for a chain that ends in that CA.
	pinProtocol = "muster-ca-"
	// keyProofProtocol asks the server to take the client's certificate as proof of its key alone, and of no rights.
	keyProofProtocol = "muster-key-proof"
)

func pinProtocolFor(caHash []byte) string {
	return pinProtocol + hex.EncodeToString(caHash[:min(len(caHash), 16)])
}

// NodeTLS returns a node's settings, both for listening and for dialling members.
// It calls current at each handshake, so a renewal or a rotation takes effect at once.
// A client without a certificate is let through, so that it can show a token.
func NodeTLS(key []byte, current func() *pb.Credentials) (*tls.Config, error) {
	return newNodeTLS(key, current, stillAccepted)
}

// LenientTLS is NodeTLS for dialling a node that may have missed rotations. It
// trusts retired authorities too, so it must carry nothing but what anyone may know.
func LenientTLS(key []byte, current func() *pb.Credentials) (*tls.Config, error) {
	return newNodeTLS(key, current, (*pb.Credentials).GetRetired)
}

func newNodeTLS(key []byte, current func() *pb.Credentials, retired func(*pb.Credentials) []*pb.RetiredAuthority) (*tls.Config, error) {
	private, err := parseKey(key)
	if err != nil {
		return nil, err
	}
	n := &nodeTLS{private: private, current: current, retired: retired}
	if _, err := n.load(); err != nil {
		return nil, err
	}
	return &tls.Config{
		MinVersion:           tls.VersionTLS13,
		GetConfigForClient:   n.serverConfig,
		GetClientCertificate: n.clientCertificate,
		ServerName:           memberName,
		InsecureSkipVerify:   true, // VerifyConnection verifies, against the authorities of the moment.
		VerifyConnection:     n.verifyServer,
	}, nil
}

// nodeTLS makes the settings of each handshake from a node's credentials.
type nodeTLS struct {
	private *ecdsa.PrivateKey
	current func() *pb.Credentials
	// retired returns the earlier authorities that are trusted, and that the other end may know alone.
	retired func(*pb.Credentials) []*pb.RetiredAuthority

	cached atomic.Pointer[trust]
}

// trust is what is derived from one set of credentials.
type trust struct {
	credentials *pb.Credentials
	roots       *x509.CertPool
	certificate tls.Certificate
}

func (n *nodeTLS) load() (*trust, error) {
	c := n.current()
	if t := n.cached.Load(); t != nil && t.credentials == c {
		return t, nil
	}

	authorities := [][]byte{c.GetCa()}
	for _, r := range n.retired(c) {
		authorities = append(authorities, r.Ca)
	}
	t := &trust{credentials: c, roots: x509.NewCertPool()}
	for _, der := range authorities {
		ca, err := parseAuthority(der)
		if err != nil {
			return nil, err
		}
		t.roots.AddCert(ca)
	}
	// The chain includes the CA, because a client with a token knows only the CA's hash.
	chain := append([][]byte{c.Certificate, c.Ca}, links(n.retired(c))...)
	t.certificate = tls.Certificate{Certificate: chain, PrivateKey: n.private}
	n.cached.Store(t)
	return t, nil
}

func (n *nodeTLS) clientCertificate(*tls.CertificateRequestInfo) (*tls.Certificate, error) {
	t, err := n.load()
	if err != nil {
		return nil, err
	}
	return &t.certificate, nil
}

func (n *nodeTLS) verifyServer(state tls.ConnectionState) error {
	t, err := n.load()
	if err != nil {
		return err
	}
	return verifyChain(state.PeerCertificates, t.roots, state.ServerName)
}

func (n *nodeTLS) serverConfig(hello *tls.ClientHelloInfo) (*tls.Config, error) {
	t, err := n.load()
	if err != nil {
		return nil, err
	}
	config := &tls.Config{
		MinVersion:             tls.VersionTLS13,
		NextProtos:             []string{"h2"},
		Certificates:           []tls.Certificate{t.certificateFor(hello.SupportedProtos)},
		ClientCAs:              t.roots,
		ClientAuth:             tls.VerifyClientCertIfGiven,
		SessionTicketsDisabled: true, // A ticket would outlast the authority that it was earned under.
	}
	if slices.Contains(hello.SupportedProtos, keyProofProtocol) {
		config.ClientAuth = tls.RequestClientCert
	}
	return config, nil
}

// certificateFor returns the chain that ends in the CA which a client has pinned, if it has.
func (t *trust) certificateFor(protocols []string) tls.Certificate {
	c, certificate := t.credentials, t.certificate
	pin := slices.IndexFunc(protocols, func(p string) bool { return strings.HasPrefix(p, pinProtocol) })
	if pin < 0 {
		return certificate
	}

	certificate.Certificate = [][]byte{c.Certificate, c.Ca}
	isPinned := func(r *pb.RetiredAuthority) bool { return pinProtocolFor(Hash(r.Ca)) == protocols[pin] }
	if i := slices.IndexFunc(c.Retired, isPinned); i >= 0 {
		certificate.Certificate = slices.Concat([][]byte{c.Certificate}, links(c.Retired[i:]), [][]byte{c.Retired[i].Ca})
	}
	return certificate
}

// verifyChain checks that a server's chain leads to one of the roots, and that it has the name.
func verifyChain(chain []*x509.Certificate, roots *x509.CertPool, name string) error {
	intermediates := x509.NewCertPool()
	for _, certificate := range chain[1:] {
		// A CA that has signed itself leads nowhere, and would only multiply the paths to try.
		if !bytes.Equal(certificate.RawSubject, certificate.RawIssuer) {
			intermediates.AddCert(certificate)
		}
	}
	_, err := chain[0].Verify(x509.VerifyOptions{Roots: roots, Intermediates: intermediates, DNSName: cmp.Or(name, memberName)})
	return err
}

// StillTrusts reports whether a node with those credentials would still accept a client that it has verified.
func StillTrusts(c *pb.Credentials, verified [][]*x509.Certificate) bool {
	return slices.ContainsFunc(verified, func(chain []*x509.Certificate) bool {
		root := chain[len(chain)-1].Raw
		isRoot := func(r *pb.RetiredAuthority) bool { return bytes.Equal(r.Ca, root) }
		return bytes.Equal(c.Ca, root) || slices.ContainsFunc(stillAccepted(c), isRoot)
	})
}

// IsUnknownAuthority reports whether a handshake failed because the server's authority is not this node's.
func IsUnknownAuthority(err error) bool {
	_, unknown := errors.AsType[x509.UnknownAuthorityError](err)
	return unknown
}

// ToWorker turns settings from NodeTLS into settings for dialling a worker.
func ToWorker(config *tls.Config) *tls.Config {
	config = config.Clone()
	config.ServerName = workerName
	return config
}

// PinnedTLS returns the settings for dialling a member when only the hash of its CA is known.
func PinnedTLS(caHash []byte) *tls.Config {
	return &tls.Config{
		MinVersion:         tls.VersionTLS13,
		NextProtos:         []string{"h2", pinProtocolFor(caHash)},
		InsecureSkipVerify: true, // VerifyConnection verifies, once the server has sent the CA.
		VerifyConnection: func(state tls.ConnectionState) error {
			return verifyPinned(state.PeerCertificates, caHash)
		},
	}
}

// KeyProofTLS is PinnedTLS for a node whose authority may have been retired, and that proves which key it holds.
func KeyProofTLS(key []byte, c *pb.Credentials) (*tls.Config, error) {
	private, err := parseKey(key)
	if err != nil {
		return nil, err
	}
	config := PinnedTLS(Hash(c.Ca))
	config.NextProtos = append(config.NextProtos, keyProofProtocol)
	config.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) {
		return &tls.Certificate{Certificate: [][]byte{c.Certificate}, PrivateKey: private}, nil
	}
	return config, nil
}

// verifyPinned checks that a chain leads from a member's certificate to the CA with the given hash.
func verifyPinned(chain []*x509.Certificate, caHash []byte) error {
	root := chain[len(chain)-1].Raw
	if !bytes.Equal(Hash(root), caHash) {
		return ErrOtherCluster
	}
	ca, err := parseAuthority(root)
	if err != nil {
		return err
	}

	roots := x509.NewCertPool()
	roots.AddCert(ca)
	return verifyChain(chain, roots, memberName)
}

// ForHTTP returns the certificate that a node shows to clients that check its
// address. A member signs one for its hosts. A worker cannot sign, and no member
// vouches for the hosts that a worker claims, so a worker shows its node certificate.
// The chain has the links, for clients that were given an earlier CA.
func ForHTTP(c *pb.Credentials, key []byte, name string, hosts []string, lifetime time.Duration) (tls.Certificate, error) {
	private, err := parseKey(key)
	if err != nil {
		return tls.Certificate{}, err
	}
	if c.CaKey == nil {
		return tls.Certificate{Certificate: slices.Concat([][]byte{c.Certificate}, links(c.Retired)), PrivateKey: private}, nil
	}

	template := newTemplate(name, lifetime)
	template.DNSNames = []string{memberName}
	template.ExtKeyUsage = []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth}
	for _, host := range slices.Compact(slices.Sorted(slices.Values(hosts))) {
		addHost(template, host)
	}

	public, err := PublicKey(key)
	if err != nil {
		return tls.Certificate{}, err
	}
	leaf, err := sign(template, public, c.Ca, c.CaKey)
	if err != nil {
		return tls.Certificate{}, err
	}
	return tls.Certificate{Certificate: slices.Concat([][]byte{leaf}, links(c.Retired)), PrivateKey: private}, nil
}

// PeerSubject returns the node at the other end of a connection. It has no name if it gave no certificate.
func PeerSubject(state tls.ConnectionState) Subject {
	if len(state.VerifiedChains) == 0 {
		return Subject{}
	}
	subject := KeyHolder(state)
	for _, chain := range state.VerifiedChains {
		subject.Authorities = append(subject.Authorities, Hash(chain[len(chain)-1].Raw))
	}
	return subject
}

// KeyHolder is PeerSubject for a certificate that may not have been verified.
// The other end holds that key, and the rest is only what it says of itself.
func KeyHolder(state tls.ConnectionState) Subject {
	if len(state.PeerCertificates) == 0 {
		return Subject{}
	}
	leaf := state.PeerCertificates[0]
	return Subject{
		Name:      leaf.Subject.CommonName,
		PublicKey: leaf.RawSubjectPublicKeyInfo,
		Worker:    !slices.Contains(leaf.DNSNames, memberName),
	}
}
