package discovery

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"muster/internal/base/loop"
	"muster/internal/testing/expect"
	"muster/pb"
	"muster/store"
)

// testCluster is a publisher over a store in memory, which has one node, "n".
// It is also the publisher's feed.
type testCluster struct {
	t         *testing.T
	publisher *Publisher
	depose    context.CancelFunc
	changed   chan struct{}

	mu        sync.Mutex // guards the fields below
	store     *store.Memory
	variables store.Set[store.VariableKey] // changed, for the next delta
	openFeeds int
	afterTake func() // if it is set, is called with the lock released
}

func newTestCluster(t *testing.T) *testCluster {
	leadership, depose := context.WithCancel(t.Context())
	c := &testCluster{t: t, depose: depose, changed: make(chan struct{}, 1), store: store.NewMemory()}
	c.publisher = newPublisher(leadership, func() feed {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.openFeeds++
		return c
	})
	var running sync.WaitGroup
	running.Go(c.publisher.Run)
	t.Cleanup(running.Wait)

	c.editNode(func(r *pb.NodeRecord) {
		r.Id = "n-id"
		r.State = pb.NodeRecord_ready
		r.Info = &pb.NodeInfo{Datacenter: "dc1"}
	})
	return c
}

func (c *testCluster) Wake() <-chan struct{} { return c.changed }

func (c *testCluster) Take(read func(*store.State, *store.Delta)) {
	c.mu.Lock()
	delta := c.store.Take()
	delta.Variables = c.variables
	c.variables = nil
	read(c.store.State, delta)
	afterTake := c.afterTake
	c.mu.Unlock()

	if afterTake != nil {
		afterTake()
	}
}

func (c *testCluster) Close() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.openFeeds--
}

func (c *testCluster) expectOpenFeeds(want int, when string) {
	c.t.Helper()
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.openFeeds != want {
		c.t.Errorf("%s, %d feeds are open, want %d", when, c.openFeeds, want)
	}
}

// write changes the store, and wakes the feed.
func (c *testCluster) write(change func() error) {
	c.t.Helper()
	c.mu.Lock()
	defer c.mu.Unlock()
	expect.NoError(c.t, change())
	loop.Notify(c.changed)
}

func (c *testCluster) editNode(edit func(*pb.NodeRecord)) {
	c.write(func() error {
		return c.store.EditNodes(time.Now(), map[string]store.NodeEdit{"n": func(r *pb.NodeRecord) (string, error) {
			edit(r)
			return "", nil
		}})
	})
}

// changeJob commits a change to the job that is named "job" in a namespace.
func (c *testCluster) changeJob(namespace string, edit func(*store.Change)) {
	c.t.Helper()
	c.write(func() error {
		change := c.store.Change(store.JobKey{Namespace: namespace, Name: "job"}, time.Now(), "tester")
		edit(change)
		return c.store.Commit(change)
	})
}

// submit adds a job with one service, and an alloc for each id. They offer nothing yet.
func (c *testCluster) submit(namespace string, service *pb.Service, purpose pb.Placed_Purpose, ids ...string) {
	c.t.Helper()
	group := &pb.Group{Name: "g", Count: uint32(len(ids)), Services: []*pb.Service{service}}
	spec := &pb.JobSpec{Namespace: namespace, Name: "job", Type: pb.JobSpec_service, Groups: []*pb.Group{group}}
	c.changeJob(namespace, func(change *store.Change) {
		_, err := change.Submit(namespace+"-id", spec, nil)
		expect.NoError(c.t, err)
	})
	c.changeJob(namespace, func(change *store.Change) {
		record := c.store.Job(change.Key).Record
		for index, id := range ids {
			change.Place = append(change.Place, store.Placement{Alloc: id, Placed: &pb.Placed{
				JobId:   record.Id,
				Version: record.Version,
				Change:  record.Change,
				Group:   "g",
				Index:   uint32(index),
				Node:    "n",
				Purpose: purpose,
			}})
		}
	})
}

// run is submit, after which each alloc offers the service on port 80.
func (c *testCluster) run(namespace string, service *pb.Service, ids ...string) {
	c.t.Helper()
	c.submit(namespace, service, pb.Placed_no_purpose, ids...)
	for _, id := range ids {
		c.report(id, offering(80))
	}
}

func (c *testCluster) report(alloc string, status *pb.Status) {
	c.t.Helper()
	c.write(func() error {
		return c.store.PutStatuses([]store.StatusReport{{Node: "n", Alloc: alloc, Status: status}})
	})
}

// offering returns the status of an alloc that offers its service on a port.
func offering(port uint32) *pb.Status {
	return &pb.Status{State: pb.Status_running, Services: []*pb.Offer{{Address: "192.0.2.1", Port: port}}}
}

// withdrawn returns the status of an alloc that runs, and offers nothing.
func withdrawn() *pb.Status { return &pb.Status{State: pb.Status_running} }

func (c *testCluster) readCatalog(read func(*Catalog)) {
	c.t.Helper()
	expect.NoError(c.t, c.publisher.ReadCatalog(read))
}

// webInstances returns the instances of the service "web", in order of id.
func (c *testCluster) webInstances() (list []*pb.Instance) {
	c.t.Helper()
	c.readCatalog(func(catalog *Catalog) { list = catalog.Instances(ServiceTopic("web")) })
	return list
}

// watch returns a watcher whose subscriptions have the ids 0, 1 and so on.
func (c *testCluster) watch(topics ...Topic) *Watcher {
	c.t.Helper()
	queries := map[uint64]Query{}
	for id, topic := range topics {
		queries[uint64(id)] = Query{Topic: topic}
	}
	w := c.publisher.NewWatcher()
	c.t.Cleanup(w.Close)
	expect.NoError(c.t, w.Subscribe(queries))
	return w
}

// describeUpdates returns a batch as sorted words, such as "0:diff 0:gone=b-0 0:has=a-0@81".
func describeUpdates(updates []Update) string {
	var words []string
	for _, update := range updates {
		add := func(format string, args ...any) {
			words = append(words, fmt.Sprintf("%d:", update.ID)+fmt.Sprintf(format, args...))
		}
		switch {
		case update.Answer == nil:
			add("changed")
		case update.Answer.Diff:
			add("diff")
		default:
			add("all")
		}
		for _, instance := range update.Answer.GetInstances() {
			add("has=%s@%d", instance.Id, instance.Port)
		}
		for _, id := range update.Answer.GetGone() {
			add("gone=%s", id)
		}
		for _, service := range update.Answer.GetServices() {
			add("has=%s%v*%d", service.Name, service.Tags, service.Instances+service.Healthy)
		}
	}
	slices.Sort(words)
	return strings.Join(words, " ")
}
