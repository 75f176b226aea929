package ingress

import (
	"bytes"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"google.golang.org/protobuf/proto"

	"muster/internal/base/textfmt"
	"muster/pb"
	"muster/store"
)

// This file takes a site's certificate from a variable.

const (
	// expiryWarning is how long before its end such a certificate is a problem, or a third of its life if that is less.
	expiryWarning  = 14 * 24 * time.Hour
	maxKeyPairSize = 24 << 10
)

// fromVariable keeps the last certificate from a variable if that is deleted, or changed to something that will not do.
func (k *siteKeeper) fromVariable(host string, source *certificateSource, old *certificate, now time.Time) *certificate {
	if k.readers[source.variableKey] == nil {
		k.readers[source.variableKey] = store.Set[string]{}
	}
	k.readers[source.variableKey].Add(host)
	path := source.variableKey.Path
	cure := "put the certificate and its key in a variable that the job may read, as in `muster var put " +
		pb.ShellWord("nomad/jobs/"+source.job.Name+"/tls") + " cert=@fullchain.pem key=@key.pem`, and name that in tls"

	c, leaf, err := k.readVariable(host, source)
	switch {
	case err == nil:
		c.namespace = source.job.Namespace
		if left := leaf.NotAfter.Sub(now); left < min(expiryWarning, leaf.NotAfter.Sub(leaf.NotBefore)/3) {
			c.status.Trouble = fmt.Sprintf("the certificate in the variable %s is valid only until %s UTC", path, leaf.NotAfter.UTC().Format(time.DateTime))
			c.status.Cure = cure
		}
		return c
	case old != nil && old.namespace == source.job.Namespace:
		c = &certificate{chain: old.chain, key: old.key, namespace: old.namespace, status: proto.CloneOf(old.status)}
	default:
		if c, _ = k.fromRecord(host, source.record, now); c == nil {
			c = k.fromCluster(host, old, now)
		}
	}
	c.status.Trouble = fmt.Sprintf("the variable %s %v", path, err)
	c.status.Cure = cure
	return c
}

// readVariable returns an error that can follow the variable's name.
func (k *siteKeeper) readVariable(host string, source *certificateSource) (*certificate, *x509.Certificate, error) {
	v := source.variable
	if v == nil {
		return nil, nil, fmt.Errorf("does not exist, or is neither under nomad/jobs/%s nor has that job among its readers", source.job.Name)
	}
	items, err := k.secrets().Open(v.Key.String(), v.Sealed)
	if err != nil {
		return nil, nil, fmt.Errorf("cannot be read: %w", err)
	}
	chain, key, leaf, err := findKeyPair(items)
	if err != nil {
		return nil, nil, err
	}
	if !covers(leaf, host) {
		return nil, nil, fmt.Errorf("has a certificate for other names: %s", textfmt.JoinFirst(leaf.DNSNames, 5))
	}
	return newCertificate(pb.CertificateStatus_variable, chain, key, leaf), leaf, nil
}

func covers(leaf *x509.Certificate, host string) bool {
	return slices.ContainsFunc(leaf.DNSNames, func(name string) bool {
		return strings.EqualFold(name, host) || strings.EqualFold(name, pb.WildcardOf(host))
	})
}

// findKeyPair finds a key, its certificate and the rest of the chain among a variable's items, whatever those are called.
func findKeyPair(items map[string]string) (chain, key []byte, leaf *x509.Certificate, err error) {
	var certificates [][]byte
	for _, name := range slices.Sorted(maps.Keys(items)) {
		for block, rest := pem.Decode([]byte(strings.TrimPrefix(items[name], "\ufeff"))); block != nil; block, rest = pem.Decode(rest) {
			isKnown := slices.ContainsFunc(certificates, func(der []byte) bool { return bytes.Equal(der, block.Bytes) })
			if strings.HasSuffix(block.Type, "PRIVATE KEY") {
				key = pem.EncodeToMemory(block)
			} else if block.Type == "CERTIFICATE" && !isKnown {
				certificates = append(certificates, block.Bytes)
			}
		}
	}
	if key == nil || len(certificates) == 0 {
		return nil, nil, nil, errors.New("needs a certificate and its key, in PEM")
	}
	if len(encodePEM("CERTIFICATE", certificates...))+len(key) > maxKeyPairSize {
		return nil, nil, nil, fmt.Errorf("has more than %d KiB of certificates", maxKeyPairSize>>10)
	}

	for i, der := range certificates {
		chain = encodePEM("CERTIFICATE", slices.Concat([][]byte{der}, certificates[:i], certificates[i+1:])...)
		if pair, err := tls.X509KeyPair(chain, key); err == nil {
			return chain, key, pair.Leaf, nil
		}
	}
	return nil, nil, nil, errors.New("has no certificate that its key is for, or a key that needs a passphrase")
}
