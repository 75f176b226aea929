package control

import (
	"cmp"
	"context"
	"iter"
	"slices"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"muster/internal/auth/caller"
	"muster/pb"
	"muster/store"
)

// What an answer about usage holds.
const (
	defaultUsageRows   = 100
	maxUsageRows       = 1000
	maxUnreportedNodes = 100
)

// usageScope is what a request for usage is about. Each field may be empty.
type usageScope struct {
	namespace string
	job       *store.Job
	node      *store.Node
	alloc     *store.Alloc
}

func (u usageScope) has(job *store.Job) bool {
	if u.job != nil {
		return job == u.job
	}
	return u.namespace == "" || job.Key.Namespace == u.namespace
}

func (s *Server) GetUsage(ctx context.Context, req *pb.GetUsageRequest) (*pb.GetUsageResponse, error) {
	scope, nodes, err := s.usageScopeOf(ctx, req)
	if err != nil {
		return nil, err
	}
	rows := topRows{limit: int(min(cmp.Or(req.Limit, defaultUsageRows), maxUsageRows))}
	answer := &pb.GetUsageResponse{}
	now := time.Now()

	// Each node has a view of its own, as it may have many allocs.
	for n := range nodes {
		viewItem(s, n, func(*store.State) {
			matters := req.By == pb.GetUsageRequest_node || scope.hasAllocsOn(n)
			if used, _ := s.Dispatcher.UsageTable.Node(n.Name, now); used == nil && matters {
				answer.UnreportedNodes = append(answer.UnreportedNodes, n.Name)
			}
			switch req.By {
			case pb.GetUsageRequest_node:
				rows.add(s.addNodeUse(nodeRow(n)), "")
			case pb.GetUsageRequest_alloc:
				s.addAllocRows(&rows, scope, n)
			}
		})
	}
	if req.By <= pb.GetUsageRequest_job {
		s.addJobRows(&rows, scope)
	}

	for _, row := range rows.sorted() {
		switch req.By {
		case pb.GetUsageRequest_node:
			row.History = s.Dispatcher.UsageTable.NodeHistory(row.Node, now)
		case pb.GetUsageRequest_job, pb.GetUsageRequest_no_by:
			row.History = s.Dispatcher.UsageTable.JobHistory(row.jobID, now)
		}
		answer.Rows = append(answer.Rows, row.UsageRow)
	}
	answer.RowsOmitted = uint32(rows.total - len(answer.Rows))
	answer.UnreportedNodesOmitted = uint32(max(0, len(answer.UnreportedNodes)-maxUnreportedNodes))
	answer.UnreportedNodes = firstN(answer.UnreportedNodes, maxUnreportedNodes)
	return answer, nil
}

// usageScopeOf checks a request, and returns its scope with the nodes in that.
func (s *Server) usageScopeOf(ctx context.Context, req *pb.GetUsageRequest) (scope usageScope, nodes iter.Seq[*store.Node], err error) {
	byNode := req.By == pb.GetUsageRequest_node
	switch {
	case pb.GetUsageRequest_By_name[int32(req.By)] == "":
		return scope, nil, status.Error(codes.InvalidArgument, "by is job, node or alloc")
	case byNode && caller.Of(ctx).Namespace != "":
		return scope, nil, errOnlyNamespace(caller.Of(ctx).Namespace)
	case byNode && (req.Target.GetName() != "" || req.Target.GetNamespace() != ""):
		return scope, nil, status.Error(codes.InvalidArgument, "a node's use is not that of one job or namespace; ask by alloc")
	case req.AllocId != "" && (req.By != pb.GetUsageRequest_alloc || req.NodeName != "" || req.Target.GetName() != ""):
		return scope, nil, status.Error(codes.InvalidArgument, "alloc_id goes with by = alloc, and with no job or node")
	case req.By <= pb.GetUsageRequest_job && req.NodeName != "":
		return scope, nil, status.Error(codes.InvalidArgument, "a job's use is that on all nodes; for one node, ask by alloc")
	}
	scope.namespace, err = namespaceFor(ctx, req.Target.GetNamespace())
	if err != nil {
		return scope, nil, err
	}

	err = s.view(ctx, func(state *store.State) (err error) {
		if req.AllocId != "" {
			nodes = copyOf(nil)
			scope.alloc, err = findAlloc(ctx, state, req.AllocId)
			if err == nil && state.Node(scope.alloc.Placed.Node) != nil {
				nodes = copyOf([]*store.Node{state.Node(scope.alloc.Placed.Node)})
			}
			return err
		}

		nodes = copyOf(state.Nodes())
		if req.NodeName != "" {
			scope.node, err = findOwnerNode(ctx, state, req.NodeName)
			nodes = copyOf([]*store.Node{scope.node})
		}
		if err != nil || req.Target.GetName() == "" {
			return err
		}
		scope.job, err = findJob(ctx, state, req.Target)
		if err == nil && scope.node == nil {
			copies := scope.job.CopiesByNode(store.EveryGroup)
			nodes = slices.Values(slices.DeleteFunc(slices.Clone(state.Nodes()), func(n *store.Node) bool { return copies[n.Name] == 0 }))
		}
		return err
	})
	return scope, nodes, err
}

