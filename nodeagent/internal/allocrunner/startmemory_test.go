package allocrunner

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"testing/synctest"

	"muster/internal/testing/expect"
	"muster/nodeagent/internal/driver"
	"muster/nodeagent/internal/taskenv"
	"muster/pb"
)

var largeEnv = fmt.Sprintf("env { LARGE = %q }", strings.Repeat("x", 2*smallStart))

func TestOnlyLargeStartsOfTheSameDriverWaitForMemory(t *testing.T) {
	test(t, func(n *node) {
		release, _ := n.config.memory.acquire(n.t.Context(), "raw_exec", startBudget)
		n.start(n.alloc("service", task("large", largeEnv), task("small")))
		other := n.alloc("service", container("other", largeEnv))
		other.Alloc = "bb"
		n.start(other)
		n.wantCalls("start", "small#1", "other#1")

		release()
		synctest.Wait()
		n.wantCalls("start", "small#1", "other#1", "large#1")
		// A task that runs holds nothing, or this would never return.
		n.config.memory.acquire(n.t.Context(), "raw_exec", startBudget)
	})
}

func TestASlowPullHoldsNoMemory(t *testing.T) {
	test(t, func(n *node) {
		n.driver.OnPrepare = func(ctx context.Context, given *driver.Task, _ func(string)) error {
			if len(given.Env) > 0 || len(given.Spec.DriverConfig().(*pb.Docker).Args) > 0 {
				n.t.Error("the variables or the arguments were built before the pull")
			}
			<-ctx.Done()
			return ctx.Err()
		}
		alloc := n.alloc("service", container("main", largeEnv))
		alloc.Group.Tasks[0].DriverConfig().(*pb.Docker).Args = []string{"${LARGE}"}
		n.start(alloc)
		n.wantCalls("prepare", "main")
		n.config.memory.acquire(n.t.Context(), "docker", startBudget)
	})
}

func TestATaskThatExpandsBeyondTheLimitIsRefused(t *testing.T) {
	test(t, func(n *node) {
		alloc := n.alloc("batch", task("main", largeEnv))
		alloc.Group.Tasks[0].GetRawExec().Args = []string{strings.Repeat("${LARGE}", taskenv.MaxSize/smallStart)}
		r := n.start(alloc)
		if r.status().State != pb.Status_failed {
			n.t.Errorf("its status is %v", r.status())
		}
		expect.Contains(n.t, r.status().Cause, "larger than the limit of 8 MiB")
	})
}
