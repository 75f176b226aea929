package chaos

import (
	"cmp"
	"context"
	"flag"
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"sync"
	"testing"
	"time"

	"muster/internal/testing/rig"
	"muster/pb"
)

var (
	length = flag.Duration("chaos.length", 30*time.Second, "for how long faults are brought about")
	seed   = flag.Uint64("chaos.seed", 0, "the seed of the faults (default: a random one)")
)

// abandoned work is lost soon, so that a run sees deadlines pass and results come in late.
const abandoned = "lost_after = \"5s\"\n"

// services are submitted again and again, with a count that goes by the edition.
var services = []job{
	{name: "web", disconnect: patient("best_score"), group: rescheduled},
	{name: "cache", disconnect: abandoned + `reconcile = "keep_replacement"`, group: rescheduled},
	{name: "single", disconnect: abandoned + "replace = false", group: rescheduled},
	{name: "tethered", disconnect: `stop_on_client_after = "3s"`, group: rescheduled, scripts: []string{"trap '' TERM INT; " + idle}},
	{name: "everywhere", kind: "system"},
}

func edition(spec job, n int) job {
	if spec.edition = n; spec.kind == "" {
		spec.count = 3 + n%3
	}
	return spec
}

const everySecond = "periodic {\ncrons = [\"* * * * * * *\"]\n}"

const failsOnce = `[ "$MUSTER_ATTEMPT" -gt 1 ]`

// One schedule is retried by its node and one by the leader. With both, the
// leader cannot know which attempt numbers a node that is cut off has used.
var schedules = []job{
	{name: "tick", kind: "batch", job: everySecond, disconnect: abandoned + "replace = false", group: noRetry, scripts: []string{"sleep 1"}},
	{
		name: "restarted", kind: "batch", job: everySecond, disconnect: abandoned + "replace = false", scripts: []string{failsOnce},
		group: noRetry, restart: "attempts = 1",
	},
	{
		name: "rescheduled", kind: "batch", job: everySecond, disconnect: abandoned, scripts: []string{failsOnce},
		group: "reschedule {\nattempts = 2\ninterval = \"1h\"\ndelay = \"5s\"\n}",
	},
}

func TestChaos(t *testing.T) {
	t.Parallel()
	seed := cmp.Or(*seed, rand.Uint64())
	t.Logf("for the same faults again: -chaos.seed=%d -chaos.length=%s", seed, *length)
	s := &scene{t: t, journal: newJournal(t), Network: rig.StartNetwork(t, 0)}
	for range 5 {
		n := s.NewNode("--node-timeout", "2s")
		n.OwnDisk(256) // etcd sets 128 MiB aside for its log
		n.Start()
		s.AwaitConnected(n)
	}
	s.AwaitVoters(5)
	s.witness = s.Nodes[0]
	s.run([]string{"cluster", "set", "keep_runs=10000"})
	for _, spec := range services {
		s.submit(edition(spec, 0))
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
				name: fmt.Sprint("batch-", n), kind: "batch", disconnect: abandoned + "replace = false", group: noRetry,
				scripts: []string{fmt.Sprint("sleep ", n%4)},
			}
		})
	})
	var updates []submitted
	users.Go(func() {
		updates = s.keepSubmitting(ctx, seed+1, 2*time.Second, func(n int) job { return edition(services[n%len(services)], n) })
	})
	s.afflict(seed, *length)
	stop()
	users.Wait()

	for _, n := range s.Nodes {
		s.awaitNode(n, pb.NodeRecord_ready)
	}
	for _, spec := range schedules {
		s.run([]string{"pause", spec.name})
	}
	for _, spec := range services {
		s.judgeService(spec, updates)
	}
	s.neverOverlapped("single")
	s.neverOverlapped("tethered")
	s.judgeBatches(batches)
	for _, spec := range schedules {
		s.judgeSchedule(spec)
	}
}

// submitted is a job that was sent, with a receipt if that was acknowledged.
type submitted struct {
	job
	receipt *pb.Receipt
}

// keepSubmitting sends each job to one node, whatever state that is in, and once more to another if it gets no answer.
func (s *scene) keepSubmitting(ctx context.Context, seed uint64, pause time.Duration, nth func(int) job) (all []submitted) {
	random := rand.New(rand.NewPCG(seed, 1))
	for n := 1; ; n++ {
		select {
		case <-ctx.Done():
			return all
		case <-time.After(pause):
		}
		submission := s.submission(nth(n))
		var change *pb.JobChange
		for try := 0; try < 2 && change == nil; try++ {
			change, _ = call(s.Nodes[random.IntN(len(s.Nodes))], time.Second, submission)
		}
		all = append(all, submitted{nth(n), change.GetReceipt()})
	}
}

