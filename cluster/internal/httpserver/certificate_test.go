package httpserver

import (
	"log/slog"
	"testing"
	"testing/synctest"
	"time"

	"muster/cluster/internal/enroll"
	"muster/cluster/internal/identity"
	"muster/internal/auth/pki"
	"muster/internal/testing/expect"
)

func TestTheCertificateOfAWrongClockIsReplaced(t *testing.T) {
	const day = 24 * time.Hour
	log := slog.New(slog.DiscardHandler)
	id, err := identity.Load(t.TempDir(), "a", log)
	expect.NoError(t, err)
	expect.NoError(t, enroll.Establish(t.Context(), id, enroll.Options{CertLifetime: 90 * day, Log: log}))
	issuer := newIssuer(id, 90*day, "a.test")

	ahead := time.Now().Add(60 * day)
	synctest.Test(t, func(t *testing.T) {
		time.Sleep(time.Until(ahead))
		_, err := issuer.certificate()
		expect.NoError(t, err)
	})

	served, err := issuer.certificate()
	expect.NoError(t, err)
	if !pki.ValidAt(served.Certificate[0], time.Now()) {
		t.Error("the certificate is not valid")
	}
}
