package store

import (
	"cmp"
	"fmt"
	"slices"
	"testing"
	"time"

	"google.golang.org/protobuf/proto"
	"pgregory.net/rapid"

	"muster/internal/testing/expect"
	"muster/internal/testing/property"
	"muster/pb"
)

// Keys may come and go in any order, as they do while a mirror is loaded.
func TestAJobsRanksAreRightWhateverOrderItsKeysComeIn(t *testing.T) {
	settled := []*pb.TaskStatus{{Name: "setup", State: pb.TaskStatus_complete}} // which only the spec can tell
	setup := &pb.Task{Name: "setup", Lifecycle: &pb.Lifecycle{Hook: pb.Lifecycle_prestart}}
	choices := map[string][]proto.Message{
		web.version(0): {&pb.Version{Spec: &pb.JobSpec{Groups: []*pb.Group{{Name: "app", Tasks: []*pb.Task{setup}}}}}},
	}
	for i, run := range []string{"r", "s"} {
		number := uint32(i + 1)
		choices[web.item(runKind, run)] = []proto.Message{
			&pb.Run{Id: run, Number: number, State: pb.Run_pending},
			&pb.Run{Id: run, Number: number, State: pb.Run_failed},
		}
	}
	for i := range 6 {
		id := fmt.Sprint(i)
		choices[web.item(placedKind, id)] = []proto.Message{
			&pb.Placed{Group: "app", Node: "a", Run: []string{"", "r", "s"}[i%3], Attempt: uint32(i)},
		}
		choices[web.item(intentKind, id)] = []proto.Message{
			&pb.Intent{Stop: pb.Intent_replaced},
			&pb.Intent{UnknownUntil: pb.Time(time.Unix(1, 0))},
		}
		choices[web.item(statusKind, id)] = []proto.Message{
			&pb.Status{State: pb.Status_running, Health: pb.Status_healthy, Tasks: settled},
			&pb.Status{State: pb.Status_failed, Cause: "it crashed"},
		}
	}

	property.Check(t, func(t *rapid.T) {
		m := NewMemory()
		for range 80 {
			var write txn
			key := rapid.SampledFrom(sortedKeys(choices)).Draw(t, "key")
			if rapid.IntRange(0, 4).Draw(t, "delete") == 4 {
				write.delete(key)
			} else {
				write.put(key, rapid.SampledFrom(choices[key]).Draw(t, "record"))
			}
			if err := m.commit(&write); err != nil {
				t.Fatal(err)
			}
			if job := m.jobs[web]; job != nil {
				checkRanks(t, m.State, job)
			}
		}
	})
}

// checkRanks compares a job's index with a look at each of its allocs.
func checkRanks(t *rapid.T, s *State, job *Job) {
	var all []*Alloc
	for _, slot := range job.Slots {
		all = append(all, slot.Allocs...)
	}
	for _, a := range all {
		if want := job.classOf(a); a.class != want {
			t.Fatalf("alloc %s is filed as %+v, want %+v", a.ID, a.class, want)
		}
	}
	slices.SortFunc(all, func(a, b *Alloc) int {
		return cmp.Or(
			cmp.Compare(a.Rank(), b.Rank()),
			cmp.Compare(job.RunNumber(b.Placed.Run), job.RunNumber(a.Placed.Run)),
			a.Slot().Compare(b.Slot()),
			cmp.Compare(b.Placed.Attempt, a.Placed.Attempt),
		)
	})
	if !slices.Equal(slices.Collect(job.Allocs()), all) {
		t.Fatalf("the index does not hold the job's %d allocs in order", len(all))
	}
	for c := ConditionHealthy; c < conditionCount; c++ {
		inCondition := slices.DeleteFunc(slices.Clone(all), func(a *Alloc) bool { return conditionOf(a) != c })
		if job.InCondition(c) != len(inCondition) {
			t.Fatalf("the job counts %d allocs in condition %d, and has %d", job.InCondition(c), c, len(inCondition))
		}
	}
	if s.allocsByID.len() != len(all) || s.allocsByNode["a"].len() != len(all) {
		t.Fatalf("the state's indexes do not hold the job's %d allocs", len(all))
	}
}

func TestAScanLetsAWriterInAndPassesOverWhatItDeletes(t *testing.T) {
	t.Parallel()
	st := lead(t, startEtcd(t), "a")
	var ids []string
	for i := range 3 * ScanBatch {
		ids = append(ids, fmt.Sprintf("%04d", i))
	}
	_, err := submit(st, web, 1)
	expect.NoError(t, err)
	expect.NoError(t, place(st, ids...))

	var snapshot []*Alloc
	st.View(func(s *State) { snapshot = slices.Collect(s.Allocs()) })
	// The write returns only if no view is open between two batches.
	withWrite := func(yield func(*Alloc) bool) {
		for i, a := range snapshot {
			if i == ScanBatch {
				expect.NoError(t, st.Commit(draft(st, web, func(_ *State, c *Change) { c.Collect = ids[2*ScanBatch:] })))
			}
			if !yield(a) {
				return
			}
		}
	}
	var visited []string
	Scan(st.Mirror, withWrite, func(_ *State, a *Alloc) bool {
		visited = append(visited, a.ID)
		return true
	})
	if !slices.Equal(visited, ids[:2*ScanBatch]) {
		t.Errorf("the scan visited %d allocs, want the first %d", len(visited), 2*ScanBatch)
	}
}

func TestAHistoryThatAReaderHoldsNeverChanges(t *testing.T) {
	m, now := NewMemory(), time.Unix(1e9, 0)
	c := m.Change(web, now, "")
	_, err := c.Submit("id", specOf(web, 1), nil)
	expect.NoError(t, err)
	expect.NoError(t, m.Commit(c))

	held := map[*History][]Event{}
	capacity := jobHistory(web).capacity()
	for i := range 3 * capacity {
		c := m.Change(web, now, "")
		c.Log(pb.Event_job, "event %d", i)
		expect.NoError(t, m.Commit(c))
		history := m.JobHistories(web)[0]
		held[history] = slices.Clone(history.Events)
	}
	for history, events := range held {
		if !slices.Equal(history.Events, events) {
			t.Fatalf("the history of revision %d has changed", history.revision)
		}
	}
	if m.EventCount("") != capacity || m.EventCount(web.Namespace) != capacity || m.historiesByTime.len() != 1 {
		t.Errorf("there are %d events in %d histories", m.EventCount(""), m.historiesByTime.len())
	}
}
