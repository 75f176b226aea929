package store

import (
	"errors"
	"fmt"
	"runtime"
	"slices"
	"testing"
	"time"

	"pgregory.net/rapid"

	"muster/internal/testing/expect"
	"muster/internal/testing/property"
	"muster/pb"
)

// link returns the key of one job of a chain.
func link(i int) JobKey { return JobKey{Namespace: "default", Name: fmt.Sprint("job-", i)} }

// submitAfter submits a job, and returns how many guards its transaction has.
func submitAfter(m *Memory, key JobKey, after ...string) (guards int, err error) {
	c := m.Change(key, time.Now(), "tester")
	if _, err := c.Submit("id", batchSpec(key, after...), nil); err != nil {
		return 0, err
	}
	return len(txnOf([]*Change{c}).guards), m.Commit(c)
}

// It is not parallel, as it counts the allocations of the whole process.
func TestAChainCostsInProportionToItsLength(t *testing.T) {
	for name, order := range map[string]func(i, n int) int{
		"first to last": func(i, _ int) int { return i },
		"last to first": func(i, n int) int { return n - 1 - i },
		"odd ones last": func(i, n int) int { return 2*i%n + 2*i/n },
	} {
		bytesPerJob := func(n int) uint64 {
			var before, after runtime.MemStats
			runtime.ReadMemStats(&before)
			m, maxGuards := NewMemory(), 0
			for i := range 2 * n { // the second round changes nothing
				job := order(i%n, n)
				guards, err := submitAfter(m, link(job), link(job-1).Name)
				expect.NoError(t, err)
				maxGuards = max(maxGuards, guards)
			}
			runtime.ReadMemStats(&after)
			if maxGuards > 2 {
				t.Errorf("%s: a submit in a chain of %d has %d guards", name, n, maxGuards)
			}
			return (after.TotalAlloc - before.TotalAlloc) / uint64(n)
		}
		short, long := bytesPerJob(100), bytesPerJob(1000)
		t.Logf("%s: %d bytes a job for 100 jobs, %d for 1,000", name, short, long)
		if long > 2*short {
			t.Errorf("%s: ten times the length costs %d times as much for each job", name, long/short)
		}
	}
}

func TestExactlyTheSubmitsThatCloseACycleAreRefused(t *testing.T) {
	property.Check(t, func(t *rapid.T) {
		m, model := NewMemory(), map[string][]string{}
		var reaches func(from []string, to string) bool
		reaches = func(from []string, to string) bool {
			return slices.ContainsFunc(from, func(name string) bool { return name == to || reaches(model[name], to) })
		}
		names := rapid.Map(rapid.IntRange(0, 11), func(i int) string { return link(i).Name })
		for range 60 {
			key := JobKey{Namespace: "default", Name: names.Draw(t, "job")}
			if m.Job(key) != nil && rapid.IntRange(0, 9).Draw(t, "purge") == 9 {
				c := m.Change(key, time.Now(), "")
				c.Purge = true
				if err := m.Commit(c); err != nil {
					t.Fatal(err)
				}
				delete(model, key.Name)
				continue
			}
			after := rapid.SliceOfNDistinct(names, 0, 3, rapid.ID).Draw(t, "after")
			_, err := submitAfter(m, key, after...)
			if cycle := reaches(after, key.Name); cycle != (err != nil) {
				t.Fatalf("got %v, where the model has a cycle: %t", err, cycle)
			}
			if err == nil {
				model[key.Name] = after
			}
		}
		for earlier, followers := range m.followers {
			for name := range followers {
				if !slices.Contains(model[name], earlier.Name) {
					t.Fatalf("the index still has %s after %s", name, earlier.Name)
				}
			}
		}
	})
}

func TestARevertThatClosesALongCycleIsRefusedBriefly(t *testing.T) {
	m := NewMemory()
	_, err := submitAfter(m, link(0), link(99).Name)
	expect.NoError(t, err)
	_, err = submitAfter(m, link(0))
	expect.NoError(t, err)
	for i := 1; i < 100; i++ {
		_, err = submitAfter(m, link(i), link(i-1).Name)
		expect.NoError(t, err)
	}
	_, err = m.Change(link(0), time.Now(), "tester").Revert(m.Job(link(0)).Versions[0])
	expect.Contains(t, fmt.Sprint(err),
		"itself: job-0 after job-99 after job-98", "job-95 after 89 more jobs after job-5", "job-1 after job-0")
}

// The two submits are for different jobs, and neither names the other's.
func testRacingHalves(t *testing.T, st *Store) {
	expect.NoError(t, submitSpec(t.Context(), st, batchSpec(link(1), link(0).Name)))
	expect.NoError(t, submitSpec(t.Context(), st, batchSpec(link(3), link(2).Name)))
	halves := []*pb.JobSpec{batchSpec(link(2), link(1).Name), batchSpec(link(0), link(3).Name)}
	errs := queueUp(t, st, chainLock("default"), len(halves), func(i int) error { return submitSpec(t.Context(), st, halves[i]) })
	if _, refused := errors.AsType[Refusal](errs[1]); errs[0] != nil || !refused {
		t.Errorf("got %v", errs)
	}
}
