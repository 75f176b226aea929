package store

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"muster/internal/testing/expect"
	"muster/pb"
)

var (
	etl     = JobKey{Namespace: "default", Name: "etl"}
	etlLock = etl.key(jobKind)
)

func batchSpec(key JobKey, after ...string) *pb.JobSpec {
	spec := specOf(key, 1)
	spec.Type = pb.JobSpec_batch
	if len(after) > 0 {
		spec.After = &pb.After{Jobs: after}
	}
	return spec
}

func submitSpec(ctx context.Context, st *Store, spec *pb.JobSpec) error {
	return st.ChangeJobContext(ctx, func(s *State) (*Change, error) {
		c := s.Change(JobKey{Namespace: spec.Namespace, Name: spec.Name}, time.Now(), "tester")
		_, err := c.Submit("id-"+spec.Name, spec, nil)
		return c, err
	})
}

func trigger(ctx context.Context, st *Store, run *pb.Run) (*pb.Receipt, error) {
	run.Trigger = pb.Run_manual
	return st.Trigger(ctx, Trigger{Job: etl, By: "user-" + run.Request, Run: run, Check: func(*State) error { return nil }})
}

// appendToVariable adds text to what a variable holds, and is refused if there is none.
func appendToVariable(ctx context.Context, st *Store, path string, request RequestID, add string) error {
	key := VariableKey{Namespace: "default", Path: path}
	_, err := st.PutVariable(ctx, key, Attribution{Time: time.Now()}, request, func(_ *State, old []VariableVersion) (VariableWrite, error) {
		if add == "" {
			return VariableWrite{}, Refusal("there is nothing to add")
		}
		var held []byte
		if len(old) > 0 {
			held = old[len(old)-1].Sealed
		}
		return VariableWrite{Record: &pb.VariableRecord{Sealed: slices.Concat(held, []byte(add))}}, nil
	})
	return err
}

func countCommits(st *Store) *atomic.Int64 {
	var commits atomic.Int64
	st.OnCommit = func(time.Duration) { commits.Add(1) }
	return &commits
}

// awaitQueue returns when n tickets are in a key's queue, that of its holder included.
func awaitQueue(t *testing.T, st *Store, key string, n int) {
	t.Helper()
	expect.Eventually(t, fmt.Sprintf("%d tickets for %s", n, key), func() bool {
		st.locks.mu.Lock()
		defer st.locks.mu.Unlock()
		return st.locks.queues[key] != nil && st.locks.queues[key].Len() == n
	})
}

// queueUp has n requests wait for a key in order, lets them go, and returns their errors.
func queueUp(t *testing.T, st *Store, key string, n int, request func(i int) error) []error {
	t.Helper()
	holder := st.locks.enqueue(nil, key)
	errs := make([]error, n)
	var requests sync.WaitGroup
	for i := range n {
		requests.Go(func() { errs[i] = request(i) })
		awaitQueue(t, st, key, i+2)
	}
	holder.release()
	requests.Wait()
	if len(st.locks.queues) > 0 {
		t.Errorf("an idle store has %d queues", len(st.locks.queues))
	}
	return errs
}

func TestBatches(t *testing.T) {
	t.Parallel()
	client := startEtcd(t)
	for name, test := range map[string]func(*testing.T, *Store){
		"triggers keep their own outcomes":   testTriggerOutcomes,
		"overlap policies hold":              testOverlapInBatch,
		"the backlog limit holds":            testBacklogInBatch,
		"variables keep their own outcomes":  testVariableOutcomes,
		"a token and its retry are one":      testTokenRetryInBatch,
		"large requests are split":           testBatchBounds,
		"a caller that left writes nothing":  testAbandonedRequests,
		"a full store refuses only growth":   testFullStore,
		"the request log is bounded":         testRequestLogBound,
		"a stale plan gets the lock next":    testStalePlan,
		"a reservation ends if it is unused": testReservationExpiry,
		"racing halves close no cycle":       testRacingHalves,
	} {
		t.Run(name, func(t *testing.T) {
			_, err := client.Delete(t.Context(), Prefix, clientv3.WithPrefix())
			expect.NoError(t, err)
			st := lead(t, client, "a")
			expect.NoError(t, submitSpec(t.Context(), st, batchSpec(etl)))
			test(t, st)
		})
	}
}

