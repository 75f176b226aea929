package drivertest

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
	"muster/pb"
)

// ownNamespace returns the name of the test's namespace of that kind, as in "pid:[4026531836]".
func ownNamespace(t *testing.T, kind string) string {
	own, err := os.Readlink("/proc/self/ns/" + kind)
	expect.NoError(t, err)
	return own
}

// mountShared mounts a small file system whose own mounts propagate, until the test ends.
func mountShared(t *testing.T, dir string) {
	t.Helper()
	expect.NoError(t, errors.Join(os.MkdirAll(dir, 0o755), unix.Mount("muster-rig", dir, "tmpfs", 0, "size=1m,mode=777")))
	t.Cleanup(func() { expect.NoError(t, unix.Unmount(dir, unix.MNT_DETACH)) })
	expect.NoError(t, unix.Mount("", dir, "", unix.MS_SHARED, ""))
}

func TestExecKeepsATaskApart(t *testing.T) {
	t.Parallel()
	needRoot(t)
	volume := rig.TempDir(t)
	mountShared(t, volume)
	// A sandbox has its own /tmp, so this data directory is where it would otherwise see it.
	data, err := os.MkdirTemp("/var/tmp", "muster-rig-")
	expect.NoError(t, err)
	t.Cleanup(func() { expect.NoError(t, os.RemoveAll(data)) })
	c := rig.Start(t, 0)
	n := c.Next("--host-volume", "store="+volume)
	n.Dir = data
	n.Start()
	expect.NoError(t, os.Chmod(data, 0o755))

	const group = `
		volume "v" {
			type = "host"
			source = "store"
		}
		network {
			dns { servers = ["127.0.0.9"] }
		}`
	j := runService(t, c, group, task{
		driver: exec,
		script: "echo by name > /dev/stdout; exec sleep 900",
		config: "work_dir = \"/local\"\ncap_add = [\"net_bind_service\"]",
		settings: `
			kill_timeout = "30s"
			template {
				data = "its own"
				destination = "etc/app/conf"
			}
			volume_mount {
				volume = "v"
				destination = "/var/lib/app-data"
			}
			volume_mount {
				volume = "v"
				destination = "/view"
				read_only = true
				propagation_mode = "host-to-task"
			}`,
	})
	j.awaitLog("by name")
	views := map[string]string{
		"id -u; pwd":       "65534\n/local\n",
		"cat /proc/1/comm": "sleep\n",
		"grep -e CapEff -e CapBnd /proc/1/status":                     "CapEff:\t0000000000000400\nCapBnd:\t0000000000000400",
		"grep NoNewPrivs /proc/1/status":                              "1",
		"touch /var/tmp/muster-rig-escape":                            "Read-only",
		"echo [$(ls -A " + data + ")]":                                "[]",
		"ls " + volume:                                                "No such file",
		"cat /etc/app/conf; grep ^root: /etc/passwd":                  "its ownroot:",
		"grep nameserver /etc/resolv.conf":                            "127.0.0.9",
		"echo kept > /var/lib/app-data/x; cat /view/x":                "kept",
		"grep ' /alloc ' /proc/self/mountinfo":                        "nodev",
		"head -c 3 /dev/zero | wc -c":                                 "3",
		"touch /view/y":                                               "Read-only",
		"touch /tmp/a /dev/shm/a /alloc/a /secrets/a /a && echo fine": "fine",
	}
	j.expectOutputs(views)

	// A later mount on the host shows only where the propagation asks for it.
	mountShared(t, filepath.Join(volume, "later"))
	j.expectOutputs(map[string]string{"grep -c /later /proc/self/mountinfo": "1\n", "grep /later /proc/self/mountinfo": " /view/later "})
	for _, kind := range []string{"mnt", "pid", "ipc"} {
		got := j.sh("readlink /proc/self/ns/" + kind + " /proc/1/ns/" + kind).Exits(0).Stdout
		ofCommand, ofTask := got[:len(got)/2], got[len(got)/2:]
		if ofCommand != ofTask || strings.Contains(got, ownNamespace(t, kind)) {
			t.Errorf("the command and the task are in %s", got)
		}
	}

	// The task is the keeper's own child, with no helper between.
	a := j.awaitRunning()
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid(a)))
	expect.NoError(t, err)
	expect.Contains(t, string(status), "Name:\tsleep\n", fmt.Sprintf("PPid:\t%d\n", n.Keeper()))

	// The next attempt finds the places of the last one's mounts in its directory.
	task, err := os.FindProcess(pid(a))
	expect.NoError(t, err)
	expect.NoError(t, task.Kill())
	j.awaitAlloc("a restart", func(a *pb.Alloc) bool { return a.Tasks[0].Restarts == 1 && a.Tasks[0].Pid != 0 })
	j.awaitLog("by name\nby name")
	j.expectOutputs(views)

	// As the first process of its namespace, sleep would sit out the kill_timeout.
	j.Run("stop", j.name, "--timeout", "25s").Exits(0)
}

