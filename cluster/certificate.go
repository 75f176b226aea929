package cluster

import (
	"context"
	"encoding/pem"
	"errors"
	"os"
	"path/filepath"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"muster/internal/auth/pki"
	"muster/internal/base/loop"
	"muster/pb"
	"muster/store"
)

// The lifetime of a node's certificate. It is renewed half way.
const (
	DefaultCertLifetime = 90 * 24 * time.Hour
	MaxCertLifetime     = store.CertificateLimit
)

const (
	// certificateCheckInterval is how late a jump of the clock is noticed, and the longest pause between two tries to renew.
	certificateCheckInterval = 5 * time.Second
	firstRenewalRetry        = 100 * time.Millisecond
)

var errIssuerClock = errors.New("this node's clock and the leader's disagree, so a new certificate is of no use; " + clockAdvice)

// keepCertificate renews the node's certificates until ctx ends.
func (n *node) keepCertificate(ctx context.Context) {
	retry, complained := firstRenewalRetry, false
	for {
		wait := n.untilRenewal()
		if wait > 0 {
			retry, complained = firstRenewalRetry, false
		} else {
			err := n.renew(ctx)
			n.heed(err)
			if err != nil && retry > time.Second && !complained && ctx.Err() == nil {
				n.logRenewalFailure(err)
				complained = true
			}
			wait, retry = retry, min(2*retry, certificateCheckInterval)
		}
		if !loop.Sleep(ctx, min(wait, loop.Beat(certificateCheckInterval))) {
			return
		}
	}
}

// untilRenewal covers etcd's certificate too. That is issued at each start, and
// so by a clock that may have been wrong although the node's own is in order.
func (n *node) untilRenewal() time.Duration {
	now := time.Now()
	wait := pki.UntilRenewal(n.identity.credentials().Certificate, now)
	if peer := n.peerCertificate.Load(); peer != nil {
		wait = min(wait, pki.UntilRenewal(*peer, now))
	}
	return wait
}

func (n *node) logRenewalFailure(err error) {
	_, expires := pki.Validity(n.identity.credentials().Certificate)
	cause := plainCause(status.Convert(err).Message())
	if pki.IsDateError(err) {
		cause += "; " + clockAdvice
	}
	n.Log.Warn("cannot renew the certificate yet", "expires", expires, "error", cause)
}

// renew has a member sign its own certificates. A worker asks a member.
func (n *node) renew(ctx context.Context) error {
	id := n.identity
	if !id.worker() {
		renewed, err := pki.Issue(id.credentials(), id.holder(), n.CertLifetime)
		if err != nil {
			return id.damaged(err)
		}
		return errors.Join(id.setCredentials(renewed), n.writePeerCertificate())
	}
	request, err := pki.Request(n.Name, id.record.Load().Key)
	if err != nil {
		return id.damaged(err)
	}
	for _, address := range id.members() {
		var renewed *pb.Credentials
		renewed, err = knock(ctx, address, pki.Hash(id.credentials().Ca), pb.MembershipClient.Renew, &pb.RenewRequest{CertificateRequest: request})
		if n.heed(err); err == nil {
			return n.acceptRenewal(renewed)
		}
	}
	return err
}

// acceptRenewal takes a certificate that the leader has signed by its own clock.
// A worker never gives up one that is valid for one that is not.
func (n *node) acceptRenewal(renewed *pb.Credentials) error {
	now := time.Now()
	if pki.ValidAt(n.identity.credentials().Certificate, now) && !pki.ValidAt(renewed.Certificate, now) {
		return errIssuerClock
	}
	if err := n.identity.setCredentials(renewed); err != nil {
		return err
	}
	if pki.UntilRenewal(renewed.Certificate, now) == 0 {
		return errIssuerClock
	}
	return nil
}

// Renew implements pb.MembershipServer. It gives out no keys, so a request that is replayed gains nothing.
func (m *membership) Renew(_ context.Context, req *pb.RenewRequest) (_ *pb.Credentials, err error) {
	holder, err := pki.Requester(req.CertificateRequest)
	if err != nil {
		return nil, status.Errorf(codes.InvalidArgument, "the certificate request: %v", err)
	}
	m.store.View(func(state *store.State) {
		if n, id := state.Node(holder.Name), pki.ID(holder.PublicKey); state.Removed(id) != nil {
			err = refusalOfRemoved
		} else if n == nil || n.Record.Id != id {
			err = status.Errorf(codes.PermissionDenied, "the cluster has no node %q with this key; move its data directory away and join again", holder.Name)
		}
	})
	if err != nil {
		return nil, err
	}
	holder.Worker = true
	return pki.Issue(m.seat.identity.credentials(), holder, m.seat.CertLifetime)
}

func (n *node) peerFile(name string) string { return filepath.Join(n.DataDir, "peer", name+".pem") }

// writePeerCertificate issues one for the node's present address. etcd reads it anew at each handshake.
func (n *node) writePeerCertificate() error {
	id := n.identity
	certificate, err := pki.IssuePeer(id.credentials(), id.holder(), n.addresses.peerURL.Hostname(), n.CertLifetime)
	if err != nil {
		return id.damaged(err)
	}
	ca, err := pki.PeerAuthority(id.credentials())
	if err != nil {
		return id.damaged(err)
	}
	id.mu.Lock()
	defer id.mu.Unlock()
	write := func(name, kind string, der []byte) error {
		path := n.peerFile(name)
		if err := os.WriteFile(path+".new", pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: der}), 0o600); err != nil {
			return err
		}
		return os.Rename(path+".new", path) // with no fsync, as each start writes them again
	}
	err = errors.Join(os.MkdirAll(filepath.Dir(n.peerFile("ca")), 0o700), write("cert", "CERTIFICATE", certificate),
		write("key", "PRIVATE KEY", id.record.Load().Key), write("ca", "CERTIFICATE", ca))
	if err == nil {
		n.peerCertificate.Store(&certificate)
	}
	return err
}
