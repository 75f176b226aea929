package store

import (
	"cmp"
	"context"
	"fmt"
	"iter"
	"strings"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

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

// Token is a token's record with its id. It never changes.
type Token struct {
	*pb.TokenRecord
	ID string
}

// Token returns the record of the token with that id, or nil.
func (s *State) Token(id string) *pb.TokenRecord { return s.tokens[id] }

// TokensFrom returns a snapshot of the tokens that were not created before a time, oldest first and then by id.
func (s *State) TokensFrom(created time.Time) iter.Seq[Token] {
	return s.tokensByAge.from(Token{TokenRecord: &pb.TokenRecord{Created: timestamppb.New(created)}})
}

// Tokens returns a snapshot of every token, oldest first and then by id.
func (s *State) Tokens() iter.Seq[Token] { return s.tokensByAge.all() }

// TokensNamed returns the tokens that have that name.
func (s *State) TokensNamed(name string) []Token {
	return s.tokensByName.collect(Token{TokenRecord: &pb.TokenRecord{Name: name}}, func(t Token) bool { return t.Name == name })
}

// TokensWithIDPrefix returns the tokens whose id begins with prefix.
func (s *State) TokensWithIDPrefix(prefix string) []Token {
	return s.tokensByID.collect(Token{ID: prefix}, func(t Token) bool { return strings.HasPrefix(t.ID, prefix) })
}

func compareTokenIDs(a, b Token) int { return strings.Compare(a.ID, b.ID) }

func compareTokenNames(a, b Token) int {
	return cmp.Or(strings.Compare(a.Name, b.Name), compareTokenIDs(a, b))
}

func compareTokenAges(a, b Token) int {
	return cmp.Or(cmp.Compare(a.Created.AsTime().UnixMilli(), b.Created.AsTime().UnixMilli()), compareTokenIDs(a, b))
}

func (s *State) setToken(key *keyParts, record *pb.TokenRecord, _ int64, _ *Delta) {
	for _, x := range []*index[Token]{s.tokensByID, s.tokensByName, s.tokensByAge} {
		if old := s.tokens[key.id]; old != nil {
			x.delete(Token{TokenRecord: old, ID: key.id})
		}
		if record != nil {
			x.put(Token{TokenRecord: record, ID: key.id})
		}
	}
	if namespace := s.tokens[key.id].GetNamespace(); namespace != "" {
		addCount(s.tokensInNamespace, namespace, -1)
	}
	if namespace := record.GetNamespace(); namespace != "" {
		addCount(s.tokensInNamespace, namespace, +1)
	}
	setOrDelete(s.tokens, key.id, record)
}

// CreateToken stores a token, and returns its id and its record. For a request
// that has already taken effect, those are of the token that it made then.
func (s *Store) CreateToken(
	ctx context.Context, request RequestID, id string, record *pb.TokenRecord,
) (string, *pb.TokenRecord, error) {
	act := Attribution{Time: record.Created.AsTime(), By: record.By}
	var stored Token
	err := s.writeCluster(ctx, func(b *clusterBatch) error {
		var earlier pb.TokenInfo
		repeated, err := b.lookup(request, &earlier)
		if err != nil {
			return err
		}
		if repeated {
			stored = Token{TokenRecord: b.token(earlier.Id), ID: earlier.Id}
			if stored.TokenRecord == nil {
				return Refusal("the token that this request made has been revoked or has expired; " +
					"use another request_id to make a new one")
			}
			return nil
		}

		b.dropExpiredTokens(act.Time)
		if b.tokenCount() >= maxTokens {
			return Refusal("the cluster has too many tokens; revoke some, and note that one join token serves any number of nodes")
		}
		stored = Token{TokenRecord: record, ID: id}
		b.tokens[id] = record
		b.remember(request, &pb.TokenInfo{Id: id})
		message := fmt.Sprintf("%s token %s created", record.Role, cmp.Or(record.Name, id))
		b.state.auditChange(&b.txn, "", act, message, describeToken(id, record))
		return nil
	})
	if err != nil {
		return "", nil, err
	}
	return stored.ID, stored.TokenRecord, nil
}

// RevokeToken deletes the token that find picks, and returns what find said of
// it. A request that has already taken effect gets that answer again. find may
// be called more than once, and from another goroutine.
func (s *Store) RevokeToken(
	ctx context.Context, act Attribution, request RequestID, find func(*State) (*pb.TokenInfo, error),
) (*pb.TokenInfo, error) {
	var info *pb.TokenInfo
	err := s.writeCluster(ctx, func(b *clusterBatch) error {
		info = &pb.TokenInfo{}
		repeated, err := b.lookup(request, info)
		if repeated {
			return err
		}
		info, err = find(b.state)
		if err != nil {
			return err
		}

		b.remember(request, info)
		if record := b.token(info.Id); record != nil { // or another request in this batch has revoked it
			b.tokens[info.Id] = nil
			message := fmt.Sprintf("%s token %s revoked", info.Role, cmp.Or(info.Name, info.Id))
			b.state.auditChange(&b.txn, "", act, message, describeToken(info.Id, record))
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	return info, nil
}

func describeToken(id string, record *pb.TokenRecord) string {
	text := fmt.Sprintf("id %s, valid until %s", id, record.Expires.AsTime().Format(time.RFC3339))
	if record.Namespace != "" {
		text += ", kept to the namespace " + record.Namespace
	}
	return text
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
	if b.droppedExpired {
		return
	}
	b.droppedExpired = true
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
		b.txn.putOrDelete(tokenKind.key(keyParts{id: id}), record)
	}
}
