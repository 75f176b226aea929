package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
	"muster/pb"
)

// These tests check that healthy copies of a service are not given up for a
// version, or an input, that has not been seen to work.

// variableAsEnv is a template that gives a task the item p of its job's variable as $P.
const variableAsEnv = `template {
destination = "secrets/env"
env = true
splay = "0s"
data = "{{ with nomadVar (print \"nomad/jobs/\" (env \"NOMAD_JOB_NAME\")) }}P={{ .p }}{{ end }}"
}`

// versionsRunning returns the version of each running alloc, in order.
func versionsRunning(s *pb.JobStatus) (versions []uint32) {
	for _, a := range rig.Running(s) {
		versions = append(versions, a.Version)
	}
	slices.Sort(versions)
	return versions
}

func TestAVersionThatCrashesTakesOneSlotAndFailsAtOnce(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 1)
	gate := filepath.Join(rig.TempDir(t), "gate")
	web := job{name: "web", count: 3, script: sleep, update: `min_healthy_time = "500ms"`}
	c.Submit(web.String()).Exits(0)
	old := c.AwaitRunning("web", 3)
	pids := rig.Pids(old)

	// The new version hangs at its start until the gate opens, and then crashes.
	web.script = "until [ -e " + gate + " ]; do sleep 0.05; done; echo no such table >&2; exit 3"
	web.update = `min_healthy_time = "4m"`
	run := rig.Spawn(t, c.Any().Command("run", rig.File(t, "web.hcl", web.String())))
	c.AwaitJob("web", "the first new alloc", func(s *pb.JobStatus) bool {
		return slices.Equal(versionsRunning(s), []uint32{0, 0, 1})
	})

	// A good replica that restarts, and one that is replaced, stay on the old version.
	expect.NoError(t, syscall.Kill(pids["web[1]"], syscall.SIGKILL))
	c.Run("alloc", "stop", old[2].Id).Exits(0)
	c.AwaitJob("web", "both to be back on the old version", func(s *pb.JobStatus) bool {
		now := rig.Pids(rig.Running(s))
		bothAreNew := now["web[1]"] != pids["web[1]"] && now["web[2]"] != pids["web[2]"]
		return bothAreNew && slices.Equal(versionsRunning(s), []uint32{0, 0, 1})
	})

	expect.NoError(t, os.WriteFile(gate, nil, 0o644))
	run.Wait().Exits(1, "version 1 of web failed: web[0]: exited with code 3", "The last output of web[0]", "no such table")
	c.Run("scale", "web", "4").Exits(0, "the rollout of version 1 stays failed")
	s := c.Job("web")
	if s.Deployment.State != pb.Deployment_failed || !slices.Equal(versionsRunning(s), []uint32{0, 0, 0}) {
		t.Errorf("after the scale the deployment is %s, and the versions %v run", s.Deployment.State, versionsRunning(s))
	}
}

func TestAVersionThatUsesUpItsRestartsFailsEvenInDelayMode(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 1)
	web := job{
		name:   "web",
		script: "echo bad flag; exit 2",
		update: `min_healthy_time = "4m"`,
		group:  "restart {\ndelay = \"0s\"\nmode = \"delay\"\n}",
	}
	c.Submit(web.String()).Exits(1, "it has used up its restarts: exited with code 2", "bad flag")
}

func TestAnAllocThatMissedItsDeadlineCanStillTurnHealthy(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 1)
	gate := filepath.Join(rig.TempDir(t), "gate")
	web := job{name: "web", script: sleep, update: `healthy_deadline = "1s"`, group: fmt.Sprintf(`task "wait" {
driver = "raw_exec"
lifecycle { hook = "prestart" }
config {
command = "sh"
args = ["-c", "until [ -e %s ]; do sleep 0.05; done"]
}
}`, gate)}
	c.Submit(web.String()).Exits(1, "version 0 of web failed")

	expect.NoError(t, os.WriteFile(gate, nil, 0o644))
	c.AwaitJob("web", "a healthy alloc", func(s *pb.JobStatus) bool {
		return slices.ContainsFunc(s.Allocs, func(a *pb.Alloc) bool { return a.Health == pb.Status_healthy })
	})
}

