// Package store is the only code that knows Muster's keys in etcd. It keeps a
// watch-fed Mirror of them for reading, and lets the leader, and no one else,
// write through a Store.
//
// Writers of one job, of one node or of the cluster's history take turns, and
// each holds its turn until the mirror shows its write. A write comes in one of
// three ways:
//
//	update.go    it is built from the state in its turn, and committed alone
//	batch.go     it is committed with others of its kind that wait for the same key
//	prepared.go  it was built beforehand, and fails if it has gone stale
package store

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strconv"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"muster/pb"
)

// The largest transaction that etcd must be set up to take.
const (
	MaxTxnOps   = 16_384
	MaxTxnBytes = 10 << 20
)

var (
	// ErrDeposed says that the Store can write no more. The write that met it
	// may or may not have been applied.
	ErrDeposed = errors.New("this node is no longer the leader")
	// ErrConflict says that a write was based on state that has changed, and
	// that none of it was applied. The mirror shows the change by then.
	ErrConflict = errors.New("the state changed while the write was being prepared")
	// ErrFull says that a write was refused because of the quota.
	ErrFull = errors.New("the cluster's database has reached its quota; make room with `muster stop --purge JOB` " +
		"or `muster cluster set keep_versions=N`, or restart the members with a larger --quota")
)

// Store is one term of leadership. Each write is fenced by the revision of the
// leader key that began the term, and returns once the mirror shows it.
type Store struct {
	*Mirror
	// Committed, if it is set before the first write, is told how long each took.
	Committed func(time.Duration)

	space space
	fence int64
	term  context.Context
	end   context.CancelCauseFunc

	locks       lockTable
	reservation reservation
	requests    *requestLog // nil until it is first needed
}

// Claim writes the leader key, which fences off every earlier leader, and
// returns when the mirror has caught up with that write. The first claim also
// founds the store. The claim has until patience is up, and the term ends with ctx.
func Claim(ctx context.Context, m *Mirror, leader *pb.LeaderRecord, clusterID string, patience time.Duration) (*Store, error) {
	var founding, claim txn
	founding.writes = append(founding.writes, write{key: formatKey, value: strconv.Itoa(Format)})
	founding.put(clusterKey, &pb.ClusterRecord{Id: clusterID})
	claim.put(leaderKey, leader)
	if err := errors.Join(founding.err, claim.err); err != nil {
		return nil, err
	}
	attempt, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	response, err := m.client.Txn(attempt).
		If(clientv3.Compare(clientv3.CreateRevision(formatKey), "=", 0)).
		Then(append(founding.ops(), claim.ops()...)...).
		Else(claim.ops()...).
		Commit()
	if err != nil {
		return nil, fmt.Errorf("claiming leadership: %w", err)
	}
	s := &Store{Mirror: m, fence: response.Header.Revision, reservation: reservation{timeout: reservationTimeout}}
	if err := m.reach(ctx, s.fence); err != nil {
		return nil, err
	}
	s.term, s.end = context.WithCancelCause(ctx)
	return s, nil
}

// Term returns a context that ends when the Store can write no more.
func (s *Store) Term() context.Context { return s.term }

// Resign ends the term.
func (s *Store) Resign() { s.end(ErrDeposed) }

// AwaitSuccessor returns when the term has ended, and ends it if the leader key
// is written again, which even an idle leader must notice.
func (s *Store) AwaitSuccessor() error {
	err := s.Await(s.term, func(state *State) bool { return state.leaderRevision != s.fence })
	s.Resign()
	return cmp.Or(err, ErrDeposed)
}

// Confirm checks with a quorum that this is still the leader, so that what is
// read from the mirror afterwards is current.
func (s *Store) Confirm(ctx context.Context) error {
	response, err := s.client.Get(ctx, leaderKey)
	if err != nil {
		return fmt.Errorf("%w: %w", ErrDeposed, err)
	}
	if len(response.Kvs) == 0 || response.Kvs[0].ModRevision != s.fence {
		s.Resign()
		return ErrDeposed
	}
	return s.reach(ctx, response.Header.Revision)
}

// send gives a transaction to etcd. Its caller holds the locks and has made room.
//
// It takes no context from its caller. A write that is given up on might
// still land after its writer has planned again without it, so a write ends
// only with an answer or with the term, and the next claim fences it off.
func (s *Store) send(t *txn) error {
	if t.err != nil || len(t.writes) == 0 {
		return t.err
	}
	if began := time.Now(); s.Committed != nil {
		defer func() { s.Committed(time.Since(began)) }()
	}
	fence := clientv3.Compare(clientv3.ModRevision(leaderKey), "=", s.fence)
	response, err := s.client.Txn(s.term).
		If(append(t.compares(), fence)...).
		Then(t.ops()...).
		Else(clientv3.OpGet(leaderKey, clientv3.WithKeysOnly())).
		Commit()
	switch {
	case errors.Is(err, rpctypes.ErrRequestTooLarge), errors.Is(err, rpctypes.ErrTooManyOps), errors.Is(err, rpctypes.ErrDuplicateKey):
		return fmt.Errorf("etcd refused the write: %w", err)
	case err != nil:
		err = fmt.Errorf("%w: %w", ErrDeposed, err)
		s.end(err)
		return err
	}
	if !response.Succeeded {
		if kvs := response.Responses[0].GetResponseRange().Kvs; len(kvs) == 0 || kvs[0].ModRevision != s.fence {
			s.Resign()
			return ErrDeposed
		}
	}
	if s.reach(s.term, response.Header.Revision) != nil {
		return ErrDeposed
	}
	if !response.Succeeded {
		return ErrConflict
	}
	return nil
}
