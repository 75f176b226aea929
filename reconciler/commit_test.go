package reconciler

import (
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"

	"muster/pb"
	"muster/store"
)

func TestAPlanThatNamesACollectedAllocFailsWholeAndIsMadeAgain(t *testing.T) {
	tc := newTestCluster(t)
	tc.join("a", 1000, "dc1", nil)
	tc.mustSubmit(simpleJob("web", 2))
	tc.settle()

	next := simpleJob("web", 2)
	next.command = "y"
	next.groupHCL = "update { max_parallel = 2 }"
	tc.mustSubmit(next)
	tc.mustSubmit(simpleJob("other", 1))
	plan := tc.plan()

	collection := tc.Change(keyOf("web"), tc.now, "")
	collection.Collect = []string{tc.allocs()[0].ID}
	tc.must(tc.Commit(collection))

	before := tc.Keys()
	if err := tc.Commit(plan.Changes...); !errors.Is(err, store.ErrConflict) || len(plan.Changes) != 2 {
		t.Fatalf("a plan of %d changes gave %v", len(plan.Changes), err)
	}
	if !slices.Equal(before, tc.Keys()) {
		t.Errorf("part of the plan was applied: %q became %q", before, tc.Keys())
	}

	tc.planner.Done(plan, store.ErrConflict, tc.now)
	tc.settle()
	for name, count := range map[string]int{"web": 2, "other": 1} {
		if job := tc.Job(keyOf(name)); job.LiveCount() != count || job.Deployment.State != pb.Deployment_succeeded {
			t.Errorf("%s has %d allocs, and its deployment is %s", name, job.LiveCount(), job.Deployment.State)
		}
	}
}

func TestAChangeThatIsRefusedAsTooLargeIsMadeInSmallerParts(t *testing.T) {
	tc := newTestCluster(t)
	tc.joinMany(2)
	tc.mustSubmit(simpleJob("web", 500))
	tc.MaxBytes = 8 << 10

	for range 1000 {
		plan := tc.plan()
		err := tc.Commit(plan.Changes...)
		tc.planner.Done(plan, err, tc.now)
		tc.now = tc.now.Add(100 * time.Millisecond)
	}
	if placed := tc.Job(keyOf("web")).LiveCount(); placed != 500 {
		t.Errorf("%d of 500 allocs are placed", placed)
	}
}

func TestAJobWhoseCommitsFailHoldsUpNoOther(t *testing.T) {
	for _, failure := range []error{store.ErrConflict, store.Refusal("too large")} {
		t.Run(failure.Error(), func(t *testing.T) {
			tc := newTestCluster(t)
			tc.joinMany(2)
			failing := simpleJob("failing", 1)
			failing.jobHCL = "priority = 55" // This makes it the first of every plan.
			tc.mustSubmit(failing)
			for i := range 50 {
				tc.mustSubmit(simpleJob(fmt.Sprint("job-", i), 1))
			}

			for range 40 {
				plan := tc.plan()
				if slices.ContainsFunc(plan.Changes, func(c *store.Change) bool { return c.Key.Name == "failing" }) {
					tc.planner.Done(plan, failure, tc.now)
				} else {
					tc.commit(plan)
				}
			}
			if placed := len(tc.allocs()); placed != 50 {
				t.Errorf("%d of the 50 other jobs are placed", placed)
			}

			tc.wait(maxPause)
			if tc.Job(keyOf("failing")).LiveCount() != 1 {
				t.Error("the job is not placed once its commits go through")
			}
		})
	}
}