func TestAScaleLeavesTheCanariesToTheirPromotion(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 1)
	web := job{name: "web", count: 2, script: sleep, update: "canary = 1"}
	c.Submit(web.String()).Exits(0)
	web.script += "1"
	c.Submit(web.String()).Exits(4)
	c.Run("scale", "web", "4").Exits(0, "the canaries of version 1 still await")
	if got := versionsRunning(c.Job("web")); !slices.Equal(got[:4], []uint32{0, 0, 0, 0}) || len(got) != 5 {
		t.Errorf("the versions %v run", got)
	}
	c.Run("promote", "web").Exits(0, "version 2 is running, 4 allocs healthy")
}

func TestRestartsForAChangedVariableGoOneAtATime(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 1)
	journal := filepath.Join(rig.TempDir(t), "journal")
	c.Run("var", "put", "nomad/jobs/web", "p=1").Exits(0)
	script := "[ $P != bad ] || exit 1; " +
		fmt.Sprintf(`trap 'echo down >> %s; kill $!; exit' INT; sleep 900 & echo up $P >> %[1]s; wait`, journal)
	web := job{
		name: "web", count: 3, script: script, task: variableAsEnv, update: `min_healthy_time = "300ms"`,
		group: "reschedule {\ndelay = \"1s\"\ndelay_function = \"constant\"\n}",
	}
	c.Submit(web.String()).Exits(0)
	settled := func(s *pb.JobStatus) bool {
		unhealthy := func(a *pb.Alloc) bool { return a.Health != pb.Status_healthy }
		return len(rig.Running(s)) == 3 && len(s.Waiting) == 0 && !slices.ContainsFunc(rig.Running(s), unhealthy)
	}

	c.Run("var", "put", "nomad/jobs/web", "p=2").Exits(0)
	expect.Eventually(t, "three restarts", func() bool { return len(linesIn(journal)) == 9 })
	if got := strings.Join(linesIn(journal)[3:], ", "); got != "down, up 2, down, up 2, down, up 2" {
		t.Errorf("the tasks went %s", got)
	}
	c.Run("events", "web").Exits(0, "restarting web[2] on "+c.Nodes[0].Name+": template secrets/env changed")
	before := rig.Pids(rig.Running(c.AwaitJob("web", "all to be healthy", settled)))

	// With a bad value, the restarts stop after the first task. The others wait through a restart
	// of their agent, and are spared altogether once the old value is back.
	c.Run("var", "put", "nomad/jobs/web", "p=bad").Exits(0)
	halted := func(s *pb.JobStatus) bool {
		return slices.ContainsFunc(s.Waiting, func(w *pb.Waiting) bool {
			return w.Count == 2 && strings.Contains(w.Reason, "did not recover")
		})
	}
	c.AwaitJob("web", "the restarts to stop", halted)
	c.Nodes[0].Stop()
	c.Nodes[0].Start()
	c.AwaitJob("web", "the restarts to stay stopped", halted)
	c.Run("events", "web").Exits(0, "restarts for changed inputs have stopped")
	c.Run("var", "put", "nomad/jobs/web", "p=2").Exits(0)
	spared := 0
	for slot, pid := range rig.Pids(rig.Running(c.AwaitJob("web", "all to be healthy again", settled))) {
		if pid == before[slot] {
			spared++
		}
	}
	if spared != 2 {
		t.Errorf("%d tasks were spared, want 2", spared)
	}
	for _, a := range rig.Running(c.Job("web")) {
		path := filepath.Join(c.Nodes[0].Dir, "allocs", a.Id, "main", "secrets", "env")
		if content, err := os.ReadFile(path); string(content) != "P=2" {
			t.Errorf("the file of %s holds %q: %v", a.Slot, content, err)
		}
	}
}
