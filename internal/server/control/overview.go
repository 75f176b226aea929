package control

import (
	"cmp"
	"context"
	"maps"
	"slices"

	"muster/internal/auth/caller"
	"muster/pb"
	"muster/store"
)

// What an overview holds at most.
const (
	troublesShown = 10
	allocsOfCause = 3
	tilesOfAll    = 48 // a cluster with more nodes is shown in blocks
	tilesOfLarge  = 12
	sharesShown   = 8
	maxBlocks     = 400
)

// ailing reports whether an alloc that is wanted does not do its work, for a reason other than that it is only starting.
func ailing(a *store.Alloc) bool {
	switch {
	case !a.Wanted():
		return false
	case a.State() == pb.Alloc_unknown:
		return true
	case a.Status.GetHealth() == pb.Status_healthy && a.Placed.Run == "":
		return a.Status.GetState() == pb.Status_running && !a.Serving()
	}
	return a.Status.GetHealth() == pb.Status_unhealthy || a.Status.GetCause() != ""
}

// lastResult returns the state of the newest run that succeeded or failed.
func lastResult(job *store.Job) pb.Run_State {
	for _, run := range slices.Backward(job.EndedRuns()) {
		if run.Outcome() != pb.Outcome_no_outcome {
			return run.State
		}
	}
	return pb.Run_no_state
}

// jobInTrouble reports whether a job needs a person's attention.
func jobInTrouble(job *store.Job) bool {
	if job.Stopped() {
		return false
	}
	d, last := job.Deployment, lastResult(job)
	if len(job.Waiting) > 0 || last != pb.Run_no_state && last != pb.Run_succeeded || d.GetState() == pb.Deployment_failed ||
		d.GetState() == pb.Deployment_awaiting_promotion && !job.Promoted() || d.Active() && d.Rollback != nil {
		return true
	}
	for _, slot := range job.Slots {
		if slices.ContainsFunc(slot.Allocs, ailing) {
			return true
		}
	}
	return false
}

func nodeInTrouble(n *store.Node) bool {
	return !n.Ready() || n.Record.DiskPressure != "" || len(n.Record.Orphans) > 0 || len(holdups(n)) > 0
}

func byKey(a, b *store.Job) int {
	return cmp.Or(cmp.Compare(a.Key.Namespace, b.Key.Namespace), cmp.Compare(a.Key.Name, b.Key.Name))
}

func (c *Console) GetOverview(ctx context.Context, _ *pb.GetOverviewRequest) (*pb.Overview, error) {
	who, members := caller.Of(ctx), &pb.ClusterStatus{}
	overview, err := read(ctx, c.server, func(state *store.State) (*pb.Overview, error) {
		o := &pb.Overview{}
		if surveyJobs(o, state, who); who.Namespace == "" {
			surveyNodes(o, state)
		}
		members.Leader, members.Settings = state.Leader.GetNode(), state.AllSettings()
		return o, nil
	})
	if err == nil && who.Namespace == "" {
		c.server.Members.Describe(members)
		overview.Warnings = members.Warnings
	}
	return overview, err
}

func surveyJobs(o *pb.Overview, state *store.State, who caller.Caller) {
	var troubled, rolling []*store.Job
	for job := range state.Jobs() {
		if !who.Reaches(job.Key.Namespace) {
			continue
		}
		view := jobView(job)
		o.Jobs, o.AllocsRunning, o.AllocsWanted = o.Jobs+1, o.AllocsRunning+view.AllocsRunning, o.AllocsWanted+view.AllocsWanted
		if jobInTrouble(job) {
			troubled = append(troubled, job)
		} else if job.Deployment.Active() && !job.Stopped() {
			rolling = append(rolling, job)
		}
	}
	first := func(jobs []*store.Job) (statuses []*pb.JobStatus) {
		slices.SortFunc(jobs, func(a, b *store.Job) int {
			return cmp.Or(cmp.Compare(b.Spec().Priority, a.Spec().Priority), byKey(a, b))
		})
		for _, job := range jobs[:min(len(jobs), troublesShown)] {
			statuses = append(statuses, jobStatus(state, job, allocsOfCause))
		}
		return statuses
	}
	o.TroubledJobs, o.TroubledJobsTotal, o.Rollouts = first(troubled), uint32(len(troubled)), first(rolling)
}

