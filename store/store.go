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

// Store writes for one leadership. Each write is fenced by the revision of the
// leader key that began the leadership, and returns once the mirror shows it.
type Store struct {
	*Mirror
	// HasDiskRoom, if set, is asked before each write that the quota limits, and may refuse it as the quota would.
	HasDiskRoom func() bool
	// OnCommit, if it is set before the first write, is called with how long each transaction took.
	OnCommit func(time.Duration)

	fence  int64           // the revision at which this leader wrote the leader key
	ctx    context.Context // ends with the leadership
	cancel context.CancelCauseFunc

	quota       quota
	compactor   compactor
	locks       lockTable
	reservation reservation
	requests    *requestLog // nil until it is first needed
}

// Lead begins a leadership, which lasts until ctx ends at the latest. It writes
// the leader key, which fences off every earlier leader, and returns when the
// mirror has caught up with that write. The cluster's first leader also writes
// the format and the cluster's id. The timeout is for that one write.
func Lead(ctx context.Context, m *Mirror, leader *pb.LeaderRecord, clusterID string, timeout time.Duration) (*Store, error) {
	var bootstrap, takeOver txn
	bootstrap.putText(formatKey, strconv.Itoa(firstFormat))
	bootstrap.put(clusterKey, &pb.ClusterRecord{Id: clusterID})
	takeOver.put(leaderKey, leader)
	if err := errors.Join(bootstrap.err, takeOver.err); err != nil {
		return nil, err
	}

	attempt, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	response, err := m.client.Txn(attempt).
		If(clientv3.Compare(clientv3.CreateRevision(formatKey), "=", 0)).
		Then(append(opsOf(bootstrap.writes), opsOf(takeOver.writes)...)...).
		Else(opsOf(takeOver.writes)...).
		Commit()
	if err != nil {
		return nil, fmt.Errorf("claiming leadership: %w", err)
	}

	s := &Store{Mirror: m, fence: response.Header.Revision, reservation: reservation{timeout: reservationTimeout}}
	if err := m.awaitRevision(ctx, s.fence); err != nil {
		return nil, err
	}
	s.ctx, s.cancel = context.WithCancelCause(ctx)
	return s, nil
}

// Context returns a context that ends with the leadership, when the Store can write no more.
func (s *Store) Context() context.Context { return s.ctx }

// Resign ends the leadership.
func (s *Store) Resign() { s.cancel(ErrDeposed) }

// AwaitSuccessor returns when the leadership has ended. It ends it if the leader
// key is written again, which even an idle leader must notice.
func (s *Store) AwaitSuccessor() error {
	err := s.Await(s.ctx, func(state *State) bool { return state.leaderRevision != s.fence })
	s.Resign()
	return cmp.Or(err, ErrDeposed)
}

// ConfirmLeadership checks with a quorum that this is still the leader, so that what is
// read from the mirror afterwards is current.
func (s *Store) ConfirmLeadership(ctx context.Context) error {
	response, err := s.client.Get(ctx, leaderKey)
	if err != nil {
		return fmt.Errorf("%w: %w", ErrDeposed, err)
	}
	if len(response.Kvs) == 0 || response.Kvs[0].ModRevision != s.fence {
		s.Resign()
		return ErrDeposed
	}
	return s.awaitRevision(ctx, response.Header.Revision)
}

// send gives a transaction to etcd. Its caller holds the key locks and has checked the quota.
//
// It takes no context from its caller. A write that is given up on might still
// land after its writer has planned again without it. So a write ends only with
// an answer or with the leadership, and then the next leader fences it off.
func (s *Store) send(t *txn) error {
	if t.err != nil || len(t.writes) == 0 {
		return t.err
	}
	writes, done, err := s.writesFor(t)
	if err != nil {
		return err
	}
	defer done()
	if s.OnCommit != nil {
		began := time.Now()
		defer func() { s.OnCommit(time.Since(began)) }()
	}

	fence := clientv3.Compare(clientv3.ModRevision(leaderKey), "=", s.fence)
	response, err := s.client.Txn(s.ctx).
		If(append(t.compares(), fence)...).
		Then(opsOf(writes)...).
		Else(clientv3.OpGet(leaderKey, clientv3.WithKeysOnly())).
		Commit()
	if refusedByEtcd(err) {
		return fmt.Errorf("etcd refused the write: %w", err)
	}
	if err != nil {
		err = fmt.Errorf("%w: %w", ErrDeposed, err)
		s.cancel(err)
		return err
	}

	if !response.Succeeded {
		leader := response.Responses[0].GetResponseRange().Kvs
		if len(leader) == 0 || leader[0].ModRevision != s.fence {
			s.Resign()
			return ErrDeposed
		}
	}
	if s.awaitRevision(s.ctx, response.Header.Revision) != nil {
		return ErrDeposed
	}
	if !response.Succeeded {
		return ErrConflict
	}
	return nil
}

// refusedByEtcd reports whether an error proves that a transaction was not applied.
func refusedByEtcd(err error) bool {
	return errors.Is(err, rpctypes.ErrRequestTooLarge) ||
		errors.Is(err, rpctypes.ErrTooManyOps) ||
		errors.Is(err, rpctypes.ErrDuplicateKey)
}
