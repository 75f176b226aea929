package chaos

import (
	"cmp"
	"context"
	crand "crypto/rand"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
	"muster/pb"
)

// These are all that each node of this test has. Its neighbours can take no more of the machine.
const (
	hostDisk      = 256 // MiB
	hostMemory    = 700 // MiB
	hostProcesses = 800
)

// modest is what each task reserves, so that all of them fit.
const modest = "resources {\nmemory = 16\n}"

// againAndAgain returns a script that repeats a command in the task's directory, for two minutes at most, and ignores its stop signal.
func againAndAgain(command string) string {
	return `trap '' INT TERM; cd "$NOMAD_TASK_DIR"; end=$(($(date +%s) + 120)); ` +
		`while [ $(date +%s) -lt $end ]; do ` + command + `; done 2>/dev/null`
}

// forkUntilRefused starts more processes than its node has, and notes in the journal that it was refused one.
var forkUntilRefused = fmt.Sprintf(`(for i in $(seq %d); do sleep 120 & done) 2>/dev/null || : >"$MUSTER_JOB_NAME.refused"; %s`,
	hostProcesses, idle)

var neighbours = []fault{
	neighbour("fill the disk of", failedFor("disk was nearly full"), job{
		scripts: []string{againAndAgain("cat /dev/zero >>hoard")},
	}),
	neighbour("allocate the whole disk of", failedFor("disk was nearly full"), job{
		scripts: []string{againAndAgain("fallocate -l 1G hoard")},
	}),
	neighbour("use up the inodes of", failedFor("out of inodes"), job{
		scripts: []string{againAndAgain("seq 9000 | xargs touch")},
	}),
	neighbour("fill the memory of", failedFor("out of memory"), job{
		task:    "resources {\nmemory = 16\nmemory_max = 4096\n}",
		restart: "attempts = 2\nmode = \"fail\"",
		scripts: []string{fmt.Sprintf("head -c %dM /dev/zero | tail", 2*hostMemory)},
	}),
	neighbour("fill the process table of", wasRefusedAProcess, job{
		task:    "resources {\nmemory = 16\nmemory_max = 200\n}",
		scripts: slices.Repeat([]string{forkUntilRefused}, 6),
	}),
	{name: "stall the disk of", onHost: true, inject: func(_ *scenario, n, _ *rig.Node) func() {
		// The stall ends by itself, since the calls that the next faults make may be waiting for it.
		resume, over := n.StallDisk(), make(chan struct{})
		time.AfterFunc(stallLength, func() {
			defer close(over)
			resume()
		})
		return func() { <-over }
	}},
}

// neighbour returns the fault of running a job on a node. It lasts at least until the job has hit the node's limit.
func neighbour(name string, hitLimit func(*scenario, *pb.JobStatus) bool, spec job) fault {
	return fault{name: name, onHost: true, inject: func(s *scenario, n, _ *rig.Node) func() {
		spec := spec
		spec.name = "neighbour-" + n.Name + "-" + strings.ToLower(crand.Text()[:6])
		spec.task = cmp.Or(spec.task, modest)
		spec.group = pinnedTo(n) + "\n" + quickReschedule
		s.submit(spec)
		return func() {
			s.awaitJob(spec.name, name+" "+n.Name, func(j *pb.JobStatus) bool { return hitLimit(s, j) })
			request := &pb.StopJobRequest{Job: &pb.JobRef{Name: spec.name}}
			callUntilAnswered(s, spec.name, func(ctx context.Context, c pb.ControlClient) (*pb.JobChange, error) {
				return c.StopJob(ctx, request)
			})
			s.awaitJob(spec.name, "its end", func(j *pb.JobStatus) bool { return j.Job.AllocsLive == 0 })
		}
	}}
}

func failedFor(cause string) func(*scenario, *pb.JobStatus) bool {
	return func(_ *scenario, j *pb.JobStatus) bool {
		return slices.ContainsFunc(j.Allocs, func(a *pb.Alloc) bool { return a.State == pb.Alloc_failed && strings.Contains(a.Cause, cause) })
	}
}

func wasRefusedAProcess(s *scenario, j *pb.JobStatus) bool {
	return s.hasFile(j.Job.Name + ".refused")
}

// addConfined adds a node that has a disk, memory and a process table of its own, all small.
func (s *scenario) addConfined(role string) {
	s.t.Helper()
	memory, processes := rig.NewCgroup(s.t, "memory"), rig.NewCgroup(s.t, "pids")
	rig.LimitMemory(s.t, memory, hostMemory)
	expect.NoError(s.t, os.WriteFile(filepath.Join(processes, "pids.max"), []byte(strconv.Itoa(hostProcesses)), 0))

	n := s.newNodeWithRole(role)
	n.Flags = append(n.Flags, "--memory", "") // It offers what it finds that it can spare.
	n.OwnExt4Disk(hostDisk)
	n.StartThrough(fmt.Sprintf("echo $$ >%s/cgroup.procs; echo $$ >%s/cgroup.procs; exec", memory, processes))
	s.AwaitConnected(n)
}

func TestChaosOfNeighboursEndsNoAgentAndNoOtherTask(t *testing.T) {
	t.Parallel()
	seed := cmp.Or(*seed, rand.Uint64())
	t.Logf("for the same faults again: -chaos.seed=%d -chaos.length=%s", seed, *length)

	s := &scenario{t: t, journal: newJournal(t), Network: rig.StartNetwork(t, 0)}
	for _, role := range []string{"member", "member", "member", "worker"} {
		s.addConfined(role)
	}
	s.AwaitVoters(3)
	s.observer = s.Nodes[0]
	bystanders := []job{
		{name: "web", count: len(s.Nodes), task: modest},
		{name: "everywhere", kind: "system", task: modest},
	}
	for _, spec := range bystanders {
		s.submit(spec)
		s.awaitStart(spec.name, len(s.Nodes))
		s.awaitDeployed(spec.name)
	}
	keepers := map[*rig.Node]int{}
	for _, n := range s.Nodes {
		keepers[n] = n.Keeper()
	}

	ctx, stop := context.WithCancel(t.Context())
	var writer sync.WaitGroup
	defer writer.Wait()
	defer stop()
	writer.Go(func() { s.keepEtcdBusy(ctx) })
	s.injectFaults(neighbours, seed, *length/2)

	s.wantNoneDisconnected()
	s.AwaitVoters(3)
	for _, n := range s.Nodes {
		s.wantAgent(n)
		if n.Keeper() != keepers[n] {
			t.Errorf("the keeper of %s has died", n.Name)
		}
	}
	for _, spec := range bystanders {
		s.wantStarts(spec.name, len(s.Nodes))
		s.awaitOnly(spec.name, s.starts(spec.name)...)
	}
}

// keepEtcdBusy writes until ctx ends, so that every member needs new room for its log while its disk is full.
func (s *scenario) keepEtcdBusy(ctx context.Context) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-time.After(100 * time.Millisecond):
		}
		request := &pb.PutVariableRequest{
			Variable: &pb.VariableRef{Path: "busy"},
			Items:    map[string]string{"value": strings.Repeat(crand.Text(), 1500)},
		}
		_, _ = callOnce(s.observer, time.Second, func(ctx context.Context, c pb.ControlClient) (*pb.Variable, error) {
			return c.PutVariable(ctx, request)
		})
	}
}
