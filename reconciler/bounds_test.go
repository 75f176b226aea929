package reconciler

import (
	"cmp"
	"fmt"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"muster/pb"
	"muster/store"
)

// These tests check that no job can stall the leader, or take unbounded memory or history.

// bytesAllocated returns how many bytes f allocates, whether or not they stay live.
func bytesAllocated(f func()) uint64 {
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	f()
	runtime.ReadMemStats(&after)
	return after.TotalAlloc - before.TotalAlloc
}

// jobWithHundredGroups returns a job whose allocs are too large for the nodes of joinMany.
func jobWithHundredGroups(name, kind string, count int) jobFile {
	j := jobFile{name: name, kind: kind, count: count, command: "x", memory: 2000}
	for i := range 100 {
		j.groups = append(j.groups, fmt.Sprint("g", i))
	}
	return j
}

func TestSlotsThatWaitTakeNoMemory(t *testing.T) {
	const nodes = 10
	withData := simpleJob("huge", 1_000_000)
	withData.memory = 2000
	withData.groupHCL = dataVolumeHCL

	for name, j := range map[string]jobFile{
		"service":          jobWithHundredGroups("huge", "service", 1_000_000),
		"service and data": withData,
		"batch":            jobWithHundredGroups("huge", "batch", 1_000_000),
		"sysbatch":         jobWithHundredGroups("huge", "sysbatch", 1),
	} {
		t.Run(name, func(t *testing.T) {
			tc := newTestCluster(t)
			tc.joinMany(nodes)
			tc.mustSubmit(j)
			job := tc.Job(keyOf("huge"))
			if job.Spec().Batch() {
				tc.trigger("huge", 2000, "")
			}

			var previewed []*pb.Waiting
			bytes := bytesAllocated(func() {
				_, previewed = tc.preview(tc.Change(job.Key, tc.now, ""), keysPerJob)
				tc.reconcileUnchecked()
			})
			if bytes > 30<<20 {
				t.Errorf("a preview and the plans allocated %d MiB", bytes>>20)
			}

			want := uint32(j.count)
			if job.Spec().PerNode() {
				want = nodes
			}
			if previewed[0].Count != want || job.Waiting[0].Count != want {
				t.Errorf("the preview counts %d slots that wait and the plan %d, want %d",
					previewed[0].Count, job.Waiting[0].Count, want)
			}
		})
	}
}

func TestALongBacklogIsWorkedOffInOrder(t *testing.T) {
	tc := newTestCluster(t)
	tc.join("a", 1000, "dc1", nil)
	j := jobWithHundredGroups("queue", "batch", 0)
	j.jobHCL = parameterizedHCL
	tc.mustSubmit(j)
	tc.trigger("queue", 90, "")
	tc.reconcileUnchecked()

	ended := tc.Job(keyOf("queue")).EndedRuns()
	inOrder := slices.IsSortedFunc(ended, func(a, b *store.Run) int { return cmp.Compare(a.Revision, b.Revision) })
	if len(ended) != 90 || !inOrder {
		t.Errorf("%d of 90 runs have ended; in order: %t", len(ended), inOrder)
	}
}

// The store in memory refuses a transaction that etcd would, and that fails the test.
func TestAPlanStaysWithinTheLimitOfARequest(t *testing.T) {
	for name, meta := range map[string]string{"plain": "m", "escaped": "\x01"} {
		t.Run(name, func(t *testing.T) {
			tc := newTestCluster(t)
			j := simpleJob("heavy", 1)
			j.kind = "batch"
			j.jobHCL = parameterizedHCL + "\nnotify { url = \"http://127.0.0.1/\" }"
			tc.mustSubmit(j)
			tc.trigger("heavy", 1000, strings.Repeat(meta, 12<<10))
			tc.reconcileUnchecked()

			tc.must(tc.changeJob("heavy", (*store.Change).StopJob))
			tc.reconcileUnchecked()
			if len(tc.Job(keyOf("heavy")).LiveRuns()) > 0 {
				t.Error("runs are still live")
			}
		})
	}
}

