package httpapi

import (
	"cmp"
	"context"
	"encoding/json"
	"net/http"
	"regexp"
	"slices"
	"strconv"
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"muster/internal/base/loop"
	"muster/internal/base/textfmt"
	"muster/internal/job/jobspec"
	"muster/pb"
)

// The times that Nomad documents for its blocking queries, and the pulse of an event stream.
const (
	defaultWait = 5 * time.Minute
	longestWait = 10 * time.Minute
	heartbeat   = 10 * time.Second
)

// discovery answers the reads of Nomad's API by which proxies and monitors find services.
type discovery struct{ control pb.ControlClient }

type namespaceServices struct {
	Namespace string
	Services  []serviceStub
}

type serviceStub struct {
	ServiceName string
	Tags        []string
}

type registration struct {
	ID, ServiceName, Namespace, NodeID, Datacenter, JobID, AllocID string

	Tags    []string
	Address string
	Port    uint32
}

// eventFrame is a heartbeat if it is empty.
type eventFrame struct {
	Index  int64   `json:",omitempty"`
	Events []event `json:",omitempty"`
}

type event struct {
	Topic, Type, Namespace string
	Index                  int64
}

func (discovery) unknown(_ http.ResponseWriter, r *http.Request) error {
	return status.Errorf(codes.NotFound, "there is no route %s: of Nomad's API, Muster has /v1/services, /v1/service/NAME and /v1/event/stream, "+
		"so Traefik's allowEmptyServices must be off; its own is under /api/v1/", textfmt.Clip(r.URL.Path, 200))
}

// nomadQuery takes the parameters that every route has. There is one region, and no read is stale.
func nomadQuery(r *http.Request, own ...string) (q query, namespace string, err error) {
	if q, err = readQuery(r); err == nil {
		err = q.only(append(own, "namespace", "index", "wait", "stale", "region")...)
	}
	if namespace = cmp.Or(q.Get("namespace"), jobspec.DefaultNamespace); namespace == "*" {
		namespace = ""
	}
	return q, namespace, err
}

func (d discovery) list(w http.ResponseWriter, r *http.Request) error {
	q, namespace, err := nomadQuery(r)
	if err == nil {
		err = d.await(r.Context(), w.Header(), q, namespace)
	}
	if err != nil {
		return err
	}
	list, err := d.control.ListServices(r.Context(), &pb.ListServicesRequest{Namespace: namespace})
	if err != nil {
		return err
	}
	slices.SortStableFunc(list.Services, func(a, b *pb.ServiceSummary) int { return cmp.Compare(a.Namespace, b.Namespace) })
	all := []namespaceServices{}
	for i, s := range list.Services {
		if i == 0 || s.Namespace != list.Services[i-1].Namespace {
			all = append(all, namespaceServices{Namespace: s.Namespace})
		}
		last := &all[len(all)-1]
		last.Services = append(last.Services, serviceStub{s.Name, append([]string{}, s.Tags...)})
	}
	writeJSON(w, http.StatusOK, all)
	return nil
}

// service gives only healthy instances, as its callers have no other way to tell.
func (d discovery) service(w http.ResponseWriter, r *http.Request) error {
	q, namespace, err := nomadQuery(r, "filter")
	if err != nil {
		return err
	}
	wanted, err := tagFilter(q.Get("filter"))
	if err == nil {
		err = d.await(r.Context(), w.Header(), q, namespace)
	}
	if err != nil {
		return err
	}
	name := r.PathValue("name")
	service, err := d.control.GetService(r.Context(), &pb.GetServiceRequest{Namespace: namespace, Name: name})
	if err != nil && status.Code(err) != codes.NotFound {
		return err
	}
	all := []registration{}
	for _, i := range service.GetInstances() {
		if i.Healthy && i.Name == name && wanted(i.Tags) {
			all = append(all, registration{
				ID: i.Id, ServiceName: i.Name, Namespace: i.Namespace, NodeID: i.NodeId, Datacenter: i.Datacenter,
				JobID: i.Job, AllocID: i.Alloc, Tags: append([]string{}, i.Tags...), Address: i.Address, Port: i.Port,
			})
		}
	}
	writeJSON(w, http.StatusOK, all)
	return nil
}

