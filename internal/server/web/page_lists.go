package web

import (
	"slices"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"muster/pb"
)

func jobsPage(r *request) (page, error) {
	jobs, err := r.findJobs(r.listQuery())
	return page{Title: "Jobs", Section: "/jobs", template: "jobs", data: jobs}, err
}

func allocsPage(r *request) (page, error) {
	allocs, err := r.findAllocs(r.listQuery())
	return page{Title: "Allocs", Section: "/jobs", template: "allocs", data: allocs}, err
}

func nodesPage(r *request) (page, error) {
	nodes, err := r.findNodes(r.listQuery())
	return page{Title: "Nodes", Section: "/nodes", template: "nodes", data: nodes}, err
}

func servicesPage(r *request) (page, error) {
	services, err := r.findServices(r.listQuery())
	return page{Title: "Services", Section: "/services", template: "services", data: services}, err
}

func eventsPage(r *request) (page, error) {
	events, err := r.findEvents(r.listQuery())
	return page{Title: "Events", Section: "/events", template: "events", data: events}, err
}

// serviceView is the data of the template "service".
type serviceView struct {
	Name      string
	Instances list[*pb.Instance]
	// IsDown says that a job asks for the service, and no alloc offers it.
	IsDown bool
}

func servicePage(r *request) (page, error) {
	service := &pb.GetServiceRequest{Namespace: r.pathValue("namespace"), Name: r.pathValue("service")}
	query := r.listQuery()
	query.Owner = &pb.FindRequest_Service{Service: service}
	instances, err := r.findInstances(query)
	view := serviceView{Name: qualifiedName(service.Namespace, service.Name), Instances: instances}
	if status.Code(err) == codes.NotFound && r.isWanted(service) {
		view.IsDown = true
	} else if err != nil {
		return page{}, err
	}
	return page{Title: service.Name, Section: "/services", template: "service", data: view}, nil
}

func (r *request) isWanted(service *pb.GetServiceRequest) bool {
	found, _ := r.control.ListServices(r.ctx, &pb.ListServicesRequest{Namespace: service.Namespace})
	return slices.ContainsFunc(found.GetServices(), func(s *pb.ServiceSummary) bool { return s.Name == service.Name })
}

// searchLimit is how many of each kind a search shows.
const searchLimit = 8

// searchView is the data of the template "search".
type searchView struct {
	Text      string
	Jobs      list[*pb.JobRow]
	Nodes     list[*pb.Node]
	Services  list[*pb.ServiceSummary]
	Allocs    list[*pb.Alloc]
	Runs      list[runRow]
	Variables list[*pb.Variable]
}

func searchPage(r *request) (page, error) {
	view, err := r.search(r.listQuery().Text)
	return page{Title: "Search", Section: "/search", template: "search", data: view}, err
}

func (r *request) search(text string) (*searchView, error) {
	view := &searchView{Text: text}
	if text == "" {
		return view, nil
	}
	query := &pb.FindRequest{Text: text, Limit: searchLimit}

	var err error
	view.Jobs, err = r.findJobs(query)
	if err != nil {
		return nil, err
	}
	view.Services, err = r.findServices(query)
	if err != nil {
		return nil, err
	}
	if r.user.CanSeeNodes() {
		view.Nodes, err = r.findNodes(query)
		if err != nil {
			return nil, err
		}
	}
	view.Allocs, err = r.findAllocs(query)
	if err != nil {
		return nil, err
	}
	view.Runs, err = r.findRuns(query)
	if err != nil {
		return nil, err
	}
	view.Variables, err = r.findVariables(query)
	return view, err
}
