package control

import (
	"cmp"
	"context"
	"fmt"
	"iter"
	"net"
	"slices"
	"strconv"
	"strings"
	"time"

	"muster/internal/job/redact"
	"muster/pb"
	"muster/store"
)

const (
	// maxSortedJob is the most allocs that a job may have for ListAllocs to sort
	// them. A larger job's are common enough to be picked out of the cluster's.
	maxSortedJob = 4096
	// usageTimeout is how long an alloc's status waits for the figures from its node. It outlasts the node's own wait.
	usageTimeout = 6 * time.Second
)

func (s *Server) ListAllocs(ctx context.Context, req *pb.ListAllocsRequest) (*pb.ListAllocsResponse, error) {
	namespace, err := namespaceFor(ctx, req.Job.GetNamespace())
	if err != nil {
		return nil, err
	}
	p, err := newPage(req)
	if err != nil {
		return nil, err
	}

	var job *store.Job
	var allocs iter.Seq[*store.Alloc]
	err = s.view(ctx, func(state *store.State) (err error) {
		if req.Job.GetName() != "" {
			job, err = findJob(ctx, state, req.Job)
		}
		switch {
		case req.Node != "":
			allocs = state.NodeAllocsFrom(req.Node, p.after)
		case job != nil && job.AllocCount() <= maxSortedJob:
			allocs = sortedByID(job.Allocs())
		default:
			allocs = state.AllocsFrom(p.after)
		}
		return err
	})
	if err != nil {
		return nil, err
	}

	// An alloc's job never changes, so this filter needs no view.
	allocs = filter(allocs, func(a *store.Alloc) bool {
		if job != nil {
			return a.Job == job
		}
		return namespace == "" || a.Job.Key.Namespace == namespace
	})
	views := scanPage(s, p, allocs, func(a *store.Alloc) string { return a.ID }, allocView)
	return &pb.ListAllocsResponse{Allocs: views, NextPageToken: p.nextToken}, nil
}

// sortedByID sorts only when it is ranged over, which is after the view.
func sortedByID(allocs iter.Seq[*store.Alloc]) iter.Seq[*store.Alloc] {
	return func(yield func(*store.Alloc) bool) {
		sorted := slices.SortedFunc(allocs, func(a, b *store.Alloc) int { return strings.Compare(a.ID, b.ID) })
		slices.Values(sorted)(yield)
	}
}

func (s *Server) GetAlloc(ctx context.Context, req *pb.GetAllocRequest) (*pb.AllocStatus, error) {
	view, err := read(ctx, s, func(state *store.State) (*pb.AllocStatus, error) {
		a, err := findAlloc(ctx, state, req.Id)
		if err != nil {
			return nil, explainMixUp(ctx, state, req.Id, anAlloc, err)
		}
		declared := redact.Copy(redact.Of(versionsOf(a.Job)...), &pb.Group{Services: a.Group().GetServices()})
		return &pb.AllocStatus{
			Alloc:     allocView(state, a),
			Resources: &pb.Resources{Cpu: a.Placed.Cpu, Memory: a.Placed.Memory},
			Services:  declared.Services,
		}, nil
	})
	if err != nil {
		return nil, err
	}
	if req.Usage && view.Alloc.State == pb.Alloc_running {
		s.addUsage(ctx, view)
	}
	return view, nil
}

// addUsage asks an alloc's node what its tasks use, or says why the node has not told.
func (s *Server) addUsage(ctx context.Context, view *pb.AllocStatus) {
	ctx, cancel := context.WithTimeout(ctx, usageTimeout)
	defer cancel()
	usage, err := s.Dispatcher.Usage(ctx, view.Alloc.NodeName, view.Alloc.Id)
	view.Usage = usage
	switch {
	case ctx.Err() != nil:
		view.NoUsage = fmt.Sprintf("node %s does not answer", view.Alloc.NodeName)
	case err != nil:
		view.NoUsage = err.Error()
	}
}

// allocRow is an alloc's view with what it is sorted by.
type allocRow struct {
	view  *pb.Alloc
	rank  store.Rank
	order store.AllocOrder
}

// pendingAllocs is the allocs of a status. If they are few, they are read in
// the same view as the rest of the status. Otherwise they are scanned after it.
type pendingAllocs struct {
	limit  int
	rows   []allocRow
	unread iter.Seq[*store.Alloc] // nil if all have been read
}

// beginAllocs is called inside a view. Of the candidates, the limit with the lowest rank will be shown.
func beginAllocs(state *store.State, candidates iter.Seq[*store.Alloc], limit int) pendingAllocs {
	if limit > store.ScanBatch {
		return pendingAllocs{limit: limit, unread: candidates}
	}
	p := pendingAllocs{limit: limit}
	for a := range candidates {
		p.add(state, a)
	}
	return p
}

func (p *pendingAllocs) add(state *store.State, a *store.Alloc) {
	p.rows = append(p.rows, allocRow{view: allocView(state, a), rank: a.RankWithFailures(), order: a.Order()})
}

// finish is called outside any view, and returns the allocs in order.
func (p *pendingAllocs) finish(s *Server) []*pb.Alloc {
	if p.unread != nil {
		scanAll(s, p.unread, p.add)
	}
	rows := p.rows
	if len(rows) > p.limit {
		slices.SortFunc(rows, func(a, b allocRow) int { return cmp.Or(cmp.Compare(a.rank, b.rank), a.order.Compare(b.order)) })
		rows = rows[:p.limit]
	}
	slices.SortFunc(rows, func(a, b allocRow) int { return a.order.Compare(b.order) })
	return mapSlice(rows, func(row allocRow) *pb.Alloc { return row.view })
}

func allocView(state *store.State, a *store.Alloc) *pb.Alloc {
	p := a.Placed
	view := &pb.Alloc{
		Id:          a.ID,
		Namespace:   a.Job.Key.Namespace,
		Job:         a.Job.Key.Name,
		Group:       p.Group,
		Index:       p.Index,
		Slot:        a.Job.SlotName(a.Slot()),
		Attempt:     p.Attempt,
		NodeName:    p.Node,
		Version:     a.Version(),
		State:       a.State(),
		Stopping:    !a.Ended() && !a.Wanted(),
		Canary:      isCanary(a),
		Ailing:      a.Ailing(),
		Cause:       a.Cause(),
		Created:     p.Time,
		Tasks:       a.Status.GetTasks(),
		Score:       p.Score,
		Run:         p.Run,
		PreemptedBy: a.Intent.GetPreemptedBy(),
	}
	if a.Wanted() && view.State != pb.Alloc_unknown {
		view.Health = a.Health()
		view.Checks = a.Status.GetChecks()
	}
	view.PrivateAddress = state.PrivateAddress(a)
	if n := state.Node(p.Node); n != nil && len(p.Ports) > 0 {
		view.Ports = map[string]string{}
		for label, port := range p.Ports {
			view.Ports[label] = net.JoinHostPort(p.Host(label, n.Record.GetInfo()), strconv.Itoa(int(port)))
		}
	}
	return view
}

// isCanary reports whether an alloc was placed as a canary, and still runs beside an older one.
func isCanary(a *store.Alloc) bool {
	if a.Placed.Purpose != pb.Placed_canary || !a.Wanted() {
		return false
	}
	inSlot := a.Job.Slots[a.Slot()].Allocs
	oldestWanted := inSlot[slices.IndexFunc(inSlot, (*store.Alloc).Wanted)]
	return oldestWanted != a
}
