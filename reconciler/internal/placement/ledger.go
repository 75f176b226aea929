package placement

import (
	"math"
	"math/rand/v2"

	"muster/internal/job/constraint"
	"muster/pb"
	"muster/store"
)

// Ledger is the cluster's room as one plan leaves it: the state, with the
// plan's own stops and placements laid over it.
type Ledger struct {
	state  *store.State
	nodes  map[*store.Node]*overlay
	copies map[jobGroup]map[*store.Node]int
	// tallies hold the copies by a value of their nodes, for each attribute that has been asked about.
	tallies map[jobGroup]map[string]map[string]int
	spoken  store.Set[*store.Alloc] // the plan has a word for these, so they cannot be evicted
	chosen  store.Set[uint32]       // dynamic ports, on any node
	lowest  int                     // priority among the allocs that the plan places or has a word for
}

// overlay is what a plan does to one node.
type overlay struct {
	used   store.Usage
	ports  map[uint32]int
	bound  map[endpoint]int
	cores  map[uint32]int
	spoken map[store.Size]int
}

type jobGroup struct {
	job   store.JobKey
	group string
}

// Spot is a place for an alloc.
type Spot struct {
	Node *store.Node
	// Evict must stop first.
	Evict []*store.Alloc
	score int32
}

// NewLedger returns a ledger with nothing laid over the state.
func NewLedger(state *store.State) *Ledger {
	return &Ledger{
		state:   state,
		nodes:   map[*store.Node]*overlay{},
		copies:  map[jobGroup]map[*store.Node]int{},
		tallies: map[jobGroup]map[string]map[string]int{},
		spoken:  store.Set[*store.Alloc]{},
		chosen:  store.Set[uint32]{},
		lowest:  math.MaxInt,
	}
}

var untouched overlay

func (l *Ledger) over(n *store.Node) *overlay {
	if o := l.nodes[n]; o != nil {
		return o
	}
	return &untouched
}

func (l *Ledger) touch(n *store.Node) *overlay {
	if l.nodes[n] == nil {
		l.nodes[n] = &overlay{}
	}
	return l.nodes[n]
}

func (l *Ledger) free(n *store.Node) store.Usage { return n.Free().Plus(-1, l.over(n).used) }

func (l *Ledger) copiesOn(job *store.Job, group string, n *store.Node) int {
	return job.Copies(group)[n.Name] + l.copies[jobGroup{job.Key, group}][n]
}

// Took reports whether the plan adds a copy of a group to a node.
func (l *Ledger) Took(job *store.Job, group string, n *store.Node) bool {
	return l.copies[jobGroup{job.Key, group}][n] > 0
}

// tally returns the copies of a group by the value that an attribute has on their nodes.
func (l *Ledger) tally(job *store.Job, group, attribute string) map[string]int {
	key := jobGroup{job.Key, group}
	if counts := l.tallies[key][attribute]; counts != nil {
		return counts
	}
	counts := map[string]int{}
	for name, copies := range job.Copies(group) {
		if n := l.state.Node(name); n != nil {
			add(counts, attribute, n, copies)
		}
	}
	for n, copies := range l.copies[key] {
		add(counts, attribute, n, copies)
	}
	if l.tallies[key] == nil {
		l.tallies[key] = map[string]map[string]int{}
	}
	l.tallies[key][attribute] = counts
	return counts
}

func add(counts map[string]int, attribute string, n *store.Node, copies int) {
	if value, ok := view(n).Value(attribute); ok {
		counts[value] += copies
	}
}

// obstacle is the one test of whether a node can take an alloc now.
func (l *Ledger) obstacle(ask *Ask, n *store.Node) obstacle {
	if !n.Described() {
		return obstacle{kind: offline}
	}
	if o := ask.mismatch(n); o.kind != none {
		return o
	}
	if kind := ask.closed(n); kind != none {
		return obstacle{kind: kind}
	}
	for i, limit := range ask.limits {
		if l.atLimit(ask, limit, n) {
			return obstacle{limited, i}
		}
	}
	switch free, needs := l.free(n), ask.needs(n); {
	case free.Memory < needs.Memory:
		return obstacle{kind: lacksMemory}
	case needs.Cores > 0 && free.Cores < needs.Cores:
		return obstacle{kind: lacksCores}
	case free.CPU < needs.CPU:
		return obstacle{kind: lacksCPU}
	case needs.Disk > 0 && free.Disk < needs.Disk:
		return obstacle{kind: lacksDisk}
	case l.takenPort(ask, n) != 0 || !l.hasDynamicPorts(ask, n):
		return obstacle{kind: portTaken}
	}
	return obstacle{}
}

