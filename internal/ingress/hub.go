package ingress

import (
	"context"
	"maps"
	"slices"
	"sync"

	"google.golang.org/protobuf/proto"

	"muster/internal/base/loop"
	"muster/pb"
)

// maxItemsAtOnce keeps an update below gRPC's limit. A site may have a long chain of certificates.
const maxItemsAtOnce = 100

// Hub holds the table, and sends it to followers. What it holds is replaced, and never changed.
type Hub struct {
	mu       sync.Mutex // guards the fields below, and those of each follower
	sites    map[string]*pb.Site
	backends map[string]*pb.Backend
	// isWhole is set once the hub has had a whole table. Until then it sends nothing, and followers keep what they have.
	isWhole bool
	// stale has what a whole table that is still arriving has not had so far.
	stale items

	followers   map[*follower]struct{}
	barriers    map[uint64]*barrier
	lastBarrier uint64
	progress    chan struct{} // closed and replaced when a barrier may have been passed
}

// items names some sites and some backends.
type items struct{ sites, backends map[string]bool }

func newItems() items { return items{sites: map[string]bool{}, backends: map[string]bool{}} }

type follower struct {
	name  string
	ready chan struct{}
	// begun and ended say how far the whole table has been sent.
	begun, ended bool
	dirty        items
	sentBarrier  uint64
}

// NewHub returns a hub with no table.
func NewHub() *Hub {
	return &Hub{
		sites:     map[string]*pb.Site{},
		backends:  map[string]*pb.Backend{},
		followers: map[*follower]struct{}{},
		barriers:  map[uint64]*barrier{},
		progress:  make(chan struct{}),
	}
}

// Apply takes in an update, apart from its barriers. It returns what that has changed, as an update with no beginning and no end.
func (h *Hub) Apply(update *pb.IngressUpdate) *pb.IngressUpdate {
	h.mu.Lock()
	defer h.mu.Unlock()
	if update.Begins {
		h.stale = h.allItemsLocked()
	}
	var sitesEnd, backendsEnd []string
	changes := &pb.IngressUpdate{
		Sites:    put(h.sites, update.Sites, (*pb.Site).GetHost, h.stale.sites),
		Backends: put(h.backends, update.Backends, (*pb.Backend).GetId, h.stale.backends),
	}
	if update.Ends {
		sitesEnd, backendsEnd = slices.Collect(maps.Keys(h.stale.sites)), slices.Collect(maps.Keys(h.stale.backends))
		h.stale = items{}
		h.isWhole = true
	}
	changes.GoneSites = remove(h.sites, slices.Concat(update.GoneSites, sitesEnd))
	changes.GoneBackends = remove(h.backends, slices.Concat(update.GoneBackends, backendsEnd))

	for f := range h.followers {
		mark(f.dirty.sites, changes.Sites, (*pb.Site).GetHost, changes.GoneSites)
		mark(f.dirty.backends, changes.Backends, (*pb.Backend).GetId, changes.GoneBackends)
		loop.Notify(f.ready)
	}
	return changes
}

// put returns those of the values that are news. None is stale any more.
func put[M proto.Message](entries map[string]M, values []M, key func(M) string, stale map[string]bool) (changed []M) {
	for _, value := range values {
		delete(stale, key(value))
		if !proto.Equal(entries[key(value)], value) {
			entries[key(value)] = value
			changed = append(changed, value)
		}
	}
	return changed
}

// remove returns those of the keys that there were.
func remove[T any](entries map[string]*T, keys []string) (removed []string) {
	for _, key := range keys {
		if entries[key] != nil {
			delete(entries, key)
			removed = append(removed, key)
		}
	}
	return removed
}

func mark[T any](dirty map[string]bool, changed []T, key func(T) string, gone []string) {
	for _, value := range changed {
		dirty[key(value)] = true
	}
	for _, key := range gone {
		dirty[key] = true
	}
}

func (h *Hub) allItemsLocked() items {
	all := newItems()
	for host := range h.sites {
		all.sites[host] = true
	}
	for id := range h.backends {
		all.backends[id] = true
	}
	return all
}

// IsWhole reports whether the hub has had a whole table.
func (h *Hub) IsWhole() bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.isWhole
}

// Site returns a host's site, or nil.
func (h *Hub) Site(host string) *pb.Site {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.sites[host]
}

// Sites returns all of them, in no order.
func (h *Hub) Sites() []*pb.Site {
	h.mu.Lock()
	defer h.mu.Unlock()
	return slices.Collect(maps.Values(h.sites))
}

// Backends returns all of them, in no order.
func (h *Hub) Backends() []*pb.Backend {
	h.mu.Lock()
	defer h.mu.Unlock()
	return slices.Collect(maps.Values(h.backends))
}

// Followers returns the names of those that follow now, in order.
func (h *Hub) Followers() []string {
	h.mu.Lock()
	defer h.mu.Unlock()
	var names []string
	for f := range h.followers {
		names = append(names, f.name)
	}
	return slices.Compact(slices.Sorted(slices.Values(names)))
}

// Serve sends the table and the barriers to a follower, until ctx ends or send fails.
func (h *Hub) Serve(ctx context.Context, name string, send func(*pb.IngressUpdate) error) error {
	f := &follower{name: name, ready: make(chan struct{}, 1), dirty: newItems()}
	h.mu.Lock()
	h.followers[f] = struct{}{}
	h.mu.Unlock()
	defer func() {
		h.mu.Lock()
		defer h.mu.Unlock()
		delete(h.followers, f)
		h.noteProgressLocked()
	}()

	for {
		if update := h.next(f); update != nil {
			if err := send(update); err != nil {
				return err
			}
			continue
		}
		select {
		case <-f.ready:
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

// next returns some of what a follower lacks, or nil.
func (h *Hub) next(f *follower) *pb.IngressUpdate {
	h.mu.Lock()
	defer h.mu.Unlock()
	if !h.isWhole {
		return nil
	}
	update := &pb.IngressUpdate{Begins: !f.begun}
	if !f.begun {
		f.begun = true
		f.dirty = h.allItemsLocked()
	}
	// What has come goes before what has gone, so that no route is without a backend in between.
	update.Backends = takePresent(h.backends, f.dirty.backends)
	update.Sites = takePresent(h.sites, f.dirty.sites)
	if len(update.Backends) < maxItemsAtOnce && len(update.Sites) < maxItemsAtOnce {
		update.GoneBackends = slices.Collect(maps.Keys(f.dirty.backends))
		update.GoneSites = slices.Collect(maps.Keys(f.dirty.sites))
		f.dirty = newItems()
		update.Ends = !f.ended
		f.ended = true
		update.Barriers = h.takeBarriersLocked(f)
	}
	if proto.Size(update) == 0 {
		return nil
	}
	return update
}

// takePresent returns some of the entries that are dirty, and marks those as clean.
func takePresent[T any](entries map[string]*T, dirty map[string]bool) []*T {
	var taken []*T
	for key := range dirty {
		if len(taken) == maxItemsAtOnce {
			break
		}
		if entry := entries[key]; entry != nil {
			taken = append(taken, entry)
			delete(dirty, key)
		}
	}
	return taken
}
