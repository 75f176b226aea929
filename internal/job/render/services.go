package render

import (
	"bytes"
	"cmp"
	"crypto/sha256"
	"fmt"
	"net/url"
	"slices"
	"strings"

	"muster/pb"
)

// These are the statuses of an instance, and one more by which a query asks for both.
const (
	statusPassing  = "passing"
	statusCritical = "critical"
	statusAny      = "any"
)

// metaIntWidth is the width to which byMeta pads a number with zeros, so that the groups sort by it.
const metaIntWidth = 5

// instance is an instance as templates see it. It has the fields that they use
// with either of Nomad's providers, Consul or its own.
type instance struct {
	ID, Name, Namespace, JobID, AllocID string
	Node, NodeID, Datacenter            string
	Address                             string
	Port                                int
	Tags                                []string
	ServiceMeta                         map[string]string
	Status                              string
	Weights                             struct{ Passing int }
}

func (i *instance) NodeAddress() string { return i.Address }

// String keeps a list of instances from printing as addresses in memory, which
// would differ at each rendering, and so restart the task for no change.
func (i *instance) String() string { return fmt.Sprintf("&%v", *i) }

func newInstance(from *pb.Instance) *instance {
	i := &instance{
		ID:          from.Id,
		Name:        from.Name,
		Namespace:   from.Namespace,
		JobID:       from.Job,
		AllocID:     from.Alloc,
		Node:        from.NodeName,
		NodeID:      from.NodeId,
		Datacenter:  from.Datacenter,
		Address:     from.Address,
		Port:        int(from.Port),
		Tags:        from.Tags,
		ServiceMeta: from.Meta,
		Status:      statusCritical,
	}
	i.Weights.Passing = int(from.Weight)
	if from.Healthy {
		i.Status = statusPassing
	}
	return i
}

// summary is a service as templates see it in a list of them.
type summary struct {
	Name string
	Tags []string
}

func newSummary(from *pb.ServiceSummary) *summary {
	return &summary{Name: from.Name, Tags: slices.Clone(from.Tags)}
}

// String is there for the same reason as an instance's.
func (s *summary) String() string { return fmt.Sprintf("&%v", *s) }

// serviceQuery selects instances of a service. An empty tag or datacenter matches any.
type serviceQuery struct {
	name       string
	tag        string
	namespace  string
	datacenter string
	statuses   []string
}

// parseServiceQuery reads [TAG.]NAME[?ns=NAMESPACE][@DATACENTER][~NEAR][|STATUS,...]
// from its end. NEAR is ignored.
func parseServiceQuery(text string) serviceQuery {
	q := serviceQuery{statuses: []string{statusPassing}}
	text, statuses, hasStatuses := strings.Cut(text, "|")
	if hasStatuses {
		q.statuses = strings.Split(strings.ReplaceAll(statuses, " ", ""), ",")
	}
	text, _, _ = strings.Cut(text, "~")
	text, q.datacenter, _ = strings.Cut(text, "@")

	text, options, _ := strings.Cut(text, "?")
	values, _ := url.ParseQuery(options) // Malformed options are ignored, like unknown ones.
	q.namespace = values.Get("ns")

	q.name = text
	if dot := strings.LastIndex(text, "."); dot >= 0 {
		q.tag = text[:dot]
		q.name = text[dot+1:]
	}
	return q
}

func (q serviceQuery) matches(i *instance) bool {
	hasTag := q.tag == "" || slices.Contains(i.Tags, q.tag)
	inDatacenter := q.datacenter == "" || q.datacenter == i.Datacenter
	hasStatus := slices.Contains(q.statuses, statusAny) || slices.Contains(q.statuses, i.Status)
	return hasTag && inDatacenter && hasStatus
}

func (r *renderer) findInstances(q serviceQuery) ([]*instance, error) {
	answer, err := r.query(pb.Query_service, strings.ToLower(q.name))
	if err != nil {
		return nil, err
	}
	namespace := cmp.Or(q.namespace, r.source.Namespace)
	if users := answer.Users(); q.namespace == "" && len(users) > 0 && !slices.Contains(users, namespace) {
		namespace = users[0]
	}

	var list []*instance
	for _, from := range answer.InstancesIn(namespace) {
		if i := newInstance(from); q.matches(i) {
			list = append(list, i)
		}
	}
	return list, nil
}

