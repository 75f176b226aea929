package drivertest

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/moby/moby/api/types/container"
	"github.com/moby/moby/client"

	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
	"muster/pb"
)

// whileRoomComes returns a script that ignores its stop signal, and takes all the room that it can get for two minutes at most.
func whileRoomComes(take string) string {
	return `trap '' INT TERM; end=$(($(date +%s) + 120)); while [ $(date +%s) -lt $end ]; do ` + take + ` 2>/dev/null; sleep 0.1; done`
}

// volumeImage declares a volume at /scratch.
const volumeImage = "with-volume:1"

func importWithVolume(t *testing.T, e *rig.Engine) {
	t.Helper()
	created, err := e.Client.ContainerCreate(t.Context(), client.ContainerCreateOptions{
		Config: &container.Config{Image: rig.Image, Cmd: []string{"true"}},
	})
	expect.NoError(t, err)
	_, err = e.Client.ContainerCommit(t.Context(), created.ID, client.ContainerCommitOptions{
		Reference: volumeImage,
		Changes:   []string{"VOLUME /scratch"},
	})
	expect.NoError(t, err)
	_, err = e.Client.ContainerRemove(t.Context(), created.ID, client.ContainerRemoveOptions{})
	expect.NoError(t, err)
}

// A node and its engine share one small disk, so these cases cannot use the cluster of the conformance suite.
func TestATaskThatFillsTheDiskIsStoppedAndItsFilesAreFreed(t *testing.T) {
	t.Parallel()
	for _, driver := range drivers {
		parallel(t, driver.name, func(t *testing.T) {
			engine := rig.NewEngine(t)
			c := engine.Cluster(0)
			n := c.Next()
			n.OwnExt4Disk(256)
			volume := filepath.Join(n.Dir, "volume")
			expect.NoError(t, os.Mkdir(volume, 0o777))
			expect.NoError(t, os.WriteFile(filepath.Join(volume, "data"), []byte("precious"), 0o644))
			n.Flags = append(n.Flags, "--host-volume", "data="+volume)
			engine.Flags = []string{"--data-root", filepath.Join(n.Dir, "engine")}
			engine.Start()
			n.Start()
			importWithVolume(t, engine)
			bystander := runService(t, c, "", task{driver: driver.name, script: idleScript})
			before := bystander.awaitRunning()

			fillers := map[string]string{
				"its directory":  whileRoomComes("cat /dev/zero >> $NOMAD_TASK_DIR/hoard"),
				"a deleted file": "exec 3> $NOMAD_TASK_DIR/hoard; rm $NOMAD_TASK_DIR/hoard; " + whileRoomComes("cat /dev/zero >&3"),
				"inodes":         "cd $NOMAD_ALLOC_DIR/data; " + whileRoomComes("seq 9000 | xargs touch"),
			}
			if driver.name == docker {
				fillers["its layer"] = whileRoomComes("cat /dev/zero >> /hoard")
				fillers["an anonymous volume"] = whileRoomComes("cat /dev/zero >> /scratch/hoard")
			}
			for what, script := range fillers {
				t.Log("a task fills the disk with", what)
				group := "reschedule {\nattempts = 0\nunlimited = false\n}\n"
				filler := task{driver: driver.name, script: script, settings: `kill_timeout = "5m"` + "\n"}
				if driver.name == docker {
					filler.image = volumeImage
				}
				if driver.name != rawExec {
					group += "volume \"data\" {\ntype = \"host\"\nsource = \"data\"\n}\n"
					filler.settings += "volume_mount {\nvolume = \"data\"\ndestination = \"/local/data\"\n}\n"
				}
				j := newJob(t, c, "service", group, filler).submitDetached()
				j.awaitAlloc("a failure for its disk", func(a *pb.Alloc) bool { return a.State == pb.Alloc_failed })
				j.awaitCause("its node's disk was nearly")
				c.AwaitNodes("the end of the pressure", func(nodes []*pb.Node) bool { return nodes[0].DiskPressure == "" })
			}

			if after := bystander.awaitRunning(); after.Id != before.Id || pid(after) != pid(before) {
				t.Errorf("the bystander was %s, and is %s", before, after)
			}
			data, err := os.ReadFile(filepath.Join(volume, "data"))
			expect.NoError(t, err)
			expect.Contains(t, string(data), "precious")
		})
	}
}

func TestAContainerThatFillsTheEnginesOwnDiskIsStopped(t *testing.T) {
	t.Parallel()
	engine := rig.NewEngine(t)
	engineDisk := engine.OwnDisk(100)
	engine.Start()
	importWithVolume(t, engine)
	c := engine.Cluster(1)
	awaitPressure := func(want string) {
		t.Helper()
		c.AwaitNodes("the pressure to be "+quote(want), func(nodes []*pb.Node) bool { return nodes[0].DiskPressure == want })
	}

	// The bystander has more than a filler can get, both in a named volume and on the node's other disk.
	bystander := runService(t, c, "", task{
		driver: docker,
		image:  volumeImage,
		config: "mount {\ntype = \"volume\"\nsource = \"kept\"\ntarget = \"/scratch\"\n}",
		script: "dd if=/dev/zero of=/local/data bs=1M count=55 && cp /local/data /scratch && touch /scratch/done; " + idleScript,
	})
	before := bystander.awaitRunning()
	expect.Eventually(t, "the bystander's data", func() bool {
		_, err := os.Stat(filepath.Join(engineDisk, "volumes/kept/_data/done"))
		return err == nil
	})

	const once = "reschedule {\nattempts = 0\nunlimited = false\n}\nephemeral_disk {\nsticky = true\nsize = 10\n}\n"
	for _, hoard := range []string{"/hoard", "/scratch/hoard"} {
		script := "echo precious > /alloc/data/sticky; " + whileRoomComes("cat /dev/zero >> "+hoard)
		j := newJob(t, c, "service", once, task{driver: docker, image: volumeImage, script: script}).submitDetached()
		failed := j.awaitAlloc("a failure for its disk", func(a *pb.Alloc) bool { return a.State == pb.Alloc_failed })
		j.awaitCause("its node's disk was nearly full")
		awaitPressure("")
		kept, err := filepath.Glob(filepath.Join(c.Nodes[0].Dir, "allocs", failed.Id, "alloc/data/sticky"))
		expect.NoError(t, err)
		if len(kept) == 0 {
			t.Errorf("the sticky disk of the alloc that wrote %s is gone, though it was on another disk", hoard)
		}
	}
	runBatch(t, c, "", task{driver: docker, script: "echo hello > /greeting"}).Exits(0)

	// What no alloc has written closes the node, and stops nothing.
	ballast := filepath.Join(engineDisk, "ballast")
	if err := os.WriteFile(ballast, make([]byte, 50<<20), 0o600); !errors.Is(err, syscall.ENOSPC) {
		t.Fatalf("the ballast has not filled the disk: %v", err)
	}
	awaitPressure("the disk of its Docker engine is nearly full")
	expect.Eventually(t, "the node to blame no alloc", func() bool { return strings.Contains(c.Nodes[0].Log(), "would not help") })
	expect.NoError(t, os.Remove(ballast))
	awaitPressure("")

	if after := bystander.awaitRunning(); after.Id != before.Id || pid(after) != pid(before) {
		t.Errorf("the bystander was %s, and is %s", before, after)
	}
}
