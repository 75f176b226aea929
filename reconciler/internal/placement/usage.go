package placement

import "muster/store"

// shortfall returns how much of each resource an alloc needs beyond what is free. A
// negative amount is a surplus. An alloc that wants no disk or no cores is never short
// of them, even on a node that has given out more than it has.
func shortfall(needs, free store.Usage) store.Usage {
	short := needs.Plus(-1, free)
	if needs.Disk == 0 {
		short.Disk = 0
	}
	if needs.Cores == 0 {
		short.Cores = 0
	}
	return short
}

// lacksAny reports whether a shortfall is positive in any resource.
func lacksAny(short store.Usage) bool {
	return max(short.CPU, short.Memory, short.Disk, short.Cores) > 0
}

// shareOf makes one number of a usage: the sum of the fractions that it is of each of
// the node's resources.
func shareOf(u store.Usage, n *store.Node) float64 {
	c := n.Capacity()
	fraction := func(amount, whole int64) float64 { return float64(amount) / float64(max(1, whole)) }
	return fraction(u.CPU, c.CPU) + fraction(u.Memory, c.Memory) + fraction(u.Disk, c.Disk) + fraction(u.Cores, c.Cores)
}
