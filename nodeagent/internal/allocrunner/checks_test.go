package allocrunner

import (
	"testing"
	"time"

	"muster/pb"
)

// wantListed checks how many services the alloc offers, and how many of its checks pass.
func (r *run) wantListed(services, passing int) {
	r.node.t.Helper()
	passes := 0
	for _, c := range r.status().Checks {
		if c.Passing {
			passes++
		}
	}
	if len(r.status().Services) != services || passes != passing {
		r.node.t.Fatalf("want %d services and %d checks that pass, got %v", services, passing, r.status())
	}
}

func TestACheckFollowsItsOwnTaskAndTheVerdictFollowsAll(t *testing.T) {
	test(t, func(n *node) {
		n.failChecks().Store(false)
		r := n.start(n.alloc("service", healthyAfterTenSeconds, restartAfterOneSecond, task("main", scriptCheck()), task("other")))
		n.advance(9 * time.Second)
		r.exit("other", 1)
		r.wantListed(1, 1)
		n.advance(2 * time.Second)
		n.advance(10*time.Second - 1)
		r.wantHealth(pb.Status_undecided)
		n.advance(1)
		r.wantHealth(pb.Status_healthy)

		// The leader would take a check that is not listed for one that passes.
		r.exit("main", 1)
		r.wantListed(0, 0)
		if len(r.status().Checks) != 1 {
			n.t.Errorf("the checks are %v", r.status().Checks)
		}
	})
}

func TestACheckRestartsItsTaskWhileASiblingIsDown(t *testing.T) {
	test(t, func(n *node) {
		n.failChecks()
		check := scriptCheck(block("check_restart", "limit = 3", `grace = "0s"`))
		r := n.start(n.alloc("service", restartAfterOneSecond, task("main", check), task("other")))
		r.exit("other", 1)
		for range 5 {
			runChecks()
		}
		n.wantStops("main")
	})
}

func TestAPrestartSidecarIsCheckedBeforeTheMainTasksStart(t *testing.T) {
	test(t, func(n *node) {
		n.failChecks().Store(false)
		sidecar := task("db", scriptCheck(), block("lifecycle", `hook = "prestart"`, "sidecar = true"))
		r := n.start(n.alloc("service", sidecar, task("migrate", block("lifecycle", `hook = "prestart"`)), task("main")))
		r.wantListed(1, 1)
	})
}

func TestAGroupsServiceStaysWhileAnyMainTaskServes(t *testing.T) {
	test(t, func(n *node) {
		r := n.start(n.alloc("service", restartAfterOneSecond, block("service", `name = "web"`), task("one"), task("two")))
		r.exit("one", 1)
		r.wantListed(1, 0)
		r.exit("two", 1)
		r.wantListed(0, 0)
	})
}