func addLoad(load *pb.Load, n *store.Node) {
	if n.Ready() {
		capacity := n.Capacity()
		load.CpuUsed, load.MemoryUsed = load.CpuUsed+n.Used.CPU, load.MemoryUsed+n.Used.Memory
		load.Cpu, load.Memory = load.Cpu+capacity.CPU, load.Memory+capacity.Memory
	}
}

func surveyNodes(o *pb.Overview, state *store.State) {
	nodes := state.Nodes()
	o.Nodes, o.Load = uint32(len(nodes)), &pb.Load{}
	for _, n := range nodes {
		if addLoad(o.Load, n); n.Ready() {
			o.NodesReady++
		}
		if !nodeInTrouble(n) {
			continue
		}
		if o.TroubledNodesTotal++; len(o.TroubledNodes) < troublesShown {
			o.TroubledNodes = append(o.TroubledNodes, &pb.NodeStatus{Node: nodeView(state, n), Holdups: holdups(n)})
		}
	}
	if len(nodes) > tilesOfAll {
		o.Blocks, nodes = blocksOf(nodes), fullest(nodes, tilesOfLarge)
	}
	for _, n := range nodes {
		o.Tiles = append(o.Tiles, tileOf(state, n))
	}
}

func blocksOf(nodes []*store.Node) (blocks []*pb.NodeBlock) {
	size := (len(nodes) + maxBlocks - 1) / maxBlocks
	for some := range slices.Chunk(nodes, size) {
		b := &pb.NodeBlock{First: some[0].Name, Last: some[len(some)-1].Name, Offset: uint32(size * len(blocks)), Nodes: uint32(len(some)), Load: &pb.Load{}}
		for _, n := range some {
			addLoad(b.Load, n)
			if b.Allocs += uint32(len(n.Live)); nodeInTrouble(n) {
				b.Troubled++
			}
		}
		blocks = append(blocks, b)
	}
	return blocks
}

func fullest(nodes []*store.Node, count int) (top []*store.Node) {
	fullness := func(n *store.Node) float64 {
		capacity := n.Capacity()
		return max(float64(n.Used.CPU)/float64(max(1, capacity.CPU)), float64(n.Used.Memory)/float64(max(1, capacity.Memory)))
	}
	for _, n := range nodes {
		i, own := len(top), fullness(n)
		for i > 0 && fullness(top[i-1]) < own {
			i--
		}
		top = slices.Insert(top, i, n)
		top = top[:min(len(top), count)]
	}
	return top
}

func tileOf(state *store.State, n *store.Node) *pb.NodeTile {
	shares := map[*store.Job]*pb.JobShare{}
	for _, a := range n.Live {
		if shares[a.Job] == nil {
			shares[a.Job] = &pb.JobShare{Job: refOf(a.Job.Key)}
		}
		switch share := shares[a.Job]; {
		case ailing(a) || a.Ended():
			share.Troubled++
		case a.Wanted() && a.State() == pb.Alloc_running:
			share.Running++
		default:
			share.Changing++
		}
	}
	jobs := slices.SortedFunc(maps.Keys(shares), func(a, b *store.Job) int {
		x, y := shares[a], shares[b]
		return cmp.Or(cmp.Compare(y.Troubled, x.Troubled), cmp.Compare(y.Running+y.Changing, x.Running+x.Changing), byKey(a, b))
	})
	tile := &pb.NodeTile{Node: nodeView(state, n), JobsOmitted: uint32(max(0, len(jobs)-sharesShown))}
	for _, job := range jobs[:min(len(jobs), sharesShown)] {
		tile.Jobs = append(tile.Jobs, shares[job])
	}
	return tile
}
