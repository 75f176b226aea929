package enroll

import (
	"bytes"
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"muster/cluster/internal/authz"
	"muster/cluster/internal/transport"
	"muster/internal/auth/pki"
	"muster/internal/base/loop"
	"muster/pb"
)

// This file is a node's side of a rotation of the keys. The rotation package is the leader's.
//
// A node fetches new keys; none are pushed to it. One with a copy of the state sees there which
// it should have. Any other is told by the members that it watches, or finds that it does not know their authority.

// maxRekeyPause is the longest pause between two tries to fetch the keys.
const maxRekeyPause = 2 * time.Second

// NoteKeyState takes what the node's own mirror says of the keys, which may be nil. It is called at least once a second.
func (r *Renewer) NoteKeyState(keys *pb.KeyState) {
	r.keyState.Store(keys)
	if !fits(r.Identity.SavedCredentials(), keys) {
		loop.Notify(r.rekeyWanted())
	}
}

// NoteNewerKeys says that some member seems to have newer keys.
func (r *Renewer) NoteNewerKeys() {
	r.outdated.Store(true)
	loop.Notify(r.rekeyWanted())
}

func (r *Renewer) rekeyWanted() chan struct{} {
	r.makeWanted.Do(func() { r.wanted = make(chan struct{}, 1) })
	return r.wanted
}

// fits reports whether a member's credentials are all that a state of the keys asks for.
func fits(c *pb.Credentials, keys *pb.KeyState) bool {
	switch {
	case keys == nil || keys.Generation < c.Generation: // The mirror lags.
		return true
	case !pki.HasAuthority(c, keys.CaHash):
		return false
	case keys.Phase == pb.KeyState_replacing:
		return true
	case keys.Phase == pb.KeyState_distributing && !pki.HasAuthority(c.Next, keys.NextCaHash):
		return false
	default:
		return !c.Rotating() && len(c.OldSecretKeys) == 0
	}
}

// FollowKeys keeps the node's keys those of the cluster, until ctx ends.
func (r *Renewer) FollowKeys(ctx context.Context) {
	pause := firstRetry
	var warned string // the last cause that was logged
	for loop.Sleep(ctx, pause) {
		select {
		case <-r.rekeyWanted():
		case <-ctx.Done():
			return
		}

		err := r.catchUp(ctx)
		if err == nil {
			pause, warned = firstRetry, ""
			continue
		}
		loop.Notify(r.rekeyWanted()) // What has not been written is tried again.
		pause = min(2*pause, maxRekeyPause)
		if cause := describeRekeyError(err); pause == maxRekeyPause && cause != warned && ctx.Err() == nil {
			r.Log.Warn("cannot fetch the cluster's keys yet", "error", cause)
			warned = cause
		}
	}
}

func describeRekeyError(err error) string {
	if isStranger(err) {
		return "the members do not know this node's keys, as after a restore from an older backup; " +
			"restart it with a new token in --join, and its tasks go on"
	}
	return transport.Describe(err)
}

// isStranger reports whether a member has answered that it does not know this node, or its authority.
func isStranger(err error) bool {
	return errors.Is(err, pki.ErrOtherCluster) || status.Code(err) == codes.PermissionDenied
}

func (r *Renewer) catchUp(ctx context.Context) error {
	keys := r.keyState.Load()
	if err := r.Adopt(keys); err != nil {
		return err
	}
	if !r.outdated.Swap(false) && fits(r.Identity.Credentials(), keys) {
		return nil
	}
	if r.Identity.IsWorker() {
		return r.askMembers(ctx)
	}
	if err := r.fetchKeys(ctx); err != nil {
		return err
	}
	return r.Adopt(keys)
}

// Adopt takes the steps that a state of the keys asks for, as far as the member holds the keys for them.
func (r *Renewer) Adopt(keys *pb.KeyState) error {
	if keys == nil {
		return nil
	}
	return r.change(func(c *pb.Credentials) (*pb.Credentials, error) {
		if pki.HasAuthority(c.Next, keys.CaHash) {
			var err error
			c, err = pki.Issue(c.Next, r.Identity.Subject(), r.Lifetime)
			if err != nil {
				return nil, err
			}
		}
		if pki.HasAuthority(c, keys.CaHash) && keys.Phase != pb.KeyState_replacing {
			next := c.Next
			c = pki.Settled(c)
			c.Next = next
		}
		return c, nil
	})
}

