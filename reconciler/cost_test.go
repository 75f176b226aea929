package reconciler

import (
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"

	"google.golang.org/protobuf/proto"

	"muster/pb"
	"muster/store"
)

// These tests check that the cost of a change does not grow with what it does not touch. They count
// work, and never time it.

func TestOneStatusReportCostsTheSameInAHugeJob(t *testing.T) {
	cost := func(count int) float64 {
		tc := newTestCluster(t)
		tc.joinMany(50)
		tc.mustSubmit(simpleJob("web", count))
		tc.reconcileUnchecked()

		unreported := tc.allocs()
		return testing.AllocsPerRun(20, func() {
			tc.report(unreported[0], pb.Status_running, pb.Status_healthy)
			tc.reconcileUnchecked()
			unreported = unreported[1:]
		})
	}
	if small, huge := cost(100), cost(20_000); huge > 1.5*small {
		t.Errorf("a report takes %.0f allocations in a job of 100, and %.0f in one of 20,000", small, huge)
	}
}

func TestFlappingNodesMarkEachSystemJobOnceAndWriteNothing(t *testing.T) {
	const jobs, nodes = 30, 40
	tc := newTestCluster(t)
	tc.joinMany(nodes)
	for i := range jobs {
		j := simpleJob(fmt.Sprint("agent-", i), 1)
		j.kind = "system"
		tc.mustSubmit(j)
	}
	tc.reconcileUnchecked()
	tc.runAgents(everyAlloc)
	tc.reconcileUnchecked()

	for range 25 {
		for _, n := range tc.Nodes() {
			tc.Note(store.NoteOnline(false, n.Name), store.NoteOnline(true, n.Name))
		}
	}
	passes, keys := tc.reconcileUnchecked()
	if passes != jobs || keys != 0 {
		t.Errorf("a thousand flaps made %d passes and wrote %d keys; want %d and 0", passes, keys, jobs)
	}
}

func TestABacklogCostsNoWritesAndIsServedInOrder(t *testing.T) {
	const jobs = 20_000
	tc := newTestCluster(t)
	tc.join("a", 1000, "dc1", nil)
	tc.must(tc.UpdateSettings(&pb.Settings{Preemption: new(false)}))

	// Each job fills the node. The file is read only once, as that is slow.
	file := jobFile{name: "job", kind: "batch", groups: []string{"g"}, count: 1, command: "x", memory: 1000}
	template, _, err := file.read()
	tc.must(err)
	submit := func(name string, priority uint32) {
		tc.now = tc.now.Add(time.Millisecond)
		spec := proto.CloneOf(template)
		spec.Name = name
		spec.Priority = priority
		tc.must(tc.changeJob(name, func(c *store.Change) (pb.Receipt_Effect, error) {
			_, err := c.Submit(name, spec, nil)
			tc.must(err)
			return c.Trigger(&pb.Run{Trigger: pb.Run_submit})
		}))
	}
	for i := range jobs {
		submit(fmt.Sprint("job-", jobs-i), 50) // The order of their names is not that of their age.
	}
	tc.reconcileUnchecked()

	submit("urgent", 55)
	_, keys := tc.reconcileUnchecked()
	if keys != 0 {
		t.Errorf("a job that waits wrote %d keys", keys)
	}

	var order []string
	for range 4 {
		for _, a := range tc.Node("a").Assigned {
			order = append(order, a.Job.Key.Name)
			tc.report(a, pb.Status_complete, pb.Status_undecided)
		}
		passes, keys := tc.reconcileUnchecked()
		if passes > 10 || keys > 3 {
			t.Errorf("the end of one run made %d passes and wrote %d keys", passes, keys)
		}
	}
	if want := []string{"job-20000", "urgent", "job-19999", "job-19998"}; !slices.Equal(order, want) {
		t.Errorf("they ran as %q, want %q", order, want)
	}

	// Once the backlog is at its limit, a further job is refused.
	liveRuns := jobs + 1 - len(order)
	for i := 1; liveRuns < store.MaxBacklog; i++ {
		c := tc.Change(keyOf(fmt.Sprint("job-", i)), tc.now, "tester")
		for len(c.Runs) < 50 && liveRuns < store.MaxBacklog {
			c.Launch(&pb.Run{Trigger: pb.Run_manual, Due: pb.Time(tc.now)})
			liveRuns++
		}
		tc.must(tc.Commit(c))
	}
	oneTooMany := simpleJob("one-too-many", 1)
	oneTooMany.kind = "batch"
	_, err = tc.submit(oneTooMany)
	if _, refused := errors.AsType[store.Refusal](err); !refused || tc.Job(keyOf("one-too-many")) != nil {
		t.Errorf("a submit past the backlog gave %v", err)
	}
}

func TestARunCostsTheSameHoweverManyJobsWaitForOtherThings(t *testing.T) {
	// Each of these makes the i-th job wait for something that the end of a
	// small run does not bring.
	reasons := map[string]func(j *jobFile, i int){
		"more memory than is free": func(j *jobFile, i int) {
			j.memory = 600 + i
		},
		"a node that is not there": func(j *jobFile, i int) {
			j.groupHCL = fmt.Sprintf("constraint {\nattribute = \"${meta.rack}\"\nvalue = \"r%d\"\n}", i)
		},
		"a port that is taken": func(j *jobFile, i int) {
			j.memory = 1 + i
			j.groupHCL = staticPortHCL
		},
		"room on every node": func(j *jobFile, _ int) {
			j.kind = "system"
			j.memory = 600
		},
		"room for their data": func(j *jobFile, _ int) {
			j.memory = 600
			j.groupHCL = dataVolumeHCL
		},
	}
	for name, makeWait := range reasons {
		t.Run(name, func(t *testing.T) {
			few, many := costOfTwoRuns(t, 2, makeWait), costOfTwoRuns(t, 200, makeWait)
			if many != few {
				t.Errorf("two runs cost %d passes and tests of room beside 2 waiting jobs, and %d beside 200", few, many)
			}
		})
	}
}

// costOfTwoRuns returns how many passes and tests of room two small runs take, on a node that some
// other jobs wait for.
func costOfTwoRuns(t *testing.T, waitingJobs int, makeWait func(j *jobFile, i int)) int {
	tc := newTestCluster(t)
	tc.join("a", 1000, "dc1", nil)
	occupant := simpleJob("occupant", 1)
	occupant.memory = 500
	occupant.groupHCL = staticPortHCL
	tc.mustSubmit(occupant)
	tc.reconcileUnchecked()

	for i := range waitingJobs {
		j := simpleJob(fmt.Sprint("waits-", i), 1)
		makeWait(&j, i)
		tc.mustSubmit(j)
	}
	small := simpleJob("small", 1)
	small.kind = "batch"
	small.jobHCL = parameterizedHCL
	tc.mustSubmit(small)

	// The first run to end has each waiting job tested against the node, once.
	tc.completeOneRun("small")
	tc.planner.requestsTested = 0

	passes := tc.completeOneRun("small")
	passes += tc.completeOneRun("small")
	return passes + tc.planner.requestsTested
}

// completeOneRun triggers a job, and has its work on node a succeed. It returns how
// many passes that took.
func (tc *testCluster) completeOneRun(job string) int {
	tc.now = tc.now.Add(time.Millisecond)
	tc.trigger(job, 1, "")
	placing, _ := tc.reconcileUnchecked()

	for _, a := range tc.Node("a").Assigned {
		if a.Placed.Run != "" {
			tc.report(a, pb.Status_complete, pb.Status_undecided)
		}
	}
	ending, _ := tc.reconcileUnchecked()
	return placing + ending
}
