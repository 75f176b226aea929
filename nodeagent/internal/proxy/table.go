package proxy

import (
	"cmp"
	"context"
	"crypto/tls"
	"slices"
	"sync"
	"time"

	"muster/internal/ingress"
	"muster/pb"
)

// table is the routes as requests use them.
type table struct {
	setup   setup
	hub     *ingress.Hub  // finds out what an update changes
	isWhole chan struct{} // closed once it has had all of them

	mu    sync.RWMutex // guards the fields below, and those of each pool and backend that are not atomic
	sites map[string]*site
	pools map[poolKey]*pool
	// backends also has those that have gone, until their last request ends.
	backends map[string]*backend
	changed  chan struct{} // closed and replaced after each update, and when a backend that has gone is idle
}

// site is never changed.
type site struct {
	*pb.Site
	routes      []route // the longest path first
	certificate func() (tls.Certificate, error)
}

type route struct {
	*pb.Route
	pool *pool
}

func newTable(s setup) *table {
	return &table{
		setup:    s,
		hub:      ingress.NewHub(),
		isWhole:  make(chan struct{}),
		sites:    map[string]*site{},
		pools:    map[poolKey]*pool{},
		backends: map[string]*backend{},
		changed:  make(chan struct{}),
	}
}

// sitesFor returns a host's own site, and that of its wildcard. Either may be nil.
func (t *table) sitesFor(host string) [2]*site {
	t.mu.RLock()
	defer t.mu.RUnlock()
	return [2]*site{t.sites[host], t.sites[pb.WildcardOf(host)]}
}

// apply costs as much as the update changes, however many routes there are.
func (t *table) apply(update *pb.IngressUpdate) {
	wasWhole := t.hub.IsWhole()
	changes := t.hub.Apply(update)
	t.mu.Lock()
	defer t.mu.Unlock()
	touched := map[*pool]bool{}
	for _, b := range changes.Backends {
		t.setBackendLocked(b.Id, b, touched)
	}
	for _, id := range changes.GoneBackends {
		t.setBackendLocked(id, nil, touched)
	}
	for _, s := range changes.Sites {
		t.setSiteLocked(s.Host, s, touched)
	}
	for _, host := range changes.GoneSites {
		t.setSiteLocked(host, nil, touched)
	}

	for p := range touched {
		p.sort()
		if p.route == nil && len(p.members) == 0 {
			delete(t.pools, p.key)
		}
	}
	t.noteChangeLocked()
	if update.Ends && !wasWhole {
		close(t.isWhole)
	}
}

func (t *table) noteChangeLocked() {
	close(t.changed)
	t.changed = make(chan struct{})
}

func (t *table) poolLocked(key poolKey, touched map[*pool]bool) *pool {
	if t.pools[key] == nil {
		t.pools[key] = &pool{key: key}
	}
	touched[t.pools[key]] = true
	return t.pools[key]
}

// setSiteLocked takes nil for one that has gone.
func (t *table) setSiteLocked(host string, given *pb.Site, touched map[*pool]bool) {
	if old := t.sites[host]; old != nil {
		for _, r := range old.routes {
			t.poolLocked(r.pool.key, touched).route = nil
		}
		delete(t.sites, host)
	}
	if given == nil {
		return
	}

	s := &site{Site: given, certificate: sync.OnceValues(func() (tls.Certificate, error) { return tls.X509KeyPair(given.Chain, given.Key) })}
	for _, r := range given.Routes {
		p := t.poolLocked(poolKey{namespace: given.Namespace, host: host, path: r.Path}, touched)
		p.route = r
		s.routes = append(s.routes, route{Route: r, pool: p})
	}
	slices.SortFunc(s.routes, func(a, b route) int { return cmp.Compare(len(b.Path), len(a.Path)) })
	t.sites[host] = s
}

// setBackendLocked takes nil for one that has gone.
func (t *table) setBackendLocked(id string, given *pb.Backend, touched map[*pool]bool) {
	b := cmp.Or(t.backends[id], &backend{id: id})
	t.backends[id] = b
	eachPool := func(visit func(*pool, *pb.Ingress)) {
		for _, block := range b.given.GetIngress() {
			for _, host := range block.Hosts {
				visit(t.poolLocked(poolKey{namespace: b.given.Namespace, host: host, path: block.Path}, touched), block)
			}
		}
	}

	eachPool(func(p *pool, _ *pb.Ingress) { p.remove(b, given == nil) })
	b.given = given
	b.target = t.targetOf(given)
	b.isGone.Store(given == nil)
	eachPool(func(p *pool, block *pb.Ingress) { p.add(b, block) })
	t.dropIfIdleLocked(b)
}

// targetOf returns the host of the URLs that lead to a backend, or "" if this node cannot reach it.
func (t *table) targetOf(b *pb.Backend) string {
	switch {
	case b.GetPrivateAddress() != "" && t.setup.HasNetwork:
		return privateMark + b.PrivateAddress
	case b.GetOnlyOn() == "" || b.OnlyOn == t.setup.Node:
		return b.GetAddress()
	}
	return ""
}

func (t *table) dropIfIdleLocked(b *backend) {
	if b.isGone.Load() && b.requests.Load() == 0 && t.backends[b.id] == b {
		b.idleSince = time.Now()
		delete(t.backends, b.id)
	}
}

// release ends a request that a backend has been chosen for.
func (t *table) release(b *backend) {
	if b.requests.Add(-1) > 0 || !b.isGone.Load() {
		return
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.dropIfIdleLocked(b)
	t.noteChangeLocked()
}

// awaitDrained reports whether some backends have gone, and their last requests have ended, within a time.
func (t *table) awaitDrained(ctx context.Context, ids []string, timeout time.Duration) bool {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	for {
		t.mu.RLock()
		remains, changed := slices.ContainsFunc(ids, func(id string) bool { return t.backends[id] != nil }), t.changed
		t.mu.RUnlock()
		if !remains {
			return true
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return false
		}
	}
}

// takeTraffic returns what each route has served since the last call, if that is anything.
func (t *table) takeTraffic() []*pb.Traffic {
	t.mu.RLock()
	defer t.mu.RUnlock()
	var all []*pb.Traffic
	for key, p := range t.pools {
		if traffic := p.traffic.take(); traffic != nil {
			traffic.Host = key.host
			traffic.Path = key.path
			all = append(all, traffic)
		}
	}
	return all
}
