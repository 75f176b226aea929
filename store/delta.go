package store

import "maps"

// Delta names what has changed in a State, so that the cost of reacting follows
// the change and not the cluster.
type Delta struct {
	// Jobs holds each job that changed in any way, with its slots that did. A
	// slot with no group stands for its run's own record.
	Jobs map[JobKey]Set[SlotID]
	// Nodes holds the nodes whose record or session changed.
	Nodes Set[string]
	// AllocNodes holds the nodes whose allocs changed, with the ids of any that are gone.
	AllocNodes map[string][]string
	// Freed holds the nodes on which an alloc has given up room, or become easier to evict. It may be nil.
	Freed Set[string]
	// QuotaFreed holds the namespaces that have a quota, and in which an alloc has given up its part of that. It may be nil.
	QuotaFreed Set[string]
	// PullNodes holds the nodes that have been asked for a pull, or are to end one. It may be nil.
	PullNodes Set[string]
	// Settings says that the settings of the cluster, or of a namespace, changed.
	Settings bool
	// Variables is nil unless some changed.
	Variables Set[VariableKey]
}

// NewDelta returns a Delta that names nothing.
func NewDelta() *Delta {
	return &Delta{Jobs: map[JobKey]Set[SlotID]{}, Nodes: Set[string]{}, AllocNodes: map[string][]string{}}
}

// FullDelta returns a delta that names every job and node.
func (s *State) FullDelta() *Delta {
	d := NewDelta()
	for j := range s.Jobs() {
		d.markJob(j.Key)
	}
	for _, n := range s.Nodes() {
		d.markNode(n.Name)
	}
	return d
}

func (d *Delta) merge(from *Delta) {
	for job, slots := range from.Jobs {
		if d.Jobs[job] == nil {
			d.Jobs[job] = maps.Clone(slots) // which is several times faster than growing a set
		} else {
			maps.Copy(d.Jobs[job], slots)
		}
	}
	maps.Copy(d.Nodes, from.Nodes)
	if len(d.AllocNodes) == 0 {
		d.AllocNodes = make(map[string][]string, len(from.AllocNodes))
	}
	for node, gone := range from.AllocNodes {
		d.markAllocsOn(node, gone...)
	}
	for node := range from.Freed {
		d.markFreed(node)
	}
	for namespace := range from.QuotaFreed {
		d.markQuotaFreed(namespace)
	}
	for node := range from.PullNodes {
		d.markPullsOn(node)
	}
	if from.Settings {
		d.markSettings()
	}
	for key := range from.Variables {
		d.markVariable(key)
	}
}

func (d *Delta) mergeNames(from *Delta) {
	for job := range from.Jobs {
		d.markJob(job)
	}
	maps.Copy(d.Nodes, from.Nodes)
}

// The methods below do nothing to a nil Delta, which is what a mirror with no feed passes.

func (d *Delta) markJob(job JobKey) {
	if d != nil && d.Jobs[job] == nil {
		d.Jobs[job] = Set[SlotID]{}
	}
}

func (d *Delta) markSlot(job JobKey, slot SlotID) {
	if d != nil {
		addMember(d.Jobs, job, slot)
	}
}

func (d *Delta) markNode(name string) {
	if d != nil {
		d.Nodes.Add(name)
	}
}

func (d *Delta) markAllocsOn(node string, gone ...string) {
	if d != nil {
		d.AllocNodes[node] = append(d.AllocNodes[node], gone...)
	}
}

func (d *Delta) markFreed(node string) {
	if d != nil {
		d.Freed = d.Freed.with(node)
	}
}

func (d *Delta) markQuotaFreed(namespace string) {
	if d != nil {
		d.QuotaFreed = d.QuotaFreed.with(namespace)
	}
}

func (d *Delta) markPullsOn(node string) {
	if d != nil {
		d.PullNodes = d.PullNodes.with(node)
	}
}

func (d *Delta) markSettings() {
	if d != nil {
		d.Settings = true
	}
}

func (d *Delta) markVariable(key VariableKey) {
	if d != nil {
		d.Variables = d.Variables.with(key)
	}
}
