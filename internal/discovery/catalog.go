package discovery

import (
	"cmp"
	"iter"
	"maps"
	"slices"
	"strings"

	"github.com/google/btree"
	"google.golang.org/protobuf/proto"

	"muster/pb"
	"muster/store"
)

// Catalog holds every instance of every service. It is derived from a
// store.State, and follows it by deltas. It has no lock of its own. The
// instances that it returns never change, so callers may keep them.
type Catalog struct {
	instances map[Topic]*btree.BTreeG[instanceEntry]
	services  *btree.BTreeG[serviceEntry]
	jobs      map[store.JobKey]*jobInstances
	// datacenters holds the datacenter of each node as its instances show it,
	// so that any other change to the node costs nothing.
	datacenters map[string]string

	// claims counts the users of each claim, by the name in lower case. They are in the two maps that follow.
	claims         map[string]map[claim]int
	jobClaims      map[store.JobKey]jobClaims
	instanceClaims map[*pb.Instance]claim

	// These are revisions of the store.
	createdAt int64
	updatedAt int64
	changedAt map[string]int64 // when an instance last changed: by namespace, and under "" in any
}

// treeDegree keeps the tree of a service with few instances small.
const treeDegree = 16

// instanceEntry is an instance in a tree that is ordered by id.
type instanceEntry struct {
	id       string
	instance *pb.Instance
}

func (e instanceEntry) less(other instanceEntry) bool { return e.id < other.id }

// serviceEntry is a service in a tree that is ordered by name and namespace.
type serviceEntry struct {
	name      string
	namespace string
	counts    *serviceCounts
}

func (e serviceEntry) less(other serviceEntry) bool {
	return cmp.Or(cmp.Compare(e.name, other.name), cmp.Compare(e.namespace, other.namespace)) < 0
}

// serviceCounts sums up the instances of one service.
type serviceCounts struct {
	instances int
	healthy   int
	tags      map[string]int // how many instances have each tag; no zeros are kept
}

// jobInstances holds the instances of one job.
type jobInstances struct {
	// promoted is the job's last promoted change, as the instances show it. A
	// promotion changes the tags of canaries without touching their slots.
	promoted uint32
	bySlot   map[store.SlotID][]*pb.Instance
}

// catalogChange is what one update has changed.
type catalogChange struct {
	// instances holds the ids of the instances that have come, gone or changed,
	// by their topics. A service whose claims have changed is there too.
	instances map[Topic][]string
	// listing says that a service, or a tag of one, has come or gone.
	listing bool
}

// newCatalog returns an empty catalog. It has the instances on a node once an update
// has named that node, and the claims of a job once one has named that job.
func newCatalog(revision int64) *Catalog {
	return &Catalog{
		instances:      map[Topic]*btree.BTreeG[instanceEntry]{},
		services:       btree.NewG(treeDegree, serviceEntry.less),
		jobs:           map[store.JobKey]*jobInstances{},
		datacenters:    map[string]string{},
		claims:         map[string]map[claim]int{},
		jobClaims:      map[store.JobKey]jobClaims{},
		instanceClaims: map[*pb.Instance]claim{},
		createdAt:      revision,
		changedAt:      map[string]int64{},
	}
}

// Revision grows when an instance changes in a namespace, or with "" in any.
func (c *Catalog) Revision(namespace string) int64 {
	return max(c.createdAt, c.changedAt[namespace])
}

// instance returns one of a topic's instances, or nil.
func (c *Catalog) instance(topic Topic, id string) *pb.Instance {
	tree := c.instances[topic]
	if tree == nil {
		return nil
	}
	entry, _ := tree.Get(instanceEntry{id: id})
	return entry.instance
}

// Instances returns a topic's instances in every namespace, ordered by id.
func (c *Catalog) Instances(topic Topic) []*pb.Instance {
	return slices.Collect(c.InstancesFrom(topic, ""))
}

// InstancesFrom is Instances for those whose id is not before first.
func (c *Catalog) InstancesFrom(topic Topic, first string) iter.Seq[*pb.Instance] {
	return func(yield func(*pb.Instance) bool) {
		if tree := c.instances[topic]; tree != nil {
			tree.AscendGreaterOrEqual(instanceEntry{id: first}, func(e instanceEntry) bool { return yield(e.instance) })
		}
	}
}

// Services returns every service, ordered by name and namespace.
func (c *Catalog) Services() []*pb.ServiceSummary { return slices.Collect(c.ServicesFrom("", "")) }

// ServicesFrom is Services for those that are not before that name and namespace.
func (c *Catalog) ServicesFrom(name, namespace string) iter.Seq[*pb.ServiceSummary] {
	return func(yield func(*pb.ServiceSummary) bool) {
		c.services.AscendGreaterOrEqual(serviceEntry{name: name, namespace: namespace}, func(e serviceEntry) bool {
			users := c.Namespaces(strings.ToLower(e.name))
			return yield(&pb.ServiceSummary{
				Shadowed:  len(users) > 0 && users[0] != e.namespace,
				Namespace: e.namespace,
				Name:      e.name,
				Tags:      slices.Sorted(maps.Keys(e.counts.tags)),
				Instances: uint32(e.counts.instances),
				Healthy:   uint32(e.counts.healthy),
			})
		})
	}
}

