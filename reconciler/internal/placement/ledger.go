package placement

import (
	"math"
	"math/rand/v2"
	"sync"

	"muster/pb"
	"muster/store"
)

// Ledger is the cluster's room as one plan leaves it: the state, with the
// plan's own stops and placements laid over it.
type Ledger struct {
	state    *store.State
	overlays map[*store.Node]*overlay
	// namespaces holds what the plan adds to the use of each namespace.
	namespaces map[string]store.NamespaceUse
	givenBack  store.NamespaceUse // during AsIfReplaced
	// copies holds, for each group, how many copies the plan adds to each node.
	// A stop counts as -1.
	copies map[jobGroup]counts[*store.Node]
	// valueCounts caches the results of copiesByValue, by group and attribute. They are kept up to
	// date as the plan grows.
	valueCounts map[jobGroup]map[string]counts[string]
	// changed holds the allocs that this plan already stops or moves. One plan
	// may write an alloc only once, so these cannot also be evicted.
	changed store.Set[*store.Alloc]
	// assignedPorts holds the ports that the plan has given out, on any node.
	assignedPorts store.Set[uint32]
	// lowestProtected is the lowest priority among the allocs that the plan places or changes, none
	// of which it can evict.
	lowestProtected int

	// These work their results out when they are first needed.
	mayUseNetwork func() bool
	clusterPorts  func() []*pb.ClusterPort
}

// overlay is what a plan does to one node. A placement adds to its usage, ports, endpoints and
// cores, and a stop subtracts.
type overlay struct {
	used          store.Usage
	ports         counts[uint32]
	endpoints     counts[endpoint]
	cores         counts[uint32]
	privateAllocs int
	// changed counts the node's allocs in Ledger.changed, by size.
	changed counts[store.SizeClass]
}

// emptyOverlay stands for every node that a plan has not touched. It is never written.
var emptyOverlay overlay

// jobGroup names one group of a job, or with store.EveryGroup all of them.
type jobGroup struct {
	job   store.JobKey
	group string
}

// counts is a map of counters.
type counts[K comparable] map[K]int

// plus adds n to a counter and returns the map, which it makes if c is nil.
func (c counts[K]) plus(key K, n int) counts[K] {
	if c == nil {
		c = counts[K]{}
	}
	c[key] += n
	return c
}

// Spot is a node that can take an alloc.
type Spot struct {
	Node *store.Node
	// Evict holds the allocs that must stop to make room.
	Evict []*store.Alloc
	score int32
}

// NewLedger returns a ledger with nothing laid over the state.
func NewLedger(state *store.State) *Ledger {
	return &Ledger{
		state:           state,
		overlays:        map[*store.Node]*overlay{},
		namespaces:      map[string]store.NamespaceUse{},
		copies:          map[jobGroup]counts[*store.Node]{},
		valueCounts:     map[jobGroup]map[string]counts[string]{},
		changed:         store.Set[*store.Alloc]{},
		assignedPorts:   store.Set[uint32]{},
		lowestProtected: math.MaxInt,
		mayUseNetwork:   sync.OnceValue(func() bool { return state.MayUse(pb.PrivateNetwork) }),
		clusterPorts:    sync.OnceValue(state.ClusterPorts),
	}
}

// Fits reports whether a node can take an alloc, if need be by evicting others.
func (l *Ledger) Fits(req *Request, n *store.Node) bool {
	_, ok := l.fit(req, n, WithEviction)
	return ok
}

// SpotOn returns the spot for an alloc on a given node, or false if it does not fit there.
func (l *Ledger) SpotOn(req *Request, n *store.Node, mode EvictionMode) (Spot, bool) {
	e, ok := l.fit(req, n, mode)
	if !ok {
		return Spot{}, false
	}

	rank := l.rank(req, n, e.cost)
	rank.preference += l.spreadWeight(req, n, nil)
	return Spot{Node: n, Evict: l.victims(req, n, e), score: rank.score()}, true
}

// Reserve takes a spot, and returns the parts of the alloc's record that say
// where it is and what it holds.
func (l *Ledger) Reserve(req *Request, spot Spot, rng *rand.Rand) *pb.Placed {
	for _, victim := range spot.Evict {
		l.Release(victim)
	}

	usage := req.usageOn(spot.Node)
	placed := &pb.Placed{
		Group:          req.Group.Name,
		Version:        req.Version.Version,
		Node:           spot.Node.Name,
		Score:          spot.score,
		Priority:       uint32(req.size.Priority),
		Cpu:            uint32(usage.CPU),
		Memory:         uint32(usage.Memory),
		Disk:           uint32(usage.Disk),
		Cores:          l.assignCores(req, spot.Node),
		Ports:          l.assignPorts(req, spot.Node, rng),
		Addresses:      portAddresses(req, spot.Node),
		Confined:       req.hidesHost,
		PrivateNetwork: l.isPrivateOn(req, spot.Node),
	}
	l.account(req.Job.Key, placed, +1)
	l.accountInNamespace(req.Job.Key.Namespace, usage, +1)
	l.lowestProtected = min(l.lowestProtected, req.size.Priority)
	return placed
}

