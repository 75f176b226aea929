package drivertest

import (
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/moby/moby/api/types/container"
	"github.com/moby/moby/client"

	"muster/internal/base/recordfile"
	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
	"muster/pb"
)

func hasImage(t *testing.T, c *rig.Cluster, name string) bool {
	_, err := c.Engine.Client.ImageInspect(t.Context(), name)
	return err == nil
}

// pullByHand pulls an image as a person would.
func pullByHand(t *testing.T, c *rig.Cluster, name string) {
	t.Helper()
	body, err := c.Engine.Client.ImagePull(t.Context(), name, client.ImagePullOptions{})
	expect.NoError(t, err)
	defer body.Close()
	_, err = io.Copy(io.Discard, body)
	expect.NoError(t, err)
}

// collectUntil runs `muster gc` until done holds, since a busy node may be slow to
// let go of an alloc. It returns the names of the images that were removed.
func collectUntil(t *testing.T, c *rig.Cluster, what string, done func() bool) (removed []string) {
	t.Helper()
	expect.Eventually(t, what, func() bool {
		var answer pb.CollectGarbageResponse
		c.Read(&answer, "gc")
		for _, n := range answer.Nodes {
			for _, image := range n.RemovedImages {
				removed = append(removed, image.Name)
			}
		}
		return done()
	})
	return removed
}

func TestGCRemovesOnlyTheUnusedImagesThatTheNodePulled(t *testing.T) {
	t.Parallel()
	c := rig.StartWithEngine(t, 1)
	engine := c.Engine.Client
	registry := c.Engine.StartRegistry()
	registry.Open.Store(true)
	use := func(image string) string {
		t.Helper()
		runBatch(t, c, "", task{driver: docker, image: image, config: `network_mode = "none"`, script: "true"}).Exits(0)
		return image
	}
	idOf := func(image string) string {
		t.Helper()
		found, err := engine.ImageInspect(t.Context(), image)
		expect.NoError(t, err)
		return found.ID
	}

	// These are the node's own. One has lost its tag to a newer image, and one has two tags.
	unused := use(registry.Publish("unused"))
	superseded := idOf(use(registry.Publish("latest")))
	latest := use(registry.Publish("latest"))
	twins := []string{use(rig.RegistryAddress + "/app:1"), use(rig.RegistryAddress + "/app:2")}

	// Someone else has a use for these.
	pulledBefore := registry.Publish("before")
	pullByHand(t, c, pulledBefore)
	runBatch(t, c, "", task{driver: docker, image: pulledBefore, config: "force_pull = true", script: "true"}).Exits(0)
	pulledAfter := use(registry.Publish("after"))
	pullByHand(t, c, pulledAfter)
	tagged := use(registry.Publish("tagged"))
	_, err := engine.ImageTag(t.Context(), client.ImageTagOptions{Source: tagged, Target: rig.RegistryAddress + "/mine:1"})
	expect.NoError(t, err)
	inContainer := use(registry.Publish("in-container"))
	created, err := engine.ContainerCreate(t.Context(), client.ContainerCreateOptions{
		Config: &container.Config{Image: inContainer, Cmd: []string{"true"}},
	})
	expect.NoError(t, err)

	// An alloc needs this one, for a task that has yet to start.
	later := use(registry.Publish("later"))
	service := runService(t, c, "",
		task{driver: docker, script: idleScript},
		task{name: "cleanup", driver: docker, image: later, script: "true", settings: `lifecycle { hook = "poststop" }`})

	// Nothing goes unasked so soon, and the next agent knows what the last has pulled.
	c.Nodes[0].Agent.Kill()
	c.Nodes[0].Start()
	c.AwaitConnected(c.Nodes[0])
	own := []string{unused, superseded, latest, twins[0], twins[1]}
	isThere := func(image string) bool { return hasImage(t, c, image) }
	for _, image := range own {
		if !isThere(image) {
			t.Errorf("%s has gone before its time", image)
		}
	}

	removed := collectUntil(t, c, "the node's images to go", func() bool { return !slices.ContainsFunc(own, isThere) })
	if len(removed) != 4 || !slices.Contains(removed, unused) {
		t.Errorf("it says that it has removed %v", removed)
	}
	for _, image := range []string{rig.Image, pulledBefore, pulledAfter, tagged, inContainer, later} {
		if !isThere(image) {
			t.Errorf("%s was removed", image)
		}
	}

	_, err = engine.ContainerRemove(t.Context(), created.ID, client.ContainerRemoveOptions{})
	expect.NoError(t, err)
	c.Run("gc", "a").Exits(0, "a: removed 1 image (", inContainer, "Freed ")
	service.stop()
	collectUntil(t, c, "the image of the ended alloc to go", func() bool { return !isThere(later) })
	use(unused) // It is pulled again.
}

