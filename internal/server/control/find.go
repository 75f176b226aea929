package control

import (
	"cmp"
	"context"
	"iter"
	"maps"
	"slices"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"muster/internal/auth/caller"
	"muster/pb"
	"muster/store"
)

// This file holds the console's lists, which are searched, and paged by offset.

const (
	// maxFound bounds the items of one answer.
	maxFound       = 200
	maxSearchWords = 8
)

// search holds the words that a person looks for, in lower case.
type search []string

func searchOf(req *pb.FindRequest) search {
	return firstN(strings.Fields(strings.ToLower(req.Text)), maxSearchWords)
}

// matches reports whether each word is in one of the fields.
func (s search) matches(fields ...string) bool {
	for _, word := range s {
		if !anyContains(word, fields...) {
			return false
		}
	}
	return true
}

func anyContains(word string, fields ...string) bool {
	return slices.ContainsFunc(fields, func(field string) bool { return strings.Contains(strings.ToLower(field), word) })
}

// rangeOf returns the positions in a list that a request asks for. The second is one past the last.
func rangeOf(req *pb.FindRequest) (from, to int) {
	from = int(req.Offset)
	return from, from + int(min(cmp.Or(req.Limit, maxFound), maxFound))
}

// slicePage returns the items that a request asks for.
func slicePage[T any](req *pb.FindRequest, all []T) []T {
	from, to := rangeOf(req)
	return all[min(from, len(all)):min(to, len(all))]
}

// listing is a snapshot of the items of a list, in order, with their number.
type listing[T store.Item] struct {
	items iter.Seq[T]
	count int
}

// find calls add, inside a view, with the matching items that a request asks for,
// and returns how many match in all. If match is nil all do, and the rest are not looked at.
func (l listing[T]) find(s *Server, req *pb.FindRequest, match func(T) bool, add func(*store.State, T)) uint32 {
	from, to := rangeOf(req)
	if match == nil {
		scanAll(s, window(l.items, from, to), add)
		return uint32(l.count)
	}

	matched := 0
	scanAll(s, l.items, func(state *store.State, item T) {
		if !match(item) {
			return
		}
		if matched >= from && matched < to {
			add(state, item)
		}
		matched++
	})
	return uint32(matched)
}

// findOwnerNode is findNode for calls that a token with a namespace may make, though not about a node.
func findOwnerNode(ctx context.Context, state *store.State, name string) (*store.Node, error) {
	if only := caller.Of(ctx).Namespace; only != "" {
		return nil, status.Errorf(codes.PermissionDenied,
			"this is about the whole cluster, and the token reaches only the namespace %s", only)
	}
	return findNode(state, name)
}

func (c *Console) FindJobs(ctx context.Context, req *pb.FindRequest) (*pb.FoundJobs, error) {
	namespace := caller.Of(ctx).Namespace
	jobs, err := read(ctx, c.server, func(state *store.State) (listing[*store.Job], error) {
		return listing[*store.Job]{items: state.JobsFrom(namespace, store.JobKey{}), count: state.JobCount(namespace)}, nil
	})
	if err != nil {
		return nil, err
	}

	var match func(*store.Job) bool
	if words := searchOf(req); len(words) > 0 || req.Troubled {
		match = func(job *store.Job) bool {
			if req.Troubled && !jobInTrouble(job) {
				return false
			}
			return words.matches(job.Key.Name, job.Key.Namespace, job.Spec().Type.String())
		}
	}
	found := &pb.FoundJobs{}
	found.Total = jobs.find(c.server, req, match, func(_ *store.State, job *store.Job) {
		found.Jobs = append(found.Jobs, jobRow(job))
	})
	return found, nil
}

func jobRow(job *store.Job) *pb.JobRow {
	row := &pb.JobRow{Job: jobView(job), Troubled: jobInTrouble(job), Deployment: job.Deployment.GetState(), LastRun: lastResult(job)}
	if due := nextDue(job, 1); len(due) > 0 {
		row.NextDue = due[0]
	}
	return row
}

func (c *Console) FindNodes(ctx context.Context, req *pb.FindRequest) (*pb.FoundNodes, error) {
	nodes, err := read(ctx, c.server, func(state *store.State) (listing[*store.Node], error) {
		return listing[*store.Node]{items: copyOf(state.Nodes()), count: len(state.Nodes())}, nil
	})
	if err != nil {
		return nil, err
	}

	var match func(*store.Node) bool
	if words := searchOf(req); len(words) > 0 || req.Troubled {
		match = func(n *store.Node) bool {
			if req.Troubled && !nodeInTrouble(n) {
				return false
			}
			return len(words) == 0 || words.matches(searchableFields(n)...)
		}
	}
	found := &pb.FoundNodes{}
	found.Total = nodes.find(c.server, req, match, func(state *store.State, n *store.Node) {
		found.Nodes = append(found.Nodes, nodeView(state, n))
	})
	return found, nil
}