func (u usageScope) hasAllocsOn(n *store.Node) bool {
	for _, a := range n.Assigned {
		if !a.Ended() && u.has(a.Job) {
			return true
		}
	}
	return false
}

func (s *Server) addJobRows(rows *topRows, scope usageScope) {
	jobs := slices.Values([]*store.Job{scope.job})
	if scope.job == nil {
		s.Store.View(func(state *store.State) { jobs = state.JobsFrom(scope.namespace, store.JobKey{}) })
	}
	scanAll(s, jobs, func(_ *store.State, job *store.Job) {
		if job.LiveCount() == 0 && scope.job == nil {
			return
		}
		row := &pb.UsageRow{Namespace: job.Key.Namespace, Job: job.Key.Name, Reserved: useOf(job.Reserved)}
		row.Used, _ = s.Dispatcher.UsageTable.Job(job.Record.Id, time.Now())
		rows.add(row, job.Record.Id)
	})
}

func (s *Server) addAllocRows(rows *topRows, scope usageScope, n *store.Node) {
	used := s.Dispatcher.UsageTable.Allocs(n.Name, time.Now())
	for _, a := range n.Assigned {
		if isOther := scope.alloc != nil && a != scope.alloc; isOther || a.Ended() || !scope.has(a.Job) {
			continue
		}
		if !rows.hasRoomFor(used[a.ID]) {
			rows.total++
			continue
		}
		rows.add(&pb.UsageRow{
			Namespace: a.Job.Key.Namespace,
			Job:       a.Job.Key.Name,
			Node:      n.Name,
			Alloc:     a.ID,
			Slot:      a.Job.SlotName(a.Slot()),
			Used:      used[a.ID],
			Reserved:  useOf(a.Usage()),
		}, "")
	}
}

func nodeRow(n *store.Node) *pb.UsageRow { return &pb.UsageRow{Node: n.Name, Reserved: useOf(n.Used)} }

func (s *Server) addNodeUse(row *pb.UsageRow) *pb.UsageRow {
	row.Used, row.Host = s.Dispatcher.UsageTable.Node(row.Node, time.Now())
	return row
}

func useOf(u store.Usage) *pb.Use {
	return &pb.Use{CpuMhz: float64(u.CPU), MemoryMib: float64(u.Memory), DiskMib: float64(u.Disk)}
}

// topRows keeps the rows that use the most, of however many it is given.
type topRows struct {
	limit, total int
	rows         []usageRow
	least        *pb.Use // of the last row that was kept when others were dropped
	dropped      bool
}

type usageRow struct {
	*pb.UsageRow
	jobID string
}

func compareUse(a, b *pb.Use) int {
	return cmp.Or(cmp.Compare(a.GetCpuMhz(), b.GetCpuMhz()), cmp.Compare(a.GetMemoryMib(), b.GetMemoryMib()))
}

func (t *topRows) hasRoomFor(used *pb.Use) bool { return !t.dropped || compareUse(used, t.least) > 0 }

func (t *topRows) add(row *pb.UsageRow, jobID string) {
	t.total++
	t.rows = append(t.rows, usageRow{UsageRow: row, jobID: jobID})
	if len(t.rows) == 2*t.limit {
		t.rows = t.sorted()
		t.least = t.rows[t.limit-1].Used
		t.dropped = true
	}
}

func (t *topRows) sorted() []usageRow {
	slices.SortFunc(t.rows, func(a, b usageRow) int {
		return cmp.Or(compareUse(b.Used, a.Used), cmp.Compare(a.Job, b.Job), cmp.Compare(a.Slot, b.Slot), cmp.Compare(a.Node, b.Node))
	})
	return firstN(t.rows, t.limit)
}
