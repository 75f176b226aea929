package pki

import (
	"bytes"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"slices"
	"time"

	"muster/pb"
)

// ErrOtherCluster says that a server is not of the cluster that a token names.
var ErrOtherCluster = errors.New("it belongs to another cluster than the token does")

// NodeTLS returns a node's settings, both for listening and for dialling members.
// It calls current at each handshake, so a renewal takes effect at once. A client
// without a certificate is let through, so that it can show a token.
func NodeTLS(key []byte, current func() *pb.Credentials) (*tls.Config, error) {
	private, err := parseKey(key)
	if err != nil {
		return nil, err
	}
	ca, err := parseAuthority(current().GetCa())
	if err != nil {
		return nil, err
	}
	pool := x509.NewCertPool()
	pool.AddCert(ca)

	// The chain includes the CA, because a client with a token knows only the CA's hash.
	chain := func() *tls.Certificate {
		return &tls.Certificate{Certificate: [][]byte{current().Certificate, ca.Raw}, PrivateKey: private}
	}
	return &tls.Config{
		MinVersion:           tls.VersionTLS13,
		GetCertificate:       func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return chain(), nil },
		GetClientCertificate: func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return chain(), nil },
		RootCAs:              pool,
		ServerName:           memberName,
		ClientCAs:            pool,
		ClientAuth:           tls.VerifyClientCertIfGiven,
	}, nil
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
		InsecureSkipVerify: true, // VerifyConnection verifies, once the server has sent the CA.
		VerifyConnection: func(state tls.ConnectionState) error {
			return verifyPinned(state.PeerCertificates, caHash)
		},
	}
}

// verifyPinned checks that a chain is a member's certificate, signed by the CA with the given hash.
func verifyPinned(chain []*x509.Certificate, caHash []byte) error {
	if len(chain) != 2 || !bytes.Equal(Hash(chain[1].Raw), caHash) {
		return ErrOtherCluster
	}
	ca, err := parseAuthority(chain[1].Raw)
	if err != nil {
		return err
	}

	pool := x509.NewCertPool()
	pool.AddCert(ca)
	_, err = chain[0].Verify(x509.VerifyOptions{Roots: pool, DNSName: memberName})
	return err
}

// ForHTTP returns the certificate that a node shows to clients that check its
// address. A member signs one for its hosts. A worker cannot sign, and no member
// vouches for the hosts that a worker claims, so a worker shows its node certificate.
func ForHTTP(c *pb.Credentials, key []byte, name string, hosts []string, lifetime time.Duration) (tls.Certificate, error) {
	private, err := parseKey(key)
	if err != nil {
		return tls.Certificate{}, err
	}
	if c.CaKey == nil {
		return tls.Certificate{Certificate: [][]byte{c.Certificate, c.Ca}, PrivateKey: private}, nil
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
	return tls.Certificate{Certificate: [][]byte{leaf, c.Ca}, PrivateKey: private}, nil
}

// PeerSubject returns the node at the other end of a connection. It has no name if it gave no certificate.
func PeerSubject(state tls.ConnectionState) Subject {
	if len(state.VerifiedChains) == 0 {
		return Subject{}
	}
	leaf := state.VerifiedChains[0][0]
	return Subject{
		Name:      leaf.Subject.CommonName,
		PublicKey: leaf.RawSubjectPublicKeyInfo,
		Worker:    !slices.Contains(leaf.DNSNames, memberName),
	}
}
