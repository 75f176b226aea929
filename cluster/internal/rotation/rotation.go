// Package rotation is the leader's side of replacing the cluster's keys. The enroll package has the nodes' side.
//
// A request in the store begins a rotation, and a record there says how far it has come, so any leader can go on with it:
//
//  1. Distributing. The leader makes the next keys, and the members that run etcd fetch them.
//     Nothing uses them yet, so a new leader that lacks them just makes others.
//  2. Replacing. Once those members have them on disk, they are put in use, and the old ones are still
//     accepted. The variables are sealed again, and the workers renew their certificates. Then each
//     member restarts its etcd, which reads its authority only as it starts.
//  3. Settled. The nodes drop the old keys, and close the connections that were made with them.
//
// No step waits for a node that is down. It fetches what it has missed when it comes back.
package rotation

import (
	"bytes"
	"context"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"muster/cluster/internal/enroll"
	"muster/cluster/internal/membership"
	"muster/internal/auth/keyring"
	"muster/internal/auth/pki"
	"muster/internal/base/loop"
	"muster/pb"
	"muster/store"
)

const (
	idleInterval   = time.Second
	activeInterval = 100 * time.Millisecond

	// The workers are taken to have renewed once none has asked for renewalLull, or at the latest after maxRenewalWait.
	// One that is later still loses only its connection, for as long as it takes to renew.
	renewalLull    = 2500 * time.Millisecond
	maxRenewalWait = time.Minute

	// maxStep is how long a step may wait for some members before a person has to look at them.
	maxStep = 90 * time.Second
)

// Rotator carries out rotations for one period of leadership. Its exported fields must be set before Run.
type Rotator struct {
	Store   *store.Store
	Keys    *enroll.Renewer
	Issuer  *enroll.Issuer
	Members *membership.Manager
	Log     *slog.Logger

	progress atomic.Pointer[progress]

	// resealed is the generation under which this leader has seen every variable sealed, and resealedAt is when.
	resealed   uint32
	resealedAt time.Time
}

// progress says what a rotation is doing.
type progress struct {
	text    string
	blocked bool
}

func doing(format string, args ...any) progress { return progress{text: fmt.Sprintf(format, args...)} }

// Progress says what a rotation is doing, and whether it waits for a person. It is empty if the Rotator has yet to see one.
func (r *Rotator) Progress() (text string, blocked bool) {
	if p := r.progress.Load(); p != nil {
		return p.text, p.blocked
	}
	return "", false
}

// Run rotates whenever that is asked for, until leadership ends.
func (r *Rotator) Run() error {
	ctx := r.Store.Context()
	var step progress
	var stepBegan time.Time
	for {
		var rotation store.Rotation
		r.Store.View(func(state *store.State) { rotation = state.Rotation })

		var p progress
		pause := idleInterval
		if rotation.Active() {
			var err error
			p, err = r.step(rotation)
			if err != nil {
				p = progress{text: err.Error(), blocked: ctx.Err() == nil}
			} else {
				pause = activeInterval
			}
		}
		if p != step {
			step, stepBegan = p, time.Now()
		}
		if p.text != "" && !p.blocked && time.Since(stepBegan) > maxStep {
			p = progress{text: "the rotation is stuck at " + p.text + "; see the log and the disk there, or stop that agent", blocked: true}
		}
		r.progress.Store(&p)

		if !loop.Sleep(ctx, loop.UntilNextTick(pause)) {
			return context.Cause(ctx)
		}
	}
}

func (r *Rotator) step(rotation store.Rotation) (progress, error) {
	keys := rotation.Keys
	if err := r.Keys.Adopt(keys); err != nil {
		return progress{}, fmt.Errorf("the leader cannot save the keys: %w", err)
	}
	if keys.GetPhase() == pb.KeyState_replacing {
		return r.replace(keys)
	}

	var refusal error
	r.Store.View(func(state *store.State) { refusal = state.CheckCanRotate() })
	if refusal != nil {
		return progress{}, refusal
	}
	hasNext := pki.HasAuthority(r.Keys.Credentials().Next, keys.GetNextCaHash())
	if !hasNext || keys.RequestRevision != rotation.RequestRevision {
		return doing("making new keys"), r.announce(rotation)
	}

	lacking := r.Members.Lacking(func(report *pb.MemberReport) bool { return bytes.Equal(report.NextCaHash, keys.NextCaHash) })
	if len(lacking) > 0 {
		return doing("handing the new keys to %s", strings.Join(lacking, ", ")), nil
	}
	return doing("switching to the new keys"), r.Store.SwitchKeys(keys)
}

func (r *Rotator) announce(rotation store.Rotation) error {
	nextHash, err := r.Keys.MakeNextKeys()
	if err != nil {
		return fmt.Errorf("the leader cannot save new keys: %w", err)
	}
	current := r.Keys.Credentials()
	return r.Store.AnnounceKeys(&pb.KeyState{
		Phase:           pb.KeyState_distributing,
		Generation:      current.Generation,
		CaHash:          pki.Hash(current.Ca),
		NextCaHash:      nextHash,
		RequestRevision: rotation.RequestRevision,
	})
}

func (r *Rotator) replace(keys *pb.KeyState) (progress, error) {
	if r.resealed != keys.Generation {
		r.progress.Store(new(doing("sealing the variables again")))
		if err := r.Store.ResealVariables(Resealer(r.Keys.Credentials().SecretKeys(), r.Log)); err != nil {
			return progress{}, err
		}
		r.resealed = keys.Generation
		r.resealedAt = time.Now()
	}

	lacking := r.Members.Lacking(func(report *pb.MemberReport) bool { return report.KeyGeneration >= keys.Generation })
	if len(lacking) > 0 {
		return doing("waiting for %s to use the new keys", strings.Join(lacking, ", ")), nil
	}
	if r.nodesMayBeRenewing() {
		return doing("renewing the nodes' certificates"), nil
	}
	if name := r.Members.RestartEtcds(keys.Generation); name != "" {
		return doing("restarting etcd on %s", name), nil
	}
	return doing("retiring the old keys"), r.Store.SettleKeys(time.Now(), keys)
}

func (r *Rotator) nodesMayBeRenewing() bool {
	var hasOthers bool
	r.Store.View(func(state *store.State) {
		hasOthers = slices.ContainsFunc(state.Nodes(), func(n *store.Node) bool {
			return n.Record.Role == pb.NodeRecord_worker || n.Record.Role == pb.NodeRecord_standby
		})
	})
	waited := time.Since(r.resealedAt)
	return hasOthers && waited < maxRenewalWait && min(waited, time.Since(r.Issuer.LastRenewal())) < renewalLull
}

// Resealer returns the function that puts a variable under the first of some keys.
// One that none of them opens is lost already, and must not hold up the rest.
func Resealer(ring keyring.Ring, log *slog.Logger) store.Resealer {
	return func(key store.VariableKey, sealed []byte) []byte {
		resealed, err := ring.Reseal(key.String(), sealed)
		if err != nil {
			log.Error("a variable is left as it is", "error", err)
		}
		return resealed
	}
}
