package reconciler

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"pgregory.net/rapid"

	"muster/internal/testing/property"
	"muster/pb"
	"muster/store"
)

// The cluster checks each commit: no node is overcommitted, constraints hold, and
// evictions come with their placements. With a small limit on a plan, the commits
// are the prefixes of what would have been one plan.
//
// The histories are the same in each run. `task explore` looks for new ones.
func TestAnyHistoryIsSafeAtEveryCommitAndComesToRest(t *testing.T) {
	property.Check(t, func(t *rapid.T) {
		tc := newTestCluster(t)
		tc.planLimit = oneOf(t, "limit", 1, 3, 1000)
		tc.beforeCommit = func(plan Plan) {
			if len(plan.Changes) > 0 {
				t.Logf("%s", strings.Join(tc.describePlan(plan), "\n"))
			}
		}
		tc.join("a", 1000, "dc1", map[string]string{"rack": "r1"})
		tc.join("b", 1000, "dc1", map[string]string{"rack": "r2"})

		for range rapid.IntRange(10, 60).Draw(t, "steps") {
			tc.randomStep(t)
			// Sometimes the planner sees several steps at once.
			if skip := rapid.IntRange(0, 4).Draw(t, "skip") == 0; !skip {
				tc.reconcile()
				tc.checkAtRest()
			}
		}

		for _, n := range tc.Nodes() {
			tc.reconnect(n.Name)
		}
		tc.settle()
		tc.checkAtRest()
		tc.checkNothingWaitsThatFits()
		tc.checkPullsAreOver()
	})
}

// oneOf draws one of the choices. To list a choice several times makes it likelier.
func oneOf[T any](t *rapid.T, label string, choices ...T) T {
	return rapid.SampledFrom(choices).Draw(t, label)
}

// randomStep does one thing that a person, a node or an agent might.
func (tc *testCluster) randomStep(t *rapid.T) {
	node := oneOf(t, "node", "a", "b", "c", "d")
	action := oneOf(t, "action",
		"submit", "submit", "submit", "join", "join", "agents", "agents", "agents",
		"node", "report", "input", "job", "job", "wait", "elect", "setting", "quota", "pull", "pull")

	switch action {
	case "submit":
		tc.mustSubmit(randomJob(t))
	case "join":
		if tc.Node(node) == nil {
			labels := oneOf(t, "labels", nil, map[string]string{"rack": "r1"}, map[string]string{"rack": "r2"})
			tc.join(node, 1000, "dc1", labels)
		}
	case "agents":
		tc.runAgents(everyAlloc)
	case "node":
		if tc.Node(node) != nil {
			tc.randomNodeChange(t, node)
		}
	case "pull":
		state := oneOf(t, "result", pb.PullStatus_pulled, pb.PullStatus_pulled, pb.PullStatus_pulling, pb.PullStatus_failed)
		tc.answerPulls(node, state, "so says the registry")
	case "report":
		tc.randomReport(t)
	case "input":
		if a := tc.randomAlloc(t); a != nil && a.Placed.Run == "" && a.State() == pb.Alloc_running {
			tc.changeInput(a)
		}
	case "job":
		tc.randomJobAction(t)
	case "wait":
		tc.wait(oneOf(t, "time", time.Second, 40*time.Second, 3*time.Minute, 2*time.Hour))
	case "elect":
		tc.elect()
	case "quota":
		allocs, memory := oneOf(t, "allocs", nil, nil, new(uint32(2)), new(uint32(6))), oneOf(t, "memory quota", nil, new(uint32(900)))
		tc.must(tc.UpdateNamespace("default", func(record *pb.NamespaceRecord) { record.Allocs, record.Memory = allocs, memory }))
	case "setting":
		preemption := rapid.Bool().Draw(t, "preemption")
		tc.must(tc.UpdateSettings(&pb.Settings{Preemption: &preemption, KeepVersions: 1, KeepRuns: 1}))
	}
}

