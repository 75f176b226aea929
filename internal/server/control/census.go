package control

import (
	"muster/internal/metrics"
	"muster/pb"
	"muster/store"
)

// Census counts the cluster as the mirror has it. It asks no quorum and visits no alloc.
func (s *Server) Census() *metrics.Census {
	c := &metrics.Census{
		Jobs: map[pb.Job_State]int{}, Allocs: map[pb.Alloc_State]int{}, Nodes: map[pb.NodeRecord_State]int{}, Waiting: map[pb.Waiting_Kind]int{},
		Status: &pb.ClusterStatus{},
	}
	var capacity, used store.Usage
	s.Store.View(func(state *store.State) {
		c.Status.Settings = state.AllSettings()
		for job := range state.Jobs() {
			c.Jobs[jobView(job).State]++
			c.LiveRuns += len(job.LiveRuns())
			for number := range pb.Alloc_State_name {
				c.Allocs[pb.Alloc_State(number)] += job.Count(pb.Alloc_State(number))
			}
			for _, w := range job.Waiting {
				c.Waiting[w.Kind] += int(w.Count)
			}
		}
		for _, n := range state.Nodes() {
			if c.Nodes[n.Record.State]++; n.Ready() {
				capacity, used = capacity.Plus(1, n.Capacity()), used.Plus(1, n.Used)
			}
		}
	})
	c.Capacity = metrics.Amounts{CPU: capacity.CPU, Memory: capacity.Memory, Disk: capacity.Disk}
	c.Reserved = metrics.Amounts{CPU: used.CPU, Memory: used.Memory, Disk: used.Disk}
	s.Members.Describe(c.Status)
	return c
}
