package control

import (
	"fmt"
	"strconv"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"muster/internal/testing/expect"
	"muster/pb"
	"muster/store"
)

var etl = &pb.JobRef{Namespace: "default", Name: "etl"}

// jobText is the file of a batch job, with blocks that say when it runs.
func jobText(name, blocks string) string {
	return fmt.Sprintf(`job %q {
		type = "batch"
		%s
		group "g" {
			task "t" {
				driver = "raw_exec"
				config { command = "true" }
				resources {
					cpu    = 1
					memory = 16
				}
			}
		}
	}`, name, blocks)
}

func TestContendedWritesWasteNoCommits(t *testing.T) {
	for _, kind := range []struct {
		name   string
		writes int
		// batched says that the writes of many clients share commits.
		batched bool
		write   func(l *testLeader, i int) error
	}{
		{name: "triggers", writes: 1000, batched: true, write: func(l *testLeader, i int) error {
			_, err := l.TriggerJob(l.ctx, &pb.TriggerJobRequest{Job: etl, RequestId: strconv.Itoa(i)})
			return err
		}},
		{name: "variable puts", writes: 1000, batched: true, write: func(l *testLeader, i int) error {
			_, err := l.PutVariable(l.ctx, &pb.PutVariableRequest{Variable: secrets, Items: map[string]string{"n": strconv.Itoa(i)}})
			return err
		}},
		{name: "scales", writes: 500, write: func(l *testLeader, i int) error {
			_, err := l.ScaleJob(l.ctx, &pb.ScaleJobRequest{Job: etl, Count: new(uint32(2 + i))})
			return err
		}},
		{name: "settings", writes: 500, write: func(l *testLeader, i int) error {
			_, err := l.UpdateSettings(l.ctx, &pb.Settings{KeepRuns: uint32(1 + i)})
			return err
		}},
		{name: "drains", writes: 500, write: func(l *testLeader, i int) error {
			deadline := durationpb.New(time.Duration(1+i) * time.Hour)
			req := &pb.ChangeNodeRequest{Name: "a", Action: pb.ChangeNodeRequest_drain, Deadline: deadline}
			_, err := l.ChangeNode(l.ctx, req)
			return err
		}},
	} {
		for _, clients := range []int{1, 50, 500} {
			t.Run(fmt.Sprintf("%s from %d clients", kind.name, clients), func(t *testing.T) {
				l := startLeader(t)
				l.reconcile()
				expect.NoError(t, l.submit(jobText("etl", "parameterized {}")))
				commits, revision := l.commits.Load(), l.revision()
				l.concurrently(kind.writes, clients, func(i int) error { return kind.write(l, i) })
				commits = l.commits.Load() - commits
				revision = l.revision() - revision
				t.Logf("%d writes took %d commits, the reconciler's included", kind.writes, commits)

				// A commit that fails makes no revision. A plan may be in flight at either count.
				if commits-revision > 2 {
					t.Errorf("%d of %d commits failed", commits-revision, commits)
				}
				if kind.batched && clients > 1 && commits >= int64(kind.writes) {
					t.Errorf("%d writes took %d commits", kind.writes, commits)
				}
			})
		}
	}
}

// The reconciler is behind a flood of scales from its first plan on.
func TestTheReconcilerPlacesWorkWhileItsJobIsChangedWithoutPause(t *testing.T) {
	l := startLeader(t)
	expect.NoError(t, l.submit(jobText("etl", "parameterized {}")))
	_, err := l.TriggerJob(l.ctx, &pb.TriggerJobRequest{Job: etl})
	expect.NoError(t, err)

	// Each scale makes any plan for the job stale. They go on until the run has been placed.
	const clients, maxScales = 50, 3000
	var scales atomic.Int64
	l.concurrently(maxScales, clients, func(i int) error {
		var placed bool
		l.Store.View(func(state *store.State) {
			placed = state.Job(store.JobKey{Namespace: "default", Name: "etl"}).LiveCount() > 0
		})
		if placed {
			return nil
		}
		_, err := l.ScaleJob(l.ctx, &pb.ScaleJobRequest{Job: etl, Count: new(uint32(2 + i%1000))})
		if scales.Add(1) == clients {
			l.reconcile()
		}
		return err
	})
	t.Logf("the run was placed after %d scales", scales.Load())
	if scales.Load() == maxScales {
		t.Error("the run was never placed")
	}
}

func TestConcurrentWritesLoseNoEventAndKeepTheHistoryBounded(t *testing.T) {
	const keep = 1000
	l := startLeader(t)
	write := func(i int) (err error) {
		name := fmt.Sprint("n", i)
		if err := l.Store.Log(store.Attribution{Time: time.Now()}, "%s", name); err != nil {
			return err
		}
		switch i % 3 {
		case 0:
			ref := &pb.VariableRef{Path: name}
			_, err = l.PutVariable(l.ctx, &pb.PutVariableRequest{Variable: ref, Items: map[string]string{"k": "v"}})
		case 1:
			_, err = l.CreateToken(l.ctx, &pb.CreateTokenRequest{Role: pb.TokenRecord_viewer, Name: name})
		default:
			err = l.Store.Log(byCaller(l.ctx), "%s", name)
		}
		return err
	}
	for round, want := range []int{600, keep} {
		l.concurrently(600, 100, write)
		l.Store.View(func(state *store.State) {
			if len(state.Events) != want {
				t.Errorf("the history has %d events, want %d", len(state.Events), want)
			}
			if audited := state.EventCount("") - want; audited != 600*(round+1) {
				t.Errorf("the audit has %d events after round %d", audited, round)
			}
		})
	}
}
