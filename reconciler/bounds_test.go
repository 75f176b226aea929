package reconciler

import (
	"fmt"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"muster/pb"
	"muster/store"
)

// These tests hold that no job can stall the leader, or cost it much while it waits.

// allocated returns how many bytes do allocates, whether or not they stay live.
func allocated(do func()) uint64 {
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	do()
	runtime.ReadMemStats(&after)
	return after.TotalAlloc - before.TotalAlloc
}

func hundredGroups(name, kind string, count int) jobFile {
	j := jobFile{name: name, kind: kind, command: "x", count: count, memory: 2000}
	for i := range 100 {
		j.groups = append(j.groups, fmt.Sprint("g", i))
	}
	return j
}

func (w *world) trigger(name string, runs int, meta string) {
	for range runs {
		w.must(w.change(name, func(c *store.Change) (pb.Receipt_Effect, error) {
			return c.Trigger(&pb.Run{Trigger: pb.Run_manual, Meta: map[string]string{"m": meta}})
		}))
	}
}

func TestSlotsThatWaitTakeNoMemory(t *testing.T) {
	for name, j := range map[string]jobFile{
		"service":          hundredGroups("huge", "service", 1_000_000),
		"service and data": {name: "huge", kind: "service", command: "x", count: 1_000_000, memory: 2000, groups: []string{"g"}, group: `volume "v" { source = "data" }`},
		"batch":            hundredGroups("huge", "batch", 1_000_000),
		"sysbatch":         hundredGroups("huge", "sysbatch", 1),
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t)
			w.joinMany(10)
			w.mustSubmit(j)
			job := w.Job(keyOf("huge"))
			if job.Spec().Batch() {
				w.trigger("huge", 2000, "")
			}
			var waiting []*pb.Waiting
			bytes := allocated(func() {
				_, waiting = Preview(w.State, job, w.now)
				w.drive()
			})
			if bytes > 30<<20 {
				t.Errorf("a preview and the plans allocated %d MiB", bytes>>20)
			}
			want := uint32(j.count)
			if job.Spec().PerNode() {
				want = 10
			}
			if waiting[0].Count != want || job.Waiting[0].Count != want {
				t.Errorf("the preview counts %d slots that wait and the plan %d, want %d", waiting[0].Count, job.Waiting[0].Count, want)
			}
		})
	}
}

func TestALongBacklogIsWorkedOffInOrder(t *testing.T) {
	w := newWorld(t)
	w.join("a", 1000, "dc1", nil)
	j := hundredGroups("queue", "batch", 0)
	j.job = "parameterized { meta_optional = [\"m\"] }"
	w.mustSubmit(j)
	w.trigger("queue", 90, "")
	w.drive()
	ended := w.Job(keyOf("queue")).EndedRuns()
	inOrder := slices.IsSortedFunc(ended, func(a, b *store.Run) int { return int(a.Revision - b.Revision) })
	if len(ended) != 90 || !inOrder {
		t.Errorf("%d of 90 runs have ended; in order: %t", len(ended), inOrder)
	}
}

// The store in memory refuses what etcd would, and drive takes that for a failure.
func TestAPlanStaysWithinTheLimitOfARequest(t *testing.T) {
	for name, meta := range map[string]string{"plain": "m", "escaped": "\x01"} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t)
			j := simpleJob("heavy", 1)
			j.kind, j.job = "batch", "parameterized { meta_optional = [\"m\"] }\nnotify { url = \"http://127.0.0.1/\" }"
			w.mustSubmit(j)
			w.trigger("heavy", 1000, strings.Repeat(meta, 12<<10))
			w.drive()
			w.must(w.change("heavy", (*store.Change).StopJob))
			if w.drive(); len(w.Job(keyOf("heavy")).LiveRuns()) > 0 {
				t.Error("runs are still live")
			}
		})
	}
}

func TestAChangeThatIsRefusedAsTooLargeIsMadeInSmallerParts(t *testing.T) {
	w := newWorld(t)
	w.joinMany(2)
	w.mustSubmit(simpleJob("web", 500))
	w.MaxBytes = 8 << 10
	for range 1000 {
		plan := w.plan()
		w.planner.Done(plan, w.Commit(plan.Changes...), w.now)
		w.now = w.now.Add(100 * time.Millisecond)
	}
	if placed := w.Job(keyOf("web")).Live(); placed != 500 {
		t.Errorf("%d of 500 allocs are placed", placed)
	}
}

