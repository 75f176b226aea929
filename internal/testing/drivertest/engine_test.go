package drivertest

import (
	"encoding/base64"
	"fmt"
	"io"
	"maps"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/moby/moby/api/types/container"
	"github.com/moby/moby/client"

	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
	"muster/pb"
)

func TestImages(t *testing.T) {
	t.Parallel()
	c := rig.StartWithEngine(t, 1)
	registry := c.Engine.StartRegistry()
	const app = rig.RegistryAddress + "/app"
	auth := func(password string) string {
		return fmt.Sprintf("auth {\nusername = %q\npassword = %q\n}\n", rig.RegistryUser, password)
	}
	good := auth(rig.RegistryPassword)
	run := func(image, config string) rig.Result {
		t.Helper()
		return runBatch(t, c, "", task{driver: docker, image: image, config: config, script: "echo ran"})
	}

	// A slow pull shows how far it is, can be given up, and has a limit.
	gate := make(chan struct{})
	registry.Gate.Store(&gate)
	j := newJob(t, c, "service", "", task{driver: docker, image: app + ":1", config: good, script: idleScript}).submitDetached()
	expect.Contains(t, j.awaitCause("pulling the image "+app+":1: ").Cause, " MiB")
	j.stop()
	run(app+":1", good+`image_pull_timeout = "1s"`).Exits(125, "longer than the image_pull_timeout of 1s")
	close(gate)

	run(app+":1", "").Exits(125, "cannot pull the image "+app+":1: ")
	refused := run(app+":1", auth("wrong-word")).Exits(125, "wants other credentials")
	if strings.Contains(refused.Stderr, "wrong-word") {
		t.Errorf("the password is shown: %s", refused.Stderr)
	}
	run(app+":1", good).Exits(0, "ran")

	pulls := func(image, config string) bool {
		t.Helper()
		before := registry.Manifests.Load()
		run(image, config).Exits(0, "ran")
		return registry.Manifests.Load() > before
	}
	for _, step := range []struct {
		image, config string
		want          bool
	}{
		{app + ":1", good, false},
		{app + ":1", good + "force_pull = true", true},
		{app, good, true},
		{app, good, true}, // latest is pulled even when it is there
	} {
		if got := pulls(step.image, step.config); got != step.want {
			t.Errorf("%s with %q was pulled: %t", step.image, step.config, got)
		}
	}
	run(app, "").Exits(0, "ran") // the node's own, as the registry refuses

	login := base64.StdEncoding.EncodeToString([]byte(rig.RegistryUser + ":" + rig.RegistryPassword))
	config := fmt.Appendf(nil, `{"auths": {"https://%s/v1/": {"auth": %q}}}`, rig.RegistryAddress, login)
	expect.NoError(t, os.WriteFile(filepath.Join(c.Engine.ClientDir, "config.json"), config, 0o600))
	run(app+":2", "").Exits(0, "ran")

	// A missing image follows the restart policy.
	j = newJob(t, c, "service", "", task{driver: docker, image: rig.RegistryAddress + "/late:1", script: idleScript}).submitDetached()
	a := j.awaitAlloc("restarts", func(a *pb.Alloc) bool { return len(a.Tasks) > 0 && a.Tasks[0].Restarts > 0 })
	expect.Contains(t, a.Tasks[0].Cause, "cannot pull the image "+rig.RegistryAddress+"/late:1: ", "not found")
	j.Run("status", j.name).Exits(0, "late:1")
	c.Engine.Import(rig.RegistryAddress + "/late:1")
	if now := j.awaitRunning(); now.Id != a.Id {
		t.Errorf("alloc %s was replaced by %s", a.Id, now.Id)
	}
	j.stop()

	registry.Open.Store(true)
	expect.NoError(t, os.WriteFile(filepath.Join(c.Engine.ClientDir, "config.json"), []byte("{broken"), 0o600))
	run(app+":3", "").Exits(125, "config.json")
	run(app+":3", "auth_soft_fail = true").Exits(0, "ran")

	// An image can be loaded from an artifact.
	body, err := c.Engine.Client.ImageSave(t.Context(), []string{app + ":3"})
	expect.NoError(t, err)
	defer body.Close()
	archive, err := io.ReadAll(body)
	expect.NoError(t, err)
	_, err = c.Engine.Client.ImageRemove(t.Context(), app+":3", client.ImageRemoveOptions{Force: true})
	expect.NoError(t, err)
	c.Engine.Serve("127.0.0.1:5001", http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { _, _ = w.Write(archive) }))
	runBatch(t, c, "", task{
		driver:   docker,
		image:    app + ":3",
		config:   `load = "image"`,
		script:   "echo loaded",
		settings: "artifact {\nsource = \"http://127.0.0.1:5001/image\"\n}",
	}).Exits(0, "loaded")
}