func searchableFields(n *store.Node) []string {
	info := n.Record.GetInfo()
	fields := []string{
		n.Name, n.Record.State.String(), n.Record.Role.String(),
		info.GetAddress(), info.GetDatacenter(), info.GetClass(),
	}
	for key, value := range info.GetLabels() {
		fields = append(fields, key+"="+value)
	}
	return fields
}

func (c *Console) FindAllocs(ctx context.Context, req *pb.FindRequest) (*pb.FoundAllocs, error) {
	ranked, err := c.allocsOfOwner(ctx, req)
	if err != nil {
		return nil, err
	}

	var match func(*store.Alloc) bool
	if words := searchOf(req); len(words) > 0 {
		match = words.matchesAlloc
	}
	found := &pb.FoundAllocs{}
	found.Total = ranked.listing(req.Troubled).find(c.server, req, match, func(state *store.State, a *store.Alloc) {
		found.Allocs = append(found.Allocs, allocView(state, a))
	})
	return found, nil
}

// matchesAlloc takes each word for the start of the id, or else looks for it in the node, the state and the slot.
func (s search) matchesAlloc(a *store.Alloc) bool {
	for _, word := range s {
		if !strings.HasPrefix(a.ID, word) && !anyContains(word, a.Placed.Node, a.State().String(), a.Job.SlotName(a.Slot())) {
			return false
		}
	}
	return true
}

// rankedAllocs holds, for each rank, snapshots of allocs that are in order when put end to end.
type rankedAllocs [store.RankCount][]listing[*store.Alloc]

func (r *rankedAllocs) addJob(_ *store.State, job *store.Job) {
	for rank := range store.RankCount {
		if count := job.RankedCount(rank); count > 0 {
			r[rank] = append(r[rank], listing[*store.Alloc]{items: job.Ranked(rank), count: count})
		}
	}
}

// listing returns the allocs by rank, and then in order.
func (r *rankedAllocs) listing(onlyTroubled bool) listing[*store.Alloc] {
	parts := r[store.RankTroubled]
	if !onlyTroubled {
		parts = slices.Concat(r[:]...)
	}
	var sequences []iter.Seq[*store.Alloc]
	count := 0
	for _, part := range parts {
		sequences = append(sequences, part.items)
		count += part.count
	}
	return listing[*store.Alloc]{items: concat(sequences...), count: count}
}

// allocsOfOwner returns the allocs of the request's owner, or else all that the caller may see.
func (c *Console) allocsOfOwner(ctx context.Context, req *pb.FindRequest) (*rankedAllocs, error) {
	switch owner := req.Owner.(type) {
	case *pb.FindRequest_Job:
		return c.allocsOfJob(ctx, owner.Job)
	case *pb.FindRequest_Run:
		return c.allocsOfRun(ctx, owner.Run)
	case *pb.FindRequest_Node:
		return c.allocsOfNode(ctx, owner.Node)
	}

	jobs, err := read(ctx, c.server, func(state *store.State) (iter.Seq[*store.Job], error) {
		return state.JobsFrom(caller.Of(ctx).Namespace, store.JobKey{}), nil
	})
	if err != nil {
		return nil, err
	}
	var ranked rankedAllocs
	scanAll(c.server, jobs, ranked.addJob)
	return &ranked, nil
}

func (c *Console) allocsOfJob(ctx context.Context, ref *pb.JobRef) (*rankedAllocs, error) {
	return read(ctx, c.server, func(state *store.State) (*rankedAllocs, error) {
		job, err := findJob(ctx, state, ref)
		if err != nil {
			return nil, err
		}
		var ranked rankedAllocs
		ranked.addJob(state, job)
		return &ranked, nil
	})
}

func (c *Console) allocsOfRun(ctx context.Context, id string) (*rankedAllocs, error) {
	var run *store.Run
	allocs, err := read(ctx, c.server, func(state *store.State) (_ iter.Seq[*store.Alloc], err error) {
		run, err = findRun(ctx, state, id)
		if err != nil {
			return nil, err
		}
		return run.Allocs(), nil
	})
	if err != nil {
		return nil, err
	}
	return c.sortByRank(allocs, func(a *store.Alloc) (store.Rank, bool) {
		return a.RankWithFailures(), a.Placed.Run == run.Id
	}), nil
}

func (c *Console) allocsOfNode(ctx context.Context, name string) (*rankedAllocs, error) {
	allocs, err := read(ctx, c.server, func(state *store.State) (iter.Seq[*store.Alloc], error) {
		n, err := findOwnerNode(ctx, state, name)
		if err != nil {
			return nil, err
		}
		return assignedTo(n), nil
	})
	if err != nil {
		return nil, err
	}
	return c.sortByRank(allocs, func(a *store.Alloc) (store.Rank, bool) { return a.Rank(), true }), nil
}

