package store

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"muster/pb"
)

// This file copies the keys out of one etcd and into another.

// An export hands keys over this many at a time, or fewer if they come to more bytes.
const (
	exportChunkKeys  = 2000
	exportChunkBytes = 1 << 20
)

// exportTimeout is how long compaction waits for the reader of an export to take more.
const exportTimeout = 10 * time.Second

// Export hands every key to send, a few at a time, as this member has them at
// one revision. That needs no quorum. Nothing is decoded, so keys and fields
// that this build does not know are kept.
func Export(ctx context.Context, client *clientv3.Client, send func([]*pb.Entry) error) error {
	return listKeys(ctx, client, func(kvs []keyValue, _ int64) error {
		for len(kvs) > 0 {
			chunk := firstChunk(kvs)
			if err := send(chunk); err != nil {
				return err
			}
			kvs = kvs[len(chunk):]
		}
		return nil
	})
}

func firstChunk(kvs []keyValue) []*pb.Entry {
	var chunk []*pb.Entry
	size := 0
	for _, kv := range kvs {
		if len(chunk) == exportChunkKeys || size >= exportChunkBytes {
			break
		}
		chunk = append(chunk, &pb.Entry{Key: kv.key, Value: kv.value})
		size += len(kv.key) + len(kv.value)
	}
	return chunk
}

// Export is the function of that name for a running cluster. It holds off compaction while there is room.
func (s *Store) Export(ctx context.Context, send func([]*pb.Entry) error) error {
	if err := s.ConfirmLeadership(ctx); err != nil {
		return err
	}
	s.compactor.pauseFor(exportTimeout)
	err := Export(ctx, s.client, func(entries []*pb.Entry) error {
		defer s.compactor.pauseFor(exportTimeout)
		return send(entries)
	})
	if errors.Is(err, ErrFellBehind) {
		return Refusal("the backup was read too slowly, and its revision has been compacted; try again")
	}
	return err
}

// Import fills an empty etcd with the keys that source hands over, as a new
// epoch. Epochs are times, so that restoring one backup twice makes two. It
// returns the nodes' records, by name. source may fill in rekeying, before it hands over any key.
func Import(
	ctx context.Context, client *clientv3.Client, now time.Time, rekeying *Rekeying, source func(receive func([]*pb.Entry) error) error,
) (map[string]*pb.NodeRecord, error) {
	commit := func(t *txn) error {
		_, err := client.Txn(ctx).Then(opsOf(t.writes)...).Commit()
		return errors.Join(t.err, err)
	}

	im := importer{rekeying: rekeying, nodes: map[string]*pb.NodeRecord{}}
	err := source(func(entries []*pb.Entry) error {
		var t txn
		for _, entry := range entries {
			if err := im.add(&t, entry); err != nil {
				return err
			}
		}
		return commit(&t)
	})
	if err != nil {
		return nil, err
	}
	if im.cluster == nil {
		return nil, errors.New("it holds no cluster's state")
	}

	var t txn
	epoch := max(im.cluster.Epoch+1, uint32(now.Unix()))
	t.put(clusterKey, &pb.ClusterRecord{Id: im.cluster.Id, Epoch: epoch, Restoring: true})
	if rekeying.Keys != nil {
		// The backup may be from before the first rotation. A build that cannot follow one must not lead.
		t.put(keyStateKey, rekeying.Keys)
		t.put(featureKind.key(keyParts{id: pb.KeyRotation}), &pb.FeatureRecord{})
		t.putText(formatKey, strconv.Itoa(Format))
	}
	return im.nodes, commit(&t)
}

// importer keeps the few records that Import needs of those that it copies.
type importer struct {
	rekeying *Rekeying
	cluster  *pb.ClusterRecord
	nodes    map[string]*pb.NodeRecord
}

// add checks that an entry can be decoded, and adds it to a transaction as it is, or resealed.
func (im *importer) add(t *txn, entry *pb.Entry) error {
	if !strings.HasPrefix(entry.Key, Prefix) {
		return fmt.Errorf("the key %q is not Muster's", entry.Key)
	}
	e, err := decode(keyValue{key: entry.Key, value: entry.Value})
	if err != nil {
		return err
	}

	switch record := e.record.(type) {
	case *pb.ClusterRecord:
		im.cluster = record
	case *pb.NodeRecord:
		im.nodes[e.key.node()] = record
	case *pb.CertificateRecord:
		im.rekeying.Reseal.certificate(e.key.id, record)
		t.put(entry.Key, record)
		return nil
	case *pb.VariableRecord:
		key := VariableKey{Namespace: e.key.job.Namespace, Path: e.key.id}
		if resealed := im.rekeying.Reseal.record(key, record); resealed != record {
			t.put(entry.Key, resealed)
			return nil
		}
	}
	if e.kind == nil || !e.kind.notRestored {
		t.putText(entry.Key, string(entry.Value))
	}
	return nil
}
