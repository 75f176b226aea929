package verify

import (
	"slices"
	"time"

	"muster/cluster/internal/etcdnode"
)

// comparison says how one member's copy of the state relates to the others' at one revision.
type comparison struct {
	// copies counts the voters and learners, whether or not they answered.
	copies int
	own    etcdnode.StateHash
	// others holds the answers, by etcd id.
	others map[uint64]etcdnode.StateHash
	// unsupported says that some member runs a release that gives no hash.
	unsupported bool
	// hashTime is how long this member took to hash its own copy.
	hashTime time.Duration
}

// count returns how many other members answered with the given hash.
func (c comparison) count(hash etcdnode.StateHash) int {
	n := 0
	for _, other := range c.others {
		if other == hash {
			n++
		}
	}
	return n
}

// largestOpposition returns the size of the largest group that agrees on a hash other than this member's.
func (c comparison) largestOpposition() int {
	largest := 0
	for _, other := range c.others {
		if other != c.own {
			largest = max(largest, c.count(other))
		}
	}
	return largest
}

// confirmed reports whether most copies are the same as this member's.
func (c comparison) confirmed() bool { return 2*(1+c.count(c.own)) > c.copies }

// outvoted reports whether most copies are the same as each other, and not as this member's.
func (c comparison) outvoted() bool { return 2*c.largestOpposition() > c.copies }

// disputed reports whether copies differ, and no majority says which is right.
func (c comparison) disputed() bool {
	return c.largestOpposition() > 0 && !c.confirmed() && !c.outvoted()
}

// differing returns the ids of the members whose hash is not this member's, in order.
func (c comparison) differing() []uint64 {
	var ids []uint64
	for id, other := range c.others {
		if other != c.own {
			ids = append(ids, id)
		}
	}
	slices.Sort(ids)
	return ids
}
