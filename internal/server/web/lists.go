package web

import (
	"strconv"
	"strings"

	"muster/internal/base/textfmt"
	"muster/pb"
)

const (
	pageSize = 50
	// searchSize is how many of each kind a search shows.
	searchSize = 8
	maxQuery   = 200
)

// list is one page of a list, with the way to the others.
type list[T any] struct {
	Items []T
	Total uint32
	Who   viewer
	// Text and Troubled are the filters.
	Text     string
	Troubled bool
	// First and Last count from 1. A link to a page that does not exist is empty.
	First, Last    uint32
	Previous, Next string
}

// Filtered reports whether an empty list may be the reader's own doing.
func (l list[T]) Filtered() bool { return l.Text != "" || l.Troubled || l.First > 1 }

// find returns the request for the stretch that the address asks for.
func (v *visit) find() *pb.FindRequest {
	from, _ := strconv.ParseUint(v.param("from"), 10, 24)
	return &pb.FindRequest{Text: textfmt.Clip(strings.TrimSpace(v.param("q")), maxQuery), Troubled: v.param("troubled") != "", Offset: uint32(from), Limit: pageSize}
}

func listOf[T any](v *visit, req *pb.FindRequest, items []T, total uint32) list[T] {
	l := list[T]{Items: items, Total: total, Who: v.who, Text: req.Text, Troubled: req.Troubled, First: req.Offset + 1, Last: req.Offset + uint32(len(items))}
	from := func(offset uint32) string {
		query := v.request.URL.Query()
		query.Set("from", strconv.Itoa(int(offset)))
		return "?" + query.Encode()
	}
	if req.Offset > 0 {
		l.Previous = from(max(min(req.Offset, total), req.Limit) - req.Limit)
	}
	if l.Last < total {
		l.Next = from(l.Last)
	}
	return l
}

// cut is listOf for a list that comes whole.
func cut[T any](v *visit, req *pb.FindRequest, all []T) list[T] {
	rest := all[min(len(all), int(req.Offset)):]
	return listOf(v, req, rest[:min(len(rest), int(req.Limit))], uint32(len(all)))
}

func (v *visit) findJobs(req *pb.FindRequest) (list[*pb.JobRow], error) {
	found, err := v.views.FindJobs(v.ctx, req)
	return listOf(v, req, found.GetJobs(), found.GetTotal()), err
}

func (v *visit) findAllocs(req *pb.FindRequest) (list[*pb.Alloc], error) {
	found, err := v.views.FindAllocs(v.ctx, req)
	return listOf(v, req, found.GetAllocs(), found.GetTotal()), err
}

func (v *visit) findNodes(req *pb.FindRequest) (list[*pb.Node], error) {
	found, err := v.views.FindNodes(v.ctx, req)
	return listOf(v, req, found.GetNodes(), found.GetTotal()), err
}

func (v *visit) findServices(req *pb.FindRequest) (list[*pb.ServiceSummary], error) {
	found, err := v.views.FindServices(v.ctx, req)
	return listOf(v, req, found.GetServices(), found.GetTotal()), err
}

func (v *visit) findEvents(req *pb.FindRequest) (list[*pb.EventEntry], error) {
	found, err := v.views.FindEvents(v.ctx, req)
	return listOf(v, req, found.GetEvents(), found.GetTotal()), err
}

func jobsPage(v *visit) (page, error) {
	jobs, err := v.findJobs(v.find())
	return page{"Jobs", "/jobs", "jobs", jobs}, err
}

func nodesPage(v *visit) (page, error) {
	nodes, err := v.findNodes(v.find())
	return page{"Nodes", "/nodes", "nodes", nodes}, err
}

func servicesPage(v *visit) (page, error) {
	services, err := v.findServices(v.find())
	return page{"Services", "/services", "services", services}, err
}

func eventsPage(v *visit) (page, error) {
	events, err := v.findEvents(v.find())
	return page{"Events", "/events", "events", events}, err
}

func servicePage(v *visit) (page, error) {
	req, service := v.find(), &pb.GetServiceRequest{Namespace: v.path("namespace"), Name: v.path("service")}
	req.Owner = &pb.FindRequest_Service{Service: service}
	found, err := v.views.FindInstances(v.ctx, req)
	return page{service.Name, "/services", "service", struct {
		Name      string
		Instances list[*pb.Instance]
	}{named(service.Namespace, service.Name), listOf(v, req, found.GetInstances(), found.GetTotal())}}, err
}

type results struct {
	Text     string
	Jobs     list[*pb.JobRow]
	Nodes    list[*pb.Node]
	Services list[*pb.ServiceSummary]
	Allocs   list[*pb.Alloc]
	Runs     list[runRow]
}

func searchPage(v *visit) (p page, err error) {
	req := &pb.FindRequest{Text: v.find().Text, Limit: searchSize}
	r := &results{Text: req.Text}
	if p = (page{"Search", "/search", "search", r}); req.Text == "" {
		return p, nil
	}
	if r.Jobs, err = v.findJobs(req); err == nil {
		r.Services, err = v.findServices(req)
	}
	if err == nil && v.who.SeesNodes() {
		r.Nodes, err = v.findNodes(req)
	}
	if err == nil {
		r.Allocs, err = v.findAllocs(req)
	}
	if len(req.Text) >= 4 { // a shorter one is the start of some id by chance
		if s, missing := v.getRun(req.Text); missing == nil {
			r.Runs.Items = v.runRows([]*pb.Run{s.Run})
		}
	}
	return p, err
}

func allocsPage(v *visit) (page, error) {
	allocs, err := v.findAllocs(v.find())
	return page{"Allocs", "/jobs", "allocs", allocs}, err
}
