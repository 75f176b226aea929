package control

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"sync"
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"muster/internal/testing/expect"
	"muster/pb"
	"muster/store"
)

// The size of the cluster that the benchmarks read.
const (
	benchNodes     = 1000
	benchSmallJobs = 5000
	benchSmallSize = 4
	benchHugeSize  = 100_000
	benchRuns      = 10_000
	benchTokens    = 5000
	benchVariables = 5000
	benchPageSize  = 50
)

func benchNode(i int) string { return fmt.Sprintf("node-%04d", i%benchNodes) }

// commitJob submits a job with one group, and lets more add to the same change.
func (l *testLeader) commitJob(key store.JobKey, kind pb.JobSpec_Type, count int, more func(*store.Change)) error {
	group := &pb.Group{Name: "app", Count: uint32(count), Tasks: []*pb.Task{{Name: "main"}}}
	spec := &pb.JobSpec{Namespace: key.Namespace, Name: key.Name, Type: kind, Groups: []*pb.Group{group}}
	return l.Store.ChangeJob(func(state *store.State) (*store.Change, error) {
		c := state.Change(key, time.Now(), "tester")
		_, err := c.Submit("id-"+key.Name, spec, nil)
		more(c)
		return c, err
	})
}

// runService submits a service, and fills its slots with allocs that are running.
func (l *testLeader) runService(name string, count int, seed uint64) error {
	return l.fillSlots(store.JobKey{Namespace: "default", Name: name}, pb.JobSpec_service, "", count, seed)
}

// fillSlots gives each slot of a job, or of one of its runs, an alloc that is running.
func (l *testLeader) fillSlots(key store.JobKey, kind pb.JobSpec_Type, run string, count int, seed uint64) error {
	const perCommit = 2000
	ids := rand.New(rand.NewPCG(seed, 0))
	running := &pb.Status{
		State:  pb.Status_running,
		Health: pb.Status_healthy,
		Tasks:  []*pb.TaskStatus{{Name: "main", State: pb.TaskStatus_running}},
	}
	for first := 0; first < count; first += perCommit {
		var placements []store.Placement
		var reports []store.StatusReport
		for i := first; i < min(count, first+perCommit); i++ {
			id, node := fmt.Sprintf("%016x", ids.Uint64()), benchNode(int(seed)+i)
			placed := &pb.Placed{Run: run, Group: "app", Index: uint32(i), Node: node, Cpu: 1, Memory: 1}
			placements = append(placements, store.Placement{Alloc: id, Placed: placed})
			reports = append(reports, store.StatusReport{Node: node, Alloc: id, Status: running})
		}
		if err := l.commitJob(key, kind, count, func(c *store.Change) { c.Place = placements }); err != nil {
			return err
		}
		if err := l.Store.PutStatuses(reports); err != nil {
			return err
		}
	}
	return nil
}

// startLargeCluster returns a leader with 220,000 allocs, and thousands of everything else that has a list.
func startLargeCluster(b *testing.B) *testLeader {
	const clients = 50
	l := startLeader(b)

	joins := map[string]store.NodeEdit{}
	for i := range benchNodes {
		joins[benchNode(i)] = func(r *pb.NodeRecord) (string, error) {
			r.Id = fmt.Sprintf("%04x-id", i)
			r.State = pb.NodeRecord_ready
			r.Info = &pb.NodeInfo{Timeout: durationpb.New(time.Minute), Capacity: &pb.Resources{Cpu: 4000, Memory: 4000}}
			r.Info.Disk = 1 << 20
			r.Info.Drivers = []string{"raw_exec"}
			return "joined", nil
		}
	}
	expect.NoError(b, l.Store.EditNodes(time.Now(), joins))

	expect.NoError(b, l.runService("huge", benchHugeSize, benchSmallJobs))
	l.concurrently(benchSmallJobs, clients, func(i int) error {
		return l.runService(fmt.Sprint("small-", i), benchSmallSize, uint64(i))
	})

	waiting := store.JobKey{Namespace: "default", Name: "waiting"}
	expect.NoError(b, l.commitJob(waiting, pb.JobSpec_service, 1, func(*store.Change) {}))
	l.Store.Note(store.NoteWaiting(waiting, []*pb.Waiting{{Kind: pb.Waiting_no_room, Group: "app", Count: 1}}))

	wide := store.JobKey{Namespace: "default", Name: "wide"}
	expect.NoError(b, l.commitJob(wide, pb.JobSpec_batch, benchHugeSize, func(*store.Change) {}))
	triggered, err := l.TriggerJob(l.ctx, &pb.TriggerJobRequest{Job: refOf(wide)})
	expect.NoError(b, err)
	expect.NoError(b, l.fillSlots(wide, pb.JobSpec_batch, triggered.Receipt.Run, benchHugeSize, benchSmallJobs+1))

	batch := store.JobKey{Namespace: etl.Namespace, Name: etl.Name}
	expect.NoError(b, l.commitJob(batch, pb.JobSpec_batch, 1, func(*store.Change) {}))
	l.concurrently(benchRuns, clients, func(int) error {
		_, err := l.TriggerJob(l.ctx, &pb.TriggerJobRequest{Job: etl})
		return err
	})
	l.concurrently(benchTokens, clients, func(int) error {
		_, err := l.CreateToken(l.ctx, &pb.CreateTokenRequest{Role: pb.TokenRecord_viewer})
		return err
	})
	l.concurrently(benchVariables, clients, func(i int) error {
		ref := &pb.VariableRef{Path: strconv.Itoa(i)}
		_, err := l.PutVariable(l.ctx, &pb.PutVariableRequest{Variable: ref, Items: map[string]string{"k": "v"}})
		return err
	})
	return l
}