func hasDocker(c *rig.Cluster) bool {
	var node pb.NodeStatus
	c.Read(&node, "node", "status", "a")
	return slices.Contains(node.Node.Info.Drivers, docker)
}

func TestAnEngineThatIsAbsentHangsAndRestarts(t *testing.T) {
	t.Parallel()
	e := rig.NewEngine(t)
	c := e.Cluster(1)
	n := c.Nodes[0]
	j := newJob(t, c, "service", "", task{driver: docker, script: "echo up; " + idleScript})
	j.Submit(j.file).Exits(3, "docker")
	if hasDocker(c) {
		t.Error("a node with no engine has the driver")
	}
	e.Start()
	first := j.awaitRunning()

	// While it hangs, all else goes on, also over a restart of the agent.
	thaw := e.Freeze()
	late := newJob(t, c, "batch", "", task{driver: docker, script: "echo once"}).submitDetached()
	late.awaitCause("waiting for the Docker engine")
	j.Run("alloc", "status", first.Id).Exits(0, "running")
	n.Stop()
	n.Start()
	runBatch(t, c, "", task{driver: exec, script: "true"}).Exits(0)
	thaw()
	late.awaitAlloc("its end", func(a *pb.Alloc) bool { return a.State == pb.Alloc_complete })
	j.sh("true").Exits(0)
	if pid(j.awaitRunning()) != pid(first) || late.logs() != "once\n" {
		t.Errorf("after the hang, there is %s, and the output %q", j.awaitRunning(), late.logs())
	}

	// Whether it is shut down or killed, it ends its containers, which their allocs then restart.
	for _, end := range []func(){e.Stop, func() { e.Daemon.Kill() }} {
		before := j.awaitRunning()
		end()
		e.Start()
		j.awaitAlloc("a restart", func(a *pb.Alloc) bool {
			return a.Id == first.Id && pid(a) != pid(before) && rig.Alive(pid(a)) && j.sh("true").Code == 0
		})
	}
	if rig.Alive(pid(first)) || !hasDocker(c) {
		t.Error("the first container is still there, or the driver is gone")
	}
}

// An engine that hangs makes a founder slow to say what it offers.
func TestWorkThatComesBeforeTheFounderIsReadyRuns(t *testing.T) {
	t.Parallel()
	e := rig.NewEngine(t)
	e.Start()
	defer e.Freeze()()
	c := e.Cluster(0)
	c.Next().Start()
	j := newJob(t, c, "sysbatch", "", task{driver: rawExec, script: "echo early"})
	j.Submit(j.file).Exits(0, "early")
}

