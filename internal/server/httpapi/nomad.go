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
	"muster/internal/job"
	"muster/pb"
)

const (
	// These are the times that Nomad documents for its blocking queries.
	defaultBlockingWait = 5 * time.Minute
	maxBlockingWait     = 10 * time.Minute

	eventHeartbeatInterval = 10 * time.Second
	watchRetryInterval     = 100 * time.Millisecond
)

// nomadAPI answers the reads of Nomad's API by which proxies and monitors find
// services. The revision at which the services last changed serves as Nomad's index.
type nomadAPI struct{ control pb.ControlClient }

// The names of the fields in these types are those of Nomad's JSON.
type (
	nomadServiceList struct {
		Namespace string
		Services  []nomadService
	}

	nomadService struct {
		ServiceName string
		Tags        []string
	}

	nomadRegistration struct {
		ID          string
		ServiceName string
		Namespace   string
		NodeID      string
		Datacenter  string
		JobID       string
		AllocID     string
		Tags        []string
		Address     string
		Port        uint32
	}

	// nomadEventFrame is a heartbeat if it is empty.
	nomadEventFrame struct {
		Index  int64        `json:",omitempty"`
		Events []nomadEvent `json:",omitempty"`
	}

	nomadEvent struct {
		Topic     string
		Type      string
		Namespace string
		Index     int64
	}
)

// nonNil returns a slice that is encoded as [] if it is empty, and not as null.
func nonNil[T any](items []T) []T {
	if items == nil {
		return []T{}
	}
	return items
}

func nomadNotFound(_ http.ResponseWriter, r *http.Request) error {
	return status.Errorf(codes.NotFound,
		"there is no route %s: of Nomad's API, Muster has /v1/services, /v1/service/NAME and /v1/event/stream, "+
			"so Traefik's allowEmptyServices must be off; its own is under /api/v1/", textfmt.Truncate(r.URL.Path, 200))
}

// nomadQuery is the query of a request to Nomad's API.
type nomadQuery struct {
	query
	// namespace is empty for all of them.
	namespace string
}

// readNomadQuery allows the parameters that every route has, and the route's own.
// It ignores "region" and "stale", as there is one region and no read is stale.
func readNomadQuery(r *http.Request, own ...string) (nomadQuery, error) {
	q, err := readQuery(r)
	if err != nil {
		return nomadQuery{}, err
	}
	if err := q.allowOnly(append(own, "namespace", "index", "wait", "stale", "region")); err != nil {
		return nomadQuery{}, err
	}

	namespace := cmp.Or(q.Get("namespace"), job.DefaultNamespace)
	if namespace == "*" {
		namespace = ""
	}
	return nomadQuery{query: q, namespace: namespace}, nil
}

// listServices answers with the services, grouped by namespace.
func (api nomadAPI) listServices(w http.ResponseWriter, r *http.Request) error {
	q, err := readNomadQuery(r)
	if err != nil {
		return err
	}
	if err := api.awaitChange(r.Context(), w.Header(), q); err != nil {
		return err
	}
	found, err := api.control.ListServices(r.Context(), &pb.ListServicesRequest{Namespace: q.namespace, OnlyOffered: true})
	if err != nil {
		return err
	}

	slices.SortStableFunc(found.Services, func(a, b *pb.ServiceSummary) int { return cmp.Compare(a.Namespace, b.Namespace) })
	var lists []nomadServiceList
	for i, s := range found.Services {
		if i == 0 || s.Namespace != found.Services[i-1].Namespace {
			lists = append(lists, nomadServiceList{Namespace: s.Namespace})
		}
		last := &lists[len(lists)-1]
		last.Services = append(last.Services, nomadService{ServiceName: s.Name, Tags: nonNil(s.Tags)})
	}
	writeJSON(w, http.StatusOK, nonNil(lists))
	return nil
}

// getService answers with only the healthy instances, as Nomad's JSON has no field for health.
func (api nomadAPI) getService(w http.ResponseWriter, r *http.Request) error {
	q, err := readNomadQuery(r, "filter")
	if err != nil {
		return err
	}
	matchesFilter, err := parseTagFilter(q.Get("filter"))
	if err != nil {
		return err
	}
	if err := api.awaitChange(r.Context(), w.Header(), q); err != nil {
		return err
	}

	// For Nomad's clients, an unknown service is one with no instances.
	name := r.PathValue("name")
	service, err := api.control.GetService(r.Context(), &pb.GetServiceRequest{Namespace: q.namespace, Name: name})
	if err != nil && status.Code(err) != codes.NotFound {
		return err
	}

	var registrations []nomadRegistration
	for _, instance := range service.GetInstances() {
		if instance.Healthy && instance.Name == name && matchesFilter(instance.Tags) {
			registrations = append(registrations, newNomadRegistration(instance))
		}
	}
	writeJSON(w, http.StatusOK, nonNil(registrations))
	return nil
}

func newNomadRegistration(instance *pb.Instance) nomadRegistration {
	return nomadRegistration{
		ID:          instance.Id,
		ServiceName: instance.Name,
		Namespace:   instance.Namespace,
		NodeID:      instance.NodeId,
		Datacenter:  instance.Datacenter,
		JobID:       instance.Job,
		AllocID:     instance.Alloc,
		Tags:        nonNil(instance.Tags),
		Address:     instance.Address,
		Port:        instance.Port,
	}
}

