package enroll

import (
	"context"
	"errors"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"

	"muster/cluster/internal/authz"
	"muster/cluster/internal/identity"
	"muster/cluster/internal/transport"
	"muster/internal/auth/pki"
	"muster/internal/base/diskroom"
	"muster/internal/base/loop"
	"muster/internal/base/textfmt"
	"muster/pb"
)

const (
	// checkInterval is how late a jump of the clock is noticed, and the longest pause between two tries to renew.
	checkInterval = 5 * time.Second
	// firstRetry is the pause after the first try. It doubles up to checkInterval.
	firstRetry = 100 * time.Millisecond
	// maxFailure bounds the text of a failure, which ends up in the store.
	maxFailure = 300
)

var errIssuerClock = errors.New("this node's clock and the leader's disagree, so a new certificate is of no use; " +
	identity.ClockAdvice)

// Renewer renews a node's certificates half way through their life, and whenever
// they are not valid. It also follows the rotations of the keys, and so makes every change to its credentials.
type Renewer struct {
	Identity  *identity.Identity
	PeerFiles *identity.PeerFiles
	// Lifetime is that of the certificates that a member signs for itself.
	Lifetime time.Duration
	// Address is this node's own.
	Address    string
	Reserve    *diskroom.Reserve
	LocalState *authz.LocalState
	// HasState reports whether the node has a copy of the state on its disk.
	HasState func() bool
	// OnChange is called after each change to the credentials.
	OnChange func()
	// OnRemoved is called if a member says that this node has been removed.
	OnRemoved func()
	Log       *slog.Logger

	failure atomic.Pointer[string]

	changeMu   sync.Mutex // held for each change to the credentials, and guards unfinished
	unfinished bool       // the last change is not all on disk

	keyState   atomic.Pointer[pb.KeyState] // as the node's mirror last had it
	outdated   atomic.Bool                 // some member seems to have newer keys
	makeWanted sync.Once
	wanted     chan struct{} // wakes FollowKeys
}

// Failure says why renewals keep failing, or returns "" if they do not.
func (r *Renewer) Failure() string {
	if text := r.failure.Load(); text != nil {
		return *text
	}
	return ""
}

// Run renews until ctx ends.
func (r *Renewer) Run(ctx context.Context) {
	retry := firstRetry
	var err error
	for {
		// A certificate that could not be saved is in use, and would be gone after a restart.
		wait := r.untilRenewal()
		if wait > 0 && err == nil {
			retry = firstRetry
			r.failure.Store(nil)
		} else {
			err = r.renew(ctx)
			// The first few failures are usual at a start, and a warning is given only once.
			keepsFailing := err != nil && retry > time.Second
			if keepsFailing && r.Failure() == "" && ctx.Err() == nil {
				r.warn(err)
			}
			wait = retry
			retry = min(2*retry, checkInterval)
		}

		if !loop.Sleep(ctx, min(wait, loop.UntilNextTick(checkInterval))) {
			return
		}
	}
}

// untilRenewal covers etcd's certificate too. That is issued at each start of etcd,
// by a clock that may have been wrong even though the node's own certificate is valid.
func (r *Renewer) untilRenewal() time.Duration {
	now := time.Now()
	wait := pki.UntilRenewal(r.Identity.Credentials().Certificate, now)
	if peer := r.PeerFiles.Certificate(); peer != nil {
		wait = min(wait, pki.UntilRenewal(peer, now))
	}
	return wait
}

func (r *Renewer) warn(err error) {
	_, expires := pki.Validity(r.Identity.Credentials().Certificate)
	cause := transport.Describe(err)
	if errors.Is(err, pki.ErrCertificateDates) {
		cause += "; " + identity.ClockAdvice
	}
	r.Log.Warn("cannot renew the certificate yet", "expires", expires, "error", cause)
	r.failure.Store(new(textfmt.Truncate(cause, maxFailure)))
}

func (r *Renewer) renew(ctx context.Context) error {
	if r.Identity.IsWorker() {
		return r.askMembers(ctx)
	}

	return r.change(func(c *pb.Credentials) (*pb.Credentials, error) {
		renewed, err := pki.Issue(c, r.Identity.Subject(), r.Lifetime)
		if err != nil {
			return nil, r.Identity.DamageError(err)
		}
		return renewed, nil
	})
}

// askMembers asks each member in turn for a new certificate. If none gives one, it returns the error that says most.
func (r *Renewer) askMembers(ctx context.Context) error {
	signed, err := pki.NewRequest(r.Identity.Name(), r.Identity.Key())
	if err != nil {
		return r.Identity.DamageError(err)
	}
	request := &pb.RenewRequest{CertificateRequest: signed}
	config := pki.PinnedTLS(pki.Hash(r.Identity.Credentials().Ca))

	var lastErr error
	for _, address := range shuffled(r.Identity.Members()) {
		renewed, err := call(ctx, address, config, func(ctx context.Context, conn *grpc.ClientConn) (*pb.Credentials, error) {
			return pb.NewMembershipClient(conn).Renew(ctx, request)
		})
		if err == nil {
			return r.accept(renewed)
		}
		if authz.IsRemovedStatus(err) {
			r.OnRemoved()
		}
		if !isStranger(lastErr) {
			lastErr = err
		}
	}
	return lastErr
}

// accept takes a certificate that the leader has signed by its own clock.
// A worker never gives up one that is valid for one that is not.
func (r *Renewer) accept(renewed *pb.Credentials) error {
	now := time.Now()
	err := r.change(func(own *pb.Credentials) (*pb.Credentials, error) {
		switch {
		case renewed.Generation < own.Generation: // Two renewals have crossed.
			return own, nil
		case renewed.Generation == own.Generation && pki.ValidAt(own.Certificate, now) && !pki.ValidAt(renewed.Certificate, now):
			return nil, errIssuerClock
		default:
			return renewed, nil
		}
	})
	if err != nil {
		return err
	}
	if pki.UntilRenewal(renewed.Certificate, now) == 0 {
		return errIssuerClock
	}
	return nil
}
