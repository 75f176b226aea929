package control

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"sync"
	"testing"

	"google.golang.org/grpc/status"

	"muster/internal/testing/expect"
	"muster/pb"
	"muster/store"
)

func TestReads(t *testing.T) {
	f := newFixture(startLeader(t))
	t.Run("pages add up to the list", f.testPages)
	t.Run("a status shows the allocs that matter most", f.testStatusLimit)
	t.Run("the console pages events by offset", f.testEventOffsets)
	t.Run("a short id is ambiguous", f.testAmbiguousID)
	t.Run("a list misses nothing beside a writer", f.testReadsBesideWrites) // which changes the fixture
}

// lister returns the names on one page of a list, and the next page's token.
type lister func(size uint32, token string) ([]string, string)

func (list lister) all(size uint32) []string {
	names, token := list(size, "")
	for token != "" {
		var more []string
		more, token = list(size, token)
		names = append(names, more...)
	}
	return names
}

func (f *fixture) allocLister(job *pb.JobRef, node string) lister {
	return func(size uint32, token string) ([]string, string) {
		list, err := f.ListAllocs(f.ctx, &pb.ListAllocsRequest{Job: job, Node: node, PageSize: size, PageToken: token})
		expect.NoError(f.t, err)
		return mapSlice(list.Allocs, (*pb.Alloc).GetId), list.NextPageToken
	}
}

// allocsWhere finds allocs by way of the jobs' slots, and so without any index.
func (f *fixture) allocsWhere(keep func(*store.Alloc) bool) []*store.Alloc {
	var allocs []*store.Alloc
	f.Store.View(func(state *store.State) {
		for _, key := range f.jobs {
			for _, slot := range state.Job(key).Slots {
				allocs = slices.AppendSeq(allocs, filter(slices.Values(slot.Allocs), keep))
			}
		}
	})
	return allocs
}

func (f *fixture) sortedIDsWhere(keep func(*store.Alloc) bool) []string {
	return slices.Sorted(slices.Values(mapSlice(f.allocsWhere(keep), allocID)))
}

func allocID(a *store.Alloc) string { return a.ID }

func (f *fixture) testPages(t *testing.T) {
	large, batch := f.jobs[0], f.jobs[1]
	jobs := slices.SortedFunc(slices.Values(f.jobs), store.JobKey.Compare)
	for name, test := range map[string]struct {
		list lister
		want []string
	}{
		"all allocs":    {f.allocLister(nil, ""), f.sortedIDsWhere(func(*store.Alloc) bool { return true })},
		"a large job's": {f.allocLister(refOf(large), ""), f.sortedIDsWhere(func(a *store.Alloc) bool { return a.Job.Key == large })},
		"a small job's": {f.allocLister(refOf(batch), ""), f.sortedIDsWhere(func(a *store.Alloc) bool { return a.Job.Key == batch })},
		"a node's": {
			f.allocLister(nil, "node-3"),
			f.sortedIDsWhere(func(a *store.Alloc) bool { return a.Placed.Node == "node-3" }),
		},
		"a namespace's": {
			f.allocLister(&pb.JobRef{Namespace: "team"}, ""),
			f.sortedIDsWhere(func(a *store.Alloc) bool { return a.Job.Key.Namespace == "team" }),
		},
		"jobs": {func(size uint32, token string) ([]string, string) {
			list, err := f.ListJobs(f.ctx, &pb.ListJobsRequest{PageSize: size, PageToken: token})
			expect.NoError(t, err)
			return mapSlice(list.Jobs, func(j *pb.Job) string { return j.Namespace + "/" + j.Name }), list.NextPageToken
		}, mapSlice(jobs, store.JobKey.String)},
		"runs": {func(size uint32, token string) ([]string, string) {
			list, err := f.ListRuns(f.ctx, &pb.ListRunsRequest{Job: refOf(batch), PageSize: size, PageToken: token})
			expect.NoError(t, err)
			return mapSlice(list.Runs, func(r *pb.Run) string { return fmt.Sprint(r.Number) }), list.NextPageToken
		}, []string{"8", "7", "6", "5", "4", "3", "2", "1"}},
		"variables": {func(size uint32, token string) ([]string, string) {
			req := &pb.ListVariablesRequest{Namespace: "default", Prefix: "/dir0", PageSize: size, PageToken: token}
			list, err := f.ListVariables(f.ctx, req)
			expect.NoError(t, err)
			return mapSlice(list.Variables, (*pb.Variable).GetPath), list.NextPageToken
		}, []string{"dir0/0", "dir0/12", "dir0/24"}},
	} {
		for _, size := range []uint32{0, uint32(len(test.want)/3 + 1), uint32(len(test.want))} {
			if got := test.list.all(size); !slices.Equal(got, test.want) {
				t.Errorf("%s in pages of %d: got %d items, want %d in order", name, size, len(got), len(test.want))
			}
		}
	}
}

