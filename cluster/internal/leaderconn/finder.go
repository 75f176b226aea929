package leaderconn

import (
	"context"
	"errors"
	"math/rand/v2"
	"sync"
	"time"

	"muster/cluster/internal/authz"
	"muster/cluster/internal/identity"
	"muster/cluster/internal/transport"
	"muster/internal/auth/pki"
	"muster/internal/base/loop"
	"muster/pb"
)

const (
	// roundPause is the pause after each round of asking the members.
	roundPause = 100 * time.Millisecond
	// lockoutRounds is how many rounds in a row must fail for a certificate's dates before the
	// node says so. The first few are usual for a certificate that is being renewed as the node starts.
	lockoutRounds = 10
)

// Finder keeps a Tracker current from whichever member knows a leader. It is for a node
// that has no etcd, or whose etcd knows no leader. Only one goroutine at a time may call its methods.
type Finder struct {
	Tracker  *Tracker
	Lockout  *Lockout
	Identity *identity.Identity
	Dialer   transport.Dialer
	// Address is this node's own, which it does not ask.
	Address string
	// OnRemoved is called if a member says that this node has been removed.
	OnRemoved func()
	// OnNewerKeys is called, again and again, while a member seems to have newer keys than this node.
	OnNewerKeys func()

	cancel  context.CancelFunc // nil while the Finder is stopped
	running sync.WaitGroup
}

// IsRunning reports whether the Finder has been started, and not stopped since.
func (f *Finder) IsRunning() bool { return f.cancel != nil }

// Start starts the Finder, unless it is running.
func (f *Finder) Start() {
	if f.IsRunning() {
		return
	}
	ctx, cancel := context.WithCancel(context.Background())
	f.cancel = cancel
	f.running.Go(func() { f.run(ctx) })
}

// Stop stops the Finder, if it is running. The Tracker keeps what it last knew.
func (f *Finder) Stop() {
	if !f.IsRunning() {
		return
	}
	f.cancel()
	f.running.Wait()
	f.cancel = nil
	f.Lockout.set(false)
}

func (f *Finder) run(ctx context.Context) {
	refusedRounds := 0
	for {
		result := f.askMembers(ctx)
		if result.datesRefused && !result.reachedMember {
			refusedRounds++
		} else {
			refusedRounds = 0
		}
		f.Lockout.set(refusedRounds >= lockoutRounds)

		if !result.foundLeader && ctx.Err() == nil {
			f.Tracker.Clear()
		}
		if !loop.Sleep(ctx, roundPause) {
			return
		}
	}
}

// roundResult says what came of asking each member once.
type roundResult struct {
	foundLeader   bool // Some member knew a leader.
	reachedMember bool // Some member answered.
	datesRefused  bool // Some handshake failed for the dates of a certificate.
}

// askMembers follows each member in turn, in a random order.
func (f *Finder) askMembers(ctx context.Context) roundResult {
	members := f.Identity.OtherMembers(f.Address)
	rand.Shuffle(len(members), func(i, j int) { members[i], members[j] = members[j], members[i] })

	var result roundResult
	for _, address := range members {
		foundLeader, err := f.follow(ctx, address)
		if foundLeader {
			result.foundLeader = true
		}
		if foundLeader || err == nil {
			result.reachedMember = true
		}
		if errors.Is(err, pki.ErrCertificateDates) {
			result.datesRefused = true
		}
		if authz.IsRemovedStatus(err) {
			f.OnRemoved()
		}
		if pki.IsUnknownAuthority(err) {
			f.OnNewerKeys()
		}
	}
	return result
}

// hasNewerKeys reports whether the member that has given a view is further through the rotations than this node.
func (f *Finder) hasNewerKeys(view *pb.LeaderView) bool {
	own := f.Identity.Credentials()
	return view.KeyGeneration > own.Generation || (view.KeyGeneration == own.Generation && own.Rotating() && !view.Rotating)
}

// follow passes one member's views to the Tracker, for as long as they name a
// leader of the latest epoch. It reports whether any did.
func (f *Finder) follow(ctx context.Context, address string) (foundLeader bool, err error) {
	conn, err := f.Dialer.Dial(address)
	if err != nil {
		return false, err
	}
	defer conn.Close()

	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	silence := time.AfterFunc(viewTimeout, cancel)
	defer silence.Stop()

	stream, err := pb.NewDirectoryClient(conn).WatchLeader(ctx, &pb.WatchLeaderRequest{})
	if err != nil {
		return false, err
	}
	for {
		view, err := stream.Recv()
		if err != nil {
			return foundLeader, err
		}
		if f.hasNewerKeys(view) {
			f.OnNewerKeys()
		}
		if view.Leader == "" {
			return foundLeader, nil
		}
		f.Tracker.ObserveEpoch(view)
		if view.Epoch < f.Tracker.Epoch() {
			return foundLeader, nil
		}

		foundLeader = true
		f.Lockout.set(false)
		f.Tracker.setIndirect(view)
		f.Identity.SetMembers(view.Members)
		silence.Reset(viewTimeout)
	}
}
