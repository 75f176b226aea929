package reconciler

import (
	"fmt"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"muster/internal/testing/property"
	"muster/pb"
	"muster/store"
)

// maxPreviewViews is far more views than any preview in these tests needs.
const maxPreviewViews = 10_000

// preview runs a whole preview over a state that does not change, with passes of keyLimit keys.
func (tc *testCluster) preview(c *store.Change, keyLimit int) ([]*pb.Step, []*pb.Waiting) {
	preview := NewPreview(c, tc.now)
	preview.keyLimit = keyLimit
	for range maxPreviewViews {
		if preview.Advance(store.NewDelta()) {
			return preview.Result()
		}
	}
	tc.t.Fatalf("the preview does not end")
	return nil, nil
}

// draftSubmit returns the change that submitting a file would commit.
func (tc *testCluster) draftSubmit(j jobFile) *store.Change {
	spec, source, err := j.read()
	tc.must(err)
	c := tc.Change(keyOf(j.name), tc.now, "tester")
	effect, err := c.Submit("previewed", spec, source)
	tc.must(err)
	if effect == pb.Receipt_new_version && spec.OneOff() {
		_, err = c.Trigger(&pb.Run{Trigger: pb.Run_submit})
		tc.must(err)
	}
	return c
}

func describePreview(steps []*pb.Step, waiting []*pb.Waiting) []string {
	var out lines
	for _, step := range steps {
		out.addf("%s %s from %q", step.Action, step.Slot, step.FromNode)
	}
	for _, w := range waiting {
		out.addf("%d of %s wait: %s", w.Count, w.Group, w.Kind)
	}
	return out
}

func evicts(step *pb.Step) bool { return step.Action == pb.Step_preempt }

func lacksRoom(w *pb.Waiting) bool {
	return w.Kind == pb.Waiting_no_room || w.Kind == pb.Waiting_no_room_to_replace
}

// randomCluster returns a cluster that has had a random history.
func randomCluster(t *rapid.T) *testCluster {
	tc := newTestCluster(t)
	tc.join("a", 1000, "dc1", map[string]string{"rack": "r1"})
	tc.join("b", 1000, "dc1", map[string]string{"rack": "r2"})
	for range rapid.IntRange(5, 30).Draw(t, "steps") {
		tc.randomStep(t)
		tc.reconcile()
	}
	return tc
}

func TestAPreviewOverManyViewsSaysWhatOneViewWould(t *testing.T) {
	property.Check(t, func(t *rapid.T) {
		tc := randomCluster(t)
		c := tc.draftSubmit(randomJob(t))
		steps, waiting := tc.preview(c, keysPerJob)
		if slices.ContainsFunc(waiting, lacksRoom) || slices.ContainsFunc(steps, evicts) {
			return // A later view may use room that an earlier one has freed, as a later plan would.
		}

		whole := describePreview(steps, waiting)
		inParts := describePreview(tc.preview(c, oneOf(t, "limit", 1, 3)))
		if !slices.Equal(whole, inParts) {
			t.Fatalf("in one view: %q\nin many: %q", whole, inParts)
		}
	})
}

func TestAPreviewEndsWhateverHappensBetweenItsViews(t *testing.T) {
	property.Check(t, func(t *rapid.T) {
		tc := randomCluster(t)
		file := randomJob(t)

		var preview *Preview
		tc.secondFeed = store.NewDelta()
		for view := range maxPreviewViews {
			if preview == nil || preview.Outdated() {
				preview = NewPreview(tc.draftSubmit(file), tc.now)
				preview.keyLimit = 1
			}
			if preview.Advance(tc.secondFeed) {
				checkStepsNameTheirNodes(t, preview)
				return
			}

			tc.secondFeed = store.NewDelta()
			if view < 20 {
				tc.randomStep(t)
				tc.reconcile()
			}
		}
		t.Fatalf("the preview does not end")
	})
}

func checkStepsNameTheirNodes(t *rapid.T, preview *Preview) {
	steps, _ := preview.Result()
	for _, step := range steps {
		leaves := step.Action != pb.Step_start
		arrives := step.Action != pb.Step_stop && step.Action != pb.Step_preempt
		if leaves != (step.FromNode != "") || arrives != (step.ToNode != "") {
			t.Fatalf("the step {%v} does not name its nodes", step)
		}
	}
}

func TestNoViewOfAPreviewHandlesAllOfALargeJob(t *testing.T) {
	const count = 5 * keysPerJob
	tc := newTestCluster(t)
	tc.joinMany(100)
	j := simpleJob("large", count)
	tc.mustSubmit(j)
	tc.reconcileUnchecked()

	j.command = "y"
	preview := NewPreview(tc.draftSubmit(j), tc.now)
	for complete := false; !complete; {
		before := len(preview.slotSteps)
		complete = preview.Advance(store.NewDelta())
		if added := len(preview.slotSteps) - before; added > keysPerJob {
			t.Fatalf("one view made %d steps", added)
		}
	}

	steps, _ := preview.Result()
	if len(steps) != count {
		t.Fatalf("the preview has %d steps, want %d", len(steps), count)
	}
	for i, step := range steps {
		if step.Action != pb.Step_replace || step.Slot != fmt.Sprintf("large[%d]", i) {
			t.Fatalf("step %d is {%v}", i, step)
		}
	}
}