func testTriggerOutcomes(t *testing.T, st *Store) {
	commits := countCommits(st)
	refusal := Refusal("bad inputs")
	requests := []string{"a", "refused", "a", "b", "", ""}
	receipts := make([]*pb.Receipt, len(requests))
	errs := queueUp(t, st, etlLock, len(requests), func(i int) (err error) {
		if requests[i] == "refused" {
			_, err = st.Trigger(t.Context(), Trigger{Job: etl, Run: &pb.Run{}, Check: func(*State) error { return refusal }})
			return err
		}
		receipts[i], err = trigger(t.Context(), st, &pb.Run{Request: requests[i]})
		return err
	})
	if want := []error{nil, refusal, nil, nil, nil, nil}; !slices.Equal(errs, want) || commits.Load() != 1 {
		t.Fatalf("got %v in %d commits", errs, commits.Load())
	}
	st.View(func(s *State) {
		for i, want := range map[int]uint32{0: 1, 2: 1, 3: 2, 4: 3, 5: 4} {
			if run := s.Run(receipts[i].Run); run.Number != want || run.By != "user-"+requests[i] {
				t.Errorf("trigger %d got run %d by %s, want run %d", i, run.Number, run.By, want)
			}
		}
	})
}

func testOverlapInBatch(t *testing.T, st *Store) {
	for overlap, want := range map[pb.Periodic_Overlap]string{
		pb.Periodic_allow:   "pending pending pending",
		pb.Periodic_skip:    "pending skipped skipped",
		pb.Periodic_replace: "replaced replaced pending",
	} {
		expect.NoError(t, st.Commit(draft(st, etl, func(_ *State, c *Change) { c.Purge = true })))
		spec := batchSpec(etl)
		spec.Periodic = &pb.Periodic{Overlap: overlap}
		expect.NoError(t, submitSpec(t.Context(), st, spec))
		receipts := make([]*pb.Receipt, 3)
		expect.NoError(t, errors.Join(queueUp(t, st, etlLock, len(receipts), func(i int) (err error) {
			receipts[i], err = trigger(t.Context(), st, &pb.Run{})
			return err
		})...))
		var states []string
		st.View(func(s *State) {
			for _, receipt := range receipts {
				if run := s.Run(receipt.Run); run.Live() && run.CancelCause() != "" {
					states = append(states, "replaced")
				} else {
					states = append(states, run.State.String())
				}
			}
		})
		if got := strings.Join(states, " "); got != want {
			t.Errorf("with %s the runs are %s, want %s", overlap, got, want)
		}
	}
}

func testBacklogInBatch(t *testing.T, st *Store) {
	st.Note(func(s *State, _ *Delta) { s.liveRuns = MaxBacklog - 2 })
	errs := queueUp(t, st, etlLock, 3, func(int) error {
		_, err := trigger(t.Context(), st, &pb.Run{})
		return err
	})
	if _, refused := errors.AsType[Refusal](errs[2]); errs[0] != nil || errs[1] != nil || !refused {
		t.Errorf("with room for two runs, got %v", errs)
	}
}

func testVariableOutcomes(t *testing.T, st *Store) {
	commits := countCommits(st)
	key := VariableKey{Namespace: "default", Path: "v"}
	remove := func(request RequestID) error {
		return st.DeleteVariable(t.Context(), key, Attribution{Time: time.Now()}, request)
	}
	steps := []func() error{
		func() error { return appendToVariable(t.Context(), st, "v", "1", "a") },
		func() error { return remove("2") },
		func() error { return remove("3") },
		func() error { return appendToVariable(t.Context(), st, "v", "4", "b") },
		func() error { return appendToVariable(t.Context(), st, "v", "5", "") },
		func() error { return appendToVariable(t.Context(), st, "v", "1", "a") },
		func() error { return remove("2") },
		func() error { return appendToVariable(t.Context(), st, "v", "6", "c") },
	}
	errs := queueUp(t, st, clusterHistoryLock, len(steps), func(i int) error { return steps[i]() })
	want := []error{nil, nil, ErrNoVariable, nil, Refusal("there is nothing to add"), nil, nil, nil}
	if !slices.Equal(errs, want) || commits.Load() != 1 {
		t.Fatalf("got %v in %d commits", errs, commits.Load())
	}
	st.View(func(s *State) {
		events, versions := auditCount(s.historiesOf(NamespaceSubject(key.Namespace).history)), len(s.VariableVersions(key))
		if got := string(s.Variable(key).Sealed); got != "bc" || events != 4 || versions != 2 {
			t.Errorf("the variable holds %q after %d events, in %d versions", got, events, versions)
		}
	})
}

func testTokenRetryInBatch(t *testing.T, st *Store) {
	ids := make([]string, 2)
	expect.NoError(t, errors.Join(queueUp(t, st, clusterHistoryLock, len(ids), func(i int) (err error) {
		ids[i], _, err = st.CreateToken(t.Context(), "request", strconv.Itoa(i), &pb.TokenRecord{Created: pb.Time(time.Now())})
		return err
	})...))
	st.View(func(s *State) {
		if ids[0] != "0" || ids[1] != "0" || len(s.tokens) != 1 {
			t.Errorf("got the ids %q and %d records", ids, len(s.tokens))
		}
	})
}

