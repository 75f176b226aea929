package drivertest

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
)

func TestAConfinedExecTaskSeesNoDataOfTheHost(t *testing.T) {
	t.Parallel()
	needRoot(t)
	// One volume is where a confined task sees nothing, and the other among the programs that it does see.
	var volumes []string
	for _, parent := range []string{"/var/tmp", "/usr/local"} {
		dir, err := os.MkdirTemp(parent, "muster-test-")
		expect.NoError(t, err)
		t.Cleanup(func() { expect.NoError(t, os.RemoveAll(dir)) })
		expect.NoError(t, os.Chmod(dir, 0o755))
		expect.NoError(t, os.WriteFile(filepath.Join(dir, "table"), []byte("salaries\n"), 0o644))
		volumes = append(volumes, dir)
	}
	c := rig.Start(t, 1, "--host-volume", "db="+volumes[0], "--host-volume", "archive="+volumes[1])
	token := strings.TrimSpace(c.Run("token", "create", "--role", "operator", "--namespace", "shop").Exits(0).Stdout)
	team := func(args ...string) rig.Result {
		cmd := rig.Command(t, args...)
		cmd.Env = append(cmd.Env, "MUSTER_TOKEN="+token)
		return rig.Spawn(t, cmd).Wait()
	}
	readVolumes := "cat " + volumes[0] + "/table " + volumes[1] + "/table /mnt/table 2>/dev/null | wc -l"
	wantSeen := func(r rig.Result, files string) {
		t.Helper()
		if got := strings.TrimSpace(r.Exits(0).Stdout); got != files {
			t.Errorf("the task has read %s files, want %s", got, files)
		}
	}

	t.Log("what an admin runs is as it was, so the team may not enter it until it has been replaced")
	j := newJob(t, c, "service", "", task{driver: exec, script: idleScript})
	j.Submit(j.file, "--namespace", "shop").Exits(0)
	wantSeen(j.sh(readVolumes), "2")
	team("exec", j.name, "--", "true").Exits(1, "sight of the host's files", "muster restart", "allow=host-paths")
	team("restart", j.name).Exits(0)
	wantSeen(team("exec", j.name, "--", "sh", "-c", readVolumes), "0")
	team("exec", j.name, "--", "sh", "-c", "id -un; cat /etc/resolv.conf >/dev/null; ls /var /root /home").Exits(2, "nobody", "No such file")

	t.Log("a bare command runs under exec, although the node offers raw_exec")
	team("run", "--name", "peek", "--type", "batch", "--", "sh", "-c", "echo files: $("+readVolumes+")").Exits(0, "files: 0")

	t.Log("a volume that the namespace is allowed shows where it is mounted, and nowhere else")
	mount := task{driver: exec, script: idleScript, settings: "volume_mount {\nvolume = \"v\"\ndestination = \"/mnt\"\n}"}
	j = newJob(t, c, "service", `volume "v" { source = "archive" }`, mount)
	file := rig.File(t, "job.hcl", j.file)
	team("run", file).Exits(1, "muster namespace set shop volumes=archive")
	c.Run("namespace", "set", "shop", "volumes=archive").Exits(0)
	team("run", file).Exits(0)
	wantSeen(team("exec", j.name, "--", "sh", "-c", readVolumes), "1")
}
