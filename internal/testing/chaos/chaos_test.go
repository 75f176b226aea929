package chaos

import (
	"cmp"
	"context"
	"flag"
	"fmt"
	"math/rand/v2"
	"sync"
	"testing"
	"time"

	"muster/internal/testing/rig"
	"muster/pb"
)

var (
	length = flag.Duration("chaos.length", 30*time.Second, "for how long faults are injected")
	seed   = flag.Uint64("chaos.seed", 1, "the seed of the faults; 0 chooses a new one")
)

// services are submitted again and again, each time as a new edition.
var services = []job{
	{name: "web", disconnect: lostAfterAnHour("best_score"), group: quickReschedule},
	{name: "cache", disconnect: lostSoon + `reconcile = "keep_replacement"`, group: quickReschedule},
	{name: "single", disconnect: lostSoon + "replace = false", group: quickReschedule},
	{
		name:       "tethered",
		disconnect: `stop_on_client_after = "3s"`,
		group:      quickReschedule,
		scripts:    []string{"trap '' TERM INT; " + idle},
	},
	{name: "everywhere", kind: "system"},
	meshed,
}

// withEdition returns the nth edition of a job. Editions differ in an environment variable, and for a
// service also in the count.
func withEdition(spec job, n int) job {
	spec.edition = n
	if spec.kind == "" {
		spec.count = 3 + n%3
	}
	return spec
}

const everySecond = "periodic {\ncrons = [\"* * * * * * *\"]\n}"

// failsOnce is a script whose first attempt fails.
const failsOnce = `[ "$MUSTER_ATTEMPT" -gt 1 ]`

// schedules has one job that is never retried, one that its node retries, and one that the leader
// does. None has both kinds of retry: the leader could not know which attempt numbers a node that
// is cut off has used.
var schedules = []job{
	{
		name:       "tick",
		kind:       "batch",
		job:        everySecond,
		disconnect: lostSoon + "replace = false",
		group:      noRetry,
		scripts:    []string{"sleep 1"},
	},
	{
		name: "restarted", kind: "batch", job: everySecond, disconnect: lostSoon + "replace = false", scripts: []string{failsOnce},
		group: noRetry, restart: "attempts = 1",
	},
	{
		name: "rescheduled", kind: "batch", job: everySecond, disconnect: lostSoon, scripts: []string{failsOnce},
		group: "reschedule {\nattempts = 2\ninterval = \"1h\"\ndelay = \"5s\"\n}",
	},
}

func TestChaosLosesNothingAndRunsNothingTwice(t *testing.T) {
	t.Parallel()
	seed := cmp.Or(*seed, rand.Uint64())
	t.Logf("for the same faults again: -chaos.seed=%d -chaos.length=%s", seed, *length)

	s := &scenario{t: t, journal: newJournal(t), Network: rig.StartNetwork(t, 0)}
	for range 5 {
		n := s.NewNode("--node-timeout", "2s")
		n.OwnDisk(256)
		n.Start()
		s.AwaitConnected(n)
	}
	s.AwaitVoters(5)
	s.observer = s.Nodes[0]
	s.run([]string{"cluster", "set", "keep_runs=10000"})
	for _, spec := range services {
		s.submit(withEdition(spec, 0))
	}
	for _, spec := range schedules {
		s.submit(spec)
	}

	ctx, stop := context.WithCancel(t.Context())
	var users sync.WaitGroup
	defer users.Wait()
	defer stop()
	var batches []submitted
	users.Go(func() {
		batches = s.keepSubmitting(ctx, seed, 500*time.Millisecond, func(n int) job {
			return job{
				name: fmt.Sprint("batch-", n), kind: "batch", disconnect: lostSoon + "replace = false", group: noRetry,
				scripts: []string{fmt.Sprint("sleep ", n%4)},
			}
		})
	})
	var updates []submitted
	users.Go(func() {
		updates = s.keepSubmitting(ctx, seed+1, 2*time.Second, func(n int) job { return withEdition(services[n%len(services)], n) })
	})
	s.injectFaults(faults, seed, *length)
	stop()
	users.Wait()

	for _, n := range s.Nodes {
		s.awaitNode(n, pb.NodeRecord_ready)
	}
	for _, spec := range schedules {
		s.run([]string{"pause", spec.name})
	}
	for _, spec := range services {
		s.checkService(spec, updates)
	}
	s.checkNetwork()
	s.wantNoOverlap("single")
	s.wantNoOverlap("tethered")
	s.checkBatches(batches)
	for _, spec := range schedules {
		s.checkSchedule(spec)
	}
}

// submitted is a job that was sent. It has a receipt if the cluster acknowledged it.
type submitted struct {
	job
	receipt *pb.Receipt
}

// keepSubmitting submits a job after each pause, until ctx ends. It sends each to a random node, whatever
// state that is in, and tries once more if it gets no answer.
func (s *scenario) keepSubmitting(ctx context.Context, seed uint64, pause time.Duration, nth func(int) job) (all []submitted) {
	random := rand.New(rand.NewPCG(seed, 1))
	for n := 1; ; n++ {
		select {
		case <-ctx.Done():
			return all
		case <-time.After(pause):
		}
		spec := nth(n)
		submission := s.submitCall(spec)
		var change *pb.JobChange
		for try := 0; try < 2 && change == nil; try++ {
			change, _ = callOnce(s.Nodes[random.IntN(len(s.Nodes))], time.Second, submission)
		}
		all = append(all, submitted{job: spec, receipt: change.GetReceipt()})
	}
}
