package control

import (
	"cmp"
	"context"
	"iter"
	"maps"
	"slices"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"muster/internal/auth/caller"
	"muster/internal/health/problem"
	"muster/pb"
	"muster/store"
)

// This file holds the console's lists, which are searched, and paged by offset.

// maxFound bounds the items of one answer.
const maxFound = 200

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
func (l listing[T]) find(s *Server, req *pb.FindRequest, match func(*store.State, T) bool, add func(*store.State, T)) uint32 {
	from, to := rangeOf(req)
	if match == nil {
		scanAll(s, window(l.items, from, to), add)
		return uint32(l.count)
	}

	matched := 0
	scanAll(s, l.items, func(state *store.State, item T) {
		if !match(state, item) {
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
		return nil, errOnlyNamespace(only)
	}
	return findNode(state, name)
}

func errOnlyNamespace(namespace string) error {
	return status.Errorf(codes.PermissionDenied, "this is about the whole cluster, and the token reaches only the namespace %s", namespace)
}

func (c *Console) FindJobs(ctx context.Context, req *pb.FindRequest) (*pb.FoundJobs, error) {
	namespace := caller.Of(ctx).Namespace
	jobs, err := read(ctx, c.server, func(state *store.State) (listing[*store.Job], error) {
		return listing[*store.Job]{items: state.JobsFrom(namespace, store.JobKey{}), count: state.JobCount(namespace)}, nil
	})
	if err != nil {
		return nil, err
	}

	var match func(*store.State, *store.Job) bool
	if words := searchOf(req); len(words) > 0 || req.Troubled {
		match = func(state *store.State, job *store.Job) bool {
			worst := problem.Worst(judge(state).Job(job, job.Waiting))
			if req.Troubled && worst == nil {
				return false
			}
			return words.matches(jobFields(job, worst)...)
		}
	}
	found := &pb.FoundJobs{}
	found.Total = jobs.find(c.server, req, match, func(state *store.State, job *store.Job) {
		found.Jobs = append(found.Jobs, jobRow(state, job))
	})
	return found, nil
}

func jobRow(state *store.State, job *store.Job) *pb.JobRow {
	row := &pb.JobRow{Job: jobSummary(state, job), Deployment: job.Deployment.GetState()}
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

	var match func(*store.State, *store.Node) bool
	if words := searchOf(req); len(words) > 0 || req.Troubled {
		match = func(state *store.State, n *store.Node) bool {
			if req.Troubled && !nodeInTrouble(state, n) {
				return false
			}
			return len(words) == 0 || words.matches(nodeFields(state, n)...)
		}
	}
	found := &pb.FoundNodes{}
	found.Total = nodes.find(c.server, req, match, func(state *store.State, n *store.Node) {
		found.Nodes = append(found.Nodes, nodeView(state, n))
	})
	return found, nil
}

func (c *Console) FindAllocs(ctx context.Context, req *pb.FindRequest) (*pb.FoundAllocs, error) {
	ranked, err := c.allocsOfOwner(ctx, req)
	if err != nil {
		return nil, err
	}

	var match func(*store.State, *store.Alloc) bool
	if words := searchOf(req); len(words) > 0 {
		match = words.matchesAlloc
	}
	found := &pb.FoundAllocs{}
	found.Total = ranked.listing(req.Troubled).find(c.server, req, match, func(state *store.State, a *store.Alloc) {
		found.Allocs = append(found.Allocs, allocView(state, a))
	})
	return found, nil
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

func (c *Console) FindRuns(ctx context.Context, req *pb.FindRequest) (*pb.FoundRuns, error) {
	jobs, err := read(ctx, c.server, func(state *store.State) (iter.Seq[*store.Job], error) {
		if ref := req.GetJob(); ref != nil {
			job, err := findJob(ctx, state, ref)
			return slices.Values([]*store.Job{job}), err
		}
		return state.JobsFrom(caller.Of(ctx).Namespace, store.JobKey{}), nil
	})
	if err != nil {
		return nil, err
	}

	// A run's fields never change, so they are searched outside any view.
	words := searchOf(req)
	found := &pb.FoundRuns{}
	from, to := rangeOf(req)
	for job := range jobs {
		var runs []*store.Run
		viewItem(c.server, job, func(*store.State) { runs = slices.Collect(job.NewestRuns()) })
		for _, run := range runs {
			if !words.matchesRun(job.Key, run.Run) {
				continue
			}
			if position := int(found.Total); position >= from && position < to {
				found.Runs = append(found.Runs, &pb.RunStatus{Job: refOf(job.Key), Run: c.server.withProgress(run.Run)})
			}
			found.Total++
		}
	}
	return found, nil
}

func (c *Console) FindServices(ctx context.Context, req *pb.FindRequest) (*pb.FoundServices, error) {
	list, err := c.server.ListServices(ctx, &pb.ListServicesRequest{})
	if err != nil {
		return nil, err
	}
	words := searchOf(req)
	services := slices.DeleteFunc(list.Services, func(s *pb.ServiceSummary) bool {
		return !words.matches(serviceFields(s)...)
	})
	return &pb.FoundServices{Services: slicePage(req, services), Total: uint32(len(services))}, nil
}

func (c *Console) FindVariables(ctx context.Context, req *pb.FindRequest) (*pb.FoundVariables, error) {
	list, err := c.server.ListVariables(ctx, &pb.ListVariablesRequest{})
	if err != nil {
		return nil, err
	}
	words := searchOf(req)
	variables := slices.DeleteFunc(list.Variables, func(v *pb.Variable) bool {
		return !words.matches(append([]string{qualified(v.Namespace, v.Path), v.By}, v.Readers...)...)
	})
	return &pb.FoundVariables{Variables: slicePage(req, variables), Total: uint32(len(variables))}, nil
}

func (c *Console) FindInstances(ctx context.Context, req *pb.FindRequest) (*pb.FoundInstances, error) {
	service, err := c.server.GetService(ctx, cmp.Or(req.GetService(), &pb.GetServiceRequest{}))
	if err != nil {
		return nil, err
	}
	words := searchOf(req)
	var healthy, unhealthy []*pb.Instance
	for _, i := range service.Instances {
		if !words.matches(instanceFields(i)...) {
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
	source, err := read(ctx, c.server, func(state *store.State) (eventSource, error) { return eventsOfOwner(ctx, state, req) })
	if err != nil {
		return nil, err
	}

	var events []subjectEvent
	reader, total := caller.Of(ctx), source.total
	if words := searchOf(req); len(words) > 0 {
		events = source.matching(func(e subjectEvent) bool {
			return words.matches(qualified(e.subject.Namespace, e.subject.Name), e.Kind.String(), e.By, e.Message, e.detailFor(reader))
		})
		total = len(events)
	} else {
		_, to := rangeOf(req)
		events = source.newest(to)
	}
	slices.SortFunc(events, func(a, b subjectEvent) int {
		return cmp.Or(cmp.Compare(b.ID, a.ID), cmp.Compare(a.subject.Name, b.subject.Name))
	})
	return &pb.FoundEvents{
		Events:      eventViews(reader, slicePage(req, events)),
		Total:       uint32(total),
		LostThrough: optionalTime(source.loss.Through),
	}, nil
}

// eventsOfOwner returns the histories of the request's owner, or else all that the caller may see, newest first.
func eventsOfOwner(ctx context.Context, state *store.State, req *pb.FindRequest) (eventSource, error) {
	switch owner := req.Owner.(type) {
	case *pb.FindRequest_Job:
		job, err := findJob(ctx, state, owner.Job)
		if err != nil {
			return eventSource{}, err
		}
		return jobEvents(state, job.Key), nil
	case *pb.FindRequest_Node:
		n, err := findOwnerNode(ctx, state, owner.Node)
		if err != nil {
			return eventSource{}, err
		}
		return sourceOf(state.NodeHistories(n.Name), state.NodeAuditLoss()), nil
	default:
		return namespaceEvents(state, caller.Of(ctx).Namespace, state.HistoriesByTime()), nil
	}
}