func (l *Ledger) atLimit(ask *Ask, limit limit, n *store.Node) bool {
	if limit.Operator == constraint.DistinctHosts {
		return l.copiesOn(ask.Job, limit.group, n) > 0
	}
	value, ok := view(n).Value(limit.Attribute)
	return !ok || l.tally(ask.Job, limit.group, limit.Attribute)[value] >= limit.most
}

// Fits reports whether a node can take an alloc, if need be by evicting others.
func (l *Ledger) Fits(ask *Ask, n *store.Node) bool {
	_, ok := l.price(ask, n, true)
	return ok
}

// On returns the spot on a given node, which may call for evictions if evict is set.
func (l *Ledger) On(ask *Ask, n *store.Node, evict bool) (Spot, bool) {
	e, ok := l.price(ask, n, evict)
	if !ok {
		return Spot{}, false
	}
	rank := l.rank(ask, n, e.cost)
	rank.preference += l.spread(ask, n, nil)
	return Spot{n, l.victims(ask, n, e), rank.score()}, true
}

// Reserve takes a spot, and returns the parts of the alloc's record that say
// where it is and what it holds.
func (l *Ledger) Reserve(ask *Ask, spot Spot, rng *rand.Rand) *pb.Placed {
	for _, a := range spot.Evict {
		l.Release(a)
	}
	placed := &pb.Placed{
		Group: ask.Group.Name, Version: ask.Version.Version, Node: spot.Node.Name, Score: spot.score,
		Priority: uint32(ask.size.Priority), Cpu: uint32(ask.needs(spot.Node).CPU), Memory: uint32(ask.size.Memory),
		Disk: uint32(ask.size.Disk), Cores: l.assignCores(ask, spot.Node),
		Ports: l.assignPorts(ask, spot.Node, rng), Addresses: addresses(ask, spot.Node),
	}
	l.book(ask.Job.Key, placed, +1)
	l.lowest = min(l.lowest, ask.size.Priority)
	return placed
}

// Release gives back the room of a wanted alloc that the plan stops.
func (l *Ledger) Release(a *store.Alloc) {
	l.Spare(a)
	l.book(a.Job.Key, a.Placed, -1)
}

// Without calls look while a wanted alloc is released, and leaves no trace of
// that: no commit may follow to wake a job that was kept from evicting it.
func (l *Ledger) Without(a *store.Alloc, look func()) {
	spared, lowest := l.spoken.Has(a), l.lowest
	l.Release(a)
	look()
	l.book(a.Job.Key, a.Placed, +1)
	if l.lowest = lowest; !spared && l.spoken.Has(a) {
		delete(l.spoken, a)
		l.over(l.state.Node(a.Placed.Node)).spoken[a.Size()]--
	}
}

// Spare keeps a wanted alloc from being evicted by this plan.
func (l *Ledger) Spare(a *store.Alloc) {
	if n := l.state.Node(a.Placed.Node); n != nil && !l.spoken.Has(a) {
		l.spoken.Add(a)
		l.lowest = min(l.lowest, a.Priority())
		o := l.touch(n)
		o.spoken = plus(o.spoken, a.Size(), 1)
	}
}

func (l *Ledger) book(job store.JobKey, placed *pb.Placed, sign int) {
	n := l.state.Node(placed.Node)
	if n == nil {
		return
	}
	o := l.touch(n)
	o.used = o.used.Plus(int64(sign), store.UsageOf(placed))
	for name, port := range placed.Ports {
		o.ports, o.bound = plus(o.ports, port, sign), plus(o.bound, endpoint{placed.Host(name, n.Record.Info), port}, sign)
	}
	for _, core := range placed.Cores {
		o.cores = plus(o.cores, core, sign)
	}
	for _, key := range [...]jobGroup{{job, placed.Group}, {job, store.EveryGroup}} {
		l.copies[key] = plus(l.copies[key], n, sign)
		for attribute, counts := range l.tallies[key] {
			add(counts, attribute, n, sign)
		}
	}
}

func plus[K comparable](counts map[K]int, key K, n int) map[K]int {
	if counts == nil {
		counts = map[K]int{}
	}
	counts[key] += n
	return counts
}
