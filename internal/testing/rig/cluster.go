package rig

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"

	"muster/internal/testing/expect"
	"muster/pb"
)

// Cluster is a set of nodes, named a, b, c and so on. It reads the cluster as a
// script would, through --json.
type Cluster struct {
	Nodes []*Node
	// Engine is the one that the nodes share, if they have one.
	Engine *Engine
	// Program, if set, is what the nodes that are added run in place of the built binary.
	Program string
	// Env is added to the environment of the nodes that are added from now on.
	Env []string

	tb testing.TB
}

// Empty returns a cluster that has no nodes yet.
func Empty(tb testing.TB) *Cluster { return &Cluster{tb: tb} }

// Start returns a cluster of n nodes once all of them can take work and the
// voters have been chosen.
func Start(tb testing.TB, n int, flags ...string) *Cluster {
	tb.Helper()
	return (&Cluster{tb: tb}).start(n, flags)
}

// StartReleased is Start for nodes of the last release.
func StartReleased(tb testing.TB, n int, flags ...string) *Cluster {
	tb.Helper()
	return (&Cluster{tb: tb, Program: ReleasedBinary(tb)}).start(n, flags)
}

func (c *Cluster) start(n int, flags []string) *Cluster {
	c.tb.Helper()
	for range n {
		c.Add(flags...)
	}
	if n > 0 {
		c.AwaitVoters(votersAmong(n))
	}
	return c
}

// votersAmong returns how many of n members become voters: an odd number, five at most.
func votersAmong(n int) int { return min(5, n-1+n%2) }

// AwaitVoters waits until there are that many, and all of them are alive. It returns them.
func (c *Cluster) AwaitVoters(n int) (voters []*Node) {
	c.tb.Helper()
	expect.Eventually(c.tb, fmt.Sprintf("%d voters", n), func() bool {
		var status pb.ClusterStatus
		_ = protojson.Unmarshal([]byte(c.Run("cluster", "status", "--json").Stdout), &status) // with no leader yet, it has no members
		voters = nil
		for _, m := range status.Members {
			if m.Role != pb.NodeRecord_voter {
				continue
			}
			if !m.Alive {
				return false
			}
			voters = append(voters, c.Node(m.Name))
		}
		return len(voters) == n
	})
	return voters
}

// Add starts another node, and waits until it can take work.
func (c *Cluster) Add(flags ...string) *Node {
	c.tb.Helper()
	if len(c.Nodes) > 0 && !slices.Contains(flags, "--join") {
		flags = append(slices.Clone(flags), "--join", c.Token())
	}
	n := c.Next(flags...)
	n.Start()
	c.AwaitConnected(n)
	return n
}

// Next returns the cluster's next node, which has not been started.
func (c *Cluster) Next(flags ...string) *Node {
	c.tb.Helper()
	n := NewNode(c.tb, string(rune('a'+len(c.Nodes))), flags...)
	n.Program = c.Program
	n.Env = c.Env
	if c.Engine != nil {
		c.Engine.attach(n)
	}
	c.Nodes = append(c.Nodes, n)
	return n
}

// Token returns a new join token.
func (c *Cluster) Token(flags ...string) string {
	c.tb.Helper()
	return strings.TrimSpace(c.Run(append([]string{"token", "create", "--role", "member"}, flags...)...).Exits(0).Stdout)
}

// Any returns a node whose agent runs.
func (c *Cluster) Any() *Node {
	c.tb.Helper()
	i := slices.IndexFunc(c.Nodes, func(n *Node) bool { return n.Agent != nil && n.Agent.Running() })
	if i < 0 {
		c.tb.Fatal("no node is running")
	}
	return c.Nodes[i]
}

// Node returns the node of that name.
func (c *Cluster) Node(name string) *Node {
	return c.Nodes[slices.IndexFunc(c.Nodes, func(n *Node) bool { return n.Name == name })]
}

// Run runs a command on any node.
func (c *Cluster) Run(args ...string) Result {
	c.tb.Helper()
	return Spawn(c.tb, c.Any().Command(args...)).Wait()
}

