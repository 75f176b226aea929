package pki

import (
	"crypto/x509"
	"testing"
	"time"

	"muster/internal/testing/expect"
)

const day = 24 * time.Hour

func TestACertificateIsDueHalfWayAndWheneverItIsNotValid(t *testing.T) {
	a := newMember(t, nil, "a")
	c, err := Issue(a.Credentials, a.subject(), 90*day)
	expect.NoError(t, err)
	issued, _ := Validity(c.Certificate)

	for age, want := range map[time.Duration]time.Duration{
		-60 * day: 0,
		-2 * day:  0,
		-day:      46 * day,
		0:         45 * day,
		44 * day:  day,
		46 * day:  0,
		91 * day:  0,
	} {
		if got := UntilRenewal(c.Certificate, issued.Add(age)); got != want {
			t.Errorf("at the age of %v it is due in %v, want %v", age, got, want)
		}
	}
}

func TestAnAuthorityFromAClockThatWasAheadIsTrusted(t *testing.T) {
	cluster, err := NewCluster()
	expect.NoError(t, err)

	// postdate returns a CA as an earlier release would have made it, with a clock that was ahead.
	postdate := func(der, key []byte) []byte {
		ca, err := x509.ParseCertificate(der)
		expect.NoError(t, err)
		if ca.NotBefore.After(time.Now().Add(-3650 * day)) {
			t.Errorf("a new authority starts at %v", ca.NotBefore)
		}
		ca.NotBefore = time.Now().Add(60 * day)
		postdated, err := sign(ca, ca.RawSubjectPublicKeyInfo, der, key)
		expect.NoError(t, err)
		return postdated
	}
	cluster.Ca = postdate(cluster.Ca, cluster.CaKey)
	cluster.PeerCa = postdate(cluster.PeerCa, cluster.PeerCaKey)

	a := newMember(t, cluster, "a")
	config := a.tlsWith(t, a.Certificate, a.Ca)
	expect.Contains(t, handshake(t, config, config), `sees "a"`)
	expect.Contains(t, handshake(t, PinnedTLS(Hash(a.Ca)), config), `sees ""`)

	parse := func(der []byte, err error) *x509.Certificate {
		expect.NoError(t, err)
		certificate, err := x509.ParseCertificate(der)
		expect.NoError(t, err)
		return certificate
	}
	roots := x509.NewCertPool()
	roots.AddCert(parse(PeerAuthority(cluster)))
	peer := parse(IssuePeer(cluster, a.subject(), "a.test", time.Hour))
	_, err = peer.Verify(x509.VerifyOptions{Roots: roots, DNSName: "a.test"})
	expect.NoError(t, err)
}