// backdateImages makes the records of a node whose agent is stopped say that its images were last used that long ago.
func backdateImages(t *testing.T, n *rig.Node, ages map[string]time.Duration) {
	t.Helper()
	file, err := recordfile.Open(filepath.Join(n.Dir, "docker", "images.db"), expect.Timeout)
	expect.NoError(t, err)
	defer file.Close()
	records, err := recordfile.Load[pb.PulledImage](file, "")
	expect.NoError(t, err)
	for id, record := range records {
		if age, ok := ages[record.References[0]]; ok {
			record.Used = pb.Time(time.Now().Add(-age))
			expect.NoError(t, file.Write(recordfile.Put(id, record)))
		}
	}
}

func TestUnusedImagesGoAfterDaysOrSoonerOnALowDisk(t *testing.T) {
	t.Parallel()
	e := rig.NewEngine(t)
	disk := e.OwnDisk(100)
	e.Start()
	c := e.Cluster(1)
	n := c.Nodes[0]
	registry := e.StartRegistry()
	registry.Open.Store(true)
	stale, daily, fresh, running := registry.Publish("stale"), registry.Publish("daily"), registry.Publish("fresh"), registry.Publish("running")
	for _, image := range []string{stale, daily, fresh} {
		runBatch(t, c, "", task{driver: docker, image: image, config: `network_mode = "none"`, script: "true"}).Exits(0)
	}
	runService(t, c, "", task{driver: docker, image: running, script: idleScript})
	expectLeft := func(gone string, left ...string) {
		t.Helper()
		expect.Eventually(t, gone+" to go", func() bool { return !hasImage(t, c, gone) })
		n.Stop() // This ends the pass.
		for _, image := range left {
			if !hasImage(t, c, image) {
				t.Fatalf("%s has gone with %s", image, gone)
			}
		}
	}

	const day = 24 * time.Hour
	n.Stop()
	backdateImages(t, n, map[string]time.Duration{stale: 5 * day, daily: 3 * day, running: 9 * day})
	n.Start()
	expectLeft(stale, daily, fresh, running)

	var space syscall.Statfs_t
	expect.NoError(t, syscall.Statfs(disk, &space))
	ballast := make([]byte, int64(space.Bavail)*space.Bsize-4<<20) // The disk is low, and not under pressure.
	expect.NoError(t, os.WriteFile(filepath.Join(disk, "ballast"), ballast, 0o600))
	n.Start()
	expectLeft(daily, fresh, running)
}

func TestGCRemovesEndedAllocsAndNoData(t *testing.T) {
	t.Parallel()
	volume := rig.TempDir(t)
	c := rig.Start(t, 1, "--host-volume", "data="+volume)
	hasFiles := func(a *pb.Alloc) bool {
		_, err := os.Stat(filepath.Join(c.Nodes[0].Dir, "allocs", a.Id))
		return err == nil
	}
	start := func(group string) (*job, *pb.Alloc) {
		script := fmt.Sprintf("echo x >> $NOMAD_TASK_DIR/tally; echo x >> %s/tally; echo starts $(wc -l < $NOMAD_TASK_DIR/tally); ", volume)
		j := runService(t, c, group, task{driver: rawExec, script: script + idleScript})
		j.awaitLog("starts 1")
		return j, j.awaitRunning()
	}

	_, running := start("")
	sticky, stickyAlloc := start("ephemeral_disk { sticky = true }")
	plain, plainAlloc := start(`volume "v" { source = "data" }`)
	sticky.stop()
	plain.stop()
	collectUntil(t, c, "the files of the ended alloc to go", func() bool { return !hasFiles(plainAlloc) })
	c.Nodes[0].Stop()
	c.Nodes[0].Start()
	c.AwaitConnected(c.Nodes[0])
	c.Run("gc").Exits(0, "Freed nothing")
	if tally, _ := os.ReadFile(filepath.Join(volume, "tally")); !hasFiles(running) || len(tally) != len("x\nx\nx\n") {
		t.Errorf("the running alloc has lost its files, or the volume has %q", tally)
	}

	// The sticky disk has waited for its successor, and what is left then can go.
	sticky.Run("start", sticky.name).Exits(0)
	sticky.awaitLog("starts 2")
	collectUntil(t, c, "the files of the succeeded alloc to go", func() bool { return !hasFiles(stickyAlloc) })
}

func TestGCNamesTheNodesThatCannotAnswer(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 1)
	joinAsWorker := func() *rig.Node { return c.Add("--join", c.Token("--role", "worker")) }
	frozen := joinAsWorker().Agent
	c.Program = rig.ReleasedBinary(t)
	joinAsWorker()

	frozen.Signal(syscall.SIGSTOP)
	c.Run("gc").Exits(1, "b: ", "c: runs an older muster", "2 of 3 nodes")
	frozen.Kill()
	c.Run("gc", "--json").Exits(1, `"node": "a"`, "node c runs an older muster")
	c.Run("gc", "a").Exits(0, "Freed nothing")
	c.Run("gc", "nonesuch").Exits(1, `there is no node "nonesuch"`)
}