func randomJob(t *rapid.T) jobFile {
	j := jobFile{count: 1}
	j.name = oneOf(t, "job", "service-1", "service-2", "service-3", "system-1", "batch-1", "sysbatch-1")
	j.kind, _, _ = strings.Cut(j.name, "-")
	j.command = oneOf(t, "command", "x", "y")
	j.memory = oneOf(t, "memory", 100, 300, 600)
	j.groups = oneOf(t, "groups", []string{"app"}, []string{"app"}, []string{"app", "db"})
	if perNode := strings.HasPrefix(j.kind, "sys"); !perNode {
		j.count = rapid.IntRange(0, 5).Draw(t, "count")
	}

	j.jobHCL = fmt.Sprintf("priority = %d\n", oneOf(t, "priority", 20, 50, 55, 80))
	j.jobHCL += oneOf(t, "job rule", "", "", "constraint { distinct_hosts = true }")
	j.groupHCL = oneOf(t, "rule",
		"",
		"",
		"constraint {\nattribute = \"${meta.rack}\"\nvalue = \"r1\"\n}",
		"constraint {\ndistinct_property = \"${meta.rack}\"\nvalue = 2\n}",
		"spread { attribute = \"${meta.rack}\" }",
		"network {\nport \"p\" { static = 80 }\nport \"q\" {}\n}",
		"ephemeral_disk { size = 400 }",
		"ephemeral_disk { sticky = true }",
		dataVolumeHCL,
	) + "\n"
	switch oneOf(t, "task", "plain", "plain", "container", "container", "pinned") {
	case "container":
		j.taskHCL = containerHCL(j.command, j.memory)
	case "pinned":
		j.taskHCL = fmt.Sprintf("driver = \"raw_exec\"\nconfig { command = %q }\nresources {\nmemory = %d\ncores = 1\n}",
			j.command, j.memory)
	}
	if j.kind == "service" {
		j.groupHCL += oneOf(t, "policy",
			"",
			"update { canary = 1 }",
			"update {\nmax_parallel = 2\nauto_revert = true\n}",
			"disconnect { replace = false }",
			"disconnect { stop_on_client_after = \"10s\" }",
			"disconnect {\nreplace = true\nreconcile = \"keep_replacement\"\n}",
		)
	}
	return j
}

func (tc *testCluster) randomJobAction(t *rapid.T) {
	name := randomJob(t).name
	if tc.Job(keyOf(name)) == nil {
		return
	}

	count := uint32(rapid.IntRange(0, 5).Draw(t, "count"))
	action := oneOf[jobAction](t, "act",
		(*store.Change).StopJob,
		(*store.Change).Start,
		(*store.Change).Restart,
		(*store.Change).Promote,
		func(c *store.Change) (pb.Receipt_Effect, error) { return c.PurgeJob(false) },
		func(c *store.Change) (pb.Receipt_Effect, error) { return c.Scale("app", count) },
	)
	_ = tc.changeJob(name, action) // A refusal changes nothing.
}

// randomAlloc draws an alloc that is in its node's set, or returns nil if there is none.
func (tc *testCluster) randomAlloc(t *rapid.T) *store.Alloc {
	assigned := tc.allocsWhere((*store.Alloc).Assigned)
	if len(assigned) == 0 {
		return nil
	}
	return assigned[rapid.IntRange(0, len(assigned)-1).Draw(t, "alloc")]
}

// randomReport has batch work end, or a service's alloc fail or turn unhealthy.
func (tc *testCluster) randomReport(t *rapid.T) {
	a := tc.randomAlloc(t)
	switch {
	case a == nil:
		return
	case a.Placed.Run == "":
		tc.report(a, oneOf(t, "state", pb.Status_failed, pb.Status_running), pb.Status_unhealthy)
	case a.Claimed() || a.Wanted():
		tc.report(a, oneOf(t, "result", pb.Status_failed, pb.Status_complete), pb.Status_undecided)
	}
}

func (tc *testCluster) randomNodeChange(t *rapid.T, node string) {
	how := oneOf(t, "how", "disconnect", "disconnect", "reconnect", "reconnect", "drain", "cordon", "fill disk", "open", "remove")
	switch how {
	case "disconnect":
		tc.disconnect(node)
	case "reconnect":
		tc.reconnect(node)
	case "remove":
		// The removal has an instant of its own, which tells this machine's allocs from those of
		// the next with its name.
		tc.must(tc.RemoveNode(node, tc.now.Add(time.Millisecond), store.RemovalOptions{Force: true, AbandonData: true}))
		tc.now = tc.now.Add(2 * time.Millisecond)
	default:
		// Each of the others undoes the rest of them.
		tc.editNode(node, func(r *pb.NodeRecord) {
			r.Cordoned = how == "cordon"
			r.Drain = nil
			r.DiskPressure = ""
			switch how {
			case "drain":
				r.Drain = &pb.Drain{Deadline: pb.Time(tc.now.Add(time.Minute))}
			case "fill disk":
				r.DiskPressure = "full"
			}
		})
	}
}
