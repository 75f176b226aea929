package control

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"muster/internal/auth/caller"
	"muster/pb"
	"muster/store"
)

const (
	maxFound = 200
	maxTerms = 8
)

// terms are the words of a search, in lower case.
type terms []string

func termsOf(req *pb.FindRequest) terms {
	all := strings.Fields(strings.ToLower(req.Text))
	return all[:min(len(all), maxTerms)]
}

// in reports whether each term is in one of the fields.
func (t terms) in(fields ...string) bool {
	for _, term := range t {
		if !slices.ContainsFunc(fields, func(field string) bool { return strings.Contains(strings.ToLower(field), term) }) {
			return false
		}
	}
	return true
}

// bounds returns the stretch of a list of n items that a request asks for.
func bounds(req *pb.FindRequest, n int) (from, to int) {
	from = min(n, int(req.Offset))
	return from, min(n, from+int(min(cmp.Or(req.Limit, maxFound), maxFound)))
}

func stretch[T any](req *pb.FindRequest, all []T) []T {
	from, to := bounds(req, len(all))
	return all[from:to]
}

// ownerNode is for calls that a token with a namespace may make, though not about a node.
func ownerNode(ctx context.Context, state *store.State, name string) (*store.Node, error) {
	if only := caller.Of(ctx).Namespace; only != "" {
		return nil, status.Errorf(codes.PermissionDenied, "this is about the whole cluster, and the token reaches only the namespace %s", only)
	}
	return findNode(state, name)
}

func (c *Console) FindJobs(ctx context.Context, req *pb.FindRequest) (*pb.FoundJobs, error) {
	who, wanted := caller.Of(ctx), termsOf(req)
	return read(ctx, c.server, func(state *store.State) (*pb.FoundJobs, error) {
		var jobs []*store.Job
		for job := range state.Jobs() {
			if who.Reaches(job.Key.Namespace) && wanted.in(job.Key.Name, job.Key.Namespace, job.Spec().Type.String()) && (!req.Troubled || jobInTrouble(job)) {
				jobs = append(jobs, job)
			}
		}
		slices.SortFunc(jobs, byKey)
		found := &pb.FoundJobs{Total: uint32(len(jobs))}
		for _, job := range stretch(req, jobs) {
			row := &pb.JobRow{Job: jobView(job), Troubled: jobInTrouble(job), Deployment: job.Deployment.GetState(), LastRun: lastResult(job)}
			if due := nextDue(job, 1); len(due) > 0 {
				row.NextDue = due[0]
			}
			found.Jobs = append(found.Jobs, row)
		}
		return found, nil
	})
}

func (c *Console) FindNodes(ctx context.Context, req *pb.FindRequest) (*pb.FoundNodes, error) {
	wanted := termsOf(req)
	matches := func(n *store.Node) bool {
		info := n.Record.GetInfo()
		fields := []string{n.Name, n.Record.State.String(), n.Record.Role.String(), info.GetAddress(), info.GetDatacenter(), info.GetClass()}
		for key, value := range info.GetLabels() {
			fields = append(fields, key+"="+value)
		}
		return wanted.in(fields...)
	}
	return read(ctx, c.server, func(state *store.State) (*pb.FoundNodes, error) {
		var nodes []*store.Node
		for _, n := range state.Nodes() {
			if (len(wanted) == 0 || matches(n)) && (!req.Troubled || nodeInTrouble(n)) {
				nodes = append(nodes, n)
			}
		}
		found := &pb.FoundNodes{Total: uint32(len(nodes))}
		for _, n := range stretch(req, nodes) {
			found.Nodes = append(found.Nodes, nodeView(state, n))
		}
		return found, nil
	})
}

// ownedAllocs returns those of the request's owner, or else all that the caller may see.
func ownedAllocs(ctx context.Context, state *store.State, req *pb.FindRequest) (allocs []*store.Alloc, err error) {
	switch owner := req.Owner.(type) {
	case *pb.FindRequest_Job:
		job, err := findJob(ctx, state, owner.Job)
		if err != nil {
			return nil, err
		}
		for _, slot := range job.Slots {
			allocs = append(allocs, slot.Allocs...)
		}
	case *pb.FindRequest_Run:
		run, err := findRun(ctx, state, owner.Run)
		if err != nil {
			return nil, err
		}
		for id := range run.Slots() {
			allocs = append(allocs, run.Job.Slots[id].Allocs...)
		}
	case *pb.FindRequest_Node:
		n, err := ownerNode(ctx, state, owner.Node)
		if err != nil {
			return nil, err
		}
		allocs = slices.Collect(maps.Values(n.Live))
	default:
		who := caller.Of(ctx)
		for a := range state.Allocs() {
			if who.Reaches(a.Job.Key.Namespace) {
				allocs = append(allocs, a)
			}
		}
	}
	return allocs, nil
}

