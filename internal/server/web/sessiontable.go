package web

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"io/fs"
	"log/slog"
	"maps"
	"os"
	"sync"
	"time"

	"muster/internal/base/privatefile"
)

// maxSessionsPerToken bounds the sessions of one token on one node. A newer one ends the oldest.
const maxSessionsPerToken = 100

// sessionTable lists the sessions that have not ended. A cookie is good only while its session is
// in it. It is kept in a file, so that sessions outlast a restart, and the file holds no secret.
type sessionTable struct {
	path string
	log  *slog.Logger

	mu      sync.Mutex               // guards entries, and the file
	entries map[string]*sessionEntry // by the digest of the session's key
}

type sessionEntry struct {
	Token   string    `json:"token"` // its digest
	Expires time.Time `json:"expires"`

	// live ends with the session, and so ends its streams.
	live context.Context
	end  context.CancelFunc
}

func digest(secret string) string {
	sum := sha256.Sum256([]byte(secret))
	return hex.EncodeToString(sum[:16])
}

// openSessionTable reads the file. If it cannot, everyone signs in again.
func openSessionTable(path string, log *slog.Logger) *sessionTable {
	var saved map[string]sessionEntry
	content, err := os.ReadFile(path)
	if err == nil {
		err = json.Unmarshal(content, &saved)
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		log.Warn("the console's sessions cannot be read, so they have ended", "file", path, "error", err)
	}

	t := &sessionTable{path: path, log: log, entries: map[string]*sessionEntry{}}
	for id, e := range saved {
		t.put(id, e)
	}
	return t
}

func (t *sessionTable) put(id string, e sessionEntry) {
	e.live, e.end = context.WithCancel(context.Background())
	t.entries[id] = &e
}

// lookUp returns a context that ends when the session is signed out, or nil if it has been.
func (t *sessionTable) lookUp(s session) context.Context {
	t.mu.Lock()
	defer t.mu.Unlock()
	if e := t.entries[digest(s.key)]; e != nil {
		return e.live
	}
	return nil
}

func (t *sessionTable) add(s session) {
	t.mu.Lock()
	defer t.mu.Unlock()
	now, token := time.Now(), digest(s.token)
	maps.DeleteFunc(t.entries, func(_ string, e *sessionEntry) bool { return now.After(e.Expires) })

	var oldest string
	var held int
	for id, e := range t.entries {
		if e.Token != token {
			continue
		}
		held++
		if oldest == "" || e.Expires.Before(t.entries[oldest].Expires) {
			oldest = id
		}
	}
	if held >= maxSessionsPerToken {
		t.drop(oldest)
	}
	t.put(digest(s.key), sessionEntry{Token: token, Expires: s.expires})
	t.save()
}

func (t *sessionTable) remove(s session) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.drop(digest(s.key))
	t.save()
}

func (t *sessionTable) drop(id string) {
	if e := t.entries[id]; e != nil {
		e.end()
		delete(t.entries, id)
	}
}

// save writes the file. On a full disk it removes the file instead, so that people
// can still sign in, and a restart brings back no session that has been signed out.
func (t *sessionTable) save() {
	content, err := json.Marshal(t.entries)
	if err == nil {
		err = privatefile.ReplaceDurably(t.path, content)
	}
	if err != nil {
		t.log.Warn("the console's sessions cannot be saved, so a restart will end them", "error", errors.Join(err, os.Remove(t.path)))
	}
}
