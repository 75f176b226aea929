package drivertest

import (
	"os"
	"path/filepath"
	"testing"

	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
	"muster/pb"
)

// whileRoomComes returns a script that ignores its stop signal, and takes all the room that it can get for two minutes at most.
func whileRoomComes(take string) string {
	return `trap '' INT TERM; end=$(($(date +%s) + 120)); while [ $(date +%s) -lt $end ]; do ` + take + ` 2>/dev/null; sleep 0.1; done`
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
			bystander := runService(t, c, "", task{driver: driver.name, script: idleScript})
			before := bystander.awaitRunning()

			fillers := map[string]string{
				"its directory":  whileRoomComes("cat /dev/zero >> $NOMAD_TASK_DIR/hoard"),
				"a deleted file": "exec 3> $NOMAD_TASK_DIR/hoard; rm $NOMAD_TASK_DIR/hoard; " + whileRoomComes("cat /dev/zero >&3"),
				"inodes":         "cd $NOMAD_ALLOC_DIR/data; " + whileRoomComes("seq 9000 | xargs touch"),
			}
			if driver.name == docker {
				fillers["its layer"] = whileRoomComes("cat /dev/zero >> /hoard")
			}
			for what, script := range fillers {
				t.Log("a task fills the disk with", what)
				group := "reschedule {\nattempts = 0\nunlimited = false\n}\n"
				filler := task{driver: driver.name, script: script, settings: `kill_timeout = "5m"` + "\n"}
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
