package placement

import (
	"cmp"
	"math"
	"slices"

	"pgregory.net/rapid"

	"muster/store"
)

// model is a naive stand-in for a Ledger and a Picker, for one group. It counts everything
// anew for each choice.
type model struct {
	nodes  []*store.Node
	allocs []modelAlloc

	// The rest says what the group asks for.
	memory        uint32
	staticPort    bool
	distinctHosts bool
	twoPerRack    bool
	notInR3       bool
	prefersR1     bool
	spreadByRack  bool
}

type modelAlloc struct {
	id        string
	node      string
	memory    uint32
	priority  uint32
	holdsPort bool
	// isCopy says that it is one of the group's own.
	isCopy bool
}

// drawRules gives the group random rules, and returns them as HCL.
func (m *model) drawRules(t *rapid.T) string {
	rules := []struct {
		applies *bool
		hcl     string
	}{
		{&m.staticPort, "network {\nport \"p\" { static = 80 }\n}"},
		{&m.distinctHosts, "constraint { distinct_hosts = true }"},
		{&m.twoPerRack, "constraint {\ndistinct_property = \"${meta.rack}\"\nvalue = 2\n}"},
		{&m.notInR3, "constraint {\nattribute = \"${meta.rack}\"\noperator = \"!=\"\nvalue = \"r3\"\n}"},
		{&m.prefersR1, "affinity {\nattribute = \"${meta.rack}\"\nvalue = \"r1\"\nweight = 30\n}"},
		{&m.spreadByRack, "spread {\nattribute = \"${meta.rack}\"\nweight = 50\n}"},
	}

	var hcl string
	for _, rule := range rules {
		*rule.applies = rapid.IntRange(0, 2).Draw(t, rule.hcl) == 2
		if *rule.applies {
			hcl += rule.hcl + "\n"
		}
	}
	return hcl
}

func rackOf(n *store.Node) string { return n.Record.Info.Labels["rack"] }

func countRacks(nodes []*store.Node) int {
	racks := store.Set[string]{}
	for _, n := range nodes {
		racks.Add(rackOf(n))
	}
	return len(racks)
}

func (m *model) copiesOn(n *store.Node) int {
	count := 0
	for _, a := range m.allocs {
		if a.isCopy && a.node == n.Name {
			count++
		}
	}
	return count
}

func (m *model) copiesInRack(rack string) int {
	count := 0
	for _, n := range m.nodes {
		if rackOf(n) == rack {
			count += m.copiesOn(n)
		}
	}
	return count
}

// allows reports whether a node could take one more copy if it had the room.
func (m *model) allows(n *store.Node) bool {
	switch {
	case !n.Online || n.Record.Cordoned:
		return false
	case m.notInR3 && rackOf(n) == "r3":
		return false
	case m.distinctHosts && m.copiesOn(n) > 0:
		return false
	case m.twoPerRack && m.copiesInRack(rackOf(n)) >= 2:
		return false
	}
	return true
}

// fits reports whether a node can take one more copy once some allocs are evicted.
func (m *model) fits(n *store.Node, evicted func(modelAlloc) bool) bool {
	used := m.memory
	for _, a := range m.allocs {
		if a.node != n.Name || evicted(a) {
			continue
		}
		if m.staticPort && a.holdsPort {
			return false
		}
		used += a.memory
	}
	return m.allows(n) && used <= n.Record.Info.Capacity.Memory
}

// nodesThatFit returns the nodes that fit if all allocs up to a priority are
// evicted. With 0, none is.
func (m *model) nodesThatFit(maxVictimPriority uint32) []*store.Node {
	evicted := func(a modelAlloc) bool { return a.priority <= maxVictimPriority }
	return slices.DeleteFunc(slices.Clone(m.nodes), func(n *store.Node) bool { return !m.fits(n, evicted) })
}

// compare puts the better of two nodes with room first. rackTarget is how many copies
// each rack should have.
func (m *model) compare(a, b *store.Node, rackTarget float64) int {
	compareRoughly := func(x, y float64) int { return cmp.Compare(math.Round((x-y)*1e9), 0) }
	return cmp.Or(
		compareRoughly(m.preference(b, rackTarget), m.preference(a, rackTarget)),
		cmp.Compare(m.copiesOn(a), m.copiesOn(b)),
		compareRoughly(m.freeShare(a), m.freeShare(b)),
	)
}

func (m *model) preference(n *store.Node, rackTarget float64) float64 {
	var weight float64
	if m.prefersR1 && rackOf(n) == "r1" {
		weight += 30
	}
	if m.spreadByRack {
		weight += 50 * (rackTarget - float64(m.copiesInRack(rackOf(n)))) / rackTarget
	}
	return weight
}

func (m *model) freeShare(n *store.Node) float64 {
	capacity := float64(n.Record.Info.Capacity.Memory)
	memory, cpu := capacity, float64(nodeCPU)
	for _, a := range m.allocs {
		if a.node == n.Name {
			memory -= float64(a.memory)
			cpu -= allocCPU
		}
	}
	return memory/capacity + cpu/nodeCPU
}

// reserve evicts a spot's victims, and adds a copy there.
func (m *model) reserve(spot Spot) {
	m.allocs = slices.DeleteFunc(m.allocs, func(a modelAlloc) bool { return evicts(spot, a) })
	m.allocs = append(m.allocs, modelAlloc{
		node:      spot.Node.Name,
		memory:    m.memory,
		priority:  defaultPriority,
		holdsPort: m.staticPort,
		isCopy:    true,
	})
}

func evicts(spot Spot, a modelAlloc) bool {
	return slices.ContainsFunc(spot.Evict, func(victim *store.Alloc) bool { return victim.ID == a.id })
}