var filterForms = sync.OnceValue(func() *regexp.Regexp {
	return regexp.MustCompile(`^\s*(?:Tags\s+contains\s+(.*?)|(.*?)\s+in\s+Tags)\s*$`)
})

func tagFilter(expression string) (func(tags []string) bool, error) {
	if expression == "" {
		return func([]string) bool { return true }, nil
	}
	if m := filterForms().FindStringSubmatch(expression); m != nil {
		if tag, err := strconv.Unquote(m[1] + m[2]); err == nil {
			return func(tags []string) bool { return slices.Contains(tags, tag) }, nil
		}
	}
	return nil, refusef(http.StatusBadRequest, `the one filter that Muster has is: Tags contains "TAG"`)
}

// await holds a blocking query while the services are at its index, and sets
// the headers without which Nomad's clients refuse an answer.
func (d discovery) await(ctx context.Context, header http.Header, q query, namespace string) error {
	index, err := strconv.ParseInt(cmp.Or(q.Get("index"), "0"), 10, 64)
	if err != nil {
		return refusef(http.StatusBadRequest, "index must be the X-Nomad-Index of an earlier answer, not %.40q", q.Get("index"))
	}
	wait, err := time.ParseDuration(cmp.Or(q.Get("wait"), "0"))
	if err != nil || wait < 0 {
		return refusef(http.StatusBadRequest, "wait must be a duration such as 30s, not %.40q", q.Get("wait"))
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stream, err := d.control.WatchServices(ctx, &pb.WatchServicesRequest{Namespace: namespace})
	if err != nil {
		return err
	}
	now, err := stream.Recv()
	if err != nil {
		return err
	}
	if now.Revision == index {
		defer time.AfterFunc(min(cmp.Or(wait, defaultWait), longestWait), cancel).Stop()
		if next, err := stream.Recv(); err == nil { // else the read that follows says what is wrong, if anything is
			now = next
		}
	}
	header.Set("X-Nomad-Index", strconv.FormatInt(now.Revision, 10))
	header.Set("X-Nomad-KnownLeader", "true")
	header.Set("X-Nomad-LastContact", "0")
	return nil
}

// events says that services have changed, and not how: a watcher reads them again.
func (d discovery) events(w http.ResponseWriter, r *http.Request) error {
	q, namespace, err := nomadQuery(r, "topic")
	if err != nil {
		return err
	}
	if topic := q.Values["topic"]; len(topic) != 1 || topic[0] != "Service" && topic[0] != "Service:*" {
		return refusef(http.StatusBadRequest, "give topic=Service, the one that this route has; /api/v1/events has all other events")
	}
	ctx, cancel := context.WithCancel(r.Context())
	var watcher sync.WaitGroup
	defer watcher.Wait()
	defer cancel()
	revisions := make(chan int64)
	watcher.Go(func() {
		defer close(revisions)
		err = d.watch(ctx, namespace, revisions)
	})

	revision, open := <-revisions
	if !open {
		return err
	}
	w.Header().Set("Content-Type", "application/json")
	pulse, out := time.NewTicker(heartbeat), json.NewEncoder(w)
	defer pulse.Stop()
	for open {
		frame := eventFrame{Index: revision}
		if revision != 0 {
			frame.Events = []event{{"Service", "ServiceRegistration", namespace, revision}}
		}
		if out.Encode(frame) != nil || http.NewResponseController(w).Flush() != nil {
			break
		}
		select {
		case revision, open = <-revisions:
		case <-pulse.C:
			revision = 0
		}
	}
	return nil
}

// watch outlasts elections once it has begun, since Traefik copes badly with a stream that ends.
func (d discovery) watch(ctx context.Context, namespace string, revisions chan<- int64) error {
	for begun := false; ; loop.Sleep(ctx, 100*time.Millisecond) {
		stream, err := d.control.WatchServices(ctx, &pb.WatchServicesRequest{Namespace: namespace})
		for err == nil {
			var now *pb.ServicesChanged
			if now, err = stream.Recv(); err == nil {
				select {
				case revisions <- now.Revision:
					begun = true
				case <-ctx.Done():
				}
			}
		}
		if !begun || status.Code(err) != codes.Unavailable {
			return err
		}
	}
}