// MakeNextKeys has the leader make the keys of a rotation, and returns the hash of their CA once they are on disk.
func (r *Renewer) MakeNextKeys() (caHash []byte, err error) {
	err = r.change(func(c *pb.Credentials) (*pb.Credentials, error) {
		next, err := pki.NextKeys(c, time.Now())
		if err != nil {
			return nil, err
		}
		caHash = pki.Hash(next.Ca)
		c = proto.CloneOf(c)
		c.Next = next
		return c, nil
	})
	return caHash, err
}

// Credentials returns the node's present credentials.
func (r *Renewer) Credentials() *pb.Credentials { return r.Identity.Credentials() }

// change replaces the node's credentials with what edit makes of them, and passes that on to all that depends on them.
func (r *Renewer) change(edit func(*pb.Credentials) (*pb.Credentials, error)) error {
	r.changeMu.Lock()
	defer r.changeMu.Unlock()
	old := r.Identity.Credentials()
	next, err := edit(old)
	if err != nil {
		return err
	}
	if proto.Equal(next, old) && !r.unfinished {
		return nil
	}

	err = r.Reserve.Retry(func() error {
		err := r.Identity.SetCredentials(next)
		if next.CaKey != nil {
			err = errors.Join(err, r.PeerFiles.Issue())
		}
		return err
	})
	r.unfinished = err != nil
	r.OnChange()
	if next.Generation != old.Generation {
		r.Log.Info("the cluster's keys have been replaced", "generation", next.Generation)
	}
	return err
}

// fetchKeys asks the members in turn, until one has something that this member lacks.
func (r *Renewer) fetchKeys(ctx context.Context) error {
	config, err := pki.KeyProofTLS(r.Identity.Key(), r.Identity.Credentials())
	if err != nil {
		return r.Identity.DamageError(err)
	}

	lastErr := errors.New("no member has them")
	for _, address := range shuffled(r.Identity.OtherMembers(r.Address)) {
		fetched, err := call(ctx, address, config, func(ctx context.Context, conn *grpc.ClientConn) (*pb.Credentials, error) {
			return pb.NewDirectoryClient(conn).Rekey(ctx, &pb.RekeyRequest{})
		})
		if authz.IsRemovedStatus(err) {
			r.OnRemoved()
		}
		if err != nil {
			if !isStranger(lastErr) {
				lastErr = err
			}
			continue
		}

		gained := false
		err = r.change(func(own *pb.Credentials) (*pb.Credentials, error) {
			merged := r.merge(own, fetched)
			gained = merged != own
			return merged, nil
		})
		if gained || err != nil {
			return err
		}
	}
	return lastErr
}

// merge returns a member's credentials with what is newer in another's, or the same ones if nothing is.
func (r *Renewer) merge(own, fetched *pb.Credentials) *pb.Credentials {
	keys := r.keyState.Load()
	sameKeys := bytes.Equal(own.Ca, fetched.Ca)
	switch {
	case fetched.Generation > own.Generation || (sameKeys && own.Rotating() && !fetched.Rotating()):
		if r.HasState() {
			// Until this member's copy has caught up, a recovery from it would need these.
			fetched.OldSecretKeys = slices.Concat(fetched.OldSecretKeys, own.SecretKeys())
		}
		return fetched
	case sameKeys && pki.HasAuthority(fetched.Next, keys.GetNextCaHash()) && !pki.HasAuthority(own.Next, keys.GetNextCaHash()):
		merged := proto.CloneOf(own)
		merged.Next = fetched.Next
		return merged
	default:
		return own
	}
}

// GiveKeys answers another member's fetchKeys.
func (r *Renewer) GiveKeys(ctx context.Context) (*pb.Credentials, error) {
	who, own := transport.KeyHolder(ctx), r.Identity.Credentials()
	who.Worker = false
	keys, err := r.LocalState.CheckMayHaveKeys(who, own.Generation)
	if err != nil {
		return nil, err
	}
	given, err := pki.Issue(own, who, r.Lifetime)
	if err != nil {
		return nil, err
	}
	if !pki.HasAuthority(given.Next, keys.GetNextCaHash()) {
		given.Next = nil // The mirror may lack the removal that these were made for.
	}
	return given, nil
}

// shuffled spreads the nodes' calls over the members.
func shuffled(addresses []string) []string {
	addresses = slices.Clone(addresses)
	rand.Shuffle(len(addresses), func(i, j int) { addresses[i], addresses[j] = addresses[j], addresses[i] })
	return addresses
}
