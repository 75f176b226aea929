package placement

import "muster/store"

// assignCores returns the ids of the cores for an alloc, on a node where it
// fits. It takes the highest, because the kernel's own work leans to the lowest.
func (l *Ledger) assignCores(req *Request, n *store.Node) []uint32 {
	if req.size.Cores == 0 {
		return nil
	}

	held := map[uint32]int{}
	for _, a := range n.Assigned {
		if !a.Wanted() {
			continue
		}
		for _, core := range a.Placed.Cores {
			held[core]++
		}
	}
	planned := l.overlay(n).cores
	inUse := func(core uint32) bool { return held[core]+planned[core] != 0 }

	cores := newAllocator(listPool(n.Record.Info.Cores), inUse)
	return cores.takeHighest(int(req.size.Cores))
}
