package placement

import (
	"fmt"

	"muster/pb"
	"muster/store"
)

// quota is one of the amounts that a namespace can limit.
type quota struct {
	unit   string
	limit  func(*pb.NamespaceRecord) *uint32
	amount func(store.NamespaceUse) int64
}

var quotas = []quota{
	{
		unit:   "allocs",
		limit:  func(n *pb.NamespaceRecord) *uint32 { return n.Allocs },
		amount: func(u store.NamespaceUse) int64 { return u.Allocs },
	},
	{
		unit:   "MiB of memory",
		limit:  func(n *pb.NamespaceRecord) *uint32 { return n.Memory },
		amount: func(u store.NamespaceUse) int64 { return u.Memory },
	},
	{
		unit:   "MHz of CPU",
		limit:  func(n *pb.NamespaceRecord) *uint32 { return n.Cpu },
		amount: func(u store.NamespaceUse) int64 { return u.CPU },
	},
}

// HasQuota reports whether where the request fits depends on its namespace's other allocs.
func (r *Request) HasQuota() bool { return r.hasQuota }

// WithoutQuota returns the request for an alloc that takes over from one on a drained node. The two run side by side for a
// while, and a full quota must not hold up a drain. It always returns the same request, so that those can be compared as pointers.
func (r *Request) WithoutQuota() *Request {
	if !r.hasQuota {
		return r
	}
	if r.withoutQuota == nil {
		exempt := *r
		exempt.hasQuota = false
		r.withoutQuota = &exempt
	}
	return r.withoutQuota
}

// namespaceUse returns what the plan leaves reserved in a namespace.
func (l *Ledger) namespaceUse(name string) store.NamespaceUse {
	stored, planned := l.state.NamespaceUse(name), l.namespaces[name]
	return store.NamespaceUse{Usage: stored.Plus(1, planned.Usage), Allocs: stored.Allocs + planned.Allocs}
}

// exceededQuota returns the index of the first quota that one more alloc on the node would exceed, or -1.
func (l *Ledger) exceededQuota(req *Request, n *store.Node) int {
	if !req.hasQuota {
		return -1
	}
	after := l.namespaceUse(req.Job.Key.Namespace).PlusAlloc(+1, req.usageOn(n))
	for i, q := range quotas {
		if limit := q.limit(req.namespace); limit != nil && q.amount(after) > int64(*limit) {
			return i
		}
	}
	return -1
}

func (l *Ledger) describeQuota(req *Request, q quota, n *store.Node) string {
	name := req.Job.Key.Namespace
	needs := store.NamespaceUse{}.PlusAlloc(+1, req.usageOn(n))
	// What the alloc that is to be replaced gives back counts as reserved, and not as needed.
	reserved, more := q.amount(l.namespaceUse(name))+q.amount(l.givenBack), q.amount(needs)-q.amount(l.givenBack)
	text := fmt.Sprintf("the namespace %s has reserved %d of its quota of %d %s", name, reserved, *q.limit(req.namespace), q.unit)
	if more <= 0 {
		return text + ", and would still be over it"
	}
	return fmt.Sprintf("%s, and this needs %d more", text, more)
}

// AsIfReplaced calls explain with an alloc's part of its namespace's quotas given back, as it is for the one that takes its place.
func (l *Ledger) AsIfReplaced(old *store.Alloc, explain func()) {
	if old.CountsAgainstQuota() {
		l.givenBack = store.NamespaceUse{}.PlusAlloc(+1, old.Usage())
		l.accountInNamespace(old.Job.Key.Namespace, old.Usage(), -1)
		defer func() {
			l.accountInNamespace(old.Job.Key.Namespace, old.Usage(), +1)
			l.givenBack = store.NamespaceUse{}
		}()
	}
	explain()
}
