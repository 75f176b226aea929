package control

import (
	"iter"
	"slices"
	"time"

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
		Status:  s.MemberStatus(),
		Routes:  s.Ingress.Stats(),
	}
	var jobs iter.Seq[*store.Job]
	var nodes iter.Seq[*store.Node]
	s.Store.View(func(state *store.State) {
		c.Problems = judge(state).Cluster(c.Status)
		jobs = state.Jobs()
		nodes = copyOf(state.Nodes())
	})

	scanAll(s, jobs, func(state *store.State, job *store.Job) {
		c.EachJob = append(c.EachJob, s.jobStats(job))
		c.Problems = append(c.Problems, judge(state).Job(job, job.Waiting)...)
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
	scanAll(s, nodes, func(state *store.State, n *store.Node) {
		c.EachNode = append(c.EachNode, s.nodeStats(n))
		c.Problems = append(c.Problems, judge(state).Node(n)...)
		c.Nodes[n.Record.State]++
		if n.Ready() {
			capacity = capacity.Plus(1, n.Capacity())
			used = used.Plus(1, n.Used)
		}
	})
	c.Capacity = resourcesOf(capacity)
	c.Reserved = resourcesOf(used)
	c.Problems = slices.DeleteFunc(c.Problems, isNotice)
	return c
}

func resourcesOf(u store.Usage) metrics.Resources {
	return metrics.Resources{CPU: u.CPU, Memory: u.Memory, Disk: u.Disk}
}

func (s *Server) jobStats(job *store.Job) metrics.JobStats {
	stats := metrics.JobStats{
		Namespace:   job.Key.Namespace,
		Name:        job.Key.Name,
		IsBatch:     job.Spec().Batch(),
		Wanted:      int(allocsWanted(job)),
		Healthy:     job.InCondition(store.ConditionHealthy),
		Restarts:    job.Restarts.Total,
		LastSuccess: lastSuccess(job),
	}
	stats.Used, stats.CPUSeconds = s.Dispatcher.UsageTable.Job(job.Record.Id, time.Now())
	return stats
}

// lastSuccess returns when a job's last run that succeeded has ended, or the zero time.
func lastSuccess(job *store.Job) time.Time {
	last := pb.AsTime(job.Schedule.GetLastSuccess())
	for _, run := range slices.Backward(job.EndedRuns()) {
		if run.State == pb.Run_succeeded && run.Ended.AsTime().After(last) {
			return run.Ended.AsTime()
		}
		if run.State == pb.Run_succeeded {
			break
		}
	}
	return last
}

func (s *Server) nodeStats(n *store.Node) metrics.EachNodeStats {
	stats := metrics.EachNodeStats{
		Name:     n.Name,
		Ready:    n.Ready(),
		Allocs:   len(n.Assigned),
		Capacity: resourcesOf(n.Capacity()),
		Reserved: resourcesOf(n.Used),
	}
	stats.Used, _ = s.Dispatcher.UsageTable.Node(n.Name, time.Now())
	return stats
}
