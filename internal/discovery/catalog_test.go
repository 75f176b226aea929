package discovery

import (
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"google.golang.org/protobuf/testing/protocmp"

	"muster/internal/testing/expect"
	"muster/pb"
	"muster/store"
)

func expectEqual(t *testing.T, got, want any) {
	t.Helper()
	if diff := cmp.Diff(want, got, protocmp.Transform()); diff != "" {
		t.Errorf("-want +got:\n%s", diff)
	}
}

func TestAnInstanceIsDerivedFromItsAllocAndItsNode(t *testing.T) {
	c := newTestCluster(t)
	c.run("default", &pb.Service{Name: "Web", Tags: []string{"v1"}, Checks: []*pb.Check{{Name: "ping"}}}, "a")
	want := &pb.Instance{
		Id: "a-0", Name: "Web", Namespace: "default", Job: "job", Group: "g", Alloc: "a",
		NodeName: "n", NodeId: "n-id", Datacenter: "dc1", Address: "192.0.2.1", Port: 80,
		Tags: []string{"v1"}, Weight: 1, Cause: `check "ping" does not pass`,
	}
	expectEqual(t, c.webInstances(), []*pb.Instance{want})

	passing := offering(80)
	passing.Checks = []*pb.CheckStatus{{Name: "ping", Passing: true}}
	c.report("a", passing)
	want.Healthy = true
	want.Cause = ""
	expectEqual(t, c.webInstances(), []*pb.Instance{want})

	c.editNode(func(r *pb.NodeRecord) { r.Info = &pb.NodeInfo{Datacenter: "dc2"} })
	want.Datacenter = "dc2"
	expectEqual(t, c.webInstances(), []*pb.Instance{want})
}

func TestAnInstanceGoesWhenItsAllocStopsServing(t *testing.T) {
	for name, stopServing := range map[string]func(*testCluster){
		"it withdraws its offer": func(c *testCluster) { c.report("a", withdrawn()) },
		"it fails": func(c *testCluster) {
			c.report("a", &pb.Status{State: pb.Status_failed, Services: offering(80).Services})
		},
		"it is told to stop": func(c *testCluster) {
			c.changeJob("default", func(change *store.Change) {
				change.Stop = []store.Stop{{Alloc: store.AllocRefOf(c.store.Alloc("a")), Why: pb.Intent_surplus}}
			})
		},
		"it offers a service that its group lacks": func(c *testCluster) {
			c.report("a", &pb.Status{State: pb.Status_running, Services: []*pb.Offer{{Index: 1}}})
		},
	} {
		t.Run(name, func(t *testing.T) {
			c := newTestCluster(t)
			c.run("default", &pb.Service{Name: "web"}, "a")
			expectEqual(t, len(c.webInstances()), 1)

			stopServing(c)
			c.readCatalog(func(catalog *Catalog) {
				if len(catalog.instances)+catalog.services.Len()+len(catalog.jobs) > 0 {
					t.Errorf("the catalog still holds %+v", catalog)
				}
			})
		})
	}
}

func TestACanaryHasItsOwnTagsUntilItIsPromoted(t *testing.T) {
	c := newTestCluster(t)
	c.submit("default", &pb.Service{Name: "web", Tags: []string{"live"}, CanaryTags: []string{"canary"}}, pb.Placed_canary, "a")
	c.report("a", offering(80))
	expectEqual(t, c.webInstances()[0].Tags, []string{"canary"})

	c.changeJob("default", (*store.Change).MarkPromoted)
	expectEqual(t, c.webInstances()[0].Tags, []string{"live"})
}

func TestServicesAreSummedUpByNamespace(t *testing.T) {
	c := newTestCluster(t)
	c.run("one", &pb.Service{Name: "web", Tags: []string{"y", "x"}}, "a", "b")
	c.run("two", &pb.Service{Name: "web", Checks: []*pb.Check{{Name: "ping"}}}, "c")
	c.readCatalog(func(catalog *Catalog) {
		expectEqual(t, catalog.Services(), []*pb.ServiceSummary{
			{Namespace: "one", Name: "web", Tags: []string{"x", "y"}, Instances: 2, Healthy: 2},
			{Namespace: "two", Name: "web", Instances: 1, Shadowed: true},
		})
	})
}

func TestARevisionGrowsOnlyWhenAnInstanceOfItsNamespaceChanges(t *testing.T) {
	c := newTestCluster(t)
	c.run("one", &pb.Service{Name: "web"}, "a")
	c.run("two", &pb.Service{Name: "web"}, "b")
	last := map[string]int64{}
	grown := func() (namespaces []string) {
		expect.NoError(t, c.publisher.ReadCatalog(func(catalog *Catalog) {
			for _, namespace := range []string{"", "one", "two"} {
				if catalog.Revision(namespace) > last[namespace] {
					namespaces = append(namespaces, namespace)
				}
				last[namespace] = catalog.Revision(namespace)
			}
		}))
		return namespaces
	}
	expectEqual(t, grown(), []string{"", "one", "two"})

	sameOffer := offering(80)
	sameOffer.Cause = "nothing that discovery shows"
	c.report("a", sameOffer)
	expectEqual(t, grown(), []string(nil))

	c.report("a", offering(81))
	expectEqual(t, grown(), []string{"", "one"})
}

func TestWritesGoOnWhileTheCatalogIsBuilt(t *testing.T) {
	c := newTestCluster(t)
	c.run("default", &pb.Service{Name: "web"}, "a", "b", "c")
	// The node "n" is in the first step, and these fill two more.
	edits := map[string]store.NodeEdit{}
	for i := range 2 * store.ScanBatch {
		edits[fmt.Sprint("spare-", i)] = func(r *pb.NodeRecord) (string, error) {
			r.Id = fmt.Sprint("id-", i)
			return "", nil
		}
	}
	c.write(func() error { return c.store.EditNodes(time.Now(), edits) })

	var takes atomic.Int32
	c.afterTake = func() {
		if takes.Add(1) == 2 {
			c.report("b", withdrawn())
		}
	}
	var takesToBuild int32
	var allocs []string
	c.readCatalog(func(catalog *Catalog) {
		takesToBuild = takes.Load()
		for _, instance := range catalog.Instances(ServiceTopic("web")) {
			allocs = append(allocs, instance.Alloc)
		}
	})
	if takesToBuild < 4 || !slices.Equal(allocs, []string{"a", "c"}) {
		t.Errorf("the catalog was built in %d views, and has the instances of %v", takesToBuild, allocs)
	}
}

func TestListsBeginWhereTheyAreAskedTo(t *testing.T) {
	c := newTestCluster(t)
	c.run("one", &pb.Service{Name: "web"}, "c", "a")
	c.run("two", &pb.Service{Name: "web"}, "b")
	c.run("three", &pb.Service{Name: "api"}, "d")
	all := c.webInstances()
	c.readCatalog(func(catalog *Catalog) {
		expectEqual(t, slices.Collect(catalog.InstancesFrom(ServiceTopic("web"), all[1].Id)), all[1:])
		expectEqual(t, slices.Collect(catalog.ServicesFrom("web", "p")), []*pb.ServiceSummary{
			{Namespace: "two", Name: "web", Instances: 1, Healthy: 1, Shadowed: true},
		})
	})
	if !slices.IsSortedFunc(all, func(a, b *pb.Instance) int { return strings.Compare(a.Id, b.Id) }) || len(all) != 3 {
		t.Errorf("the instances are %v", all)
	}
}
