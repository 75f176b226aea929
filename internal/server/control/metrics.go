package control

import (
	"iter"

	"muster/internal/metrics"
	"muster/pb"
	"muster/store"
)

// ClusterStats counts the cluster as the mirror has it, for the metrics. It asks no quorum and visits no alloc.
func (s *Server) ClusterStats() *metrics.ClusterStats {
	c := &metrics.ClusterStats{
		Jobs:    map[pb.Job_State]int{},
		Allocs:  map[pb.Alloc_State]int{},
		Nodes:   map[pb.NodeRecord_State]int{},
		Waiting: map[pb.Waiting_Kind]int{},
		Status:  &pb.ClusterStatus{},
	}
	var jobs iter.Seq[*store.Job]
	var nodes iter.Seq[*store.Node]
	s.Store.View(func(state *store.State) {
		c.Status.Settings = state.AllSettings()
		jobs = state.Jobs()
		nodes = copyOf(state.Nodes())
	})

	scanAll(s, jobs, func(_ *store.State, job *store.Job) {
		c.Jobs[jobState(job)]++
		c.LiveRuns += len(job.LiveRuns())
		for number := range pb.Alloc_State_name {
			allocState := pb.Alloc_State(number)
			c.Allocs[allocState] += job.Count(allocState)
		}
		for _, w := range job.Waiting {
			c.Waiting[w.Kind] += int(w.Count)
		}
	})

	var capacity, used store.Usage
	scanAll(s, nodes, func(_ *store.State, n *store.Node) {
		c.Nodes[n.Record.State]++
		if n.Ready() {
			capacity = capacity.Plus(1, n.Capacity())
			used = used.Plus(1, n.Used)
		}
	})
	c.Capacity = metrics.Resources{CPU: capacity.CPU, Memory: capacity.Memory, Disk: capacity.Disk}
	c.Reserved = metrics.Resources{CPU: used.CPU, Memory: used.Memory, Disk: used.Disk}

	s.Members.Describe(c.Status)
	return c
}