func (c *Console) FindAllocs(ctx context.Context, req *pb.FindRequest) (*pb.FoundAllocs, error) {
	wanted := termsOf(req)
	matches := func(a *store.Alloc) bool {
		for i, term := range wanted {
			if !strings.HasPrefix(a.ID, term) && !wanted[i:i+1].in(a.Placed.Node, a.State().String(), a.Job.SlotName(a.Slot())) {
				return false
			}
		}
		return true
	}
	return read(ctx, c.server, func(state *store.State) (*pb.FoundAllocs, error) {
		allocs, err := ownedAllocs(ctx, state, req)
		var byInterest [3][]*store.Alloc
		found := &pb.FoundAllocs{}
		for _, a := range allocs {
			i := interest(a, a.Job.Slots[a.Slot()])
			if run := state.Run(a.Placed.Run); run != nil && !run.Live() && a.Ended() && req.GetRun() == "" {
				i = len(byInterest) - 1 // or a job's old failures would stay above its newest run
			}
			if (i == 0 || !req.Troubled) && matches(a) {
				byInterest[i], found.Total = append(byInterest[i], a), found.Total+1
			}
		}
		from, to := bounds(req, int(found.Total))
		for _, some := range byInterest {
			if from < len(some) && to > 0 {
				first := some
				if to <= maxFound {
					first = firstInOrder(some, to)
				}
				slices.SortFunc(first, compareAllocs)
				found.Allocs = append(found.Allocs, allocViews(state, first[max(0, from):min(to, len(first))])...)
			}
			from, to = from-len(some), to-len(some)
		}
		return found, err
	})
}

func (c *Console) FindServices(ctx context.Context, req *pb.FindRequest) (*pb.FoundServices, error) {
	list, err := c.server.ListServices(ctx, &pb.ListServicesRequest{})
	wanted := termsOf(req)
	services := slices.DeleteFunc(list.GetServices(), func(s *pb.ServiceSummary) bool {
		return !wanted.in(append([]string{s.Name, s.Namespace}, s.Tags...)...)
	})
	return &pb.FoundServices{Services: stretch(req, services), Total: uint32(len(services))}, err
}

func (c *Console) FindInstances(ctx context.Context, req *pb.FindRequest) (*pb.FoundInstances, error) {
	service, err := c.server.GetService(ctx, cmp.Or(req.GetService(), &pb.GetServiceRequest{}))
	wanted := termsOf(req)
	var well, unwell []*pb.Instance
	for _, i := range service.GetInstances() {
		switch {
		case !wanted.in(i.Address, i.NodeName, i.Job, i.Alloc):
		case i.Healthy:
			well = append(well, i)
		default:
			unwell = append(unwell, i)
		}
	}
	all := slices.Concat(unwell, well)
	return &pb.FoundInstances{Instances: stretch(req, all), Total: uint32(len(all))}, err
}

func (c *Console) FindEvents(ctx context.Context, req *pb.FindRequest) (*pb.FoundEvents, error) {
	var all []subjectEvent
	who, wanted := caller.Of(ctx), termsOf(req)
	add := func(subject store.JobKey, events []store.Event) {
		for _, e := range events {
			if len(wanted) == 0 || wanted.in(subject.Name, e.Kind.String(), e.By, e.Message) {
				all = append(all, subjectEvent{e, subject})
			}
		}
	}
	found, err := read(ctx, c.server, func(state *store.State) (*pb.FoundEvents, error) {
		switch owner := req.Owner.(type) {
		case *pb.FindRequest_Job:
			job, err := findJob(ctx, state, owner.Job)
			if err != nil {
				return nil, err
			}
			add(job.Key, job.Events)
		case *pb.FindRequest_Node:
			n, err := ownerNode(ctx, state, owner.Node)
			if err != nil {
				return nil, err
			}
			add(store.JobKey{Name: n.Name}, n.Events)
		default:
			for job := range state.Jobs() {
				if who.Reaches(job.Key.Namespace) {
					add(job.Key, job.Events)
				}
			}
			if who.Namespace == "" {
				add(store.JobKey{Name: "cluster"}, state.Events)
				for _, n := range state.Nodes() {
					add(store.JobKey{Name: n.Name}, n.Events)
				}
			}
		}
		return &pb.FoundEvents{Total: uint32(len(all))}, nil
	})
	if err != nil {
		return nil, err
	}
	slices.SortFunc(all, func(a, b subjectEvent) int {
		return cmp.Or(cmp.Compare(b.ID, a.ID), cmp.Compare(a.subject.Name, b.subject.Name))
	})
	for _, e := range stretch(req, all) {
		found.Events = append(found.Events, eventView(e))
	}
	return found, nil
}
