package pki

import (
	"bytes"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"slices"
	"strings"
	"time"

	"muster/pb"
)

// ErrOtherCluster says that a server is not of the cluster that a token names.
var ErrOtherCluster = errors.New("it belongs to another cluster than the token does")

// IsDateError reports whether a handshake failed because one end found the other's
// certificate expired or not yet valid. It goes by the text, which is all that gRPC keeps.
func IsDateError(err error) bool {
	if err == nil {
		return false
	}
	refusedHere := strings.Contains(err.Error(), "certificate has expired or is not yet valid")
	refusedThere := strings.Contains(err.Error(), "tls: expired certificate")
	return refusedHere || refusedThere
}

// NodeTLS returns a node's settings, which serve for listening and for dialling
// members. current is asked at each handshake, so a renewal takes effect at once.
// A caller without a certificate gets through, so that it can show a token.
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
	// The CA goes along, for the holder of a token to check against it.
	own := func() *tls.Certificate {
		return &tls.Certificate{Certificate: [][]byte{current().Certificate, ca.Raw}, PrivateKey: private}
	}
	return &tls.Config{
		MinVersion:           tls.VersionTLS13,
		GetCertificate:       func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return own(), nil },
		GetClientCertificate: func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return own(), nil },
		RootCAs:              pool,
		ServerName:           memberName,
		ClientCAs:            pool,
		ClientAuth:           tls.VerifyClientCertIfGiven,
	}, nil
}

// ToWorker returns a node's settings for dialling a worker.
func ToWorker(config *tls.Config) *tls.Config {
	config = config.Clone()
	config.ServerName = workerName
	return config
}

// ForHTTP returns what a node shows to clients that check its address. A member
// signs one for its hosts. A worker cannot, and no member vouches for the hosts
// that a worker claims, so it shows the one that it has.
func ForHTTP(c *pb.Credentials, key []byte, name string, hosts []string, lifetime time.Duration) (tls.Certificate, error) {
	private, err := parseKey(key)
	if err != nil {
		return tls.Certificate{}, err
	}
	leaf := c.Certificate
	if c.CaKey != nil {
		t := template(name, lifetime)
		t.DNSNames, t.ExtKeyUsage = []string{memberName}, []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth}
		for _, host := range slices.Compact(slices.Sorted(slices.Values(hosts))) {
			addHost(t, host)
		}
		public, _ := PublicKey(key) // it has just been parsed
		leaf, err = sign(t, public, c.Ca, c.CaKey)
	}
	return tls.Certificate{Certificate: [][]byte{leaf, c.Ca}, PrivateKey: private}, err
}

// PinnedTLS returns the settings for dialling a member with only the CA's hash to go by.
func PinnedTLS(caHash []byte) *tls.Config {
	return &tls.Config{
		MinVersion:         tls.VersionTLS13,
		InsecureSkipVerify: true, // VerifyConnection does it, once the CA is known
		VerifyConnection: func(state tls.ConnectionState) error {
			chain := state.PeerCertificates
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
		},
	}
}

// HolderOf returns the node at the other end, which has no name if it gave no certificate.
func HolderOf(state tls.ConnectionState) Holder {
	if len(state.VerifiedChains) == 0 {
		return Holder{}
	}
	leaf := state.VerifiedChains[0][0]
	return Holder{leaf.Subject.CommonName, leaf.RawSubjectPublicKeyInfo, !slices.Contains(leaf.DNSNames, memberName)}
}
