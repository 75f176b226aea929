package pki

import (
	"crypto/rand"
	"crypto/x509"
	"time"

	"muster/pb"
)

const authorityLifetime = 100 * 365 * 24 * time.Hour

// authorityStart is when every authority becomes valid. An authority cannot be
// renewed, so its start must not depend on the clock of the node that founds the cluster.
var authorityStart = time.Unix(0, 0)

// NewCluster returns credentials with two new authorities, a key for secrets, and no certificate yet.
func NewCluster() (*pb.Credentials, error) { return newKeys("") }

// newKeys adds suffix to the authorities' names.
func newKeys(suffix string) (*pb.Credentials, error) {
	ca, caKey, err := newAuthority("Muster nodes" + suffix)
	if err != nil {
		return nil, err
	}
	peerCA, peerCAKey, err := newAuthority("Muster etcd peers" + suffix)
	if err != nil {
		return nil, err
	}

	secretKey := make([]byte, 32)
	rand.Read(secretKey)
	return &pb.Credentials{Ca: ca, CaKey: caKey, PeerCa: peerCA, PeerCaKey: peerCAKey, SecretKey: secretKey}, nil
}

func newAuthority(name string) (certificate, key []byte, err error) {
	key, err = NewKey()
	if err != nil {
		return nil, nil, err
	}
	private, err := parseKey(key)
	if err != nil {
		return nil, nil, err
	}

	template := newTemplate(name, authorityLifetime)
	template.NotBefore = authorityStart
	template.IsCA = true
	template.KeyUsage = x509.KeyUsageCertSign
	template.ExtKeyUsage = nil
	certificate, err = x509.CreateCertificate(rand.Reader, template, template, private.Public(), private)
	return certificate, key, err
}

// parseAuthority returns a CA to verify against. A CA that an earlier release made starts by the
// founder's clock, which may have been ahead, and may not vouch for a successor. Both are ignored.
func parseAuthority(der []byte) (*x509.Certificate, error) {
	ca, err := x509.ParseCertificate(der)
	if err != nil {
		return nil, err
	}
	ca.NotBefore = authorityStart
	ca.MaxPathLen = -1
	ca.MaxPathLenZero = false
	return ca, nil
}

// NodeAuthority returns the CA for other programs, such as curl, to verify nodes against.
func NodeAuthority(c *pb.Credentials) ([]byte, error) { return signAuthority(c.Ca, c.Ca, c.CaKey) }

// PeerAuthority returns the CA for etcd to verify its peers against.
func PeerAuthority(c *pb.Credentials) ([]byte, error) {
	return signAuthority(c.PeerCa, c.PeerCa, c.PeerCaKey)
}

// signAuthority signs a CA again, as parseAuthority reads it. The result is the same each time.
func signAuthority(der, signerCA, signerKey []byte) ([]byte, error) {
	ca, err := parseAuthority(der)
	if err != nil {
		return nil, err
	}
	return sign(ca, ca.RawSubjectPublicKeyInfo, signerCA, signerKey)
}
