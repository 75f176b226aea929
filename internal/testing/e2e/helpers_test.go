package e2e

import (
	"errors"
	"fmt"
	"io"
	"math"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"google.golang.org/protobuf/encoding/protojson"

	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
	"muster/pb"
)

// requireProgram returns the path of a program, and skips the test if it is not installed.
func requireProgram(t *testing.T, name string) string {
	t.Helper()
	path, err := exec.LookPath(name)
	expect.SkipUnless(t, err == nil, name)
	return path
}

// gate returns a shell command that blocks until open is called, or for ten minutes at most.
func gate(t *testing.T) (wait string, open func()) {
	path := filepath.Join(rig.TempDir(t), "open")
	wait = "for i in $(seq 6000); do test -e " + path + " && break; sleep 0.1; done"
	open = func() { expect.NoError(t, os.WriteFile(path, nil, 0o644)) }
	return wait, open
}

// wantLines checks that a file that tasks write to holds just these lines.
func wantLines(t *testing.T, path string, want ...string) {
	t.Helper()
	if got := linesIn(path); !slices.Equal(got, want) {
		t.Errorf("the tasks wrote %q, want %q", got, want)
	}
}

// awaitLines waits until a file that tasks write to has as many lines as want, and checks them.
func awaitLines(t *testing.T, path string, want ...string) {
	t.Helper()
	expect.Eventually(t, fmt.Sprint("the lines ", want), func() bool { return len(linesIn(path)) >= len(want) })
	if got := linesIn(path); !slices.Equal(got, want) {
		t.Fatalf("got the lines %q, want %q", got, want)
	}
}

// tokenFor creates a token with a role.
func tokenFor(c *rig.Cluster, role string, flags ...string) string {
	return strings.TrimSpace(c.Run(append([]string{"token", "create", "--role", role}, flags...)...).Exits(0).Stdout)
}

// startWithToken starts a command that has a token and no local node, as on another machine. address may be empty.
func startWithToken(t *testing.T, token, address string, args ...string) *rig.Process {
	cmd := rig.Command(t, args...)
	cmd.Env = append(cmd.Env, "MUSTER_TOKEN="+token, "MUSTER_ADDR="+address)
	return rig.Spawn(t, cmd)
}

// runWithToken is startWithToken, and waits for the result.
func runWithToken(t *testing.T, token, address string, args ...string) rig.Result {
	t.Helper()
	return startWithToken(t, token, address, args...).Wait()
}

// identityOf reads a node's identity from its data directory.
func identityOf(t *testing.T, n *rig.Node) *pb.Identity {
	t.Helper()
	var id pb.Identity
	content, err := os.ReadFile(filepath.Join(n.Dir, "node.json"))
	expect.NoError(t, errors.Join(err, protojson.Unmarshal(content, &id)))
	return &id
}

func followers(c *rig.Cluster) []*rig.Node {
	leader := c.Leader()
	return slices.DeleteFunc(slices.Clone(c.Nodes), func(n *rig.Node) bool { return n == leader })
}

// awaitClusterStatus waits until the output of `muster cluster status` holds part.
func awaitClusterStatus(t *testing.T, c *rig.Cluster, part string) {
	t.Helper()
	expect.Eventually(t, "the status to say: "+part, func() bool {
		return strings.Contains(c.Run("cluster", "status").Stdout, part)
	})
}

// etcdFiles returns the paths of a node's write-ahead log, of the mark in which Muster notes how far that
// log has got, and of its database.
func etcdFiles(n *rig.Node) (log, mark, database string) {
	dir := filepath.Join(n.Dir, "etcd")
	return filepath.Join(dir, "member", "wal"), filepath.Join(dir, "logged"), filepath.Join(dir, "member", "snap", "db")
}

// runOnEveryNode submits the system job "everywhere", waits until it runs on that many nodes, and returns its pids.
func runOnEveryNode(c *rig.Cluster, nodes int) map[string]int {
	c.Submit(job{name: "everywhere", script: sleep, job: `type = "system"`}.String()).Exits(0)
	return rig.Pids(c.AwaitRunning("everywhere", nodes))
}

// awaitAllocsOn waits until a job runs on just these nodes, and returns its allocs. A node is named once for each alloc.
func awaitAllocsOn(c *rig.Cluster, name string, nodes ...string) []*pb.Alloc {
	return rig.Running(c.AwaitJob(name, fmt.Sprintf("allocs on %q", nodes), func(s *pb.JobStatus) bool {
		var on []string
		for _, a := range rig.Running(s) {
			on = append(on, a.NodeName)
		}
		slices.Sort(on)
		return slices.Equal(on, nodes) && int(s.Job.AllocsLive) == len(nodes)
	}))
}

// awaitCause waits until the cause of one of a job's allocs holds part.
func awaitCause(c *rig.Cluster, name, part string) *pb.JobStatus {
	return c.AwaitJob(name, "the cause "+part, func(s *pb.JobStatus) bool {
		return slices.ContainsFunc(s.Allocs, func(a *pb.Alloc) bool { return strings.Contains(a.Cause, part) })
	})
}

func instancesOf(c *rig.Cluster, name string) []*pb.Instance {
	var service pb.GetServiceResponse
	c.Read(&service, "service", "info", name)
	return service.Instances
}

// runsOf returns a job's runs, newest first.
func runsOf(c *rig.Cluster, name string) []*pb.Run {
	var list pb.ListRunsResponse
	c.Read(&list, "runs", name)
	return list.Runs
}

// inState returns those of the runs that are in a state.
func inState(runs []*pb.Run, state pb.Run_State) []*pb.Run {
	return slices.DeleteFunc(slices.Clone(runs), func(r *pb.Run) bool { return r.State != state })
}

// awaitRuns waits until at least n of a job's runs are in a state, and returns those.
func awaitRuns(t *testing.T, c *rig.Cluster, name string, n int, state pb.Run_State) (runs []*pb.Run) {
	t.Helper()
	expect.Eventually(t, fmt.Sprintf("%d %s runs of %s", n, state, name), func() bool {
		runs = inState(runsOf(c, name), state)
		return len(runs) >= n
	})
	return runs
}

// dueOf returns a run's due time as its tasks see it in $MUSTER_DUE.
func dueOf(r *pb.Run) string { return r.Due.AsTime().Format(time.RFC3339) }

var httpClient = http.Client{Timeout: expect.Timeout, Transport: &http.Transport{DisableKeepAlives: true}}

// answerAt returns the body that a server answers with, or "" if it does not answer with status 200.
func answerAt(address string) string {
	response, err := httpClient.Get("http://" + address)
	if err != nil {
		return ""
	}
	defer response.Body.Close()
	if body, err := io.ReadAll(response.Body); err == nil && response.StatusCode == http.StatusOK {
		return string(body)
	}
	return ""
}

// monitorReplicas keeps counting the replicas that answer real requests. stop returns the lowest count.
// Each replica adds its address to the file addresses as it starts.
func monitorReplicas(addresses string) (stop func() (fewest int)) {
	done := make(chan struct{})
	least := math.MaxInt
	var counter sync.WaitGroup
	counter.Go(func() {
		for {
			// The file is read again at each step, to include replicas that started meanwhile. The
			// oldest is asked first, so the successor of one that is found gone is always asked later.
			answering := 0
			for i := 0; i < len(linesIn(addresses)); i++ {
				if answerAt(linesIn(addresses)[i]) != "" {
					answering++
				}
			}
			least = min(least, answering)
			select {
			case <-done:
				return
			case <-time.After(5 * time.Millisecond):
			}
		}
	})
	return func() int {
		close(done)
		counter.Wait()
		return least
	}
}