// assignedTo returns a copy of a node's assignment set, in no order.
func assignedTo(n *store.Node) iter.Seq[*store.Alloc] {
	return slices.Values(slices.Collect(maps.Values(n.Assigned)))
}

// sortByRank ranks allocs that no index holds in order. rankOf also says whether to keep each.
func (c *Console) sortByRank(allocs iter.Seq[*store.Alloc], rankOf func(*store.Alloc) (store.Rank, bool)) *rankedAllocs {
	type entry struct {
		alloc *store.Alloc
		order store.AllocOrder
	}
	var byRank [store.RankCount][]entry
	scanAll(c.server, allocs, func(_ *store.State, a *store.Alloc) {
		if rank, keep := rankOf(a); keep {
			byRank[rank] = append(byRank[rank], entry{alloc: a, order: a.Order()})
		}
	})

	var ranked rankedAllocs
	for rank, entries := range byRank {
		slices.SortFunc(entries, func(a, b entry) int { return a.order.Compare(b.order) })
		sorted := mapSlice(entries, func(e entry) *store.Alloc { return e.alloc })
		ranked[rank] = []listing[*store.Alloc]{{items: slices.Values(sorted), count: len(sorted)}}
	}
	return &ranked
}

func (c *Console) FindServices(ctx context.Context, req *pb.FindRequest) (*pb.FoundServices, error) {
	list, err := c.server.ListServices(ctx, &pb.ListServicesRequest{})
	if err != nil {
		return nil, err
	}
	words := searchOf(req)
	services := slices.DeleteFunc(list.Services, func(s *pb.ServiceSummary) bool {
		return !words.matches(append([]string{s.Name, s.Namespace}, s.Tags...)...)
	})
	return &pb.FoundServices{Services: slicePage(req, services), Total: uint32(len(services))}, nil
}

func (c *Console) FindInstances(ctx context.Context, req *pb.FindRequest) (*pb.FoundInstances, error) {
	service, err := c.server.GetService(ctx, cmp.Or(req.GetService(), &pb.GetServiceRequest{}))
	if err != nil {
		return nil, err
	}
	words := searchOf(req)
	var healthy, unhealthy []*pb.Instance
	for _, i := range service.Instances {
		if !words.matches(i.Address, i.NodeName, i.Job, i.Alloc) {
			continue
		}
		if i.Healthy {
			healthy = append(healthy, i)
		} else {
			unhealthy = append(unhealthy, i)
		}
	}
	all := slices.Concat(unhealthy, healthy)
	return &pb.FoundInstances{Instances: slicePage(req, all), Total: uint32(len(all))}, nil
}

func (c *Console) FindEvents(ctx context.Context, req *pb.FindRequest) (*pb.FoundEvents, error) {
	var histories iter.Seq[*store.History]
	var total int
	err := c.server.view(ctx, func(state *store.State) (err error) {
		histories, total, err = historiesOfOwner(ctx, state, req)
		return err
	})
	if err != nil {
		return nil, err
	}

	var events []subjectEvent
	if words := searchOf(req); len(words) > 0 {
		for h := range histories {
			events = appendEvents(events, h, func(e store.Event) bool {
				return words.matches(h.Subject().Name, e.Kind.String(), e.By, e.Message)
			})
		}
		total = len(events)
	} else {
		_, to := rangeOf(req)
		events = newestEvents(histories, to)
	}
	slices.SortFunc(events, func(a, b subjectEvent) int {
		return cmp.Or(cmp.Compare(b.ID, a.ID), cmp.Compare(a.subject.Name, b.subject.Name))
	})
	return &pb.FoundEvents{Events: mapSlice(slicePage(req, events), eventView), Total: uint32(total)}, nil
}

// historiesOfOwner returns the history of the request's owner, or else all that
// the caller may see, newest first. It also returns how many events they hold.
func historiesOfOwner(ctx context.Context, state *store.State, req *pb.FindRequest) (iter.Seq[*store.History], int, error) {
	switch owner := req.Owner.(type) {
	case *pb.FindRequest_Job:
		job, err := findJob(ctx, state, owner.Job)
		if err != nil {
			return nil, 0, err
		}
		return oneHistory(state.JobHistory(job.Key)), len(job.Events), nil
	case *pb.FindRequest_Node:
		n, err := findOwnerNode(ctx, state, owner.Node)
		if err != nil {
			return nil, 0, err
		}
		return oneHistory(state.NodeHistory(n.Name)), len(n.Events), nil
	default:
		namespace := caller.Of(ctx).Namespace
		return inNamespace(state.HistoriesByTime(), namespace), state.EventCount(namespace), nil
	}
}
