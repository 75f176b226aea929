package ingress

import (
	"context"
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"muster/pb"
)

func sites(hosts ...string) (all []*pb.Site) {
	for _, host := range hosts {
		all = append(all, &pb.Site{Host: host})
	}
	return all
}

// follow has a copy follow a hub, and pass each barrier that it gets, until the test ends.
func follow(t *testing.T, hub, copied *Hub, name string) {
	go func() {
		_ = hub.Serve(t.Context(), name, func(update *pb.IngressUpdate) error {
			copied.Apply(update)
			for _, b := range update.Barriers {
				hub.Pass(name, []uint64{b.Id})
			}
			return nil
		})
	}()
}

func TestAFollowerKeepsItsTableUntilTheHubHasAWholeOne(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		hub, copied := NewHub(), NewHub()
		copied.Apply(&pb.IngressUpdate{Sites: sites("old", "0"), Ends: true})
		follow(t, hub, copied, "a")
		const many = 3*maxItemsAtOnce + 1
		for i := range many {
			hub.Apply(&pb.IngressUpdate{Sites: sites(fmt.Sprint(i))})
		}
		synctest.Wait()
		if n := len(copied.Sites()); n != 2 {
			t.Errorf("a part of a table has been passed on: there are %d sites", n)
		}

		hub.Apply(&pb.IngressUpdate{Ends: true})
		synctest.Wait()
		if n := len(copied.Sites()); n != many || copied.Site("old") != nil {
			t.Errorf("want the hub's %d sites and no other, got %d", many, n)
		}
		hub.Apply(&pb.IngressUpdate{GoneSites: []string{"0"}})
		synctest.Wait()
		if copied.Site("0") != nil {
			t.Error("a site that has gone is still there")
		}
	})
}

func TestABarrierWaitsForAFollowerThatHasYetToCome(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		hub := NewHub()
		hub.Apply(&pb.IngressUpdate{Ends: true})
		both := func() []string { return []string{"a", "b"} }
		follow(t, hub, NewHub(), "a")
		if hub.Await(context.Background(), nil, time.Minute, both) {
			t.Error("it has been passed by one of two")
		}

		time.AfterFunc(time.Second, func() { follow(t, hub, NewHub(), "b") })
		if !hub.Await(context.Background(), nil, time.Minute, both) {
			t.Error("it has not been passed by both")
		}
	})
}
