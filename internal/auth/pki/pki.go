// Package pki makes a cluster's certificates and the TLS settings that use them.
//
// There are two authorities. One vouches for nodes to each other. The other is
// for etcd's peers alone, because etcd lets any certificate that it trusts write.
package pki

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/sha256"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/hex"
	"errors"
	"fmt"
	"net"
	"time"

	"google.golang.org/protobuf/proto"

	"muster/pb"
)

const (
	// Every certificate has one of these names. Checking it in place of an address
	// lets a node keep its certificate when it moves, and keeps a worker from passing for a member.
	memberName = "member.muster"
	workerName = "worker.muster"

	authorityLifetime = 100 * 365 * 24 * time.Hour
	// backdating lets a node whose clock is behind accept a new certificate.
	backdating = 24 * time.Hour
)

// authorityStart is when every authority becomes valid. It cannot be renewed, so
// it must not depend on the clock of the node that founds the cluster.
var authorityStart = time.Unix(0, 0)

// NewKey returns a private key as PKCS #8.
func NewKey() ([]byte, error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, err
	}
	return x509.MarshalPKCS8PrivateKey(key)
}

func parseKey(der []byte) (*ecdsa.PrivateKey, error) {
	parsed, err := x509.ParsePKCS8PrivateKey(der)
	if key, ok := parsed.(*ecdsa.PrivateKey); ok {
		return key, nil
	}
	return nil, errors.Join(errors.New("not an ECDSA private key"), err)
}

// PublicKey returns the public half of a private key, as PKIX.
func PublicKey(key []byte) ([]byte, error) {
	private, err := parseKey(key)
	if err != nil {
		return nil, err
	}
	return x509.MarshalPKIXPublicKey(private.Public())
}

// Hash returns the fingerprint of a certificate or a public key.
func Hash(der []byte) []byte {
	sum := sha256.Sum256(der)
	return sum[:]
}

// ID returns the id of a node from its public key, or of a cluster from its CA.
func ID(der []byte) string { return hex.EncodeToString(Hash(der)[:16]) }

// NewCluster returns credentials with two new authorities, a key for secrets, and no certificate yet.
func NewCluster() (c *pb.Credentials, err error) {
	c = &pb.Credentials{SecretKey: make([]byte, 32)}
	rand.Read(c.SecretKey)
	if c.Ca, c.CaKey, err = newAuthority("Muster nodes"); err == nil {
		c.PeerCa, c.PeerCaKey, err = newAuthority("Muster etcd peers")
	}
	return c, err
}

func newAuthority(name string) (certificate, key []byte, err error) {
	if key, err = NewKey(); err != nil {
		return nil, nil, err
	}
	private, err := parseKey(key)
	if err != nil {
		return nil, nil, err
	}
	t := template(name, authorityLifetime)
	t.NotBefore = authorityStart
	t.IsCA, t.MaxPathLenZero, t.KeyUsage, t.ExtKeyUsage = true, true, x509.KeyUsageCertSign, nil
	certificate, err = x509.CreateCertificate(rand.Reader, t, t, private.Public(), private)
	return certificate, key, err
}

// parseAuthority returns a CA to verify against. One that an earlier release
// made starts by the founder's clock, which may have been ahead, so its start is ignored.
func parseAuthority(der []byte) (*x509.Certificate, error) {
	ca, err := x509.ParseCertificate(der)
	if err != nil {
		return nil, err
	}
	ca.NotBefore = authorityStart
	return ca, nil
}

// PeerAuthority returns the CA for etcd to verify its peers against. etcd reads
// it from a file, so it is signed anew with the start that parseAuthority gives it.
func PeerAuthority(c *pb.Credentials) ([]byte, error) {
	ca, err := parseAuthority(c.PeerCa)
	if err != nil {
		return nil, err
	}
	return sign(ca, ca.RawSubjectPublicKeyInfo, c.PeerCa, c.PeerCaKey)
}

