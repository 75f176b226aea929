package discovery

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"muster/internal/testing/expect"
	"muster/pb"
	"muster/store"
)

var webTopic = Topic{Kind: pb.Query_service, Name: "web"}

// expectNext checks a watcher's next batch, as describeUpdates gives it. It must
// be called in a synctest bubble.
func expectNext(t *testing.T, w *Watcher, want string) {
	t.Helper()
	synctest.Wait()
	var updates []Update
	select {
	case <-w.Ready():
		var err error
		updates, err = w.Next()
		expect.NoError(t, err)
	default:
	}
	if got := describeUpdates(updates); got != want {
		t.Errorf("got the updates %q, want %q", got, want)
	}
}

func TestAServiceComesWholeAndThenAsDiffs(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newTestCluster(t)
		c.run("default", &pb.Service{Name: "WEB"}, "a", "b")
		w := c.watch(webTopic, Topic{Kind: pb.Query_service, Name: "other"})
		expectNext(t, w, "0:all 0:has=a-0@80 0:has=b-0@80 1:all")
		w.Ack()
		expectNext(t, w, "")

		c.report("a", offering(81))
		expectNext(t, w, "0:diff 0:has=a-0@81")
		w.Ack()

		w.Unsubscribe(0)
		c.report("a", offering(82))
		expectNext(t, w, "")
	})
}

func TestASlowWatcherGetsOneUpdateForAllThatItMissed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newTestCluster(t)
		c.run("default", &pb.Service{Name: "web"}, "a", "b")
		slow, quick := c.watch(webTopic), c.watch(webTopic)
		expectNext(t, slow, "0:all 0:has=a-0@80 0:has=b-0@80")
		expectNext(t, quick, "0:all 0:has=a-0@80 0:has=b-0@80")
		quick.Ack()

		c.report("a", offering(81))
		expectNext(t, quick, "0:diff 0:has=a-0@81")
		c.report("a", offering(82))
		c.report("b", withdrawn())
		expectNext(t, slow, "")

		slow.Ack()
		expectNext(t, slow, "0:diff 0:gone=b-0 0:has=a-0@82")
	})
}

func TestTheListOfServicesChangesOnlyWithNamesAndTags(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newTestCluster(t)
		c.run("default", &pb.Service{Name: "web", Tags: []string{"x"}}, "a", "b")
		w := c.watch(Topic{Kind: pb.Query_services})
		expectNext(t, w, "0:all 0:has=web[x]*0")
		w.Ack()

		c.report("b", withdrawn())
		c.report("a", offering(81))
		expectNext(t, w, "")

		retagged := offering(81)
		retagged.Services[0].Resolved = &pb.Service{Name: "web", Tags: []string{"y"}}
		c.report("a", retagged)
		expectNext(t, w, "0:all 0:has=web[y]*0")
		w.Ack()

		c.report("a", withdrawn())
		expectNext(t, w, "0:all")
	})
}

func TestAVariableWakesTheWatchersOfItsPathAndItsPrefixes(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newTestCluster(t)
		w := c.watch(
			Topic{Kind: pb.Query_variable, Namespace: "default", Name: "app/db"},
			Topic{Kind: pb.Query_variables, Namespace: "default", Name: "app/"},
			Topic{Kind: pb.Query_variables, Namespace: "default"},
			Topic{Kind: pb.Query_variable, Namespace: "default", Name: "app/"},
			Topic{Kind: pb.Query_variable, Namespace: "other", Name: "app/db"},
		)
		expectNext(t, w, "0:changed 1:changed 2:changed 3:changed 4:changed")
		w.Ack()

		c.write(func() error {
			c.variables = store.Set[store.VariableKey]{{Namespace: "default", Path: "app/db"}: {}}
			return nil
		})
		expectNext(t, w, "0:changed 1:changed 2:changed")
	})
}

func TestAwaitAcksWaitsForEachWatcherToAcknowledgeOrLeave(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newTestCluster(t)
		c.run("default", &pb.Service{Name: "web"}, "a", "b")
		expect.NoError(t, c.publisher.AwaitAcks(t.Context(), ServiceTopic("web"))) // Nobody watches it.
		staying, leaving := c.watch(webTopic), c.watch(webTopic)
		expectNext(t, staying, "0:all 0:has=a-0@80 0:has=b-0@80")

		c.report("a", withdrawn())
		done := make(chan error, 1)
		go func() { done <- c.publisher.AwaitAcks(t.Context(), ServiceTopic("Web")) }()
		expectWaiting := func(when string) {
			t.Helper()
			synctest.Wait()
			if len(done) > 0 {
				t.Fatalf("AwaitAcks returned %s", when)
			}
		}
		expectWaiting("at once")
		leaving.Close()
		expectWaiting("when only one watcher had left")
		staying.Ack()
		expectWaiting("at the acknowledgement of an older update")
		expectNext(t, staying, "0:diff 0:gone=a-0")

		c.report("b", withdrawn()) // The first call must not wait for this.
		staying.Ack()
		expect.NoError(t, <-done)

		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		err := c.publisher.AwaitAcks(ctx, ServiceTopic("web"))
		if !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("with a change unacknowledged, got %v", err)
		}
	})
}

func TestSubscriptionsAreBoundedAndHaveDistinctIDs(t *testing.T) {
	c := newTestCluster(t)
	err := c.watch(webTopic).Subscribe(map[uint64]Query{0: {Topic: webTopic}})
	if !errors.Is(err, errBadSubscription) {
		t.Errorf("a second query with one id gave %v", err)
	}

	full := c.watch(make([]Topic, maxSubscriptions)...)
	err = full.Subscribe(map[uint64]Query{maxSubscriptions: {Topic: webTopic}})
	if !errors.Is(err, errBadSubscription) {
		t.Errorf("one query too many gave %v", err)
	}
}

func TestThePublisherFollowsTheStoreOnlyWhileItIsUsed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newTestCluster(t)
		c.run("default", &pb.Service{Name: "web"}, "a")
		changeLater := func(port uint32) {
			time.Sleep(2 * idleTimeout)
			c.report("a", offering(port))
			synctest.Wait()
		}
		c.expectOpenFeeds(0, "before any use")

		w := c.watch(webTopic)
		changeLater(81)
		c.expectOpenFeeds(1, "with a watcher")

		w.Close()
		changeLater(82)
		c.expectOpenFeeds(0, "long after the last use")
		expectEqual(t, c.webInstances()[0].Port, uint32(82))
		c.expectOpenFeeds(1, "after a read")

		c.depose()
		synctest.Wait()
		err := c.publisher.ReadCatalog(func(*Catalog) {})
		if !errors.Is(err, store.ErrDeposed) {
			t.Errorf("a read after the leadership gave %v", err)
		}
		c.expectOpenFeeds(0, "after the leadership")
	})
}