func TestWhatANodeAllows(t *testing.T) {
	t.Parallel()
	needRoot(t)
	c := rig.Start(t, 1)
	n := c.Nodes[0]
	for user, cause := range map[string]string{
		"no-such-user": `this node has no user "no-such-user"`,
		"00":           "is root, which needs a node with --allow privileged",
		"nobody:disk":  "would have a group of this node's",
	} {
		runBatch(t, c, "", task{driver: exec, script: "true", settings: fmt.Sprintf("user = %q", user)}).Exits(125, cause)
	}
	asNobody := task{driver: rawExec, settings: `user = "nobody"`, script: "id -un; echo [$(ls " + n.Dir + ")]"}
	runBatch(t, c, "", asNobody).Exits(0, "nobody\n[allocs]")

	privileged := newJob(t, c, "batch", "", task{
		driver:   exec,
		settings: `user = "root"`,
		config:   "pid_mode = \"host\"\nipc_mode = \"host\"\ncap_drop = [\"all\"]\ncap_add = [\"chown\"]",
		script:   "id -u; readlink /proc/self/ns/pid /proc/self/ns/ipc; grep CapEff /proc/self/status",
	})
	privileged.Submit(privileged.file).Exits(3, "--allow privileged")
	n.Stop()
	n.Flags = []string{"--allow", "privileged", "--disable-driver", "raw_exec"}
	n.Start()
	privileged.awaitLog(fmt.Sprintf("0\n%s\n%s\nCapEff:\t0000000000000001\n", ownNamespace(t, "pid"), ownNamespace(t, "ipc")))
	runBatch(t, c, "", task{driver: rawExec, script: "true"}).Exits(3, "raw_exec")
	c.Run("run", "--name", "plain", "--type", "batch", "--", "id", "-u").Exits(0, "65534")

	for flag, cause := range map[string]string{
		"--allow=all":                    "--allow takes raw_exec, privileged and host-paths",
		"--disable-driver=qemu":          "--disable-driver takes docker, exec or raw_exec",
		"--host-volume=data=relative":    "with an absolute path",
		"--host-network=inner=127.0.0.1": "must be NAME=CIDR",
	} {
		rig.Run(t, "agent", "--data-dir", rig.TempDir(t), flag).Exits(2, cause)
	}
}

func TestLifecycleTasksOfAService(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 1)
	hook := func(name, script string) task {
		return task{name: name, driver: rawExec, script: script, settings: fmt.Sprintf("lifecycle {\nhook = %q\n}", name)}
	}
	j := runService(t, c, "", task{driver: rawExec, script: idleScript},
		hook("prestart", "echo before"), hook("poststart", "echo after"), hook("poststop", "echo at last"))
	a := j.awaitAlloc("the end of the hooks", func(a *pb.Alloc) bool { return a.Tasks[2].State == pb.TaskStatus_complete })
	c.Nodes[0].Agent.Kill()
	c.Nodes[0].Start()
	c.AwaitConnected(c.Nodes[0])
	if now := j.awaitRunning(); pid(now) != pid(a) || now.Health != pb.Status_healthy {
		t.Errorf("after a restart of the agent there is %s", now)
	}
	j.stop()
	if got := j.logs(); got != "before\nafter\nat last\n" {
		t.Errorf("the hooks printed %q", got)
	}

	r := runBatch(t, c, "", task{driver: rawExec, script: "echo main"}, hook("prestart", "exit 6"), hook("poststop", "echo tidied"))
	failed := r.Code != 0 && strings.Contains(r.Stderr, "task prestart: exited with code 6")
	if !failed || !strings.Contains(r.Stdout, "tidied") || strings.Contains(r.Stdout, "main") {
		t.Errorf("with a prestart task that fails: %+v", r)
	}
}