// planOf asks for the plan of a file that replaces every alloc of a service.
func planOf(name string, count int) *pb.PlanJobRequest {
	text := fmt.Sprintf(`job %q {
  group "app" {
    count = %d
    task "main" {
      driver = "raw_exec"
      config { command = "true" }
      resources {
        cpu    = 1
        memory = 10
      }
    }
  }
}`, name, count)
	return &pb.PlanJobRequest{Source: &pb.Source{Filename: "job.hcl", Text: text}}
}

// bind returns a function that makes one call with one request.
func bind[Req, Resp any](ctx context.Context, call func(context.Context, Req) (Resp, error), req Req) func() error {
	return func() error {
		_, err := call(ctx, req)
		return err
	}
}

// BenchmarkLargeCluster times each kind of read, and then a write while two callers repeat that read without pause.
func BenchmarkLargeCluster(b *testing.B) {
	l := startLargeCluster(b)
	ctx, console := l.ctx, NewConsole(l.Server)
	small, huge := &pb.JobRef{Name: "small-7"}, &pb.JobRef{Name: "huge"}
	first, err := l.ListAllocs(ctx, &pb.ListAllocsRequest{PageSize: 1})
	expect.NoError(b, err)

	reads := []struct {
		name string
		read func() error
	}{
		{"jobs", bind(ctx, l.ListJobs, &pb.ListJobsRequest{PageSize: benchPageSize})},
		{"allocs", bind(ctx, l.ListAllocs, &pb.ListAllocsRequest{PageSize: benchPageSize, PageToken: first.NextPageToken})},
		{"allocs-of-small-job", bind(ctx, l.ListAllocs, &pb.ListAllocsRequest{PageSize: benchPageSize, Job: small})},
		{"allocs-of-node", bind(ctx, l.ListAllocs, &pb.ListAllocsRequest{PageSize: benchPageSize, Node: benchNode(7)})},
		{"allocs-unpaged", bind(ctx, l.ListAllocs, &pb.ListAllocsRequest{})},
		{"nodes", bind(ctx, l.ListNodes, &pb.ListNodesRequest{PageSize: benchPageSize})},
		{"runs", bind(ctx, l.ListRuns, &pb.ListRunsRequest{PageSize: benchPageSize, Job: etl})},
		{"tokens", bind(ctx, l.ListTokens, &pb.ListTokensRequest{PageSize: benchPageSize})},
		{"variables", bind(ctx, l.ListVariables, &pb.ListVariablesRequest{PageSize: benchPageSize})},
		{"small-job-status", bind(ctx, l.GetJob, &pb.GetJobRequest{Job: small})},
		{"huge-job-status", bind(ctx, l.GetJob, &pb.GetJobRequest{Job: huge, MaxAllocs: benchPageSize})},
		{"waiting-job-status", bind(ctx, l.GetJob, &pb.GetJobRequest{Job: &pb.JobRef{Name: "waiting"}})},
		{"live-run", bind(ctx, l.ListRuns, &pb.ListRunsRequest{Job: &pb.JobRef{Name: "wide"}})},
		{"plan-small", bind(ctx, l.PlanJob, planOf("small-7", benchSmallSize))},
		{"plan-huge", bind(ctx, l.PlanJob, planOf("huge", benchHugeSize))},
		{"alloc-by-prefix", bind(ctx, l.GetAlloc, &pb.GetAllocRequest{Id: first.Allocs[0].Id[:8]})},
		{"overview", bind(ctx, console.GetOverview, &pb.GetOverviewRequest{})},
		{"console-jobs", bind(ctx, console.FindJobs, &pb.FindRequest{Limit: benchPageSize})},
		{"console-nodes", bind(ctx, console.FindNodes, &pb.FindRequest{Limit: benchPageSize})},
		{"console-events", bind(ctx, console.FindEvents, &pb.FindRequest{Limit: benchPageSize})},
		{"console-last-allocs", bind(ctx, console.FindAllocs, &pb.FindRequest{
			Owner: &pb.FindRequest_Job{Job: huge}, Offset: benchHugeSize - benchPageSize,
		})},
		{"console-search", bind(ctx, console.FindAllocs, &pb.FindRequest{Text: "nothing"})},
		{"metrics", func() error {
			l.ClusterStats()
			return nil
		}},
	}
	for _, r := range reads {
		b.Run("read/"+r.name, func(b *testing.B) {
			b.ReportAllocs()
			for b.Loop() {
				expect.NoError(b, r.read())
			}
		})
	}

	b.Run("write-beside/nothing", func(b *testing.B) { benchmarkWrites(b, l) })
	for _, r := range reads {
		b.Run("write-beside/"+r.name, func(b *testing.B) {
			busy, stop := context.WithCancel(ctx)
			var readers sync.WaitGroup
			defer readers.Wait()
			defer stop()
			for range 2 {
				readers.Go(func() {
					for busy.Err() == nil {
						if err := r.read(); err != nil {
							b.Error(err)
							return
						}
					}
				})
			}
			benchmarkWrites(b, l)
		})
	}
}

// benchmarkWrites reports how long a small commit takes until the mirror shows it.
func benchmarkWrites(b *testing.B, l *testLeader) {
	var times []time.Duration
	for b.Loop() {
		began := time.Now()
		expect.NoError(b, l.Store.Log(store.Attribution{Time: began}, "written"))
		times = append(times, time.Since(began))
	}
	slices.Sort(times)
	b.ReportMetric(times[len(times)/2].Seconds()*1000, "median-ms")
	b.ReportMetric(times[len(times)-1].Seconds()*1000, "worst-ms")
}
