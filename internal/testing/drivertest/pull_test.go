package drivertest

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
	"muster/pb"
)

// rollout is a job whose versions differ in their images.
type rollout struct {
	*job
	registry *rig.Registry
	old      *pb.Alloc
}

// startRollout runs a job on the image that every engine has.
func startRollout(t *testing.T, c *rig.Cluster, registry *rig.Registry, jobType, group string, main task) *rollout {
	t.Helper()
	main.driver, main.script = docker, idleScript
	if jobType == "system" {
		group += "\nupdate {\nmin_healthy_time = \"0s\"\n}"
	}
	j := newJob(t, c, jobType, group, main)
	j.Submit(j.file).Exits(0)
	return &rollout{job: j, registry: registry, old: j.awaitRunning()}
}

func (r *rollout) fileWith(image string) string { return strings.Replace(r.file, rig.Image, image, 1) }

// holdPulls makes the registry stall in the middle of each layer, until release is called.
func holdPulls(registry *rig.Registry) (release func()) {
	gate := make(chan struct{})
	registry.Gate.Store(&gate)
	return func() { close(gate) }
}

// awaitPulling waits until the job says that it waits for an image, and checks that the old task still runs.
func (r *rollout) awaitPulling(image string) {
	r.t.Helper()
	r.AwaitJob(r.name, "a wait for "+image, func(s *pb.JobStatus) bool {
		return slices.ContainsFunc(s.Waiting, func(w *pb.Waiting) bool { return strings.Contains(w.Reason, "pulling the image "+image) })
	})
	r.expectUntouched()
}

func (r *rollout) expectUntouched() {
	r.t.Helper()
	s := r.Job(r.name)
	if len(s.Allocs) != 1 || s.Allocs[0].Id != r.old.Id || s.Allocs[0].Stopping || !rig.Alive(pid(r.old)) {
		r.t.Fatalf("the old task has not been left alone: %s", s)
	}
}

func (r *rollout) awaitSuccess() *pb.Alloc {
	r.t.Helper()
	r.AwaitJob(r.name, "the end of the rollout", func(s *pb.JobStatus) bool {
		return s.Deployment.Version == s.Job.Version && s.Deployment.State == pb.Deployment_succeeded
	})
	return r.awaitAlloc("a new alloc", func(a *pb.Alloc) bool { return a.Id != r.old.Id && a.State == pb.Alloc_running })
}

func TestARolloutPullsBeforeItStops(t *testing.T) {
	t.Parallel()
	c := rig.StartWithEngine(t, 1, "--host-volume", "data="+rig.TempDir(t))
	registry := c.Engine.StartRegistry()
	registry.Open.Store(true)
	const staticPort = "network {\nport \"http\" { static = 8080 }\n}"
	rollouts := []*rollout{
		startRollout(t, c, registry, "service", staticPort, task{config: `ports = ["http"]`}),
		startRollout(t, c, registry, "service", `volume "v" { source = "data" }`, task{}),
		startRollout(t, c, registry, "system", "", task{}),
	}

	for _, r := range rollouts {
		r.Submit(r.fileWith(rig.Release("typo"))).Exits(1, "on node a: cannot pull the image "+rig.Release("typo"), "check its name and tag")
		r.expectUntouched()
	}

	image := registry.Publish("2")
	release := holdPulls(registry)
	for _, r := range rollouts {
		r.Submit(r.fileWith(image), "--detach").Exits(0)
		r.awaitPulling(image)
		for _, command := range []string{"status", "why"} {
			r.Run(command, r.name).Exits(0, "will be replaced once the images have been pulled: on node a: pulling the image")
		}
	}
	release()
	for _, r := range rollouts {
		r.awaitSuccess()
	}
}

func TestAPullAheadUsesThePasswordFromATemplate(t *testing.T) {
	t.Parallel()
	c := rig.StartWithEngine(t, 1)
	registry := c.Engine.StartRegistry()
	setPassword := func(password string) {
		c.Run("var", "put", "registry", "password="+password, "--readers", "*").Exits(0)
	}
	setPassword("wrong-word")
	r := startRollout(t, c, registry, "service", "", task{
		config: fmt.Sprintf("auth {\nusername = %q\npassword = \"${PASSWORD}\"\n}", rig.RegistryUser),
		settings: `template {
			data        = "PASSWORD={{ with nomadVar \"registry\" }}{{ .password }}{{ end }}"
			destination = "secrets/env"
			env         = true
			change_mode = "noop"
		}`,
	})

	latest := registry.Publish("latest")
	refused := r.Submit(r.fileWith(latest)).Exits(1, "wants other credentials")
	if strings.Contains(refused.Stderr, "wrong-word") {
		t.Errorf("the password is shown: %s", refused.Stderr)
	}
	r.expectUntouched()

	// The start does not go back to the registry, even for a tag that may move.
	setPassword(rig.RegistryPassword)
	r.Run("restart", r.name).Exits(0)
	if pulls := registry.Manifests.Load(); pulls != 1 || inspectContainer(t, c, r.awaitSuccess(), "main").Config.Image != latest {
		t.Errorf("the registry was asked %d times, or the task has another image", pulls)
	}
}

