package ingress

import (
	"cmp"
	"crypto/x509"
	"encoding/pem"
	"time"

	"muster/internal/auth/pki"
	"muster/pb"
	"muster/store"
)

// This file chooses each site's certificate. One that cannot have the certificate that it should gets one from the cluster's authority.

const (
	ownLifetime = 90 * 24 * time.Hour
	// keyItem is the name of the key among what a record has sealed.
	keyItem = "key"
)

// certificateSource is what the state says of a site's certificate.
type certificateSource struct {
	job store.JobKey
	// variableKey has no path if the certificate is automatic. variable is nil unless the job may read it.
	variableKey store.VariableKey
	variable    *store.Variable
	directory   string
	record      *pb.CertificateRecord
	// failure is the record's, unless the settings have changed since.
	failure *pb.OrderFailure
}

func newCertificateSource(state *store.State, host string, rule store.JobRule) *certificateSource {
	source := &certificateSource{
		job:         rule.Job.Key,
		variableKey: store.VariableKey{Namespace: rule.Job.Key.Namespace, Path: rule.CertificateVariable()},
		directory:   state.ACMEDirectory(),
		record:      state.Certificate(host),
	}
	if v := state.Variable(source.variableKey); v != nil && v.ReadableBy(source.job) {
		source.variable = v
	}
	if failure := source.record.GetFailure(); failure.GetSettingsRevision() == state.SettingsRevision() {
		source.failure = failure
	}
	return source
}

// certificate is the one that a site is served with. It is not changed once it has been chosen.
type certificate struct {
	chain, key []byte
	status     *pb.CertificateStatus
	// namespace is that of the variable which it is from, if any.
	namespace string
	// generation is that of the cluster's keys, if those have signed it.
	generation uint32
	// orderAt is when the authority is next to be asked for one. It is zero for never.
	orderAt time.Time
}

// trouble returns the status if something is wrong. c may be nil.
func (c *certificate) trouble() *pb.CertificateStatus {
	if c == nil || c.status.Trouble == "" {
		return nil
	}
	return c.status
}

// chooseCertificate returns nil for no source. old is the last result, or nil.
func (k *siteKeeper) chooseCertificate(host string, source *certificateSource, old *certificate, now time.Time) *certificate {
	switch {
	case source == nil:
		return nil
	case source.variableKey.Path != "":
		return k.fromVariable(host, source, old, now)
	}

	c, leaf := k.fromRecord(host, source.record, now)
	isCurrent := c != nil && source.record.Directory == source.directory
	if c == nil {
		c = k.fromCluster(host, old, now)
	}
	switch {
	case source.directory == "":
	case pb.IsWildcard(host):
		c.status.Trouble = "an ACME authority signs a wildcard only after a change to its DNS zone, which Muster cannot make"
		c.status.Cure = "put a certificate in a variable, and name that in tls"
	case isCurrent && now.Before(renewalTime(leaf)):
		c.orderAt = renewalTime(leaf)
	case source.failure != nil:
		c.orderAt = source.failure.RetryAt.AsTime()
		c.status.RetryAt = source.failure.RetryAt
		c.status.Trouble = source.failure.Cause
		c.status.Cure = "see that the leader reaches the authority, and that the name leads to the ingress nodes on port 80 or 443; " +
			"setting acme_directory again tries at once"
	default:
		c.orderAt = now
		c.status.Pending = true
	}
	return c
}

// renewalTime is when two thirds of a certificate's life have passed.
func renewalTime(leaf *x509.Certificate) time.Time {
	return leaf.NotAfter.Add(-leaf.NotAfter.Sub(leaf.NotBefore) / 3)
}

func newCertificate(source pb.CertificateStatus_Source, chain, key []byte, leaf *x509.Certificate) *certificate {
	issuer := cmp.Or(leaf.Issuer.CommonName, leaf.Issuer.String())
	return &certificate{chain: chain, key: key, status: &pb.CertificateStatus{Source: source, Issuer: issuer, Expires: pb.Time(leaf.NotAfter)}}
}

// fromRecord returns what an authority has issued, or nil if there is nothing that is still valid.
func (k *siteKeeper) fromRecord(host string, record *pb.CertificateRecord, now time.Time) (*certificate, *x509.Certificate) {
	leaf := leafOf(record.GetChain())
	if leaf == nil || now.After(leaf.NotAfter) {
		return nil, nil
	}
	items, err := k.secrets().Open(store.CertificateSecret(host).String(), record.Sealed)
	if err != nil {
		k.Log.Error("a certificate's key cannot be read, so another is ordered", "host", host, "error", err)
		return nil, nil
	}
	return newCertificate(pb.CertificateStatus_acme, []byte(record.Chain), []byte(items[keyItem]), leaf), leaf
}

// leafOf returns the first certificate in some PEM, or nil.
func leafOf(chain string) *x509.Certificate {
	block, _ := pem.Decode([]byte(chain))
	if block == nil {
		return nil
	}
	leaf, _ := x509.ParseCertificate(block.Bytes)
	return leaf
}

// fromCluster signs a certificate, unless the last one is the cluster's and will do.
func (k *siteKeeper) fromCluster(host string, old *certificate, now time.Time) *certificate {
	keys := k.Credentials()
	c := &certificate{generation: keys.Generation, status: &pb.CertificateStatus{Source: pb.CertificateStatus_cluster}}
	isOwn := old != nil && old.status.Source == pb.CertificateStatus_cluster && old.generation == keys.Generation
	if isOwn && old.status.Expires.AsTime().Sub(now) > ownLifetime/2 {
		c.chain, c.key, c.status.Expires = old.chain, old.key, old.status.Expires
		return c
	}

	var err error
	if k.ownKey == nil {
		k.ownKey, err = pki.NewKey()
	}
	var chain [][]byte
	if err == nil {
		chain, err = pki.ForSite(keys, k.ownKey, host, ownLifetime)
	}
	if err != nil {
		c.status.Trouble = "the cluster's authority cannot sign it: " + err.Error()
		return c
	}
	c.chain, c.key = encodePEM("CERTIFICATE", chain...), encodePEM("PRIVATE KEY", k.ownKey)
	c.status.Expires = pb.Time(now.Add(ownLifetime))
	return c
}

func encodePEM(kind string, blocks ...[]byte) []byte {
	var text []byte
	for _, der := range blocks {
		text = append(text, pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: der})...)
	}
	return text
}