// update brings the catalog up to a state. It looks only at the slots that the
// delta bears on.
func (c *Catalog) update(state *store.State, delta *store.Delta) catalogChange {
	change := catalogChange{instances: map[Topic][]string{}}
	c.updatedAt = state.Revision
	for key := range delta.Jobs {
		c.updateJobClaims(state, key, &change)
	}
	for name := range delta.Nodes {
		c.updateNode(state, name, &change)
	}
	for key, slots := range delta.Jobs {
		c.updatePromotion(state, key, &change)
		for id := range slots {
			c.updateSlot(state, key, id, &change)
		}
	}
	return change
}

// updateNode derives the instances on a node again if the node has come or
// gone, or has moved to another datacenter.
func (c *Catalog) updateNode(state *store.State, name string, change *catalogChange) {
	if node := state.Node(name); node == nil {
		delete(c.datacenters, name)
	} else {
		datacenter := node.Record.Info.GetDatacenter()
		if old, known := c.datacenters[name]; known && old == datacenter {
			return
		}
		c.datacenters[name] = datacenter
	}
	for _, a := range state.AssignedTo(name) {
		c.updateSlot(state, a.Job.Key, a.Slot(), change)
	}
}

// updatePromotion derives the instances of a job again if it has been promoted.
func (c *Catalog) updatePromotion(state *store.State, key store.JobKey, change *catalogChange) {
	known, job := c.jobs[key], state.Job(key)
	if known == nil || job == nil || known.promoted == job.Record.Promoted {
		return
	}
	known.promoted = job.Record.Promoted
	for id := range known.bySlot {
		c.updateSlot(state, key, id, change)
	}
}

// updateSlot derives the instances of one slot again, and records how they differ.
func (c *Catalog) updateSlot(state *store.State, key store.JobKey, id store.SlotID, change *catalogChange) {
	var current []*pb.Instance
	job := state.Job(key)
	if job != nil && job.Slots[id] != nil {
		for _, a := range job.Slots[id].Allocs {
			current = append(current, instancesOf(state, a)...)
		}
	}

	known := c.jobs[key]
	if known == nil {
		if len(current) == 0 {
			return
		}
		known = &jobInstances{promoted: job.Record.Promoted, bySlot: map[store.SlotID][]*pb.Instance{}}
		c.jobs[key] = known
	}

	// Additions come before removals, so that a service whose only instance
	// changes is not seen to go and come back.
	stale := known.bySlot[id]
	for i, instance := range current {
		same := slices.IndexFunc(stale, func(old *pb.Instance) bool { return proto.Equal(old, instance) })
		if same < 0 {
			c.add(instance, change)
			c.addInstanceClaim(state.Alloc(instance.Alloc), instance, change)
			continue
		}
		current[i] = stale[same]
		stale = slices.Delete(stale, same, same+1)
	}
	for _, instance := range stale {
		c.remove(instance, change)
		c.removeInstanceClaim(instance, change)
	}

	if len(current) > 0 {
		known.bySlot[id] = current
		return
	}
	delete(known.bySlot, id)
	if len(known.bySlot) == 0 {
		delete(c.jobs, key)
	}
}

// add enters an instance, in place of any with the same id.
func (c *Catalog) add(instance *pb.Instance, change *catalogChange) {
	for _, topic := range topicsOf(instance) {
		c.recordChange(topic, instance, change)
		if c.instances[topic] == nil {
			c.instances[topic] = btree.NewWithFreeListG(treeDegree, instanceEntry.less, btree.NewFreeListG[instanceEntry](0))
		}
		c.instances[topic].ReplaceOrInsert(instanceEntry{id: instance.Id, instance: instance})
	}
	c.count(instance, +1, change)
}

// remove takes an instance out. One that has replaced it under its id stays.
func (c *Catalog) remove(instance *pb.Instance, change *catalogChange) {
	for _, topic := range topicsOf(instance) {
		c.recordChange(topic, instance, change)
		if c.instance(topic, instance.Id) != instance {
			continue
		}
		c.instances[topic].Delete(instanceEntry{id: instance.Id})
		if c.instances[topic].Len() == 0 {
			delete(c.instances, topic)
		}
	}
	c.count(instance, -1, change)
}

func (c *Catalog) recordChange(topic Topic, instance *pb.Instance, change *catalogChange) {
	change.instances[topic] = append(change.instances[topic], instance.Id)
	c.changedAt[""] = c.updatedAt
	c.changedAt[instance.Namespace] = c.updatedAt
}

// count adds n, which is +1 or -1, to the counts of an instance's service.
func (c *Catalog) count(instance *pb.Instance, n int, change *catalogChange) {
	service := serviceEntry{name: instance.Name, namespace: instance.Namespace}
	if known, ok := c.services.Get(service); ok {
		service = known
	} else {
		service.counts = &serviceCounts{tags: map[string]int{}}
		c.services.ReplaceOrInsert(service)
		change.listing = true
	}
	counts := service.counts

	tagsBefore := len(counts.tags)
	for _, tag := range instance.Tags {
		counts.tags[tag] += n
		if counts.tags[tag] == 0 {
			delete(counts.tags, tag)
		}
	}
	if len(counts.tags) != tagsBefore {
		change.listing = true
	}

	counts.instances += n
	if instance.Healthy {
		counts.healthy += n
	}
	if counts.instances == 0 {
		c.services.Delete(service)
		change.listing = true
	}
}