func TestAPullAheadFindsAnImageThatAnArtifactNames(t *testing.T) {
	t.Parallel()
	c := rig.StartWithEngine(t, 1)
	registry := c.Engine.StartRegistry()
	registry.Open.Store(true)
	image := registry.Publish("v2")
	c.Engine.Serve("127.0.0.1:8099", http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, "IMAGE=", image) }))
	r := startRollout(t, c, registry, "service", "", task{settings: `
		artifact { source = "http://127.0.0.1:8099/image.env" }
		template {
			source      = "local/image.env"
			destination = "local/env"
			env         = true
		}`})

	release := holdPulls(registry)
	r.Submit(r.fileWith("${IMAGE}"), "--detach").Exits(0)
	r.awaitPulling("")
	release()
	if got := inspectContainer(t, c, r.awaitSuccess(), "main").Config.Image; got != image {
		t.Errorf("the task has the image %s", got)
	}
	if left, _ := os.ReadDir(filepath.Join(c.Nodes[0].Dir, "scratch")); len(left) > 0 {
		t.Errorf("the pull has left %v", left)
	}
}

func TestAPullAheadTakesTheImageOfEveryIndex(t *testing.T) {
	t.Parallel()
	c := rig.StartWithEngine(t, 1)
	registry := c.Engine.StartRegistry()
	registry.Open.Store(true)
	image := strings.TrimSuffix(registry.Publish("shard0"), "0")
	r := startRollout(t, c, registry, "service", "", task{})

	// Only the second index lacks its image.
	file := strings.Replace(r.fileWith(image+"${NOMAD_ALLOC_INDEX}"), `group "app" {`, "group \"app\" {\ncount = 2", 1)
	r.Submit(file).Exits(1, "cannot pull the image "+image+"1")
	if !rig.Alive(pid(r.old)) {
		t.Error("the old task has been stopped")
	}
}

func TestAPullAheadOutlastsItsLeaderAndItsAgent(t *testing.T) {
	t.Parallel()
	c := rig.StartWithEngine(t, 1)
	from := c.Add("--join", c.Token("--role", "worker"))
	to := c.Add("--join", c.Token("--role", "worker"))
	registry := c.Engine.StartRegistry()
	registry.Open.Store(true)
	on := func(n *rig.Node) string { return fmt.Sprintf("value = %q", n.Name) }
	r := startRollout(t, c, registry, "service", "constraint {\nattribute = \"${node.unique.name}\"\n"+on(from)+"\n}", task{})

	image := registry.Publish("2")
	release := holdPulls(registry)
	r.Submit(strings.Replace(r.fileWith(image), on(from), on(to), 1), "--detach").Exits(0)
	r.awaitPulling(image)
	r.Run("why", r.name).Exits(0, "on node "+to.Name)

	for _, n := range []*rig.Node{c.Nodes[0], to} {
		n.Stop()
		n.Start()
		c.AwaitConnected(c.Nodes...)
		r.awaitPulling(image)
	}
	release()
	if a := r.awaitSuccess(); a.NodeName != to.Name {
		t.Errorf("it runs on %s", a.NodeName)
	}
}

func TestANodeOfTheLastReleaseHoldsNoRolloutUp(t *testing.T) {
	t.Parallel()
	c := rig.StartWithEngine(t, 1)
	c.Run("node", "cordon", "a").Exits(0)
	c.Program = rig.ReleasedBinary(t)
	old := c.Add("--join", c.Token("--role", "worker"))
	registry := c.Engine.StartRegistry()
	registry.Open.Store(true)
	r := startRollout(t, c, registry, "service", "", task{})
	image := registry.Publish("2")
	r.Submit(r.fileWith(image)).Exits(0)

	// Nothing shows that the node has pulled that image, so it stays.
	old.Upgrade()
	c.AwaitConnected(old)
	r.stop()
	expect.Eventually(t, "the node to collect", func() bool { return c.Run("gc", old.Name).Code == 0 })
	if !hasImage(t, c, image) {
		t.Error("an image of which the node has no record was removed")
	}
}
