package etcdnode

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"hash/crc32"
	"slices"

	"go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/server/v3/etcdserver"
	"go.etcd.io/etcd/server/v3/storage/mvcc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// hashPageSize is how many keys are read at a time. No lock is held between pages.
const hashPageSize = 256

var errStopped = errors.New("etcd has stopped")

// StateHash is a checksum of the keys that were live at one revision.
//
// etcd's own hash is not used, for two reasons. It covers the history too, so it
// differs between sound members that have compacted to different points. And it
// locks the database until it has read all of it, which holds up every write.
type StateHash struct {
	Revision int64
	Sum      uint32
}

// Hash hashes this member's copy at a revision. It fails if that revision is compacted away meanwhile.
func (s *Server) Hash(ctx context.Context, revision int64) (StateHash, error) {
	return runAttached(s.server, func() (StateHash, error) {
		sum, err := checksumKeys(ctx, s.server, revision)
		return StateHash{Revision: revision, Sum: sum}, err
	})
}

// CurrentRevision returns this member's revision once it has applied all that
// the cluster had committed at the time of the call.
func (s *Server) CurrentRevision(ctx context.Context) (int64, error) {
	if err := s.server.LinearizableReadNotify(ctx); err != nil {
		return 0, err
	}
	return runAttached(s.server, func() (int64, error) { return s.server.KV().Rev(), nil })
}

// runAttached calls read on a goroutine that is attached to the server. A member that
// is removed closes its database by itself, but first waits for attached goroutines.
func runAttached[T any](server *etcdserver.EtcdServer, read func() (T, error)) (T, error) {
	type result struct {
		value T
		err   error
	}
	done := make(chan result, 1)
	server.GoAttach(func() {
		value, err := read()
		done <- result{value: value, err: err}
	})

	select {
	case r := <-done:
		return r.value, r.err
	case <-server.StopNotify():
		var zero T
		return zero, errStopped
	}
}

func checksumKeys(ctx context.Context, server *etcdserver.EtcdServer, revision int64) (uint32, error) {
	sum := crc32.New(crc32.MakeTable(crc32.Castagnoli))
	options := mvcc.RangeOptions{Rev: revision, Limit: hashPageSize}
	from := []byte{0}
	noEnd := []byte{}
	var header []byte
	for {
		select {
		case <-server.StoppingNotify():
			return 0, errStopped
		default:
		}

		page, err := server.KV().Range(ctx, from, noEnd, options)
		if err != nil {
			return 0, err
		}
		for _, kv := range page.KVs {
			header = header[:0]
			for _, n := range []int64{kv.CreateRevision, kv.ModRevision, kv.Version, int64(len(kv.Key)), int64(len(kv.Value))} {
				header = binary.AppendVarint(header, n)
			}
			sum.Write(header)
			sum.Write(kv.Key)
			sum.Write(kv.Value)
		}
		if len(page.KVs) < hashPageSize {
			return sum.Sum32(), nil
		}

		last := page.KVs[hashPageSize-1].Key
		if bytes.Compare(last, from) < 0 {
			// Only a damaged key is out of order. The sum already shows it, and going on from it would never end.
			return sum.Sum32(), nil
		}
		from = slices.Concat(last, []byte{0})
	}
}

// maintenanceServer is etcd's own, except that HashKV answers with a StateHash.
type maintenanceServer struct {
	etcdserverpb.MaintenanceServer
	etcd *Server
}

// HashKV catches up before it answers, so a member that merely lags never differs.
// One that still lacks the revision has lost a write, and answers for the revision that it has.
func (m maintenanceServer) HashKV(ctx context.Context, req *etcdserverpb.HashKVRequest) (*etcdserverpb.HashKVResponse, error) {
	current, err := m.etcd.CurrentRevision(ctx)
	if err != nil {
		return nil, status.Errorf(codes.Unavailable, "this member cannot catch up with the cluster: %v", err)
	}
	revision := current
	if req.Revision > 0 {
		revision = min(req.Revision, current)
	}

	hash, err := m.etcd.Hash(ctx, revision)
	if err != nil {
		return nil, status.Errorf(codes.Unavailable, "cannot hash revision %d: %v", revision, err)
	}
	return &etcdserverpb.HashKVResponse{
		Header: &etcdserverpb.ResponseHeader{
			ClusterId: uint64(m.etcd.server.Cluster().ID()),
			MemberId:  m.etcd.ID(),
			Revision:  current,
		},
		Hash:         hash.Sum,
		HashRevision: hash.Revision,
	}, nil
}
