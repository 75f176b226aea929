package reconciler

import (
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"

	"google.golang.org/protobuf/proto"

	"muster/internal/job/jobspec"
	"muster/pb"
	"muster/store"
)

// These tests count work, and never time it.

// drive is reconcile without the checks, which are too slow for thousands of
// allocs. It returns how many passes were made and how many keys written.
func (w *world) drive() (passes, keys int) {
	for {
		plan := w.plan()
		w.commit(plan)
		for _, c := range plan.Changes {
			keys += c.Size()
		}
		if passes += len(plan.planned); len(plan.Changes) == 0 && w.planner.queue.len() == 0 {
			return passes, keys
		}
	}
}

func (w *world) joinMany(n int) {
	for i := range n {
		w.join(fmt.Sprint("node-", i), 1000, "dc1", nil)
	}
}

func TestOneStatusReportCostsTheSameInAHugeJob(t *testing.T) {
	cost := func(count int) float64 {
		w := newWorld(t)
		w.joinMany(50)
		w.mustSubmit(simpleJob("web", count))
		w.drive()
		allocs, i := w.allocs(), 0
		return testing.AllocsPerRun(20, func() {
			w.report(allocs[i], pb.Status_running, pb.Status_healthy)
			w.drive()
			i++
		})
	}
	if small, huge := cost(100), cost(20_000); huge > 1.5*small {
		t.Errorf("a report takes %.0f allocations in a job of 100, and %.0f in one of 20,000", small, huge)
	}
}

func TestHugeJobsDoNotHoldUpASmallOne(t *testing.T) {
	w := newWorld(t)
	w.joinMany(200)
	for _, name := range []string{"huge-1", "huge-2", "huge-3"} {
		j := simpleJob(name, 50_000)
		j.job = "priority = 55"
		w.mustSubmit(j)
	}
	for range 8 {
		w.must(w.Commit(w.plan().Changes...))
	}
	w.now = w.now.Add(time.Second)
	w.mustSubmit(simpleJob("small", 2))
	if w.must(w.Commit(w.plan().Changes...)); w.Job(keyOf("small")).Live() != 2 {
		t.Error("the small job was not in the very next plan")
	}
}

func TestFlappingNodesMarkEachSystemJobOnceAndWriteNothing(t *testing.T) {
	const jobs, nodes = 30, 40
	w := newWorld(t)
	w.joinMany(nodes)
	for i := range jobs {
		j := simpleJob(fmt.Sprint("agent-", i), 1)
		j.kind = "system"
		w.mustSubmit(j)
	}
	w.drive()
	w.obey(anyAlloc)
	w.drive()

	for range 25 {
		for _, n := range w.Nodes() {
			w.Note(store.NoteOnline(false, n.Name), store.NoteOnline(true, n.Name))
		}
	}
	if passes, keys := w.drive(); passes != jobs || keys != 0 {
		t.Errorf("a thousand flaps made %d passes and wrote %d keys; want %d and 0", passes, keys, jobs)
	}
}

