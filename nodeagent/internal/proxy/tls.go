package proxy

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"slices"
	"time"

	"github.com/mholt/acmez/v3"
	"github.com/mholt/acmez/v3/acme"
)

// newTLSConfig serves each site's certificate, and the answers to ACME challenges.
func newTLSConfig(t *table) (*tls.Config, error) {
	blank, err := blankCertificate()
	return &tls.Config{
		MinVersion: tls.VersionTLS12,
		NextProtos: []string{"h2", "http/1.1", acmez.ACMETLS1Protocol},
		GetCertificate: func(hello *tls.ClientHelloInfo) (*tls.Certificate, error) {
			sites := t.sitesFor(hostOf(hello.ServerName))
			if own := sites[0]; own != nil && own.KeyAuthorization != "" && slices.Contains(hello.SupportedProtos, acmez.ACMETLS1Protocol) {
				return acmez.TLSALPN01ChallengeCert(acme.Challenge{
					Identifier:       acme.Identifier{Type: "dns", Value: own.Host},
					KeyAuthorization: own.KeyAuthorization,
				})
			}
			s := sites[0]
			if wildcard := sites[1]; wildcard.hasCertificate() && (!s.hasCertificate() || (s.ClusterSigned && !wildcard.ClusterSigned)) {
				s = wildcard
			}
			if !s.hasCertificate() {
				return blank, nil
			}
			certificate, err := s.certificate()
			return &certificate, err
		},
	}, err
}

// hasCertificate takes nil for no site.
func (s *site) hasCertificate() bool { return s != nil && len(s.Chain) > 0 }

// blankCertificate returns one that names nothing, so that a client who asks for an unknown host learns nothing but a 404.
func blankCertificate() (*tls.Certificate, error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, err
	}
	template := &x509.Certificate{Subject: pkix.Name{CommonName: "invalid"}, NotBefore: time.Unix(0, 0), NotAfter: time.Now().AddDate(10, 0, 0)}
	der, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	return &tls.Certificate{Certificate: [][]byte{der}, PrivateKey: key}, err
}
