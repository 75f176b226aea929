package discovery

import (
	"testing"
	"time"

	"muster/internal/testing/expect"
	"muster/pb"
	"muster/store"
)

func TestANameGoesToWhoeverUsedItFirstAndToAConfinedJobLast(t *testing.T) {
	c := newTestCluster(t)
	now := time.Now()
	declare := func(namespace, name string, confined bool) {
		now = now.Add(time.Second)
		c.write(func() error {
			change := c.store.Change(store.JobKey{Namespace: namespace, Name: "job"}, now, "tester")
			group := &pb.Group{Name: "g", Count: uint32(now.Second()), Services: []*pb.Service{{Name: name}}}
			effect, err := change.Submit(namespace, &pb.JobSpec{Namespace: namespace, Name: "job", Groups: []*pb.Group{group}}, nil)
			expect.NoError(t, err)
			if confined {
				expect.NoError(t, change.Confine(effect))
			}
			return c.store.Commit(change)
		})
	}
	want := func(namespaces ...string) {
		t.Helper()
		c.readCatalog(func(catalog *Catalog) { expectEqual(t, catalog.Namespaces("db"), namespaces) })
	}

	declare("alpha", "cache", true)
	declare("shop", "DB", true)
	want("shop")
	declare("alpha", "db", true)
	declare("shop", "db", true)
	want("shop", "alpha")

	declare("prod", "db", false)
	declare("default", "db", false)
	want("prod", "default", "shop", "alpha")

	declare("prod", "db", true)
	want("prod", "default", "shop", "alpha")

	c.changeJob("prod", func(change *store.Change) { _, _ = change.StopJob() })
	want("prod", "default", "shop", "alpha")
	c.changeJob("prod", func(change *store.Change) { _, _ = change.PurgeJob(false) })
	declare("default", "other", false)
	want("shop", "alpha")

	t.Log("a name that only the node knows is claimed by its instance")
	c.submit("late", &pb.Service{Name: "${meta.name}"}, pb.Placed_no_purpose, "a1")
	c.report("a1", &pb.Status{State: pb.Status_running, Services: []*pb.Offer{{Resolved: &pb.Service{Name: "db"}}}})
	want("late", "shop", "alpha")
	now = now.Add(time.Hour)
	declare("later", "db", false)
	want("late", "later", "shop", "alpha")
	c.report("a1", withdrawn())
	want("later", "shop", "alpha")

	t.Log("one that a job can change at will comes last")
	c.submit("sly", &pb.Service{Name: "${NOMAD_META_name}"}, pb.Placed_no_purpose, "a2")
	c.report("a2", &pb.Status{State: pb.Status_running, Services: []*pb.Offer{{Resolved: &pb.Service{Name: "db"}}}})
	want("later", "sly", "shop", "alpha")
}
