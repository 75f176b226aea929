package e2e

import (
	"regexp"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/protowire"

	"muster/internal/release"
	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
	"muster/pb"
)

// These tests hold that a node is given only what it understands.

// addReleased adds a node of the last release to a cluster of this build.
func addReleased(t *testing.T, c *rig.Cluster, flags ...string) *rig.Node {
	t.Helper()
	c.Program = rig.ReleasedBinary(t)
	defer func() { c.Program = "" }()
	return c.Add(flags...)
}

func TestWorkThatNeedsAFeatureWaitsForItsNodeToBeUpgraded(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 1)
	c.Run("node", "cordon", "a").Exits(0)
	worker := addReleased(t, c, "--join", c.Token("--role", "worker"))

	list := c.Run("node", "list").Exits(0, "VERSION").Stdout
	for _, row := range []string{`a .* ` + regexp.QuoteMeta(release.Version), `b .* unknown`} {
		if !regexp.MustCompile(`(?m)^` + row).MatchString(list) {
			t.Errorf("no row matches %s:\n%s", row, list)
		}
	}

	c.Submit(job{name: "plain", script: sleep, count: 2}.String()).Exits(0)
	c.Run("var", "put", "nomad/jobs/web", "password=hunter2").Exits(0)
	c.Submit(job{name: "web", script: sleep, count: 2, task: readsAVariable}.String(), "--detach").Exits(0)
	c.AwaitJob("web", "a reason to wait", func(s *pb.JobStatus) bool { return len(s.Waiting) > 0 })
	c.Run("why", "web").Exits(0, "when a template changes needs a newer muster; upgrade b")
	if allocs := c.Job("web").Allocs; len(allocs) > 0 {
		t.Fatalf("the old node was given %v", allocs)
	}

	worker.Upgrade()
	c.AwaitRunning("web", 2)
	c.Run("node", "status", "b").Exits(0, release.Version, "paced-restarts")
}

func TestAFeatureThatStoresSomethingNewWaitsForEveryMember(t *testing.T) {
	t.Parallel()
	volume := []string{"--host-volume", "data=" + rig.TempDir(t)}
	c := rig.StartReleased(t, 1, volume...)
	c.Submit(job{name: "db", script: sleep, group: `volume "data" { source = "data" }`}.String()).Exits(0)
	db := c.AwaitRunning("db", 1)[0]
	old := c.Add()
	c.Program = ""
	c.Add()
	c.AwaitVoters(3)
	upgrade(t, c, c.Nodes[0])
	expect.Eventually(t, "a new build to lead", func() bool { return c.Leader() != old || passLead(c) != old })
	c.Submit(job{name: "web", script: sleep + "1", update: "canary = 1"}.String()).Exits(0)
	c.Submit(job{name: "web", script: sleep + "2", update: "canary = 1"}.String()).Exits(4)

	t.Log("a leader that stops hands over to the newest build")
	for range 2 {
		if passLead(c) == old {
			t.Fatal("the old build leads")
		}
	}

	c.Run("scale", "web", "2").Exits(1, "scaling a job during its rollout needs a newer muster on every member", "upgrade b first")
	c.Run("alloc", "stop", db.Id, "--abandon-data").Exits(1, "--abandon-data needs a newer muster", "upgrade b first")
	if version := c.Job("web").Job.Version; version != 1 || c.AwaitRunning("db", 1)[0].Id != db.Id {
		t.Fatalf("a command that was refused took effect; web is at version %d", version)
	}

	t.Log("nothing is stored that the old build would drop, though the leader has it")
	c.AwaitJob("web", "its fallback", func(s *pb.JobStatus) bool { return s.Deployment.Groups[0].FallbackVersion != nil })
	newer := regexp.MustCompile(`"(proof|features)"`)
	for key, value := range storedKeys(t, c.Leader()) {
		if newer.MatchString(value) || key == "/muster/format" && value != "1" {
			t.Errorf("%s is %s", key, value)
		}
	}

	upgrade(t, c, old)
	expect.Eventually(t, "every member's features to be stored", func() bool {
		stored := storedKeys(t, c.Leader())
		return newer.MatchString(stored["/muster/nodes/a"]) && newer.MatchString(stored["/muster/nodes/b"])
	})
	c.Run("scale", "web", "2").Exits(0)
	if _, inUse := storedKeys(t, c.Leader())["/muster/features/scale-in-rollout"]; !inUse {
		t.Error("the feature is not stored as in use")
	}

	t.Log("from then on an old build runs tasks, and is given no copy of the state")
	late := addReleased(t, c)
	expect.Eventually(t, "the old node to be told", func() bool { return strings.Contains(late.Log(), "install a newer muster") })
	c.Run("cluster", "status").Exits(0, "1 member too old to hold the cluster's data: d")
	var node pb.NodeStatus
	c.Read(&node, "node", "status", late.Name)
	if node.Node.Role != pb.NodeRecord_standby {
		t.Errorf("the old node is a %s", node.Node.Role)
	}
	late.Upgrade()
	c.AwaitNodes("the upgraded node to be a learner", func(nodes []*pb.Node) bool { return nodes[3].Role == pb.NodeRecord_learner })

	t.Log("nor can a member that holds the state be put back")
	old.Stop()
	old.Program = rig.ReleasedBinary(t)
	old.Launch().Wait().Exits(1, "storage format 2", "install a newer muster")
}

func TestAChangeWithAFieldThatTheLeaderDoesNotKnowIsRefused(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 1)
	c.Submit(job{name: "web", script: sleep}.String()).Exits(0)
	api := c.Nodes[0].Control()

	// A newer client might send this, with a field that says how to stop.
	ref := &pb.JobRef{Name: "web"}
	ref.ProtoReflect().SetUnknown(protowire.AppendVarint(protowire.AppendTag(nil, 99, protowire.VarintType), 1))
	_, err := api.StopJob(t.Context(), &pb.StopJobRequest{Job: ref})
	if status.Code(err) != codes.FailedPrecondition {
		t.Fatalf("the stop was answered with %v", err)
	}
	expect.Contains(t, err.Error(), "upgrade the members first")
	if state := c.Job("web").Job.State; state == pb.Job_stopped {
		t.Errorf("the job is %s", state)
	}

	_, err = api.CreateToken(t.Context(), &pb.CreateTokenRequest{Role: 99})
	if status.Code(err) != codes.FailedPrecondition {
		t.Errorf("a role that this build does not have was answered with %v", err)
	}
}

func TestAnUpgradedNodeStopsItsTasksWhenAnOldLeaderRemovesIt(t *testing.T) {
	t.Parallel()
	c := rig.StartReleased(t, 1)
	c.Run("node", "cordon", "a").Exits(0)
	worker := c.Add("--join", c.Token("--role", "worker"))
	c.Submit(job{name: "web", script: sleep}.String()).Exits(0)
	worker.Upgrade()
	pids := rig.Pids(awaitAllocsOn(c, "web", "b"))

	c.Run("node", "remove", "b", "--force").Exits(0, "removed")
	worker.Agent.Wait().Exits(1, "has been removed from the cluster")
	allGone(t, pids)
}