func (f *fixture) testStatusLimit(t *testing.T) {
	for _, key := range f.jobs {
		allocs := f.allocsWhere(func(a *store.Alloc) bool { return a.Job.Key == key })
		inOrder := func(a, b *store.Alloc) int { return a.Order().Compare(b.Order()) }
		slices.SortFunc(allocs, func(a, b *store.Alloc) int {
			return cmp.Or(cmp.Compare(a.RankWithFailures(), b.RankWithFailures()), inOrder(a, b))
		})
		for _, limit := range []int{1, 5, 20, 40, store.ScanBatch + 1, 1 << 20} {
			want := mapSlice(slices.SortedFunc(slices.Values(firstN(allocs, limit)), inOrder), allocID)
			job, err := f.GetJob(f.ctx, &pb.GetJobRequest{Job: refOf(key), MaxAllocs: uint32(limit)})
			expect.NoError(t, err)
			got := mapSlice(job.Allocs, (*pb.Alloc).GetId)
			if !slices.Equal(got, want) || int(job.AllocsOmitted) != len(allocs)-len(want) {
				t.Errorf("%s with at most %d allocs shows %d and omits %d, or the wrong ones",
					key, limit, len(got), job.AllocsOmitted)
			}
		}
	}
}

func (f *fixture) testEventOffsets(t *testing.T) {
	console := NewConsole(f.Server)
	find := func(text string, offset uint32) string {
		found, err := console.FindEvents(f.ctx, &pb.FindRequest{Text: text, Offset: offset, Limit: 10})
		expect.NoError(t, err)
		return found.String()
	}
	// Every event has an "e" in its kind, its author or its message, and a search looks at them all.
	for offset := uint32(0); offset < 250; offset += 25 {
		if got, want := find("", offset), find("e", offset); got != want {
			t.Errorf("from %d the index gives %s, and a search %s", offset, got, want)
		}
	}
}

func (f *fixture) testAmbiguousID(t *testing.T) {
	ids := f.sortedIDsWhere(func(a *store.Alloc) bool { return a.ID[0] == 'a' })
	_, err := f.GetAlloc(f.ctx, &pb.GetAllocRequest{Id: "A"})
	want := fmt.Sprintf("%s, %s, %s and %d more", ids[0], ids[1], ids[2], len(ids)-3)
	expect.Contains(t, status.Convert(err).Message(), want)
}

// Under the race detector, this also shows that no reader touches the state outside a view.
func (f *fixture) testReadsBesideWrites(t *testing.T) {
	lasting := f.sortedIDsWhere(func(*store.Alloc) bool { return true })
	console := NewConsole(f.Server)
	passing := store.JobKey{Namespace: "default", Name: "passing"}

	writing, stop := context.WithCancel(f.ctx)
	var readers sync.WaitGroup
	defer readers.Wait()
	defer stop()
	for _, read := range []func() error{
		func() error {
			listed := f.allocLister(nil, "").all(1000)
			for _, id := range lasting {
				if _, found := slices.BinarySearch(listed, id); !found {
					return fmt.Errorf("alloc %s is missing", id)
				}
			}
			return nil
		},
		bind(f.ctx, f.GetJob, &pb.GetJobRequest{Job: refOf(passing)}),
		bind(f.ctx, f.ListRuns, &pb.ListRunsRequest{Job: refOf(passing)}),
		bind(f.ctx, f.ListAllocs, &pb.ListAllocsRequest{Job: refOf(passing)}),
		bind(f.ctx, console.FindAllocs, &pb.FindRequest{Text: "passing"}),
		bind(f.ctx, console.FindEvents, &pb.FindRequest{}),
		bind(f.ctx, console.GetOverview, &pb.GetOverviewRequest{}),
	} {
		readers.Go(func() {
			for writing.Err() == nil {
				if err := read(); err != nil && !isNotFound(err) {
					t.Error(err)
					return
				}
			}
		})
	}

	for range 3 {
		f.addJob(passing, pb.JobSpec_batch, 1)
		run := &pb.Run{Trigger: pb.Run_manual, Due: pb.Time(f.now)}
		f.change(passing, func(c *store.Change) { c.Launch(run) })
		f.fillSlots(passing, run.Id, 2*store.ScanBatch)
		f.change(passing, func(c *store.Change) { c.Purge = true })
	}
}

func TestARunMayBePurgedWhileItsSlotsAreCounted(t *testing.T) {
	f := newFixture(startLeader(t))
	key := store.JobKey{Namespace: "default", Name: "passing"}
	f.addJob(key, pb.JobSpec_batch, 1)
	record := &pb.Run{Trigger: pb.Run_manual, Due: pb.Time(f.now)}
	f.change(key, func(c *store.Change) { c.Launch(record) })
	f.fillSlots(key, record.Id, 2)

	var run *store.Run
	f.Store.View(func(state *store.State) { run = state.Run(record.Id) })
	purge := sync.OnceFunc(func() { f.change(key, func(c *store.Change) { c.Purge = true }) })
	if progress := progressOf(run, purge); progress != nil {
		t.Errorf("the run is %s", progress)
	}
}
