package control

import (
	"cmp"
	"context"
	"iter"
	"maps"
	"slices"

	"muster/internal/auth/caller"
	"muster/pb"
	"muster/store"
)

// What an overview holds at most.
const (
	maxItemsShown   = 20 // of problems, and of rollouts
	allocsPerStatus = 3
	maxTiles        = 48 // a cluster with more nodes is shown in blocks
	tilesWithBlocks = 12
	jobsPerTile     = 8
	maxBlocks       = 400
)

func (c *Console) GetOverview(ctx context.Context, _ *pb.GetOverviewRequest) (*pb.Overview, error) {
	s, namespace := c.server, caller.Of(ctx).Namespace
	var jobs iter.Seq[*store.Job]
	var nodes iter.Seq[*store.Node]
	err := s.view(ctx, func(state *store.State) error {
		jobs = state.JobsFrom(namespace, store.JobKey{})
		nodes = copyOf(state.Nodes())
		return nil
	})
	if err != nil {
		return nil, err
	}

	overview := &pb.Overview{}
	s.addJobs(overview, jobs)
	if namespace == "" {
		s.addNodes(overview, nodes)
		overview.Advice = slices.DeleteFunc(s.MemberStatus().Warnings, func(w *pb.Warning) bool { return !w.Advice })
	}
	problems, total := s.findProblems(namespace, maxItemsShown)
	overview.Problems = problems
	overview.ProblemsTotal = new(uint32(total))
	return overview, nil
}

// jobWithPriority is what the overview sorts its jobs by, outside any view.
type jobWithPriority struct {
	job      *store.Job
	priority uint32
}

func (s *Server) addJobs(o *pb.Overview, jobs iter.Seq[*store.Job]) {
	var rolling []jobWithPriority
	scanAll(s, jobs, func(state *store.State, job *store.Job) {
		o.Jobs++
		o.AllocsRunning += uint32(job.Count(pb.Alloc_running))
		o.AllocsWanted += allocsWanted(job)

		if job.Deployment.GetState() == pb.Deployment_running && !job.Stopped() && !jobInTrouble(state, job) {
			rolling = append(rolling, jobWithPriority{job: job, priority: job.Spec().Priority})
		}
	})
	o.Rollouts = s.topStatuses(rolling)
}

// topStatuses returns the statuses of the few jobs with the highest priority. The jobs come in order of key.
func (s *Server) topStatuses(jobs []jobWithPriority) []*pb.JobStatus {
	slices.SortStableFunc(jobs, func(a, b jobWithPriority) int { return cmp.Compare(b.priority, a.priority) })
	var statuses []*pb.JobStatus
	for _, entry := range firstN(jobs, maxItemsShown) {
		var pending *pendingStatus
		viewItem(s, entry.job, func(state *store.State) { pending = beginJobStatus(state, entry.job, allocsPerStatus) })
		if pending != nil {
			statuses = append(statuses, pending.finish(s))
		}
	}
	return statuses
}

// nodeSummary is what the overview needs of every node, and may be read outside a view.
type nodeSummary struct {
	node     *store.Node
	ready    bool
	troubled bool
	allocs   int
	used     store.Usage
	capacity store.Usage
}

// addTo adds the node's load to a sum, which is only of nodes that are ready.
func (n *nodeSummary) addTo(load *pb.Load) {
	if !n.ready {
		return
	}
	load.CpuUsed += n.used.CPU
	load.MemoryUsed += n.used.Memory
	load.Cpu += n.capacity.CPU
	load.Memory += n.capacity.Memory
}

// fullness returns the share that is in use of the node's CPU or its memory, whichever is higher.
func (n *nodeSummary) fullness() float64 {
	cpu := float64(n.used.CPU) / float64(max(1, n.capacity.CPU))
	memory := float64(n.used.Memory) / float64(max(1, n.capacity.Memory))
	return max(cpu, memory)
}

func (s *Server) addNodes(o *pb.Overview, all iter.Seq[*store.Node]) {
	o.Load = &pb.Load{}
	var nodes []*nodeSummary
	scanAll(s, all, func(state *store.State, n *store.Node) {
		summary := &nodeSummary{
			node:     n,
			ready:    n.Ready(),
			troubled: nodeInTrouble(state, n),
			allocs:   len(n.Assigned),
			used:     n.Used,
			capacity: n.Capacity(),
		}
		nodes = append(nodes, summary)
		summary.addTo(o.Load)
		if summary.ready {
			o.NodesReady++
		}
	})
	o.Nodes = uint32(len(nodes))

	if len(nodes) > maxTiles {
		o.Blocks = blocksOf(nodes)
		nodes = fullest(nodes, tilesWithBlocks)
	}
	for _, n := range nodes {
		viewItem(s, n.node, func(state *store.State) { o.Tiles = append(o.Tiles, tileOf(state, n.node)) })
	}
}

// blocksOf sums up the nodes in blocks of neighbours.
func blocksOf(nodes []*nodeSummary) []*pb.NodeBlock {
	size := (len(nodes) + maxBlocks - 1) / maxBlocks
	var blocks []*pb.NodeBlock
	for chunk := range slices.Chunk(nodes, size) {
		b := &pb.NodeBlock{
			First:  chunk[0].node.Name,
			Last:   chunk[len(chunk)-1].node.Name,
			Offset: uint32(size * len(blocks)),
			Nodes:  uint32(len(chunk)),
			Load:   &pb.Load{},
		}
		for _, n := range chunk {
			n.addTo(b.Load)
			b.Allocs += uint32(n.allocs)
			if n.troubled {
				b.Troubled++
			}
		}
		blocks = append(blocks, b)
	}
	return blocks
}

// fullest returns the count fullest nodes, fullest first. Equals stay in their order.
func fullest(nodes []*nodeSummary, count int) []*nodeSummary {
	var top []*nodeSummary
	for _, n := range nodes {
		i := len(top)
		for i > 0 && top[i-1].fullness() < n.fullness() {
			i--
		}
		top = firstN(slices.Insert(top, i, n), count)
	}
	return top
}

func tileOf(state *store.State, n *store.Node) *pb.NodeTile {
	shares := map[*store.Job]*pb.JobShare{}
	for _, a := range n.Assigned {
		share := shares[a.Job]
		if share == nil {
			share = &pb.JobShare{Job: refOf(a.Job.Key)}
			shares[a.Job] = share
		}
		switch {
		case a.Ailing() || a.Ended():
			share.Troubled++
		case a.Wanted() && a.State() == pb.Alloc_running:
			share.Running++
		default:
			share.Changing++
		}
	}

	jobs := slices.SortedFunc(maps.Keys(shares), func(a, b *store.Job) int {
		x, y := shares[a], shares[b]
		return cmp.Or(
			cmp.Compare(y.Troubled, x.Troubled),
			cmp.Compare(y.Running+y.Changing, x.Running+x.Changing),
			a.Key.Compare(b.Key),
		)
	})
	return &pb.NodeTile{
		Node:        nodeView(state, n),
		Jobs:        mapSlice(firstN(jobs, jobsPerTile), func(job *store.Job) *pb.JobShare { return shares[job] }),
		JobsOmitted: uint32(max(0, len(jobs)-jobsPerTile)),
	}
}