func TestStraysAreRemovedAndOthersLeftAlone(t *testing.T) {
	t.Parallel()
	c := rig.StartWithEngine(t, 1)
	n, engine := c.Nodes[0], c.Engine.Client
	kept := runService(t, c, "", task{driver: docker, script: idleScript})
	const restarts = "restart {\nattempts = 5\ndelay = \"0s\"\n}"
	work := newJob(t, c, "batch", restarts, task{driver: docker, script: "echo working; sleep 900"}).submitDetached()
	work.awaitLog("working")
	a := kept.awaitRunning()
	taken := inspectContainer(t, c, work.awaitRunning(), "main")
	n.Stop()

	start := func(labels map[string]string) string {
		created, err := engine.ContainerCreate(t.Context(), client.ContainerCreateOptions{
			Config:     &container.Config{Image: rig.Image, Cmd: []string{"sleep", "900"}, Labels: labels},
			HostConfig: &container.HostConfig{NetworkMode: "none"},
		})
		expect.NoError(t, err)
		_, err = engine.ContainerStart(t.Context(), created.ID, client.ContainerStartOptions{})
		expect.NoError(t, err)
		return created.ID
	}
	own := inspectContainer(t, c, a, "main")
	like := func(key, value string) map[string]string {
		labels := maps.Clone(own.Config.Labels)
		labels[key] = value
		return labels
	}

	// These two are strays. One with no labels, and one of another node, are not.
	start(like("muster.alloc", "0123"))
	start(like("muster.attempt", "7"))
	want := []string{own.ID, start(nil), start(like("muster.data_dir", "/another/node"))}
	_, err := engine.ContainerRemove(t.Context(), taken.ID, client.ContainerRemoveOptions{Force: true})
	expect.NoError(t, err)

	n.Start()
	expect.Eventually(t, "the strays to go", func() bool { return len(c.Engine.Containers()) <= len(want) })
	for _, left := range c.Engine.Containers() {
		want = slices.DeleteFunc(want, func(id string) bool { return id == left.ID })
		if left.State != container.StateRunning {
			t.Errorf("container %v is %s", left.Labels, left.State)
		}
	}
	if len(want) > 0 {
		t.Errorf("the containers %v were removed", want)
	}

	// The work whose container someone has removed may have been done.
	work.awaitAlloc("its loss", func(a *pb.Alloc) bool { return a.State == pb.Alloc_lost })
	if got := work.logs(); got != "working\n" {
		t.Errorf("the work has printed %q", got)
	}
}

func TestAnAttemptStartsOnceWhileAgentsAreKilled(t *testing.T) {
	t.Parallel()
	dir := rig.TempDir(t)
	c := rig.StartWithEngine(t, 1, "--allow", "host-paths")
	const count = 8
	j := newJob(t, c, "batch", fmt.Sprint("count = ", count), task{
		driver: docker,
		config: fmt.Sprintf("volumes = [\"%s:/tally\"]\nnetwork_mode = \"none\"", dir),
		script: "echo $NOMAD_ALLOC_INDEX >> /tally/starts",
	}).submitDetached()
	starts := func() []string {
		content, _ := os.ReadFile(filepath.Join(dir, "starts"))
		return strings.Fields(string(content))
	}

	// The agent is killed once as the first container is made, and then as the starts come in.
	expect.Eventually(t, "a container", func() bool { return len(c.Engine.Containers())+len(starts()) > 0 })
	for _, n := range []int{0, 1, count / 2} {
		expect.Eventually(t, "a start", func() bool { return len(starts()) >= n })
		c.Nodes[0].Agent.Kill()
		c.Nodes[0].Start()
	}
	status := j.AwaitJob(j.name, "its end", func(s *pb.JobStatus) bool { return len(s.Runs) == 1 && !s.Runs[0].Live() })
	got := slices.Sorted(slices.Values(starts()))
	if status.Runs[0].State != pb.Run_succeeded || strings.Join(got, "") != "01234567" {
		t.Errorf("the starts were %v, with %s", got, status)
	}
}

func TestDevEndsItsContainers(t *testing.T) {
	t.Parallel()
	e := rig.NewEngine(t)
	e.Start()
	greeter := task{driver: docker, script: "echo hello from inside; " + idleScript}
	j := newJob(t, rig.Start(t, 0), "service", "network {\nmode = \"bridge\"\n}", greeter)
	cmd := rig.Command(t, "dev", rig.File(t, "job.hcl", j.file))
	cmd.Env = append(cmd.Env, "TMPDIR="+rig.TempDir(t), "DOCKER_HOST="+e.Host())
	dev := rig.Spawn(t, cmd)
	expect.Eventually(t, "the task's output", func() bool { return strings.Contains(dev.Stdout(), "hello from inside") })
	dev.Signal(syscall.SIGINT)
	dev.Wait().Exits(0)
	if len(e.Containers()) > 0 {
		t.Errorf("it has left %v", e.Containers())
	}
}