// service returns the instances that match a query. Unless that names a namespace, they are
// those of the job's own if it uses the name, and else those of the namespace that has the name.
func (r *renderer) service(query string, statuses ...string) ([]*instance, error) {
	if len(statuses) > 0 {
		query += "|" + strings.Join(statuses, ",")
	}
	return r.findInstances(parseServiceQuery(query))
}

// nomadService returns instances in the job's own namespace. It takes a query,
// or else a count, a key and a query, to choose that many of them.
func (r *renderer) nomadService(queryOrCount any, rest ...string) ([]*instance, error) {
	find := func(query string) ([]*instance, error) {
		q := parseServiceQuery(query)
		q.namespace = r.source.Namespace
		return r.findInstances(q)
	}
	if query, ok := queryOrCount.(string); ok && len(rest) == 0 {
		return find(query)
	}

	count, ok := queryOrCount.(int)
	if !ok || count < 0 || len(rest) != 2 {
		return nil, safeError("it takes a service's name, or a count, a key and a name")
	}
	key, query := rest[0], rest[1]
	list, err := find(query)
	if err != nil {
		return nil, err
	}
	return chooseInstances(list, count, key), nil
}

// chooseInstances picks up to count by rendezvous hashing, so that a key keeps
// its instances for as long as they last.
func chooseInstances(list []*instance, count int, key string) []*instance {
	ranks := map[*instance][]byte{}
	for _, i := range list {
		sum := sha256.Sum256([]byte(key + "\x00" + i.ID))
		ranks[i] = sum[:]
	}
	slices.SortFunc(list, func(a, b *instance) int { return bytes.Compare(ranks[a], ranks[b]) })
	return list[:min(count, len(list))]
}

// services returns, in order of name, the services that a query with no namespace finds.
func (r *renderer) services() ([]*summary, error) {
	answer, err := r.query(pb.Query_services, "")
	if err != nil {
		return nil, err
	}
	var list []*summary
	for _, service := range answer.GetServices() {
		// Services of one name in several namespaces come together.
		listed := len(list) > 0 && list[len(list)-1].Name == service.Name
		own := service.Namespace == r.source.Namespace
		switch {
		case listed && own:
			list[len(list)-1] = newSummary(service)
		case listed:
		case own || !service.Shadowed:
			list = append(list, newSummary(service))
		}
	}
	return list, nil
}

// nomadServices returns the services of the job's namespace, in order of name.
func (r *renderer) nomadServices() ([]*summary, error) {
	answer, err := r.query(pb.Query_services, "")
	var list []*summary
	for _, service := range answer.GetServices() {
		if service.Namespace == r.source.Namespace {
			list = append(list, newSummary(service))
		}
	}
	return list, err
}

// byTag groups instances or services under each of their tags.
func byTag(list []any) (map[string][]any, error) {
	groups := map[string][]any{}
	for _, entry := range list {
		var tags []string
		switch e := entry.(type) {
		case *instance:
			tags = e.Tags
		case *summary:
			tags = e.Tags
		default:
			return nil, safeError("it takes a list of services or of instances")
		}
		for _, tag := range tags {
			groups[tag] = append(groups[tag], entry)
		}
	}
	return groups, nil
}

// byMeta groups instances by their values for some keys of their meta, joined
// with "_". keys is a list with commas, in which "|int" after a key marks a number.
func byMeta(keys string, list []*instance) map[string][]*instance {
	groups := map[string][]*instance{}
	for _, i := range list {
		var values []string
		for key := range strings.SplitSeq(keys, ",") {
			key, numeric := strings.CutSuffix(strings.TrimSpace(key), "|int")
			value := i.ServiceMeta[key]
			if numeric {
				value = strings.Repeat("0", max(0, metaIntWidth-len(value))) + value
			}
			values = append(values, value)
		}
		name := strings.Join(values, "_")
		groups[name] = append(groups[name], i)
	}
	return groups
}