// Submit runs a job file with that text.
func (c *Cluster) Submit(text string, flags ...string) Result {
	c.tb.Helper()
	return c.Run(append([]string{"run", File(c.tb, "job.hcl", text)}, flags...)...)
}

// Read runs a command with --json.
func (c *Cluster) Read(into proto.Message, args ...string) {
	c.tb.Helper()
	expect.NoError(c.tb, protojson.Unmarshal([]byte(c.Run(append(args, "--json")...).Exits(0).Stdout), into))
}

// Job returns a job's status.
func (c *Cluster) Job(name string) *pb.JobStatus {
	c.tb.Helper()
	var status pb.JobStatus
	c.Read(&status, "status", name)
	return &status
}

// AwaitJob returns the first status of which holds is true.
func (c *Cluster) AwaitJob(name, what string, holds func(*pb.JobStatus) bool) (status *pb.JobStatus) {
	c.tb.Helper()
	met := false
	defer func() {
		if !met {
			c.tb.Logf("the last status of %s: %s", name, protojson.Format(status))
		}
	}()
	expect.Eventually(c.tb, name+": "+what, func() bool {
		status = c.Job(name)
		met = holds(status)
		return met
	})
	return status
}

// AwaitRunning waits until a job has n live allocs, all running, and returns them.
func (c *Cluster) AwaitRunning(name string, n int) []*pb.Alloc {
	c.tb.Helper()
	return Running(c.AwaitJob(name, fmt.Sprintf("%d running allocs", n), func(s *pb.JobStatus) bool {
		return len(Running(s)) == n && int(s.Job.AllocsLive) == n
	}))
}

// AwaitNodes waits until holds is true of the list of nodes.
func (c *Cluster) AwaitNodes(what string, holds func([]*pb.Node) bool) {
	c.tb.Helper()
	expect.Eventually(c.tb, what, func() bool {
		var list pb.ListNodesResponse
		result := c.Run("node", "list", "--json")
		return result.Code == 0 && protojson.Unmarshal([]byte(result.Stdout), &list) == nil && holds(list.Nodes)
	})
}

// AwaitConnected waits until the nodes can take work.
func (c *Cluster) AwaitConnected(nodes ...*Node) {
	c.tb.Helper()
	for _, node := range nodes {
		c.AwaitNodes("a session with "+node.Name, func(list []*pb.Node) bool {
			return slices.ContainsFunc(list, func(n *pb.Node) bool { return n.Name == node.Name && n.Connected })
		})
	}
}

// Leader returns the node that leads.
func (c *Cluster) Leader() (leader *Node) {
	c.tb.Helper()
	c.AwaitNodes("a leader", func(nodes []*pb.Node) bool {
		for _, n := range nodes {
			if n.Leader {
				leader = c.Node(n.Name)
			}
		}
		return leader != nil
	})
	return leader
}

// Running returns the allocs that are wanted, and all of whose tasks run.
func Running(s *pb.JobStatus) []*pb.Alloc {
	return slices.DeleteFunc(slices.Clone(s.Allocs), func(a *pb.Alloc) bool {
		lacksProcess := slices.ContainsFunc(a.Tasks, func(t *pb.TaskStatus) bool { return t.Pid == 0 })
		return a.State != pb.Alloc_running || a.Stopping || lacksProcess
	})
}

// Pids returns the pid of each alloc's first task, by slot.
func Pids(allocs []*pb.Alloc) map[string]int {
	pids := map[string]int{}
	for _, a := range allocs {
		pids[a.Slot] = int(a.Tasks[0].Pid)
	}
	return pids
}

// In returns the cluster for use in a subtest, whose failures are then its own.
func (c *Cluster) In(tb testing.TB) *Cluster {
	inner := &Cluster{Nodes: c.Nodes, Program: c.Program, tb: tb}
	if c.Engine != nil {
		inner.Engine = new(*c.Engine)
		inner.Engine.tb = tb
	}
	return inner
}
