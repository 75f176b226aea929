package store

import (
	"cmp"
	"context"
	"iter"
	"maps"
	"time"

	"muster/pb"
)

const (
	// maxTokens bounds the tokens that are on record at one time.
	maxTokens = 10_000
	// keepExpired is how long the holder of an expired token is told that it expired, and when.
	keepExpired = 24 * time.Hour
	// maxExpiredDropped bounds the expired tokens that one transaction deletes.
	maxExpiredDropped = 100
)

// Token returns the record of the token with that id, or nil.
func (s *State) Token(id string) *pb.TokenRecord { return s.tokens[id] }

// Tokens yields every token by its id, in no order.
func (s *State) Tokens() iter.Seq2[string, *pb.TokenRecord] { return maps.All(s.tokens) }

// CreateToken stores a token, and returns its id and its record. For a request
// that has already taken effect, those are of the token that it made then.
func (s *Store) CreateToken(ctx context.Context, request RequestID, id string, record *pb.TokenRecord) (string, *pb.TokenRecord, error) {
	act := Act{Time: record.Created.AsTime(), By: record.By}
	var storedID string
	var stored *pb.TokenRecord
	err := s.writeCluster(ctx, func(b *clusterBatch) error {
		var earlier pb.TokenInfo
		if repeated, err := b.recall(request, &earlier); repeated {
			storedID, stored = earlier.Id, b.token(earlier.Id)
			if err == nil && stored == nil {
				return Refusal("the token that this request made has been revoked or has expired; use another request_id to make a new one")
			}
			return err
		}
		b.dropExpiredTokens(act.Time)
		if b.tokenCount() >= maxTokens {
			return Refusal("the cluster has too many tokens; revoke some, and note that one join token serves any number of nodes")
		}
		storedID, stored = id, record
		b.tokens[id] = record
		b.remember(request, &pb.TokenInfo{Id: id})
		b.state.logCluster(&b.txn, act, "%s token %s created", record.Role, cmp.Or(record.Name, id))
		return nil
	})
	if err != nil {
		return "", nil, err
	}
	return storedID, stored, nil
}

// RevokeToken deletes the token that find picks, and returns what find said of
// it. A request that has already taken effect gets that answer again. find may
// be called more than once, and from another goroutine.
func (s *Store) RevokeToken(ctx context.Context, act Act, request RequestID, find func(*State) (*pb.TokenInfo, error)) (*pb.TokenInfo, error) {
	var info *pb.TokenInfo
	err := s.writeCluster(ctx, func(b *clusterBatch) error {
		info = &pb.TokenInfo{}
		if repeated, err := b.recall(request, info); repeated {
			return err
		}
		var err error
		if info, err = find(b.state); err != nil {
			return err
		}
		b.remember(request, info)
		if b.token(info.Id) != nil { // or another request in this batch has revoked it
			b.tokens[info.Id] = nil
			b.state.logCluster(&b.txn, act, "%s token %s revoked", info.Role, cmp.Or(info.Name, info.Id))
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	return info, nil
}

// token returns a token's record as the batch has left it so far, or nil.
func (b *clusterBatch) token(id string) *pb.TokenRecord {
	if record, changed := b.tokens[id]; changed {
		return record
	}
	return b.state.tokens[id]
}

func (b *clusterBatch) tokenCount() int {
	n := len(b.state.tokens)
	for _, record := range b.tokens {
		if record == nil {
			n--
		} else {
			n++
		}
	}
	return n
}

// dropExpiredTokens deletes some tokens that expired long ago. It looks through them once for each batch.
func (b *clusterBatch) dropExpiredTokens(now time.Time) {
	if b.sweptTokens {
		return
	}
	b.sweptTokens = true
	dropped := 0
	for id, record := range b.state.tokens {
		if dropped < maxExpiredDropped && now.Sub(record.Expires.AsTime()) > keepExpired {
			b.tokens[id] = nil
			dropped++
		}
	}
}

func (b *clusterBatch) writeTokens() {
	for id, record := range b.tokens {
		if record == nil {
			b.txn.delete(tokenKey(id))
		} else {
			b.txn.put(tokenKey(id), record)
		}
	}
}
