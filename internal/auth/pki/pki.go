// Package pki makes a cluster's certificates and the TLS settings that use them.
//
// There are two authorities. One vouches for nodes to each other. The other is
// for etcd's peers alone, because etcd lets any certificate that it trusts write.
//
// Keys and certificates are passed as DER, which is how pb.Credentials holds them.
package pki

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/sha256"
	"crypto/x509"
	"encoding/hex"
	"errors"
)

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