func TestABacklogCostsNoWritesAndIsServedInOrder(t *testing.T) {
	const jobs = 20_000
	w := newWorld(t)
	w.join("a", 1000, "dc1", nil)
	w.must(w.UpdateSettings(&pb.Settings{Preemption: new(false)}))
	file, err := jobspec.Read("job.hcl", []byte(jobFile{name: "job", kind: "batch", command: "x", count: 1, memory: 1000, groups: []string{"g"}}.text()), jobspec.Inputs{})
	w.must(err)
	submit := func(name string, priority uint32) {
		w.now = w.now.Add(time.Millisecond)
		spec := proto.CloneOf(file.Spec)
		spec.Name, spec.Priority = name, priority
		w.must(w.change(name, func(c *store.Change) (pb.Receipt_Effect, error) {
			_, err := c.Submit(name, spec, nil)
			w.must(err)
			return c.Trigger(&pb.Run{Trigger: pb.Run_submit})
		}))
	}
	for i := range jobs {
		submit(fmt.Sprint("job-", jobs-i), 50) // so that the order of names is not the order of age
	}
	w.drive()
	submit("urgent", 55)
	if _, keys := w.drive(); keys != 0 {
		t.Errorf("a job that waits wrote %d keys", keys)
	}

	var order []string
	for range 4 {
		for _, a := range w.Node("a").Live {
			order = append(order, a.Job.Key.Name)
			w.report(a, pb.Status_complete, pb.Status_undecided)
		}
		if passes, keys := w.drive(); passes > 10 || keys > 3 {
			t.Errorf("the end of one run made %d passes and wrote %d keys", passes, keys)
		}
	}
	if want := []string{"job-20000", "urgent", "job-19999", "job-19998"}; !slices.Equal(order, want) {
		t.Errorf("they ran as %q, want %q", order, want)
	}

	for i, live := 1, jobs+1-len(order); live < store.MaxBacklog; i++ {
		c := w.Change(keyOf(fmt.Sprint("job-", i)), w.now, "tester")
		for ; len(c.Runs) < 50 && live < store.MaxBacklog; live++ {
			c.Launch(&pb.Run{Trigger: pb.Run_manual, Due: pb.Time(w.now)})
		}
		w.must(w.Commit(c))
	}
	_, err = w.submit(jobFile{name: "one-too-many", kind: "batch", command: "x", count: 1, memory: 1, groups: []string{"g"}})
	if _, refused := errors.AsType[store.Refusal](err); !refused || w.Job(keyOf("one-too-many")) != nil {
		t.Errorf("a submit past the backlog gave %v", err)
	}
}

func TestAServiceThatCrashesForDaysWritesLittleAndKeepsLittle(t *testing.T) {
	const groups = 20
	w := newWorld(t)
	w.joinMany(3)
	w.mustSubmit(simpleJob("web", groups))
	var attempts []time.Time
	w.seen = func(plan Plan) {
		for _, c := range plan.Changes {
			for range c.Place {
				attempts = append(attempts, w.now)
			}
		}
	}
	for w.reconcile(); w.now.Before(epoch.Add(48 * time.Hour)); w.reconcile() {
		for _, a := range w.allocs() {
			if a.Wanted() {
				w.report(a, pb.Status_failed, pb.Status_undecided)
			}
		}
		w.reconcile()
		w.now, _ = w.planner.Next()
	}
	// The delay doubles from 30s to 1h, which takes seven attempts.
	if most := groups * (48 + 8); len(attempts) > most || len(attempts) < most*3/4 {
		t.Errorf("%d attempts in two days, want nearly %d", len(attempts), most)
	}
	if second := slices.Compact(attempts[groups : 2*groups]); len(second) < groups/2 {
		t.Errorf("slots that failed together came back at only %d different times", len(second))
	}
	if keys := len(w.Keys()); keys > groups*8+120 {
		t.Errorf("the store holds %d keys", keys)
	}
}

func TestAutoRevertFindsTheNewestStableOfHundredsOfVersions(t *testing.T) {
	w := newWorld(t)
	w.join("a", 1000, "dc1", nil)
	j := simpleJob("web", 1)
	j.group = "update { auto_revert = true }"
	for i := range 257 {
		j.command = fmt.Sprint("good-", i)
		w.mustSubmit(j)
		w.settle()
	}
	j.command = "bad"
	w.mustSubmit(j)
	w.reconcile()
	job := w.Job(keyOf("web"))
	w.report(job.Slots[store.SlotID{Group: "app"}].Last(), pb.Status_running, pb.Status_unhealthy)
	w.settle()

	if command := job.Spec().Groups[0].Tasks[0].GetRawExec().Command; job.Record.Version != 258 || command != "good-256" {
		t.Errorf("version %d runs %q", job.Record.Version, command)
	}
	if numbers := job.VersionNumbers(); len(numbers) != 20 || numbers[0] != 239 {
		t.Errorf("the versions kept are %v", numbers)
	}
}
