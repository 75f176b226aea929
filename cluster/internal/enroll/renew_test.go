package enroll

import (
	"crypto/tls"
	"errors"
	"log/slog"
	"testing"
	"testing/synctest"
	"time"

	"muster/cluster/internal/identity"
	"muster/internal/auth/pki"
	"muster/internal/testing/expect"
	"muster/pb"
)

const (
	twoMonths = 60 * 24 * time.Hour
	lifetime  = 90 * 24 * time.Hour
)

// withClockAt runs f with a clock that shows the given time. A second call with an earlier time is a clock that was set back.
func withClockAt(t *testing.T, now time.Time, f func(t *testing.T)) {
	synctest.Test(t, func(t *testing.T) {
		time.Sleep(time.Until(now))
		f(t)
	})
}

// newRenewer returns the Renewer of a founder that has its certificates. It does not run.
func newRenewer(t *testing.T) *Renewer {
	log := slog.New(slog.DiscardHandler)
	id, err := identity.Load(t.TempDir(), "a", log)
	expect.NoError(t, err)
	expect.NoError(t, Establish(t.Context(), id, Options{CertLifetime: lifetime, Log: log}))

	peerFiles := identity.NewPeerFiles(id, "127.0.0.1", lifetime)
	expect.NoError(t, peerFiles.Issue())
	return &Renewer{Identity: id, PeerFiles: peerFiles, Lifetime: lifetime, OnChange: func() {}, Log: log}
}

func TestARunningMemberReplacesWhatItSignedByAWrongClock(t *testing.T) {
	for name, sign := range map[string]func(*Renewer) error{
		"a renewal":       func(r *Renewer) error { return r.renew(t.Context()) },
		"a start of etcd": func(r *Renewer) error { return r.PeerFiles.Issue() },
	} {
		for _, offset := range []time.Duration{twoMonths, -2 * twoMonths} {
			t.Run(name+" at "+offset.String(), func(t *testing.T) {
				r := newRenewer(t)
				now := time.Now()
				withClockAt(t, now.Add(offset), func(t *testing.T) { expect.NoError(t, sign(r)) })
				withClockAt(t, now, func(t *testing.T) {
					go r.Run(t.Context())
					synctest.Wait()
				})

				if !pki.ValidAt(r.Identity.Credentials().Certificate, now) {
					t.Error("the node's certificate is not valid")
				}
				peer, err := tls.LoadX509KeyPair(r.PeerFiles.CertFile(), r.PeerFiles.KeyFile())
				expect.NoError(t, err)
				if !pki.ValidAt(peer.Certificate[0], now) {
					t.Error("etcd's certificate is not valid")
				}
			})
		}
	}
}

func TestAWorkerKeepsAValidCertificateFromALeaderWithAWrongClock(t *testing.T) {
	r := newRenewer(t)
	keys := r.Identity.Credentials()
	subject := r.Identity.Subject()
	subject.Worker = true
	issueAt := func(offset time.Duration) (issued *pb.Credentials) {
		withClockAt(t, time.Now().Add(offset), func(t *testing.T) {
			var err error
			issued, err = pki.Issue(keys, subject, lifetime)
			expect.NoError(t, err)
		})
		return issued
	}

	expect.NoError(t, r.accept(issueAt(0)))
	for _, offset := range []time.Duration{twoMonths, -twoMonths, -2 * twoMonths} {
		if err := r.accept(issueAt(offset)); !errors.Is(err, errIssuerClock) {
			t.Errorf("a leader that is off by %v is met with %v", offset, err)
		}
		if !pki.ValidAt(r.Identity.Credentials().Certificate, time.Now()) {
			t.Errorf("a leader that is off by %v has cost the worker its certificate", offset)
		}
	}
}
