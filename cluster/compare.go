package cluster

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/server/v3/etcdserver"
	etcdmembership "go.etcd.io/etcd/server/v3/etcdserver/api/membership"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// Once a member has its own hash, the others get hashTimeout for theirs, and
// slowPeerFactor times as long as its own took.
const (
	hashTimeout    = 5 * time.Second
	slowPeerFactor = 4
)

var errNoRaftLeader = errors.New("etcd has no leader")

// comparison is how one member's copy of the state relates to the others' at one revision.
type comparison struct {
	// copies counts the voters and learners, whether or not they answered.
	copies int
	own    stateHash
	// others holds the answers, by etcd id.
	others map[uint64]stateHash
	// unsupported says that some member runs a release that gives no hash.
	unsupported bool
	// cost is how long this member took to hash its own copy.
	cost time.Duration
}

// holders counts the other members that answered with that hash.
func (c comparison) holders(hash stateHash) (n int) {
	for _, other := range c.others {
		if other == hash {
			n++
		}
	}
	return n
}

// opposition returns the size of the largest group that agrees on a hash other than this member's.
func (c comparison) opposition() (largest int) {
	for _, other := range c.others {
		if other != c.own {
			largest = max(largest, c.holders(other))
		}
	}
	return largest
}

// confirmed reports whether most copies are the same as this member's.
func (c comparison) confirmed() bool { return 2*(1+c.holders(c.own)) > c.copies }

// outvoted reports whether most copies are the same as each other, and not as this member's.
func (c comparison) outvoted() bool { return 2*c.opposition() > c.copies }

// disputed reports whether copies differ, and no majority says which is right.
func (c comparison) disputed() bool { return c.opposition() > 0 && !c.confirmed() && !c.outvoted() }

// differing returns the members whose hash is not this member's.
func (c comparison) differing() (ids []uint64) {
	for id, other := range c.others {
		if other != c.own {
			ids = append(ids, id)
		}
	}
	slices.Sort(ids)
	return ids
}

// compareCopies hashes the state here and on the other members. It calls onMatch
// as soon as one of them agrees, since a member that is down takes seconds to fail.
func (n *node) compareCopies(ctx context.Context, server *etcdserver.EtcdServer, onMatch func()) (comparison, error) {
	if server.Lead() == 0 {
		return comparison{}, errNoRaftLeader
	}
	revision, err := currentRevision(ctx, server)
	if err != nil {
		return comparison{}, err
	}
	peers := startedPeers(server)
	c := comparison{copies: 1 + len(peers), others: map[uint64]stateHash{}}
	if len(peers) == 0 {
		return c, nil
	}

	type answer struct {
		id   uint64
		hash stateHash
		err  error
	}
	answers := make(chan answer, len(peers))
	var asking sync.WaitGroup
	defer asking.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	for _, peer := range peers {
		asking.Go(func() {
			hash, err := n.fetchHash(ctx, peer, revision)
			answers <- answer{id: uint64(peer.ID), hash: hash, err: err}
		})
	}

	began := time.Now()
	if c.own, err = hashState(ctx, server, revision); err != nil {
		return comparison{}, err
	}
	c.cost = time.Since(began)
	timeout := time.AfterFunc(hashTimeout+slowPeerFactor*c.cost, cancel)
	defer timeout.Stop()
	for range peers {
		a := <-answers
		switch status.Code(a.err) {
		case codes.OK:
			c.others[a.id] = a.hash
			if a.hash == c.own {
				onMatch()
			}
		case codes.PermissionDenied, codes.Unauthenticated: // which is how a node refuses a call that it has no rule for
			c.unsupported = true
		}
	}
	return c, nil
}

// startedPeers returns the other members that hold a copy. A member has no name until it has caught up once.
func startedPeers(server *etcdserver.EtcdServer) []*etcdmembership.Member {
	return slices.DeleteFunc(server.Cluster().Members(), func(m *etcdmembership.Member) bool {
		return m.ID == server.MemberID() || m.Name == ""
	})
}

// fetchHash asks a member for its hash at a revision. The address comes from
// etcd's list, because the state, which has it too, is what is in doubt.
func (n *node) fetchHash(ctx context.Context, peer *etcdmembership.Member, revision int64) (stateHash, error) {
	conn, err := dial(nodeAddress(peer.PeerURLs[0]), n.tls)
	if err != nil {
		return stateHash{}, err
	}
	defer conn.Close()
	response, err := etcdserverpb.NewMaintenanceClient(conn).HashKV(ctx, &etcdserverpb.HashKVRequest{Revision: revision})
	if err != nil {
		return stateHash{}, err
	}
	// After a move or a restore, the etcd at that address may be another, with a history of its own.
	if response.GetHeader().GetMemberId() != uint64(peer.ID) {
		return stateHash{}, fmt.Errorf("another member than %s answers at its address", peer.Name)
	}
	return stateHash{revision: response.HashRevision, sum: response.Hash}, nil
}
