package store

import (
	"context"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"

	"muster/pb"
)

// This file holds the records of a rotation of the cluster's keys. The keys themselves are never in the store.

// maxResealedAtOnce bounds the variables that one transaction looks at.
const maxResealedAtOnce = 200

var (
	keyRequestKey = keyRequestKind.key(keyParts{})
	keyStateKey   = keyStateKind.key(keyParts{})
)

// Rotation is what the state says of the cluster's keys.
type Rotation struct {
	// Keys is nil until the first rotation, and Request unless one is wanted.
	Keys            *pb.KeyState
	Request         *pb.KeyRequest
	RequestRevision int64
}

// Active reports whether a rotation is wanted, or under way.
func (r Rotation) Active() bool { return r.Request != nil || r.Keys.GetPhase() != pb.KeyState_settled }

func (s *State) setKeyState(_ *keyParts, record *pb.KeyState, _ int64, _ *Delta) {
	s.Rotation.Keys = record
}

func (s *State) setKeyRequest(_ *keyParts, record *pb.KeyRequest, revision int64, _ *Delta) {
	s.Rotation.Request = record
	s.Rotation.RequestRevision = revision
}

// RequestRotation asks for keys that no one has had so far.
func (s *Store) RequestRotation(ctx context.Context, act Attribution, request RequestID) error {
	return s.updateOnce(ctx, keyRequestKey, request, &pb.RotateKeysResponse{}, func(state *State, t *txn) error {
		if err := state.CheckCanRotate(); err != nil {
			return err
		}
		t.requestRotation(act)
		state.logCluster(t, act, "new keys asked for")
		return nil
	})
}

func (t *txn) requestRotation(act Attribution) {
	t.put(keyRequestKey, &pb.KeyRequest{Time: pb.Time(act.Time), By: act.By})
}

// CheckCanRotate refuses while there is a node that a rotation would shut out.
// A worker that is down is not waited for. It comes back once it has been upgraded.
func (s *State) CheckCanRotate() error {
	var lacking []string
	for _, n := range s.Nodes() {
		isAwaited := n.Record.Role != pb.NodeRecord_worker || n.Record.State != pb.NodeRecord_down
		if isAwaited && !n.Record.Info.HasFeature(pb.KeyRotation) {
			lacking = append(lacking, n.Name)
		}
	}
	if len(lacking) == 0 {
		return nil
	}
	return refusef("rotating the keys needs a newer muster on every node, since an older one would be shut out; "+
		"upgrade %s first, or remove a node that is gone with `muster node remove NODE`", nameNodes(lacking))
}

// AnnounceKeys says that the next keys, which were made for a request, are there for the members to fetch.
func (s *Store) AnnounceKeys(keys *pb.KeyState) error {
	return s.update(s.ctx, func(_ *State, t *txn) error {
		t.put(keyStateKey, keys)
		return nil
	})
}

// SwitchKeys puts the announced keys in use. It does nothing if they have been asked
// for again since, as when a member is removed that may have fetched them.
func (s *Store) SwitchKeys(announced *pb.KeyState) error {
	return s.update(s.ctx, func(state *State, t *txn) error {
		if state.Rotation.RequestRevision != announced.RequestRevision {
			return nil
		}
		t.require(keyRequestKey, announced.RequestRevision)
		t.delete(keyRequestKey)
		t.put(keyStateKey, &pb.KeyState{
			Phase: pb.KeyState_replacing, Generation: announced.Generation + 1, CaHash: announced.NextCaHash,
		})
		return nil
	})
}

// SettleKeys ends a rotation.
func (s *Store) SettleKeys(now time.Time, keys *pb.KeyState) error {
	return s.update(s.ctx, func(state *State, t *txn) error {
		t.put(keyStateKey, &pb.KeyState{Generation: keys.Generation, CaHash: keys.CaHash})
		state.logCluster(t, Attribution{Time: now}, "the keys have been replaced, and are at generation %d", keys.Generation)
		return nil
	})
}

// A Resealer returns what a variable holds under the present key, or nil to leave it as it is.
type Resealer func(key VariableKey, sealed []byte) []byte

func (reseal Resealer) record(key VariableKey, record *pb.VariableRecord) *pb.VariableRecord {
	sealed := reseal(key, record.Sealed)
	if sealed == nil {
		return record
	}
	record = proto.CloneOf(record)
	record.Sealed = sealed
	return record
}

// ResealVariables passes every version of every variable, and the certificates' keys, through reseal. Any write
// that begins after the call has to be under the present key already.
func (s *Store) ResealVariables(reseal Resealer) error {
	// This waits for the writes that are under way, so that the state has every variable that they add.
	if err := s.writeCluster(s.ctx, func(*clusterBatch) error { return nil }); err != nil {
		return err
	}
	for from := new(VariableKey); from != nil; {
		var rest *VariableKey
		err := s.writeCluster(s.ctx, func(b *clusterBatch) error {
			rest = b.resealFrom(*from, reseal)
			return nil
		})
		if err != nil {
			return err
		}
		from = rest
	}
	return s.resealCertificates(reseal)
}

// resealFrom reseals some variables, and returns the key of the first that it has left, or nil.
func (b *clusterBatch) resealFrom(first VariableKey, reseal Resealer) (rest *VariableKey) {
	seen := 0
	for v := range b.state.VariablesFrom(first) {
		if seen == maxResealedAtOnce || b.size >= maxBatchBytes {
			return &v.Key
		}
		seen++
		old := b.versions(v.Key)
		versions := slices.Clone(old)
		for i := range versions {
			versions[i].VariableRecord = reseal.record(v.Key, versions[i].VariableRecord)
			b.size += len(versions[i].Sealed)
		}
		if !slices.Equal(versions, old) {
			b.variables[v.Key] = versions
		}
	}
	return nil
}

// Rekeying says under which keys an import is to leave the state.
type Rekeying struct {
	// Keys is nil if they have never been rotated.
	Keys   *pb.KeyState
	Reseal Resealer
}
