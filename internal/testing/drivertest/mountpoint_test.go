package drivertest

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
	"muster/pb"
)

const volumeBlock = "volume \"data\" {\ntype = \"host\"\nsource = \"data\"\n}\n"

// volumeWriter is a task that adds a line to the file log in the volume at path.
func volumeWriter(driver, path string) task {
	if driver == rawExec {
		return task{driver: driver, script: "echo ran >>" + path + "/log; " + idleScript}
	}
	return task{driver: driver, script: "echo ran >>/data/log; " + idleScript, settings: "volume_mount {\nvolume = \"data\"\ndestination = \"/data\"\n}"}
}

// mountDisk mounts a small file system that anyone can write to.
func mountDisk(t *testing.T, dir string) (unmount func()) {
	t.Helper()
	expect.NoError(t, unix.Mount("muster-rig", dir, "tmpfs", 0, "size=1m,mode=777"))
	unmount = func() { _ = unix.Unmount(dir, unix.MNT_DETACH) }
	t.Cleanup(unmount)
	return unmount
}

func expectEmpty(t *testing.T, dir string) {
	t.Helper()
	if entries, err := os.ReadDir(dir); err != nil || len(entries) > 0 {
		t.Errorf("the bare mount point has %v, %v", entries, err)
	}
}

func TestWorkWaitsForAMissingVolume(t *testing.T) {
	t.Parallel()
	needRoot(t)
	volumes := rig.TempDir(t)
	volume := filepath.Join(volumes, "data")
	c := rig.StartWithEngine(t, 1, "--host-volume", "data="+volume)
	runBatch(t, c, "", task{driver: rawExec, script: "true"}).Exits(0)
	expect.Contains(t, c.Run("node", "status", c.Nodes[0].Name).Exits(0).Stdout, volume+" does not exist")

	var jobs []*job
	for _, driver := range drivers {
		j := newJob(t, c, "service", volumeBlock+noSecondChance, volumeWriter(driver.name, volume))
		j.Submit(j.file).Exits(3, "waiting for the host volume data")
		jobs = append(jobs, j)
	}
	for _, jobType := range []string{"batch", "sysbatch", "system"} {
		j := newJob(t, c, jobType, volumeBlock, volumeWriter(rawExec, volume)).submitDetached()
		expect.Eventually(t, "a reason for the "+jobType+" job", func() bool {
			return strings.Contains(j.Run("why", j.name).Stdout, "waiting for the host volume data")
		})
		jobs = append(jobs, j)
	}
	expectEmpty(t, volumes)

	ready := rig.TempDir(t)
	expect.NoError(t, os.WriteFile(filepath.Join(ready, "log"), nil, 0o600))
	expect.NoError(t, os.Chmod(filepath.Join(ready, "log"), 0o666))
	expect.NoError(t, os.Rename(ready, volume))
	for _, j := range jobs {
		j.awaitRunning()
	}
}

func TestNoTaskWritesUnderAMountPointWhoseFileSystemHasGone(t *testing.T) {
	t.Parallel()
	needRoot(t)
	disk := rig.TempDir(t)
	expect.NoError(t, os.Chmod(disk, 0o777))
	unmount := mountDisk(t, disk)
	c := rig.StartWithEngine(t, 1, "--host-volume", "data="+disk, "--allow", "host-paths")
	bind := task{driver: docker, script: idleScript, config: fmt.Sprintf(`volumes = ["%s/made:/made"]`, disk)}
	jobs := []*job{runService(t, c, noSecondChance, bind)}
	for _, driver := range drivers {
		jobs = append(jobs, runService(t, c, volumeBlock+noSecondChance, volumeWriter(driver.name, disk)))
	}

	n := c.Nodes[0]
	n.Run("shutdown", "--allow", "raw_exec").Exits(0)
	unmount()
	n.Reboot()
	for _, j := range jobs {
		j.awaitCause("nothing is mounted on " + disk + " any more")
	}
	expectEmpty(t, disk)

	mountDisk(t, disk)
	for _, j := range jobs {
		j.awaitRunning()
		if allocs := j.Job(j.name).Allocs; len(allocs) != 1 || allocs[0].State != pb.Alloc_running {
			t.Errorf("%s has the allocs %v", j.name, allocs)
		}
	}
	expect.Eventually(t, "a task to write to the volume", func() bool {
		_, err := os.Stat(filepath.Join(disk, "log"))
		return err == nil
	})
}

func TestAMountPointInFstabIsAbsentBeforeItsFirstMount(t *testing.T) {
	t.Parallel()
	disk := rig.TempDir(t)
	c, etc := startWithOwnEtc(t, "--host-volume", "data="+disk)
	expect.NoError(t, os.WriteFile(filepath.Join(etc, "fstab"), []byte("/dev/late "+disk+" ext4 nofail 0 0\n"), 0o644))

	newJob(t, c, "service", volumeBlock, volumeWriter(rawExec, disk)).submitDetached()
	expect.Eventually(t, "the node to find its volume absent", func() bool {
		return strings.Contains(c.Run("node", "status", c.Nodes[0].Name).Exits(0).Stdout, "listed in /etc/fstab")
	})

	// That goes for a data directory too. The code is not that of a bad config.
	agent := c.Nodes[0].Command("agent", "--data-dir", filepath.Join(disk, "muster"), "--must-join")
	rig.Spawn(t, agent).Wait().Exits(1, "nothing is mounted on "+disk)
	expectEmpty(t, disk)
}

func TestAnAgentWhoseDataDirectoryIsUnmountedStartsNothing(t *testing.T) {
	t.Parallel()
	c := rig.Empty(t)
	n := c.Next()
	needRoot(t)
	expect.NoError(t, unix.Mount(rig.TempDir(t), n.Dir, "", unix.MS_BIND, ""))
	t.Cleanup(func() { _ = unix.Unmount(n.Dir, unix.MNT_DETACH) })
	n.Start()
	runService(t, c, "", task{driver: rawExec, script: "sleep 0.2"})

	expect.NoError(t, unix.Unmount(n.Dir, unix.MNT_DETACH))
	n.Agent.Wait().Exits(1, "has gone from under the agent")
	if _, err := os.Stat(filepath.Join(n.Dir, "allocs")); err == nil {
		t.Error("an alloc's directory was made on the bare mount point")
	}
}