func TestHugeJobsDoNotHoldUpASmallOne(t *testing.T) {
	tc := newTestCluster(t)
	tc.joinMany(200)
	for _, name := range []string{"huge-1", "huge-2", "huge-3"} {
		j := simpleJob(name, 50_000)
		j.jobHCL = "priority = 55"
		tc.mustSubmit(j)
	}
	for range 8 {
		tc.must(tc.Commit(tc.plan().Changes...))
	}

	tc.now = tc.now.Add(time.Second)
	tc.mustSubmit(simpleJob("small", 2))
	tc.must(tc.Commit(tc.plan().Changes...))
	if tc.Job(keyOf("small")).LiveCount() != 2 {
		t.Error("the small job was not in the very next plan")
	}
}

func TestRoomThatIsFreedWhileAnIndexIsBeingBuiltIsNotMissed(t *testing.T) {
	const nodes = 5 * slotsPerKey
	tc := newTestCluster(t)
	tc.joinMany(nodes)
	filler := simpleJob("filler", nodes)
	filler.memory = 600
	tc.mustSubmit(filler)
	tc.settle()

	// With this limit, the system job's index takes several plans to build.
	tc.planLimit = 1
	tc.elect()
	probe := simpleJob("probe", 1)
	probe.kind = "system"
	probe.memory = 600
	tc.mustSubmit(probe)
	for tc.planner.indexes[keyOf("probe")] == nil {
		tc.commit(tc.plan())
	}

	for _, a := range tc.allocs() {
		tc.report(a, pb.Status_failed, pb.Status_undecided)
	}
	tc.reconcile()
	if placed := tc.Job(keyOf("probe")).LiveCount(); placed != nodes {
		t.Errorf("probe is on %d of %d nodes", placed, nodes)
	}
}

func TestAServiceThatCrashesForDaysWritesLittleAndKeepsLittle(t *testing.T) {
	const slots = 20
	tc := newTestCluster(t)
	tc.joinMany(3)
	tc.mustSubmit(simpleJob("web", slots))

	var attempts []time.Time
	tc.beforeCommit = func(plan Plan) {
		for _, c := range plan.Changes {
			for range c.Place {
				attempts = append(attempts, tc.now)
			}
		}
	}
	tc.reconcile()
	for tc.now.Before(startTime.Add(48 * time.Hour)) {
		for _, a := range tc.allocsWhere((*store.Alloc).Wanted) {
			tc.report(a, pb.Status_failed, pb.Status_undecided)
		}
		tc.reconcile()
		tc.now, _ = tc.planner.Next()
		tc.reconcile()
	}

	// The delay doubles from 30s to 1h, which takes seven attempts.
	if most := slots * (48 + 8); len(attempts) > most || len(attempts) < most*3/4 {
		t.Errorf("%d attempts in two days, want nearly %d", len(attempts), most)
	}
	if retryTimes := slices.Compact(attempts[slots : 2*slots]); len(retryTimes) < slots/2 {
		t.Errorf("slots that failed together came back at only %d different times", len(retryTimes))
	}
	if keys := len(tc.Keys()); keys > slots*8+120 {
		t.Errorf("the store holds %d keys", keys)
	}
}

func TestAutoRevertFindsTheNewestStableOfHundredsOfVersions(t *testing.T) {
	tc := newTestCluster(t)
	tc.join("a", 1000, "dc1", nil)
	j := simpleJob("web", 1)
	j.groupHCL = "update { auto_revert = true }"
	for i := range 257 {
		j.command = fmt.Sprint("good-", i)
		tc.mustSubmit(j)
		tc.settle()
	}

	j.command = "bad"
	tc.mustSubmit(j)
	tc.reconcile()
	job := tc.Job(keyOf("web"))
	tc.report(job.Slots[store.SlotID{Group: "app"}].Last(), pb.Status_running, pb.Status_unhealthy)
	tc.settle()

	if command := job.Spec().Groups[0].Tasks[0].GetRawExec().Command; job.Record.Version != 258 || command != "good-256" {
		t.Errorf("version %d runs %q", job.Record.Version, command)
	}
	if numbers := job.VersionNumbers(); len(numbers) != 20 || numbers[0] != 239 {
		t.Errorf("the versions kept are %v", numbers)
	}
}