func TestRoomThatIsFreedDuringALongSurveyIsNotMissed(t *testing.T) {
	const nodes = 5 * slotsPerKey
	w := newWorld(t)
	w.joinMany(nodes)
	hog, probe := simpleJob("hog", nodes), simpleJob("probe", 1)
	hog.memory, probe.memory, probe.kind = 600, 600, "system"
	w.mustSubmit(hog)
	w.settle()

	w.planLimit = 1
	w.elect()
	w.mustSubmit(probe)
	for w.planner.indexes[keyOf("probe")] == nil {
		w.commit(w.plan())
	}
	for _, a := range w.allocs() {
		w.report(a, pb.Status_failed, pb.Status_undecided)
	}
	w.reconcile()
	if placed := w.Job(keyOf("probe")).Live(); placed != nodes {
		t.Errorf("probe is on %d of %d nodes", placed, nodes)
	}
}

func TestAJobWhoseCommitsFailHoldsUpNoOther(t *testing.T) {
	for _, failure := range []error{store.ErrConflict, store.Refusal("too large")} {
		t.Run(failure.Error(), func(t *testing.T) {
			w := newWorld(t)
			w.joinMany(2)
			cursed := simpleJob("cursed", 1)
			cursed.job = "priority = 55" // so that it is the first of every plan
			w.mustSubmit(cursed)
			for i := range 50 {
				w.mustSubmit(simpleJob(fmt.Sprint("job-", i), 1))
			}
			for range 40 {
				plan := w.plan()
				if slices.ContainsFunc(plan.Changes, func(c *store.Change) bool { return c.Key.Name == "cursed" }) {
					w.planner.Done(plan, failure, w.now)
				} else {
					w.commit(plan)
				}
			}
			if placed := len(w.allocs()); placed != 50 {
				t.Errorf("%d of the 50 other jobs are placed", placed)
			}
			if w.wait(maxPause); w.Job(keyOf("cursed")).Live() != 1 {
				t.Error("the job is not placed once its commits go through")
			}
		})
	}
}

func TestARunCostsTheSameHoweverManyJobsWaitForOtherThings(t *testing.T) {
	kinds := map[string]func(j *jobFile, i int){
		"more memory than is free": func(j *jobFile, i int) { j.memory = 600 + i },
		"a node that is not there": func(j *jobFile, i int) {
			j.group = fmt.Sprintf("constraint {\nattribute = \"${meta.rack}\"\nvalue = \"r%d\"\n}", i)
		},
		"a port that is taken": func(j *jobFile, i int) { j.memory, j.group = 1+i, "network {\nport \"p\" { static = 80 }\n}" },
		"room on every node":   func(j *jobFile, _ int) { j.kind, j.memory = "system", 600 },
		"room for their data":  func(j *jobFile, _ int) { j.memory, j.group = 600, `volume "v" { source = "data" }` },
	}
	for name, vary := range kinds {
		t.Run(name, func(t *testing.T) {
			cost := func(waiting int) (work int) {
				w := newWorld(t)
				w.join("a", 1000, "dc1", nil)
				holder := simpleJob("holder", 1)
				holder.memory, holder.group = 500, "network {\nport \"p\" { static = 80 }\n}"
				w.mustSubmit(holder)
				w.drive()
				for i := range waiting {
					j := simpleJob(fmt.Sprint("waits-", i), 1)
					vary(&j, i)
					w.mustSubmit(j)
				}
				small := simpleJob("small", 1)
				small.kind, small.job = "batch", "parameterized { meta_optional = [\"m\"] }"
				w.mustSubmit(small)
				run := func() (passes int) {
					w.now = w.now.Add(time.Millisecond)
					w.trigger("small", 1, "")
					placing, _ := w.drive()
					for _, a := range w.Node("a").Live {
						if a.Placed.Run != "" {
							w.report(a, pb.Status_complete, pb.Status_undecided)
						}
					}
					ending, _ := w.drive()
					return placing + ending
				}
				run() // the first to end has each waiting job held against the node, once
				w.planner.requestsTested = 0
				return run() + run() + w.planner.requestsTested
			}
			if few, many := cost(2), cost(200); many != few {
				t.Errorf("two runs cost %d passes and tests of room beside 2 waiting jobs, and %d beside 200", few, many)
			}
		})
	}
}
