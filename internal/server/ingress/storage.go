package ingress

import (
	"context"
	"encoding/json"
	"io/fs"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/caddyserver/certmagic"
	"github.com/mholt/acmez/v3/acme"

	"muster/pb"
	"muster/store"
)

// challengeTimeout bounds the wait for the ingress nodes to have a challenge. The authority may not call the one that lacks it.
const challengeTimeout = 10 * time.Second

// acmeStorage implements certmagic.Storage for the order of one host. certmagic keeps two things there: its
// accounts, which are the items of one sealed record, and the challenge, which goes to the ingress nodes.
type acmeStorage struct {
	server *Server
	host   string
}

func isChallenge(key string) bool { return strings.Contains(key, "/challenge_tokens/") }

func (a *acmeStorage) setChallenge(ctx context.Context, keyAuthorization string) {
	s := a.server
	s.mu.Lock()
	delete(s.challenges, a.host)
	if keyAuthorization != "" {
		s.challenges[a.host] = keyAuthorization
	}
	s.mu.Unlock()
	s.refresh(context.WithoutCancel(ctx), a.host)
}

func (a *acmeStorage) open(record *pb.CertificateRecord) (map[string]string, error) {
	if len(record.GetSealed()) == 0 {
		return map[string]string{}, nil
	}
	return a.server.secrets().Open(store.CertificateSecret(store.AccountsID).String(), record.Sealed)
}

func (a *acmeStorage) read() (map[string]string, error) {
	var record *pb.CertificateRecord
	a.server.Store.View(func(state *store.State) { record = state.Certificate(store.AccountsID) })
	return a.open(record)
}

func (a *acmeStorage) edit(ctx context.Context, change func(items map[string]string)) error {
	return a.server.Store.EditCertificate(ctx, store.AccountsID, func(record *pb.CertificateRecord) error {
		items, err := a.open(record)
		if err != nil {
			return err
		}
		change(items)
		record.Sealed, err = a.server.secrets().Seal(store.CertificateSecret(store.AccountsID).String(), items)
		return err
	})
}

func (a *acmeStorage) Store(ctx context.Context, key string, value []byte) error {
	if !isChallenge(key) {
		return a.edit(ctx, func(items map[string]string) { items[key] = string(value) })
	}
	var challenge acme.Challenge
	if err := json.Unmarshal(value, &challenge); err != nil {
		return err
	}
	a.setChallenge(ctx, challenge.KeyAuthorization)
	a.server.await(ctx, nil, challengeTimeout)
	return nil
}

func (a *acmeStorage) Delete(ctx context.Context, key string) error {
	if isChallenge(key) {
		a.setChallenge(ctx, "")
		return nil
	}
	return a.edit(ctx, func(items map[string]string) {
		maps.DeleteFunc(items, func(other, _ string) bool { return strings.HasPrefix(other+"/", key+"/") })
	})
}

func (a *acmeStorage) Load(_ context.Context, key string) ([]byte, error) {
	items, err := a.read()
	value, ok := items[key]
	if err == nil && !ok {
		err = fs.ErrNotExist
	}
	return []byte(value), err
}

func (a *acmeStorage) Exists(ctx context.Context, key string) bool {
	_, err := a.Stat(ctx, key)
	return err == nil
}

// List treats the keys as the paths of files.
func (a *acmeStorage) List(_ context.Context, prefix string, recursive bool) ([]string, error) {
	items, err := a.read()
	var keys []string
	for key := range items {
		rest, isBelow := strings.CutPrefix(key, prefix+"/")
		if !recursive {
			rest, _, _ = strings.Cut(rest, "/")
		}
		if isBelow {
			keys = append(keys, prefix+"/"+rest)
		}
	}
	if err == nil && len(keys) == 0 {
		err = fs.ErrNotExist
	}
	return slices.Compact(slices.Sorted(slices.Values(keys))), err
}

func (a *acmeStorage) Stat(ctx context.Context, key string) (certmagic.KeyInfo, error) {
	if value, err := a.Load(ctx, key); err == nil {
		return certmagic.KeyInfo{Key: key, Size: int64(len(value)), IsTerminal: true}, nil
	}
	_, err := a.List(ctx, key, false)
	return certmagic.KeyInfo{Key: key}, err
}

// Lock is taken only to make an account. Only the leader orders, so it need not be in the store.
func (a *acmeStorage) Lock(ctx context.Context, _ string) error {
	return a.server.accountLock.Acquire(ctx, 1)
}

func (a *acmeStorage) Unlock(context.Context, string) error {
	a.server.accountLock.Release(1)
	return nil
}