// Release gives back the room of a wanted alloc that the plan stops.
func (l *Ledger) Release(a *store.Alloc) {
	l.Protect(a)
	l.accountStored(a, -1)
}

// Protect keeps this plan from evicting a wanted alloc that it changes in some other way.
func (l *Ledger) Protect(a *store.Alloc) {
	n := l.state.Node(a.Placed.Node)
	if n == nil || l.changed.Has(a) {
		return
	}

	l.changed.Add(a)
	l.lowestProtected = min(l.lowestProtected, a.Priority())
	o := l.writableOverlay(n)
	o.changed = o.changed.plus(a.SizeClass(), 1)
}

// WhileReleased calls try with a wanted alloc's room given back, and then undoes that.
//
// It also undoes the alloc's protection. The plan may end up changing nothing,
// and then no commit would follow to wake a job that was kept from evicting the alloc.
func (l *Ledger) WhileReleased(a *store.Alloc, try func()) {
	wasProtected := l.changed.Has(a)
	lowestProtected := l.lowestProtected

	l.Release(a)
	try()
	l.accountStored(a, +1)

	l.lowestProtected = lowestProtected
	if !wasProtected && l.changed.Has(a) {
		delete(l.changed, a)
		l.overlay(l.state.Node(a.Placed.Node)).changed[a.SizeClass()]--
	}
}

// AddsCopy reports whether the plan adds a copy of a group to a node.
func (l *Ledger) AddsCopy(job *store.Job, group string, n *store.Node) bool {
	return l.copies[jobGroup{job: job.Key, group: group}][n] > 0
}

// accountStored takes a stored alloc out of the ledger if sign is -1, and puts it back if sign is +1.
func (l *Ledger) accountStored(a *store.Alloc, sign int) {
	l.account(a.Job.Key, a.Placed, sign)
	if a.CountsAgainstQuota() {
		l.accountInNamespace(a.Job.Key.Namespace, a.Usage(), sign)
	}
}

func (l *Ledger) accountInNamespace(name string, usage store.Usage, sign int) {
	l.namespaces[name] = l.namespaces[name].PlusAlloc(sign, usage)
}

// account adds an alloc to its node's overlay if sign is +1, and subtracts it if sign is -1.
func (l *Ledger) account(job store.JobKey, placed *pb.Placed, sign int) {
	n := l.state.Node(placed.Node)
	if n == nil {
		return
	}

	o := l.writableOverlay(n)
	o.used = o.used.Plus(int64(sign), store.UsageOf(placed))
	for name, port := range placed.Ports {
		o.ports = o.ports.plus(port, sign)
		o.endpoints = o.endpoints.plus(placedEndpoint(n, placed, name), sign)
	}
	if placed.PrivateNetwork {
		o.privateAllocs += sign
	}
	for _, core := range placed.Cores {
		o.cores = o.cores.plus(core, sign)
	}

	for _, group := range [...]string{placed.Group, store.EveryGroup} {
		key := jobGroup{job: job, group: group}
		l.copies[key] = l.copies[key].plus(n, sign)
		for attribute, byValue := range l.valueCounts[key] {
			countByValue(byValue, attribute, n, sign)
		}
	}
}

// overlay returns a node's overlay for reading.
func (l *Ledger) overlay(n *store.Node) *overlay {
	if o := l.overlays[n]; o != nil {
		return o
	}
	return &emptyOverlay
}

func (l *Ledger) writableOverlay(n *store.Node) *overlay {
	if l.overlays[n] == nil {
		l.overlays[n] = &overlay{}
	}
	return l.overlays[n]
}

// free returns the room that the plan leaves on a node.
func (l *Ledger) free(n *store.Node) store.Usage { return n.Free().Plus(-1, l.overlay(n).used) }

// copiesOn returns how many wanted copies of a group the plan leaves on a node.
func (l *Ledger) copiesOn(job *store.Job, group string, n *store.Node) int {
	return job.CopiesByNode(group)[n.Name] + l.copies[jobGroup{job: job.Key, group: group}][n]
}

// copiesByValue counts the copies of a group by the value that an attribute has on their nodes.
func (l *Ledger) copiesByValue(job *store.Job, group, attribute string) counts[string] {
	key := jobGroup{job: job.Key, group: group}
	if cached := l.valueCounts[key][attribute]; cached != nil {
		return cached
	}

	byValue := counts[string]{}
	for name, copies := range job.CopiesByNode(group) {
		if n := l.state.Node(name); n != nil {
			countByValue(byValue, attribute, n, copies)
		}
	}
	for n, copies := range l.copies[key] {
		countByValue(byValue, attribute, n, copies)
	}

	if l.valueCounts[key] == nil {
		l.valueCounts[key] = map[string]counts[string]{}
	}
	l.valueCounts[key][attribute] = byValue
	return byValue
}

// countByValue adds copies under the node's value of an attribute, if it has one.
func countByValue(byValue counts[string], attribute string, n *store.Node, copies int) {
	if value, ok := attributesOf(n).Resolve(attribute); ok {
		byValue[value] += copies
	}
}
