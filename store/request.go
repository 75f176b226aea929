package store

import (
	"crypto/sha256"
	"fmt"
	"strconv"
	"strings"

	clientv3 "go.etcd.io/etcd/client/v3"
)

// This file remembers which purges, removals and requests to variables and tokens
// have taken effect. Their own records cannot do that, since a request may delete its record.

const (
	// requestsPrefix is followed by a sequence number and a RequestID.
	requestsPrefix = Prefix + "requests/"
	// keepRequests is how many requests are remembered.
	keepRequests = 10_000
)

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
	return fmt.Sprintf("%s%019d/%s", requestsPrefix, e.sequence, e.id)
}

// requestLog is the newest requests that have taken effect. Only the leader
// needs it, so it is not in the mirror: a term reads it once, and then adds its
// own writes. It is guarded by the lock on the cluster's history.
type requestLog struct {
	entries []requestEntry // oldest first
	answers map[RequestID]string
}

// loadRequests reads the log, unless this term has done so already.
func (s *Store) loadRequests() error {
	if s.requests != nil {
		return nil
	}
	// This member has applied the claim, and so all that earlier leaders wrote.
	response, err := s.client.Get(s.term, requestsPrefix, clientv3.WithPrefix(), clientv3.WithSerializable())
	if err != nil {
		return fmt.Errorf("%w: reading the recent requests: %w", ErrDeposed, err)
	}
	log := &requestLog{answers: map[RequestID]string{}}
	for _, kv := range response.Kvs {
		number, id, _ := strings.Cut(strings.TrimPrefix(string(kv.Key), requestsPrefix), "/")
		sequence, err := strconv.ParseInt(number, 10, 64)
		if err != nil {
			return fmt.Errorf("key %s: %w", kv.Key, err)
		}
		log.add(requestEntry{sequence: sequence, id: RequestID(id), answer: string(kv.Value)})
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
		t.writes = append(t.writes, write{key: e.key(), value: e.answer})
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
