package pki

import (
	"crypto"
	"crypto/ecdsa"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"fmt"
	"io"
	"net"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"

	"muster/pb"
)

// Every node's certificate has one of these DNS names. Checking the name in place
// of an address lets a node keep its certificate when it moves, and keeps a worker
// from passing for a member.
const (
	memberName = "member.muster"
	workerName = "worker.muster"
)

// backdating is how long before it is issued a certificate becomes valid. It lets
// a node whose clock is behind accept a new certificate.
const backdating = 24 * time.Hour

// Subject is the node that a certificate is for.
type Subject struct {
	Name      string
	PublicKey []byte
	Worker    bool
	// Authorities has, for a certificate that has been verified, the hash of each trusted CA that it leads to.
	Authorities [][]byte
}

// Issue returns a node's credentials, signed with a member's. A member gets all
// of the cluster's keys with them, and a worker gets none.
func Issue(signer *pb.Credentials, subject Subject, lifetime time.Duration) (*pb.Credentials, error) {
	template := newTemplate(subject.Name, lifetime)
	template.DNSNames = []string{memberName}
	if subject.Worker {
		template.DNSNames = []string{workerName}
	}
	certificate, err := sign(template, subject.PublicKey, signer.Ca, signer.CaKey)
	if err != nil {
		return nil, err
	}

	if subject.Worker {
		return &pb.Credentials{
			Certificate: certificate,
			Ca:          signer.Ca,
			Generation:  signer.Generation,
			ClusterId:   signer.ClusterId,
			RotatedAt:   signer.RotatedAt,
			Retired:     signer.Retired,
		}, nil
	}
	issued := proto.CloneOf(signer)
	issued.Certificate = certificate
	return issued, nil
}

// IssuePeer returns a certificate for a member's etcd at the given host.
func IssuePeer(signer *pb.Credentials, subject Subject, host string, lifetime time.Duration) ([]byte, error) {
	template := newTemplate(subject.Name, lifetime)
	addHost(template, host)
	return sign(template, subject.PublicKey, signer.PeerCa, signer.PeerCaKey)
}

// ForSite returns the chain of certificates that the ingress shows for a host, signed with a member's credentials.
// It vouches for no node: that takes a name under .muster, which no route may have.
func ForSite(signer *pb.Credentials, key []byte, host string, lifetime time.Duration) ([][]byte, error) {
	template := newTemplate("", lifetime)
	template.Subject.Organization = []string{"Muster ingress"}
	template.DNSNames = []string{host}
	template.ExtKeyUsage = []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth}
	public, err := PublicKey(key)
	if err != nil {
		return nil, err
	}
	leaf, err := sign(template, public, signer.Ca, signer.CaKey)
	return slices.Concat([][]byte{leaf}, links(signer.Retired)), err
}

// NewRequest returns a request for a certificate in the given name. It proves that the caller holds the key.
func NewRequest(name string, key []byte) ([]byte, error) {
	private, err := parseKey(key)
	if err != nil {
		return nil, err
	}
	template := &x509.CertificateRequest{Subject: pkix.Name{CommonName: name}}
	return x509.CreateCertificateRequest(rand.Reader, template, private)
}

// ParseRequest checks the signature of a request from NewRequest, and returns who made it.
func ParseRequest(request []byte) (Subject, error) {
	parsed, err := x509.ParseCertificateRequest(request)
	if err != nil {
		return Subject{}, err
	}
	if err := parsed.CheckSignature(); err != nil {
		return Subject{}, err
	}
	return Subject{Name: parsed.Subject.CommonName, PublicKey: parsed.RawSubjectPublicKeyInfo}, nil
}

// Validity returns when a certificate was issued and when it expires, or zeros if it is damaged.
func Validity(certificate []byte) (issued, expires time.Time) {
	parsed, err := x509.ParseCertificate(certificate)
	if err != nil {
		return time.Time{}, time.Time{}
	}
	return parsed.NotBefore.Add(backdating), parsed.NotAfter
}

// ValidAt reports whether a certificate has begun and has not expired at the given time.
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

func newTemplate(name string, lifetime time.Duration) *x509.Certificate {
	now := time.Now()
	return &x509.Certificate{
		Subject:               pkix.Name{CommonName: name},
		NotBefore:             now.Add(-backdating),
		NotAfter:              now.Add(lifetime),
		BasicConstraintsValid: true,
		KeyUsage:              x509.KeyUsageDigitalSignature,
		ExtKeyUsage:           []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth, x509.ExtKeyUsageServerAuth},
	}
}

func addHost(template *x509.Certificate, host string) {
	if ip := net.ParseIP(host); ip != nil {
		template.IPAddresses = append(template.IPAddresses, ip)
	} else {
		template.DNSNames = append(template.DNSNames, host)
	}
}

func sign(template *x509.Certificate, publicKey, ca, caKey []byte) ([]byte, error) {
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
	return x509.CreateCertificate(rand.Reader, template, parent, public, deterministicSigner{PrivateKey: signer})
}

// deterministicSigner signs as RFC 6979 says, so that the same certificate gets the same signature.
type deterministicSigner struct{ *ecdsa.PrivateKey }

func (s deterministicSigner) Sign(_ io.Reader, digest []byte, opts crypto.SignerOpts) ([]byte, error) {
	return s.PrivateKey.Sign(nil, digest, opts)
}
