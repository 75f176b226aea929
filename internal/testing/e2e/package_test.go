package e2e

import (
	"debug/elf"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"testing"

	"muster/internal/release"
	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
)

// runShell runs a script and returns its output. It sets no time limit, since it is used for builds.
func runShell(t *testing.T, dir, script string, env ...string) string {
	t.Helper()
	cmd := exec.Command("sh", "-euc", script)
	cmd.Dir = dir
	cmd.Env = append(os.Environ(), env...)
	out, err := cmd.CombinedOutput()
	if err != nil {
		t.Fatalf("%s: %v\n%s", script, err, out)
	}
	return strings.TrimSpace(string(out))
}

// This test is not parallel, since its builds would starve the nodes of the other tests.
func TestEachWayOfInstallingRunsAJob(t *testing.T) {
	requireProgram(t, "git")
	requireProgram(t, "dpkg-deb")
	dir := rig.TempDir(t)
	root, err := filepath.Abs("../../..")
	expect.NoError(t, err)
	// The origin holds the files as they are, whether or not they are committed.
	commit := runShell(t, dir, `
		git init -q --bare origin
		git --git-dir origin --work-tree "$ROOT" add --all
		git --git-dir origin --work-tree "$ROOT" -c user.name=test -c user.email=test@localhost commit -qm all
		git clone -q "file://$PWD/origin" clone
		git -C clone rev-parse HEAD`, "ROOT="+root, "GIT_CONFIG_GLOBAL=/dev/null")
	// Without cgo and -trimpath, these find most of what they need in the build cache.
	runShell(t, dir+"/clone", "go install . && packaging/dist.sh linux/"+runtime.GOARCH, "CGO_ENABLED=0",
		"GOFLAGS=-buildvcs=true -ldflags=-w", "TRIMPATH=false", "GOBIN="+dir+"/installed", "DIST="+dir+"/dist")
	unpacked := runShell(t, dir, `
		rm -rf clone
		mkdir archive
		tar -xzf dist/*.tar.gz -C archive --strip-components 1
		dpkg-deb --extract dist/*.deb deb
		dpkg-deb --info dist/*.deb
		cd dist && sha256sum --check --strict SHA256SUMS`)
	expect.Contains(t, unpacked, ".tar.gz: OK", ".deb: OK", "Version: "+release.Version, "postinst", "conffiles")

	for _, path := range []string{"archive/muster", "deb/usr/bin/muster", "installed/muster"} {
		binary, err := elf.Open(filepath.Join(dir, path))
		expect.NoError(t, err)
		binary.Close()
		if slices.ContainsFunc(binary.Progs, func(p *elf.Prog) bool { return p.Type == elf.PT_INTERP }) {
			t.Errorf("%s is not static", path)
		}
		n := rig.NewNode(t, "a")
		n.Program = filepath.Join(dir, path)
		n.Start()
		n.Run("version").Exits(0, "muster "+release.Version+" (commit "+commit[:8]+", ")
		n.Run("run", "--name", "hi", "--type", "batch", "--", "echo", "from", path).Exits(0, "from "+path)
	}
	checkUnit(t, dir+"/deb")
}

// checkUnit runs the unit's own command line, with its files where they were unpacked.
func checkUnit(t *testing.T, root string) {
	unit, err := os.ReadFile(root + "/lib/systemd/system/muster.service")
	expect.NoError(t, err)
	expect.Contains(t, string(unit), "\nKillMode=process\n", "\nRestartPreventExitStatus=2\n")
	execStart := regexp.MustCompile(`(?m)^ExecStart=.*`).FindString(string(unit))
	argv := strings.Fields(strings.ReplaceAll(execStart, "/etc/", root+"/etc/"))
	c := rig.Empty(t)
	n := c.Next(argv[2:]...)
	n.Program = root + strings.TrimPrefix(argv[0], "ExecStart=")
	n.Launch().Wait().Exits(2, "not part of a cluster", "/etc/muster/muster.hcl", "found = true")

	config := root + "/etc/muster/muster.hcl"
	shipped, err := os.ReadFile(config)
	expect.NoError(t, err)
	expect.NoError(t, os.WriteFile(config, []byte(strings.Replace(string(shipped), "# found", "found", 1)), 0o600))
	n.Start()
	c.Submit(job{name: "web", script: sleep}.String()).Exits(0)
	pids := rig.Pids(c.AwaitRunning("web", 1))

	expect.NoError(t, os.WriteFile(config, shipped, 0o600))
	n.Stop()
	n.Start()
	c.AwaitConnected(n)
	samePids(t, pids, rig.Pids(c.AwaitRunning("web", 1)))
}
