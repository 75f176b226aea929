package pki

import (
	"bytes"
	"crypto/tls"
	"crypto/x509"
	"strings"
	"testing"
	"time"

	"muster/internal/testing/expect"
	"muster/pb"
)

func rotate(t *testing.T, keys *pb.Credentials, times int) *pb.Credentials {
	for range times {
		var err error
		keys, err = NextKeys(Settled(keys), time.Now())
		expect.NoError(t, err)
	}
	return keys
}

func (m member) settings(t *testing.T, build func([]byte, func() *pb.Credentials) (*tls.Config, error)) *tls.Config {
	config, err := build(m.key, func() *pb.Credentials { return m.Credentials })
	expect.NoError(t, err)
	return config
}

func TestWhoTrustsWhomAroundARotation(t *testing.T) {
	old := newMember(t, nil, "old")
	during := newMember(t, rotate(t, old.Credentials, 1), "during")
	after := newMember(t, Settled(during.Credentials), "after")
	last := newMember(t, Settled(rotate(t, old.Credentials, MaxRetired)), "last")
	beyond := newMember(t, rotate(t, last.Credentials, 1), "beyond")
	node := func(m member) *tls.Config { return m.settings(t, NodeTLS) }
	proof, err := KeyProofTLS(old.key, old.Credentials)
	expect.NoError(t, err)

	for name, c := range map[string]struct {
		client, server *tls.Config
		want           string
	}{
		"a node that lags calls one that has switched": {node(old), node(during), `sees "old"`},
		"and the other way round":                      {node(during), node(old), `sees "during"`},
		"a settled node calls one that is not":         {node(after), node(during), `sees "after"`},
		"a node that was off calls":                    {node(old), node(after), "the client refuses"},
		"a holder of the old keys is called":           {node(after), node(old), "the client refuses"},
		"it is beckoned":                               {last.settings(t, LenientTLS), node(old), `sees "last"`},
		"it proves its key, and gets no rights":        {proof, node(after), `sees ""`},
		"a token outlasts the most rotations":          {PinnedTLS(Hash(old.Ca)), node(last), `sees ""`},
		"and no more":                                  {PinnedTLS(Hash(old.Ca)), node(beyond), ErrOtherCluster.Error()},
		"a new token refuses the old keys":             {PinnedTLS(Hash(after.Ca)), node(old), ErrOtherCluster.Error()},
		"and takes the new ones at once":               {PinnedTLS(Hash(after.Ca)), node(during), `sees ""`},
	} {
		if got := handshake(t, c.client, c.server); !strings.Contains(got, c.want) {
			t.Errorf("%s: %s", name, got)
		}
	}
}

func TestTheFirstCAVouchesForHTTPAfterRotations(t *testing.T) {
	first := newMember(t, nil, "a")
	given, err := NodeAuthority(first.Credentials)
	expect.NoError(t, err)
	if again, _ := NodeAuthority(first.Credentials); !bytes.Equal(given, again) {
		t.Error("the CA is not the same each time")
	}
	ca, err := x509.ParseCertificate(given)
	expect.NoError(t, err)
	roots := x509.NewCertPool()
	roots.AddCert(ca)

	m := newMember(t, Settled(rotate(t, first.Credentials, 3)), "a")
	certificate, err := ForHTTP(m.Credentials, m.key, "a", []string{"host"}, time.Hour)
	expect.NoError(t, err)
	server := &tls.Config{Certificates: []tls.Certificate{certificate}}
	expect.Contains(t, handshake(t, &tls.Config{RootCAs: roots, ServerName: "host"}, server), `sees ""`)
}