// tagFilterPattern matches `Tags contains "TAG"` and `"TAG" in Tags`. It is
// compiled at its first use, so that no command pays for it at start.
var tagFilterPattern = sync.OnceValue(func() *regexp.Regexp {
	return regexp.MustCompile(`^\s*(?:Tags\s+contains\s+(.*?)|(.*?)\s+in\s+Tags)\s*$`)
})

// parseTagFilter returns a function that reports whether tags satisfy the expression.
func parseTagFilter(expression string) (func(tags []string) bool, error) {
	if expression == "" {
		return func([]string) bool { return true }, nil
	}

	var quoted string
	if match := tagFilterPattern().FindStringSubmatch(expression); match != nil {
		quoted = cmp.Or(match[1], match[2])
	}
	tag, err := strconv.Unquote(quoted)
	if err != nil {
		return nil, badRequestf(`the one filter that Muster has is: Tags contains "TAG"`)
	}
	return func(tags []string) bool { return slices.Contains(tags, tag) }, nil
}

// awaitChange holds a blocking query while the services are still at its index.
// It then sets the headers without which Nomad's clients refuse an answer.
func (api nomadAPI) awaitChange(ctx context.Context, header http.Header, q nomadQuery) error {
	index, err := strconv.ParseInt(cmp.Or(q.Get("index"), "0"), 10, 64)
	if err != nil {
		return badRequestf("index must be the X-Nomad-Index of an earlier answer, not %.40q", q.Get("index"))
	}
	wait, err := time.ParseDuration(cmp.Or(q.Get("wait"), "0"))
	if err != nil || wait < 0 {
		return badRequestf("wait must be a duration such as 30s, not %.40q", q.Get("wait"))
	}
	wait = min(cmp.Or(wait, defaultBlockingWait), maxBlockingWait)

	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stream, err := api.control.WatchServices(ctx, &pb.WatchServicesRequest{Namespace: q.namespace})
	if err != nil {
		return err
	}
	current, err := stream.Recv()
	if err != nil {
		return err
	}

	if current.Revision == index {
		timer := time.AfterFunc(wait, cancel)
		defer timer.Stop()
		// An error is the end of the wait, or something that the caller's next call will meet too.
		if next, err := stream.Recv(); err == nil {
			current = next
		}
	}

	header.Set("X-Nomad-Index", strconv.FormatInt(current.Revision, 10))
	header.Set("X-Nomad-KnownLeader", "true")
	header.Set("X-Nomad-LastContact", "0")
	return nil
}

// streamEvents sends an event whenever services have changed. It does not say
// how, since a watcher reads them all again.
func (api nomadAPI) streamEvents(w http.ResponseWriter, r *http.Request) error {
	q, err := readNomadQuery(r, "topic")
	if err != nil {
		return err
	}
	if !isServiceTopic(q.Values["topic"]) {
		return badRequestf("give topic=Service, the one that this route has; /api/v1/events has all other events")
	}

	ctx, cancel := context.WithCancel(r.Context())
	var watcher sync.WaitGroup
	defer watcher.Wait()
	defer cancel()

	revisions := make(chan int64)
	var watchErr error // It is set before revisions is closed.
	watcher.Go(func() {
		defer close(revisions)
		watchErr = api.watchRevisions(ctx, q.namespace, revisions)
	})

	// Until the first event is written, a failure can still be the answer.
	first, ok := <-revisions
	if !ok {
		return watchErr
	}
	writeEvents(w, q.namespace, first, revisions)
	return nil
}

func isServiceTopic(topics []string) bool {
	if len(topics) != 1 {
		return false
	}
	return topics[0] == "Service" || topics[0] == "Service:*"
}

// writeEvents writes an event for first and for each later revision, with
// heartbeats in between, until the channel is closed or the client has gone.
func writeEvents(w http.ResponseWriter, namespace string, first int64, later <-chan int64) {
	w.Header().Set("Content-Type", "application/json")
	encoder := json.NewEncoder(w)
	heartbeat := time.NewTicker(eventHeartbeatInterval)
	defer heartbeat.Stop()

	frame := newNomadEventFrame(namespace, first)
	for {
		if err := encoder.Encode(frame); err != nil {
			return
		}
		if err := http.NewResponseController(w).Flush(); err != nil {
			return
		}

		select {
		case revision, ok := <-later:
			if !ok {
				return
			}
			frame = newNomadEventFrame(namespace, revision)
		case <-heartbeat.C:
			frame = nomadEventFrame{}
		}
	}
}

func newNomadEventFrame(namespace string, revision int64) nomadEventFrame {
	if revision == 0 {
		return nomadEventFrame{}
	}
	event := nomadEvent{Topic: "Service", Type: "ServiceRegistration", Namespace: namespace, Index: revision}
	return nomadEventFrame{Index: revision, Events: []nomadEvent{event}}
}

// watchRevisions sends each revision at which the services change. Once it has
// sent one it outlasts elections, since Traefik copes badly with a stream that ends.
func (api nomadAPI) watchRevisions(ctx context.Context, namespace string, revisions chan<- int64) error {
	sentAny := false
	watchOnce := func() error {
		stream, err := api.control.WatchServices(ctx, &pb.WatchServicesRequest{Namespace: namespace})
		if err != nil {
			return err
		}
		for {
			changed, err := stream.Recv()
			if err != nil {
				return err
			}
			select {
			case revisions <- changed.Revision:
				sentAny = true
			case <-ctx.Done():
			}
		}
	}

	for {
		err := watchOnce()
		if !sentAny || status.Code(err) != codes.Unavailable {
			return err
		}
		loop.Sleep(ctx, watchRetryInterval)
	}
}
