package verify

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"muster/cluster/internal/etcdnode"
	"muster/cluster/internal/transport"
)

// Once a member has its own hash, it waits for the others' for hashTimeout, plus
// slowPeerFactor times as long as its own took.
const (
	hashTimeout    = 5 * time.Second
	slowPeerFactor = 4
)

var errNoRaftLeader = errors.New("etcd has no leader")

// compare hashes the state here and on the other members. It calls onMatch as soon
// as one of them agrees, because a call to a member that is down takes seconds to fail.
func (v *Verifier) compare(ctx context.Context, onMatch func()) (comparison, error) {
	if v.etcd.Leader() == 0 {
		return comparison{}, errNoRaftLeader
	}
	revision, err := v.etcd.CurrentRevision(ctx)
	if err != nil {
		return comparison{}, err
	}
	peers := v.etcd.StartedPeers()
	c := comparison{copies: 1 + len(peers), others: map[uint64]etcdnode.StateHash{}}
	if len(peers) == 0 {
		return c, nil
	}

	type answer struct {
		id   uint64
		hash etcdnode.StateHash
		err  error
	}
	answers := make(chan answer, len(peers))
	var calls sync.WaitGroup
	defer calls.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	for _, peer := range peers {
		calls.Go(func() {
			hash, err := FetchHash(ctx, v.dialer, peer, revision)
			answers <- answer{id: peer.ID, hash: hash, err: err}
		})
	}

	began := time.Now()
	c.own, err = v.etcd.Hash(ctx, revision)
	if err != nil {
		return comparison{}, err
	}
	c.hashTime = time.Since(began)

	timeout := time.AfterFunc(hashTimeout+slowPeerFactor*c.hashTime, cancel)
	defer timeout.Stop()
	for range peers {
		a := <-answers
		switch status.Code(a.err) {
		case codes.OK:
			c.others[a.id] = a.hash
			if a.hash == c.own {
				onMatch()
			}
		case codes.PermissionDenied, codes.Unauthenticated:
			// This is how a node refuses a call that it has no rule for.
			c.unsupported = true
		}
	}
	return c, nil
}

// FetchHash asks a member for its hash at a revision, or at its current one if that is 0.
// The address comes from etcd's member list. The state has it too, but the state is what is in doubt.
func FetchHash(ctx context.Context, dialer transport.Dialer, peer etcdnode.Member, revision int64) (etcdnode.StateHash, error) {
	conn, err := dialer.Dial(transport.NodeAddress(peer.PeerURL))
	if err != nil {
		return etcdnode.StateHash{}, err
	}
	defer conn.Close()

	response, err := etcdserverpb.NewMaintenanceClient(conn).HashKV(ctx, &etcdserverpb.HashKVRequest{Revision: revision})
	if err != nil {
		return etcdnode.StateHash{}, err
	}
	// After a move or a restore, the etcd at that address may be another, with a history of its own.
	if response.GetHeader().GetMemberId() != peer.ID {
		return etcdnode.StateHash{}, fmt.Errorf("another member than %s answers at its address", peer.Name)
	}
	return etcdnode.StateHash{Revision: response.HashRevision, Sum: response.Hash}, nil
}