func TestAStickyDiskGoesToTheNextAlloc(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 1)
	j := runService(t, c, "ephemeral_disk {\nsticky = true\n}", task{
		driver: rawExec,
		script: `for dir in local ../alloc/data secrets tmp; do echo one >> $dir/count; done
			echo $(cat local/count ../alloc/data/count secrets/count tmp/count | wc -l) lines; ` + idleScript,
	})
	j.awaitLog("4 lines")
	first := j.awaitRunning()
	j.Submit(strings.Replace(j.file, "echo one", "echo two", 1)).Exits(0)
	j.awaitLog("6 lines")
	if _, err := os.Stat(filepath.Join(c.Nodes[0].Dir, "allocs", first.Id, "main", "local")); err == nil {
		t.Error("the data was copied, and not moved")
	}
}

func TestOnUpdateSaysWhatHealthAsksOfACheck(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 1)
	check := func(name, onUpdate string, code int) string {
		return fmt.Sprintf(`
			check {
				name = %q
				type = "script"
				command = "sh"
				args = ["-c", "exit %d"]
				interval = "1s"
				timeout = "30s"
				on_update = %q
			}`, name, code, onUpdate)
	}
	withChecks := func(checks ...string) task {
		return task{driver: rawExec, script: idleScript, settings: "service {" + strings.Join(checks, "") + "\n}"}
	}

	runService(t, c, "", withChecks(check("warns", "ignore_warnings", 1), check("fails", "ignore", 2)))
	runService(t, c, "", task{driver: rawExec, script: idleScript, settings: `service {
		check {
			type = "script"
			command = "sleep"
			args = ["900"]
			interval = "10m"
			timeout = "5m"
			initial_status = "passing"
		}
	}`})

	j := newJob(t, c, "service", "", withChecks(check("fails", "ignore_warnings", 2))).submitDetached()
	if a := j.awaitCause("exit status 2"); a.Health == pb.Status_healthy {
		t.Errorf("a failure was taken for a warning: %s", a)
	}
}

func TestCommandsGoThroughAnyNodeAndNeedAnOperator(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 2)
	j := runService(t, c, "constraint {\nattribute = \"${node.unique.name}\"\nvalue = \"b\"\n}", task{driver: rawExec, script: idleScript})
	c.Node("b").Run("exec", j.name, "--", "sh", "-c", "echo $NOMAD_TASK_NAME; exit 3").Exits(3, "main")
	j.Run("exec", j.name).Exits(2, "the form is")
	j.sh("true", "--task", "mian").Exits(1, `has no task "mian"`, "main")

	execAs := func(flags ...string) rig.Result {
		token := c.Run(append([]string{"token", "create", "--role"}, flags...)...).Exits(0).Stdout
		cmd := rig.Command(t, "exec", j.awaitRunning().Id, "--", "echo", "inside")
		cmd.Env = append(cmd.Env, "MUSTER_TOKEN="+strings.TrimSpace(token))
		return rig.Spawn(t, cmd).Wait()
	}
	execAs("operator").Exits(0, "inside")
	execAs("viewer").Exits(1, "role operator")
	execAs("operator", "--namespace", "other").Exits(1, "there is no job")

	// A command ends with its node's agent, and its user is told.
	a := j.awaitRunning()
	cut := rig.Spawn(t, c.Node("a").Command("exec", j.name, "--", "sh", "-c", "echo $$; exec sleep 900"))
	expect.Eventually(t, "the command to start", func() bool { return strings.HasSuffix(cut.Stdout(), "\n") })
	c.Node("b").Agent.Kill()
	cut.Wait().Exits(125, "node b has disconnected")
	command, _ := strconv.Atoi(strings.TrimSpace(cut.Stdout()))
	expect.Eventually(t, "the command to end", func() bool { return !rig.Alive(command) })
	c.Run("alloc", "status", a.Id).Exits(0, "main")
}
