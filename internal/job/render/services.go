package render

import (
	"bytes"
	"crypto/sha256"
	"net/url"
	"slices"
	"strings"

	"muster/pb"
)

// instance has the fields by which templates know an instance under either provider.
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

func instanceOf(from *pb.Instance) *instance {
	i := &instance{
		ID: from.Id, Name: from.Name, Namespace: from.Namespace, JobID: from.Job, AllocID: from.Alloc,
		Node: from.NodeName, NodeID: from.NodeId, Datacenter: from.Datacenter,
		Address: from.Address, Port: int(from.Port), Tags: from.Tags, ServiceMeta: from.Meta, Status: "critical",
	}
	if i.Weights.Passing = int(from.Weight); from.Healthy {
		i.Status = "passing"
	}
	return i
}

type summary struct {
	Name string
	Tags []string
}

// selection is a query in the form [TAG.]NAME[?ns=NAMESPACE][@DATACENTER][~NEAR][|STATUS,...].
type selection struct {
	tag, name, namespace, datacenter string
	statuses                         []string
}

func selectionOf(query string) selection {
	s := selection{statuses: []string{"passing"}}
	query, statuses, filtered := strings.Cut(query, "|")
	if filtered {
		s.statuses = strings.Split(strings.ReplaceAll(statuses, " ", ""), ",")
	}
	query, _, _ = strings.Cut(query, "~")
	query, s.datacenter, _ = strings.Cut(query, "@")
	query, options, _ := strings.Cut(query, "?")
	values, _ := url.ParseQuery(options)
	dot := strings.LastIndex(query, ".")
	s.tag, s.name, s.namespace = query[:max(dot, 0)], query[dot+1:], values.Get("ns")
	return s
}

func (s selection) has(i *instance) bool {
	return (s.tag == "" || slices.Contains(i.Tags, s.tag)) &&
		(s.namespace == "" || s.namespace == i.Namespace) &&
		(s.datacenter == "" || s.datacenter == i.Datacenter) &&
		(slices.Contains(s.statuses, "any") || slices.Contains(s.statuses, i.Status))
}

func (r *rendering) instances(s selection) (list []*instance, err error) {
	answer, err := r.ask(pb.Query_service, strings.ToLower(s.name))
	for _, from := range answer.GetInstances() {
		if i := instanceOf(from); s.has(i) {
			list = append(list, i)
		}
	}
	return list, err
}

func (r *rendering) service(query string, statuses ...string) ([]*instance, error) {
	if len(statuses) > 0 {
		query += "|" + strings.Join(statuses, ",")
	}
	return r.instances(selectionOf(query))
}

// nomadService takes a query, or a count, a key and a query. With those it
// chooses by rendezvous hashing, so a key keeps its instances while they last.
func (r *rendering) nomadService(first any, rest ...string) ([]*instance, error) {
	query, plain := first.(string)
	count, choose := first.(int)
	if plain && len(rest) != 0 || !plain && (!choose || count < 0 || len(rest) != 2) {
		return nil, fault("it takes a service's name, or a count, a key and a name")
	} else if choose {
		query = rest[1]
	}
	s := selectionOf(query)
	s.namespace = r.source.Namespace
	list, err := r.instances(s)
	if !choose {
		return list, err
	}
	ranks := map[*instance][]byte{}
	for _, i := range list {
		sum := sha256.Sum256([]byte(rest[0] + "\x00" + i.ID))
		ranks[i] = sum[:]
	}
	slices.SortFunc(list, func(a, b *instance) int { return bytes.Compare(ranks[a], ranks[b]) })
	return list[:min(count, len(list))], err
}

// summaries returns the services of a namespace, or of all, by name.
func (r *rendering) summaries(namespace string) ([]*summary, error) {
	answer, err := r.ask(pb.Query_services, "")
	var list []*summary
	for _, s := range answer.GetServices() {
		if namespace != "" && s.Namespace != namespace {
			continue
		}
		if len(list) == 0 || list[len(list)-1].Name != s.Name {
			list = append(list, &summary{Name: s.Name})
		}
		last := list[len(list)-1]
		last.Tags = slices.Compact(slices.Sorted(slices.Values(append(last.Tags, s.Tags...))))
	}
	return list, err
}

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
			return nil, fault("it takes a list of services or of instances")
		}
		for _, tag := range tags {
			groups[tag] = append(groups[tag], entry)
		}
	}
	return groups, nil
}

func byMeta(keys string, list []*instance) map[string][]*instance {
	groups := map[string][]*instance{}
	for _, i := range list {
		var values []string
		for key := range strings.SplitSeq(keys, ",") {
			key, numeric := strings.CutSuffix(strings.TrimSpace(key), "|int")
			value := i.ServiceMeta[key]
			if numeric {
				value = strings.Repeat("0", max(0, 5-len(value))) + value
			}
			values = append(values, value)
		}
		name := strings.Join(values, "_")
		groups[name] = append(groups[name], i)
	}
	return groups
}
