package reconciler

import (
	"fmt"
	"maps"
	"slices"
	"testing"

	"muster/pb"
	"muster/store"
)

// This file plays the nodes' part in pulls, and checks the planner's.

// containerHCL returns a task that runs from an image.
func containerHCL(image string, memory int) string {
	return fmt.Sprintf("driver = \"docker\"\nconfig { image = %q }\nresources { memory = %d }", image, memory)
}

// answerPulls has a node say the same of each pull that it has not finished, and reports whether there was one.
func (tc *testCluster) answerPulls(node string, state pb.PullStatus_State, cause string) (answered bool) {
	for id, part := range tc.PullsOn(node) {
		if !part.Done() {
			tc.Note(store.NotePullStatus(node, &pb.PullStatus{Id: id, State: state, Cause: cause}))
			answered = true
		}
	}
	return answered
}

// finishPulls has the nodes that are in touch finish their pulls, and reports whether they had any.
func (tc *testCluster) finishPulls() (acted bool) {
	for _, n := range tc.Nodes() {
		if n.Online && tc.answerPulls(n.Name, pb.PullStatus_pulled, "") {
			acted = true
		}
	}
	return acted
}

// describePulls returns a line for each node of each pull, by a key that stands for the two.
func (tc *testCluster) describePulls() map[string]string {
	pulls := map[string]string{}
	for _, n := range tc.Nodes() {
		for id, part := range tc.PullsOn(n.Name) {
			pulls[id+n.Name] = fmt.Sprintf("%s.%s v%d on %s", part.Job.Name, part.Group, part.Version.Version, n.Name)
		}
	}
	return pulls
}

// describePullChanges returns a line for each pull that has ended or begun since describePulls returned before.
func (tc *testCluster) describePullChanges(before map[string]string) []string {
	var out lines
	now := tc.describePulls()
	for key, text := range before {
		if now[key] == "" {
			out.addf("end the pull of %s", text)
		}
	}
	for key, text := range now {
		if before[key] == "" {
			out.addf("pull %s", text)
		}
	}
	slices.Sort(out)
	return out
}

// checkPulledFirst checks that an alloc which a change puts in the place of a running one has its images.
func (tc *testCluster) checkPulledFirst(c *store.Change, a *store.Alloc) {
	tc.t.Helper()
	displaces := slices.ContainsFunc(c.Stop, func(stop store.Stop) bool {
		old := tc.Alloc(stop.Alloc.ID)
		byRollout := stop.Why == pb.Intent_replaced && old.Placed.Purpose != pb.Placed_migration
		hasOtherCopy := slices.ContainsFunc(a.Job.Slots[a.Slot()].Allocs, func(o *store.Alloc) bool { return o != a && o.Wanted() })
		return byRollout && !hasOtherCopy && old.Slot() == a.Slot() && old.Status.GetState() == pb.Status_running
	})
	if !displaces || !a.Group().PullsImages() || !tc.Node(a.Placed.Node).Record.Info.HasFeature(pb.PullAhead) {
		return
	}

	pulled := func(part *store.NodePull) bool {
		return part.Job == c.Key && part.Group == a.Placed.Group && part.Done()
	}
	if !slices.ContainsFunc(slices.Collect(maps.Values(tc.PullsOn(a.Placed.Node))), pulled) {
		tc.t.Fatalf("%s was replaced before %s had pulled its images", a.Job.SlotName(a.Slot()), a.Placed.Node)
	}
}

// checkPullsAreOver checks that a cluster at rest waits for no pull, and keeps none for a job that has no use for it.
func (tc *testCluster) checkPullsAreOver() {
	tc.t.Helper()
	for job := range tc.Jobs() {
		if slices.ContainsFunc(job.Waiting, func(w *pb.Waiting) bool { return w.Kind == pb.Waiting_pulling }) {
			tc.t.Fatalf("%s still waits for a pull", job.Key.Name)
		}
	}
	for _, n := range tc.Nodes() {
		for _, part := range tc.PullsOn(n.Name) {
			job := tc.Job(part.Job)
			if job.Stopped() || job.Deployment.GetState() == pb.Deployment_failed {
				tc.t.Fatalf("%s still keeps the images of %s", n.Name, part.Job.Name)
			}
		}
	}
}

func TestOnlySoManyNodesPullAtOnce(t *testing.T) {
	const nodes = 2*maxPullWaits + 50
	tc := newTestCluster(t)
	tc.joinMany(nodes)
	j := simpleJob("agent", 1)
	j.kind = "system"
	j.taskHCL = containerHCL("app:1", 100)
	tc.mustSubmit(j)
	tc.settle()

	j.taskHCL = containerHCL("app:2", 100)
	tc.mustSubmit(j)
	for _, want := range []int{maxPullWaits, 2 * maxPullWaits, nodes} {
		tc.reconcileUnchecked()
		if got := len(tc.describePulls()); got != want {
			t.Fatalf("%d nodes have been asked, want %d", got, want)
		}
		tc.finishPulls()
	}
	tc.settle()
	if d := tc.Job(keyOf("agent")).Deployment; d.State != pb.Deployment_succeeded || len(tc.describePulls()) > 0 {
		t.Errorf("it ends with %v, and the pulls %v", d, tc.describePulls())
	}
}
