package store

import (
	"crypto/sha256"
	"errors"
	"fmt"

	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/protobuf/proto"
)

// This file remembers which purges, removals and requests to variables and tokens
// have taken effect. Their own records cannot do that, since a request may delete its record.

// keepRequests is how many requests are remembered.
const keepRequests = 10_000

// RequestID is the same for a request and its retries. The zero RequestID is
// that of a request which cannot be recognized again.
type RequestID string

// NewRequestID returns the id of a request that its client calls id. Requests
// with different scopes are different, whatever their clients call them.
func NewRequestID(id string, scope ...string) RequestID {
	if id == "" {
		return ""
	}
	return RequestID(fmt.Sprintf("%.16x", sha256.Sum256(fmt.Appendf(nil, "%q %q", id, scope))))
}

// requestEntry is a request that has taken effect, with the encoded answer for its retries.
type requestEntry struct {
	sequence int64
	id       RequestID
	answer   string
}

func (e requestEntry) key() string {
	return requestKind.key(keyParts{seq: e.sequence, id: string(e.id)})
}

// requestLog is the newest requests that have taken effect. Only the leader
// needs it, so it is not in the mirror: a leadership reads it once, and then adds
// its own writes. It is guarded by the key lock on the cluster's history.
type requestLog struct {
	entries []requestEntry // oldest first
	answers map[RequestID]string
}

// loadRequests reads the log, unless this leadership has done so already.
func (s *Store) loadRequests() error {
	if s.requests != nil {
		return nil
	}
	// This member has applied its own write of the leader key, and so all that earlier leaders wrote.
	response, err := s.client.Get(s.ctx, requestKind.prefix(), clientv3.WithPrefix(), clientv3.WithSerializable())
	if err != nil {
		return fmt.Errorf("%w: reading the recent requests: %w", ErrDeposed, err)
	}

	log := &requestLog{answers: map[RequestID]string{}}
	for _, kv := range response.Kvs {
		k, parts, err := parseKey(string(kv.Key))
		if err != nil {
			return err
		}
		if k == requestKind {
			log.add(requestEntry{sequence: parts.seq, id: RequestID(parts.id), answer: string(kv.Value)})
		}
	}
	s.requests = log
	return nil
}

func (l *requestLog) add(entries ...requestEntry) {
	for _, e := range entries {
		l.entries = append(l.entries, e)
		l.answers[e.id] = e.answer
	}
}

// lookup reports whether a request is in the log, and if so fills in its answer.
func (l *requestLog) lookup(id RequestID, answer proto.Message) (found bool, err error) {
	text, found := l.answers[id]
	if !found {
		return false, nil
	}
	return true, unmarshal([]byte(text), answer)
}

// appendEntry appends a request, unless it has no id, to the entries that a transaction will add.
func (l *requestLog) appendEntry(t *txn, added []requestEntry, id RequestID, answer proto.Message) []requestEntry {
	if id == "" {
		return added
	}
	text, err := marshal(answer)
	t.err = errors.Join(t.err, err)
	return append(added, requestEntry{sequence: l.nextSequence() + int64(len(added)), id: id, answer: text})
}

func (l *requestLog) nextSequence() int64 {
	if len(l.entries) == 0 {
		return 0
	}
	return l.entries[len(l.entries)-1].sequence + 1
}

// displacedBy returns the oldest entries, which must go to make room for n more.
func (l *requestLog) displacedBy(n int) []requestEntry {
	return l.entries[:max(0, len(l.entries)+n-keepRequests)]
}

// write adds the new entries to a transaction, and the deletion of those that they displace.
func (l *requestLog) write(t *txn, added []requestEntry) {
	for _, e := range l.displacedBy(len(added)) {
		t.delete(e.key())
	}
	for _, e := range added {
		t.putText(e.key(), e.answer)
	}
}

// committed brings the log up to date with a write that has gone through.
func (l *requestLog) committed(added []requestEntry) {
	displaced := l.displacedBy(len(added))
	for _, e := range displaced {
		delete(l.answers, e.id)
	}
	l.entries = l.entries[len(displaced):]
	l.add(added...)
}