// Either kind would be over MaxTxnBytes in a single transaction.
func testBatchBounds(t *testing.T, st *Store) {
	escaped := strings.Repeat("\x01", 32<<10)
	expect.NoError(t, errors.Join(queueUp(t, st, etlLock, 60, func(int) error {
		_, err := trigger(t.Context(), st, &pb.Run{Meta: map[string]string{"k": escaped}})
		return err
	})...))
	expect.NoError(t, errors.Join(queueUp(t, st, clusterHistoryLock, 100, func(i int) error {
		return appendToVariable(t.Context(), st, strconv.Itoa(i), "", strings.Repeat("x", 80<<10))
	})...))

	commits := countCommits(st)
	expect.NoError(t, errors.Join(queueUp(t, st, clusterHistoryLock, maxBatchRequests+1, func(int) error {
		return appendToVariable(t.Context(), st, "small", "", "x")
	})...))
	if commits.Load() != 2 {
		t.Errorf("one request more than a batch holds took %d commits", commits.Load())
	}
}

func testAbandonedRequests(t *testing.T, st *Store) {
	commits := countCommits(st)
	cordon := func(r *pb.NodeRecord) (string, error) {
		r.Cordoned = true
		return "", nil
	}
	for _, kind := range []struct {
		key     string
		request func(context.Context) error
	}{
		{etlLock, func(ctx context.Context) error {
			_, err := trigger(ctx, st, &pb.Run{})
			return err
		}},
		{etlLock, func(ctx context.Context) error { return submitSpec(ctx, st, batchSpec(etl, "other")) }},
		{clusterHistoryLock, func(ctx context.Context) error { return appendToVariable(ctx, st, "v", "", "x") }},
		{clusterHistoryLock, func(ctx context.Context) error {
			return st.UpdateSettings(ctx, Attribution{}, &pb.Settings{KeepRuns: 1})
		}},
		{nodeKey("a"), func(ctx context.Context) error { return st.EditNode(ctx, Attribution{Time: time.Now()}, "a", cordon) }},
	} {
		holder := st.locks.enqueue(nil, kind.key)
		ctx, leave := context.WithCancel(t.Context())
		result := make(chan error)
		go func() { result <- kind.request(ctx) }()
		awaitQueue(t, st, kind.key, 2)
		leave()
		if err := <-result; !errors.Is(err, context.Canceled) {
			t.Errorf("a request for %s gave %v", kind.key, err)
		}
		holder.release()
	}
	if commits.Load() > 0 || len(st.locks.queues) > 0 {
		t.Errorf("there were %d commits, and %d queues are left", commits.Load(), len(st.locks.queues))
	}
}

func testFullStore(t *testing.T, st *Store) {
	expect.NoError(t, appendToVariable(t.Context(), st, "old", "put", "x"))
	st.SetQuota(1, func() int64 { return 2 }, func() {})
	steps := []func() error{
		func() error { return appendToVariable(t.Context(), st, "new", "", "x") },
		func() error { return appendToVariable(t.Context(), st, "old", "put", "x") },
		func() error {
			return st.DeleteVariable(t.Context(), VariableKey{Namespace: "default", Path: "old"}, Attribution{}, "")
		},
	}
	errs := queueUp(t, st, clusterHistoryLock, len(steps), func(i int) error { return steps[i]() })
	if want := []error{ErrFull, nil, nil}; !slices.Equal(errs, want) {
		t.Errorf("a put, a retry and a delete gave %v", errs)
	}
	if _, err := trigger(t.Context(), st, &pb.Run{}); !errors.Is(err, ErrFull) {
		t.Errorf("a trigger gave %v", err)
	}
}

func testRequestLogBound(t *testing.T, st *Store) {
	const perBatch = 2000
	for first := 0; first <= keepRequests; first += perBatch {
		expect.NoError(t, st.writeCluster(t.Context(), func(b *clusterBatch) error {
			for i := range perBatch {
				b.remember(RequestID(strconv.Itoa(first+i)), &pb.TokenInfo{})
			}
			return nil
		}))
	}
	next := lead(t, st.client, "b")
	expect.NoError(t, next.loadRequests())
	for _, log := range []*requestLog{st.requests, next.requests} {
		oldest := RequestID(strconv.Itoa(perBatch))
		if len(log.entries) != keepRequests || len(log.answers) != keepRequests || log.entries[0].id != oldest {
			t.Errorf("the log has %d entries and %d answers, from request %s", len(log.entries), len(log.answers), log.entries[0].id)
		}
	}
}