// judgeService wants one process of the current version in each slot, and no other.
func (s *scene) judgeService(spec job, updates []submitted) {
	// Had an acknowledged version been lost, its number would be missing, or given out again.
	var acknowledged uint32
	for _, u := range updates {
		if u.name == spec.name && u.receipt != nil {
			if u.receipt.Version <= acknowledged {
				s.t.Errorf("version %d of %s was acknowledged after version %d", u.receipt.Version, u.name, acknowledged)
			}
			acknowledged = u.receipt.Version
		}
	}
	current := ask(s, spec.name, func(ctx context.Context, c pb.ControlClient) (*pb.GetVersionResponse, error) {
		return c.GetVersion(ctx, &pb.GetVersionRequest{Job: &pb.JobRef{Name: spec.name}})
	}).Version
	if current.Version < acknowledged {
		s.t.Errorf("%s is at version %d, and version %d was acknowledged", spec.name, current.Version, acknowledged)
	}
	n, _ := strconv.Atoi(current.Spec.Groups[0].Tasks[0].Env["EDITION"])
	want := cmp.Or(edition(spec, n).count, len(s.Nodes))

	s.awaitJob(spec.name, fmt.Sprintf("%d copies of edition %d", want, n), func(j *pb.JobStatus) bool {
		running, live := rig.Running(j), s.live(spec.name)
		// A task that a full disk kept from starting fails its deployment, and the old copies then stay.
		failed := j.Deployment.GetState() == pb.Deployment_failed
		return int(j.Job.AllocsLive) == want && len(running) == want && len(live) == want && !slices.ContainsFunc(live, func(c start) bool {
			return c.edition != strconv.Itoa(n) && !failed ||
				!slices.ContainsFunc(running, func(a *pb.Alloc) bool { return a.Id == c.alloc && int(a.Tasks[0].Pid) == c.pid })
		})
	})
	s.t.Logf("%s: %d versions, %d starts", spec.name, current.Version+1, len(s.starts(spec.name)))
}

func (s *scene) judgeBatches(batches []submitted) {
	exists := map[string]bool{}
	for _, j := range ask(s, "the jobs", func(ctx context.Context, c pb.ControlClient) (*pb.ListJobsResponse, error) {
		return c.ListJobs(ctx, &pb.ListJobsRequest{})
	}).Jobs {
		exists[j.Name] = true
	}
	outcomes, acknowledged := map[pb.Run_State]int{}, 0
	for _, b := range batches {
		if b.receipt != nil {
			acknowledged++
		}
		if !exists[b.name] {
			if b.receipt != nil || len(s.starts(b.name)) > 0 {
				s.t.Errorf("%s is gone: its receipt was {%s}, and its starts %+v", b.name, b.receipt, s.starts(b.name))
			}
			continue
		}
		runs := s.judgeRuns(b.job, outcomes)
		if len(runs) != 1 {
			s.t.Errorf("%s has %d runs", b.name, len(runs))
		}
	}
	s.t.Logf("batch: %d submitted, %d acknowledged: %v", len(batches), acknowledged, outcomes)
	if outcomes[pb.Run_succeeded] == 0 {
		s.t.Error("no batch job got through")
	}
}

// judgeSchedule wants one record for each second.
func (s *scene) judgeSchedule(spec job) {
	outcomes := map[pb.Run_State]int{}
	runs := s.judgeRuns(spec, outcomes)
	slices.SortFunc(runs, func(a, b *pb.Run) int { return a.Due.AsTime().Compare(b.Due.AsTime()) })
	for i := 1; i < len(runs); i++ {
		if last := cmp.Or(runs[i-1].LastDue, runs[i-1].Due); runs[i].Due.AsTime().Sub(last.AsTime()) != time.Second {
			s.t.Errorf("%s: after {%s} comes {%s}", spec.name, runs[i-1], runs[i])
		}
	}
	s.t.Logf("%s: %v", spec.name, outcomes)
	if outcomes[pb.Run_succeeded] == 0 {
		s.t.Errorf("no run of %s got through", spec.name)
	}
}

// judgeRuns waits for a job's runs to end, holds their records against the journal, and counts their outcomes.
func (s *scene) judgeRuns(spec job, outcomes map[pb.Run_State]int) []*pb.Run {
	await(s.t, "the end of the runs of "+spec.name, func() []*pb.Run {
		return slices.DeleteFunc(s.runs(spec.name), func(r *pb.Run) bool { return !r.Live() })
	}, func(live []*pb.Run) bool { return len(live) == 0 })
	s.awaitOnly(spec.name)

	byDue := map[string][]start{}
	for _, c := range s.starts(spec.name) {
		for _, earlier := range byDue[c.due] {
			if spec.group == noRetry && spec.restart == "" || earlier.runAttempt == c.runAttempt || earlier.run != c.run {
				s.t.Errorf("%s ran twice: %+v and %+v", spec.name, earlier, c)
			}
		}
		byDue[c.due] = append(byDue[c.due], c)
	}
	runs := s.runs(spec.name)
	for _, run := range runs {
		due := run.Due.AsTime().Format(time.RFC3339)
		starts := byDue[due]
		delete(byDue, due)
		outcomes[run.State]++
		switch {
		case run.State == pb.Run_succeeded && len(starts) == 0:
			s.t.Errorf("%s never ran, and its record is {%s}", spec.name, run)
		case run.State != pb.Run_succeeded && run.Cause == "":
			s.t.Errorf("a run of %s does not say why it did not succeed: %s", spec.name, run)
		case len(starts) > 0 && (starts[0].run != run.Id || run.Slots == 0):
			s.t.Errorf("%s ran as %+v, and its record is {%s}", spec.name, starts, run)
		}
	}
	for _, starts := range byDue {
		s.t.Errorf("%s ran with no record: %+v", spec.name, starts)
	}
	return runs
}