func template(name string, lifetime time.Duration) *x509.Certificate {
	now := time.Now()
	return &x509.Certificate{
		Subject: pkix.Name{CommonName: name}, NotBefore: now.Add(-backdating), NotAfter: now.Add(lifetime), BasicConstraintsValid: true,
		KeyUsage: x509.KeyUsageDigitalSignature, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth, x509.ExtKeyUsageServerAuth},
	}
}

// Holder is a node that a certificate is for.
type Holder struct {
	Name      string
	PublicKey []byte
	Worker    bool
}

// Issue returns a node's credentials, signed with a member's. A member gets all of the cluster's keys with them.
func Issue(c *pb.Credentials, h Holder, lifetime time.Duration) (issued *pb.Credentials, err error) {
	t := template(h.Name, lifetime)
	if t.DNSNames, issued = []string{memberName}, proto.CloneOf(c); h.Worker {
		t.DNSNames, issued = []string{workerName}, &pb.Credentials{Ca: c.Ca}
	}
	issued.Certificate, err = sign(t, h.PublicKey, c.Ca, c.CaKey)
	return issued, err
}

// Validity returns when a certificate was issued and when it expires, or zeros if it is damaged.
func Validity(certificate []byte) (issued, expires time.Time) {
	parsed, err := x509.ParseCertificate(certificate)
	if err != nil {
		return time.Time{}, time.Time{}
	}
	return parsed.NotBefore.Add(backdating), parsed.NotAfter
}

// ValidAt reports whether a certificate has begun and has not expired at that time.
func ValidAt(certificate []byte, now time.Time) bool {
	issued, expires := Validity(certificate)
	return !now.Before(issued.Add(-backdating)) && !now.After(expires)
}

// UntilRenewal returns how long a certificate may still be kept, which is until half
// way through its life. One that is not yet valid is due at once, as an expired one is.
func UntilRenewal(certificate []byte, now time.Time) time.Duration {
	if !ValidAt(certificate, now) {
		return 0
	}
	issued, expires := Validity(certificate)
	halfWay := issued.Add(expires.Sub(issued) / 2)
	return max(0, halfWay.Sub(now))
}

// Request returns proof that the caller holds a key, for asking for a certificate in that name.
func Request(name string, key []byte) ([]byte, error) {
	private, err := parseKey(key)
	if err != nil {
		return nil, err
	}
	return x509.CreateCertificateRequest(rand.Reader, &x509.CertificateRequest{Subject: pkix.Name{CommonName: name}}, private)
}

// Requester checks a Request, and returns who made it.
func Requester(request []byte) (Holder, error) {
	parsed, err := x509.ParseCertificateRequest(request)
	if err != nil {
		return Holder{}, err
	}
	return Holder{Name: parsed.Subject.CommonName, PublicKey: parsed.RawSubjectPublicKeyInfo}, parsed.CheckSignature()
}

// IssuePeer returns a certificate for a member's etcd at that host.
func IssuePeer(c *pb.Credentials, h Holder, host string, lifetime time.Duration) ([]byte, error) {
	t := template(h.Name, lifetime)
	addHost(t, host)
	return sign(t, h.PublicKey, c.PeerCa, c.PeerCaKey)
}

func addHost(t *x509.Certificate, host string) {
	if ip := net.ParseIP(host); ip != nil {
		t.IPAddresses = append(t.IPAddresses, ip)
	} else {
		t.DNSNames = append(t.DNSNames, host)
	}
}

func sign(t *x509.Certificate, publicKey, ca, caKey []byte) ([]byte, error) {
	public, err := x509.ParsePKIXPublicKey(publicKey)
	if err != nil {
		return nil, fmt.Errorf("the node's public key: %w", err)
	}
	parent, err := x509.ParseCertificate(ca)
	if err != nil {
		return nil, err
	}
	signer, err := parseKey(caKey)
	if err != nil {
		return nil, err
	}
	return x509.CreateCertificate(rand.Reader, t, parent, public, signer)
}
