package ingress

import (
	"cmp"
	"context"
	"crypto/rand"
	"crypto/x509"
	"errors"
	"fmt"
	"net/netip"
	"net/url"
	"strings"
	"time"

	"github.com/caddyserver/certmagic"
	"github.com/mholt/acmez/v3/acme"
	"go.uber.org/zap"

	"muster/internal/base/freeport"
	"muster/pb"
	"muster/store"
)

// This file talks to an ACME authority, through certmagic.

// acmeSettings is what the state says of how to order.
type acmeSettings struct {
	directory, email string
	revision         int64
	// These say which kinds of challenge some ingress node could answer.
	hasHTTP, hasHTTPS bool
}

func acmeSettingsOf(state *store.State) acmeSettings {
	settings := acmeSettings{directory: state.ACMEDirectory(), email: state.Settings.GetAcmeEmail(), revision: state.SettingsRevision()}
	for _, n := range state.IngressNodes() {
		attributes := n.Record.Info.Attributes
		settings.hasHTTP = settings.hasHTTP || attributes[pb.IngressHTTPAttribute] != ""
		settings.hasHTTPS = settings.hasHTTPS || attributes[pb.IngressHTTPSAttribute] != ""
	}
	return settings
}

func (s *Server) newIssuer(settings acmeSettings, host string) (*certmagic.ACMEIssuer, error) {
	// certmagic also listens for a challenge itself. It does so on the loopback, where nobody calls: the ingress nodes answer.
	address, err := freeport.Pair()
	if err != nil {
		return nil, err
	}
	spare := netip.MustParseAddrPort(address)
	config := &certmagic.Config{Storage: &acmeStorage{server: s, host: host}, Logger: zap.NewNop(), DisableARI: true}
	return certmagic.NewACMEIssuer(config, certmagic.ACMEIssuer{
		CA:                      settings.directory,
		TestCA:                  settings.directory,
		Email:                   settings.email,
		Agreed:                  true,
		DisableHTTPChallenge:    !settings.hasHTTP,
		DisableTLSALPNChallenge: !settings.hasHTTPS,
		ListenHost:              spare.Addr().String(),
		AltHTTPPort:             int(spare.Port()),
		AltTLSALPNPort:          int(spare.Port()) + 1,
		Logger:                  config.Logger,
	}), nil
}

// obtain returns a new certificate with its key, as PEM.
func (s *Server) obtain(ctx context.Context, settings acmeSettings, host string) (chain, keyPEM []byte, err error) {
	issuer, err := s.newIssuer(settings, host)
	if err == nil {
		err = issuer.PreCheck(ctx, []string{host}, false)
	}
	if err != nil {
		return nil, nil, err
	}

	key, err := certmagic.DefaultKeyGenerator.GenerateKey()
	if err != nil {
		return nil, nil, err
	}
	der, err := x509.CreateCertificateRequest(rand.Reader, &x509.CertificateRequest{DNSNames: []string{host}}, key)
	if err != nil {
		return nil, nil, err
	}
	request, err := x509.ParseCertificateRequest(der)
	if err != nil {
		return nil, nil, err
	}
	issued, err := issuer.Issue(ctx, request)
	if err != nil {
		return nil, nil, err
	}

	// One that is due at once would be ordered without end.
	if leaf := leafOf(string(issued.Certificate)); leaf == nil || !covers(leaf, host) || time.Now().After(renewalTime(leaf)) {
		return nil, nil, errors.New("the authority has sent a certificate that is not for this name, or has nearly run out; check the leader's clock")
	}
	keyPEM, err = certmagic.PEMEncodePrivateKey(key)
	return issued.Certificate, keyPEM, err
}

// reasonOf returns the authority's own words, if an error has those.
func reasonOf(err error) string {
	if failed, ok := errors.AsType[*url.Error](err); ok {
		return "the authority cannot be reached: " + failed.Error()
	}
	problem, ok := errors.AsType[acme.Problem](err)
	if !ok {
		return err.Error()
	}
	for _, part := range problem.Subproblems {
		problem.Detail += "; " + part.Detail
	}
	return fmt.Sprintf("the authority says: %s (%s)", cmp.Or(problem.Detail, problem.Title), strings.TrimPrefix(problem.Type, acme.ProblemTypeNamespace))
}
