package e2e

import (
	"bytes"
	"crypto/sha256"
	"fmt"
	"io/fs"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"

	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
	"muster/pb"
)

func template(destination, data, settings string) string {
	return fmt.Sprintf("template {\ndestination = %q\ndata = %q\nsplay = \"0s\"\n%s\n}\n", destination, data, strings.ReplaceAll(settings, "; ", "\n"))
}

// item is the action that prints an item of the job web's own variable.
func item(name string) string {
	return `{{ with nomadVar "nomad/jobs/web" }}{{ .` + name + ` }}{{ end }}`
}

func awaitLines(t *testing.T, path string, want ...string) {
	t.Helper()
	expect.Eventually(t, fmt.Sprint("the lines ", want), func() bool { return len(linesIn(path)) >= len(want) })
	if got := linesIn(path); !slices.Equal(got, want) {
		t.Fatalf("got the lines %q, want %q", got, want)
	}
}

func awaitCause(c *rig.Cluster, name, part string) *pb.JobStatus {
	return c.AwaitJob(name, "the cause "+part, func(s *pb.JobStatus) bool {
		return slices.ContainsFunc(s.Allocs, func(a *pb.Alloc) bool { return strings.Contains(a.Cause, part) })
	})
}

func TestASecretReachesItsTaskAndNothingElse(t *testing.T) {
	t.Parallel()
	const secret = "correct-horse-battery"
	c, seen := rig.Start(t, 1), rig.TempDir(t)+"/seen"
	c.Run("var", "put", "nomad/jobs/web", "password="+secret).Exits(0)
	env := template("secrets/env", "PASSWORD="+item("password"), "env = true")
	file := rig.File(t, "web.hcl", job{name: "web", script: "echo $PASSWORD $URL >> " + seen + "; " + sleep,
		group: "restart {\nattempts = 0\n}", task: env + `env { URL = "db://${PASSWORD}" }`}.String())
	c.Run("run", file).Exits(0)
	c.Run("var", "put", "nomad/jobs/web", "password="+secret+"2").Exits(0)
	awaitLines(t, seen, secret+" db://"+secret, secret+"2 db://"+secret+"2")
	alloc := awaitCause(c, "web", "").Allocs[0]
	if alloc.State != pb.Alloc_running {
		t.Errorf("the restart has counted against the policy: %v", alloc)
	}

	c.Run("var", "put", "shared", "password="+secret).Exits(0)
	leaky := job{name: "leaky", task: template("secrets/env", `P={{ key "shared/password" }}`, "env = true"), group: "restart {\nattempts = 99\ndelay = \"0s\"\n}"}
	c.Submit(leaky.with(`config { command = "${P}" }`), "--detach").Exits(0)
	awaitCause(c, "leaky", `job leaky can read no key "shared/password"`)
	c.Run("var", "put", "shared", "--readers", "lea*").Exits(0)
	awaitCause(c, "leaky", `"${P}" was not found`)
	c.Run("stop", "leaky").Exits(0)

	t.Log("nor by way of a check's output, a run's, or a cause that is clipped")
	c.Run("var", "put", "printed", "short="+secret, "long="+strings.Repeat(secret, 40), "--readers", "*").Exits(0)
	both := template("secrets/env", "S={{ key \"printed/short\" }}\nL={{ key \"printed/long\" }}", "env = true") + `env = { "K_${NOMAD_JOB_NAME}" = "1" }`
	check := "\nservice {\ncheck {\ntype = \"script\"\ncommand = \"sh\"\nargs = [\"-c\", \"echo $K_checked $S $L; exit 2\"]\n}\n}"
	c.Submit(job{name: "checked", script: sleep, task: both + check}.String(), "--detach").Exits(0)
	awaitCause(c, "checked", "1 ${S} ${L}")
	c.Submit(batch{name: "tail", script: "echo $S", task: both}.String()).Exits(0)
	c.Submit(job{name: "clipped", task: both}.with(`config { command = "${L}" }`), "--detach").Exits(0)
	awaitCause(c, "clipped", "${L}")
	printed := c.Run("runs", "tail", "--json").Exits(0, "${S}").Stdout
	for _, name := range []string{"checked", "tail", "clipped"} {
		printed += c.Run("status", name, "--json").Exits(0).Stdout
		c.Run("stop", "--purge", name).Exits(0)
	}
	expect.Eventually(t, "their files to go", func() bool {
		return !slices.ContainsFunc(holders(c, secret), func(path string) bool { return strings.Contains(path, "/logs/") })
	})

	said := printed + c.Nodes[0].Agent.Stderr()
	for _, args := range [][]string{{"status", "web"}, {"status", "leaky"}, {"alloc", "status", alloc.Id}, {"plan", file}, {"events"}, {"inspect", "web"}} {
		said += c.Run(append(args, "--json")...).Exits(0).Stdout
	}
	if strings.Contains(said, secret) {
		t.Errorf("the secret is in:\n%s", said)
	}
	onlyInSecrets(t, c, secret)
	c.Run("stop", "web").Exits(0)
	expect.Eventually(t, "the removal of the secrets", func() bool { return len(holders(c, secret)) == 0 })
}

// holders returns the files in the nodes' data directories that have the text in them.
func holders(c *rig.Cluster, text string) (paths []string) {
	for _, node := range c.Nodes {
		_ = filepath.WalkDir(node.Dir, func(path string, entry fs.DirEntry, err error) error {
			if err == nil && entry.Type().IsRegular() {
				if content, _ := os.ReadFile(path); bytes.Contains(content, []byte(text)) {
					paths = append(paths, path)
				}
			}
			return nil
		})
	}
	return paths
}

func onlyInSecrets(t *testing.T, c *rig.Cluster, secret string) {
	t.Helper()
	paths := holders(c, secret)
	if len(paths) == 0 || slices.ContainsFunc(paths, func(p string) bool { return !strings.HasSuffix(p, "/secrets/env") }) {
		t.Errorf("the secret is in %s, and belongs in secrets/env alone", paths)
	}
}

func TestChangeModes(t *testing.T) {
	t.Parallel()
	c, dir := rig.Start(t, 1), rig.TempDir(t)
	put := func(items ...string) { c.Run(append([]string{"var", "put", "nomad/jobs/web"}, items...)...).Exits(0) }
	put("signal=1", "script=1", "quiet=1")
	say := "echo $(cat local/signal alloc-copy/quiet local/once) >> " + dir + "/seen"
	c.Submit(job{name: "web", script: "ln -sfn $NOMAD_ALLOC_DIR alloc-copy; trap '" + say + "' HUP; " + say + "; while :; do sleep 900 & wait; done", task: `kill_signal = "SIGKILL"
		` + template("local/signal", `[[ key "nomad/jobs/web/signal" ]]{{}} `, `change_mode = "signal"; change_signal = "SIGHUP"; left_delimiter = "[["; right_delimiter = "]]"; perms = "600"`) +
		template("${NOMAD_ALLOC_DIR}/quiet", item("quiet")+" ", `change_mode = "noop"; wait {; min = "30ms"; }`) +
		template("local/once", item("quiet"), "once = true") +
		template("local/script", item("script"), `change_mode = "script"; change_script {; command = "sh"; fail_on_error = true; args = ["-c", "grep 2 local/script >> `+dir+`/seen"]; }`),
	}.String()).Exits(0)
	awaitLines(t, dir+"/seen", "1{{}} 1 1")
	alloc := c.AwaitRunning("web", 1)[0]
	files := filepath.Join(c.Nodes[0].Dir, "allocs", alloc.Id, "main")
	if info, err := os.Stat(files + "/local/signal"); err != nil || info.Mode() != 0o600 {
		t.Errorf("the file is %v, %v", info, err)
	}

	put("quiet=2")
	put("signal=2")
	awaitLines(t, dir+"/seen", "1{{}} 1 1", "2{{}} 2 1")
	put("script=2")
	awaitLines(t, dir+"/seen", "1{{}} 1 1", "2{{}} 2 1", "2")

	c.Run("var", "delete", "nomad/jobs/web").Exits(0)
	awaitCause(c, "web", "its last result stays")
	samePids(t, rig.Pids([]*pb.Alloc{alloc}), rig.Pids(c.AwaitRunning("web", 1)))
	put("signal=2", "script=3", "quiet=2")
	awaitLines(t, dir+"/seen", "1{{}} 1 1", "2{{}} 2 1", "2", "2{{}} 2 1")
	c.Run("alloc", "status", alloc.Id).Exits(0, "change_script of template local/script failed: it exited with code 1")
}

func TestWaitAndSplayHoldAChangeBack(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 1)
	c.Run("var", "put", "all", "value=1", "--readers", "*").Exits(0)
	files, pids := map[string]string{}, map[string]map[string]int{}
	for name, settings := range map[string]string{"waits": "wait {\nmin = \"9999h\"\nmax = \"9999h\"\n}", "splays": `splay = "80000h"`} {
		c.Submit(job{name: name, script: sleep, task: "template {\ndestination = \"f\"\ndata = \"{{ key `all` }}\\n\"\n" + settings + "\n}"}.String()).Exits(0)
		allocs := c.AwaitRunning(name, 1)
		files[name], pids[name] = filepath.Join(c.Nodes[0].Dir, "allocs", allocs[0].Id, "main/f"), rig.Pids(allocs)
	}
	for _, value := range []string{"2", "3"} {
		c.Run("var", "put", "all", "value="+value).Exits(0)
		expect.Eventually(t, "the new file", func() bool { return slices.Equal(linesIn(files["splays"]), []string{value}) })
	}
	awaitLines(t, files["waits"], "1")
	for name, before := range pids {
		samePids(t, before, rig.Pids(c.AwaitRunning(name, 1)))
	}
}

func TestInputsBelongToTheTasksUser(t *testing.T) {
	t.Parallel()
	expect.Machine(t, os.Geteuid() == 0, "root")
	c := rig.Start(t, 1)
	server := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}))
	defer server.Close()
	c.Run("var", "put", "nomad/jobs/web", "a=one", "password=open-sesame").Exits(0)
	web := job{name: "web", script: "stat -c %n:%u:%g /local/*; while :; do cat /top /conf/below; sleep 0.05; done", task: `user = "4001:4002"
		artifact { source = "` + server.URL + `/a" }
		artifact {
			source = "` + server.URL + `/b"
			chown  = true
		}
		` + template("secrets/env", "P="+item("password"), "env = true") + template("local/c", "", "") + template("local/d", "", "uid = 7; gid = 8") +
		template("top", "top-"+item("a")+"\n", `perms = "400"; change_mode = "noop"`) + template("conf/below", "below-"+item("a")+"\n", `change_mode = "noop"`)}
	c.Submit(strings.Replace(web.String(), "raw_exec", "exec", 1)).Exits(0)
	shows := func(parts ...string) {
		for _, part := range parts {
			expect.Eventually(t, part, func() bool { return strings.Contains(c.Run("logs", "web").Stdout, part) })
		}
	}
	shows("/local/a:0:0", "/local/b:4001:4002", "/local/c:4001:4002", "/local/d:7:8", "top-one", "below-one")
	c.Run("var", "put", "nomad/jobs/web", "a=two").Exits(0)
	shows("top-two", "below-two")
	onlyInSecrets(t, c, "open-sesame")
}

func TestOnlyAChangeRestartsATaskWithTemplates(t *testing.T) {
	t.Parallel()
	c, seen := rig.Start(t, 3), rig.TempDir(t)+"/seen"
	node := c.Add()
	put := func(item string) {
		expect.Eventually(t, "a leader", func() bool { return c.Run("var", "put", "nomad/jobs/web", item).Code == 0 })
	}
	put("a=1")
	put("mark=1")
	c.Submit(job{name: "db", script: sleep, group: `service { name = "db" }`}.String()).Exits(0)
	// The task spoils its file, and the template reads the clock. Neither is a change.
	c.Submit(job{name: "web", job: "constraint {\nattribute = \"${node.unique.name}\"\nvalue = \"d\"\n}",
		script: "head -1 local/conf >> " + seen + "; echo > local/conf; " + sleep,
		task: template("local/conf", item("a")+` {{ len (service "db") }}`+"\n"+`{{ timestamp "5.000000" }}`, "") +
			template("local/mark", item("mark")+"\n", `change_mode = "noop"`),
	}.String()).Exits(0)
	awaitLines(t, seen, "1 1")
	allocs := c.AwaitRunning("web", 1)
	// Once the mark has been rendered, so has the other template.
	undisturbed := func(mark string) {
		put("mark=" + mark)
		expect.Eventually(t, "the mark", func() bool {
			return slices.Equal(linesIn(filepath.Join(node.Dir, "allocs", allocs[0].Id, "main/local/mark")), []string{mark})
		})
		samePids(t, rig.Pids(allocs), rig.Pids(c.AwaitRunning("web", 1)))
	}

	node.Agent.Kill()
	node.Start()
	undisturbed("2")
	leader := c.Leader()
	leader.Stop()
	leader.Start()
	undisturbed("3")

	node.Stop()
	put("a=2")
	node.Start()
	awaitLines(t, seen, "1 1", "2 1")
	c.Run("stop", "db").Exits(0)
	awaitLines(t, seen, "1 1", "2 1", "2 0")

	// With no leader to ask, a task that crashes comes back with the files that it had.
	pid := rig.Pids(c.AwaitRunning("web", 1))["web[0]"]
	for _, other := range c.Nodes[:3] {
		other.Agent.Kill()
	}
	expect.NoError(t, syscall.Kill(pid, syscall.SIGKILL))
	awaitLines(t, seen, "1 1", "2 1", "2 0", "")
}

func TestArtifacts(t *testing.T) {
	t.Parallel()
	c, seen := rig.Start(t, 1), rig.TempDir(t)+"/seen"
	program := "#!/bin/sh\ncat local/conf >> " + seen + "\nexit 1\n"
	var downloads atomic.Int32
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		downloads.Add(1)
		fmt.Fprint(w, map[string]string{"/web": program, "/conf.tpl": "{{ env \"node.unique.name\" }}\n", "/bad.tpl": "\n{{ nope }}"}[r.URL.Path])
	}))
	defer server.Close()
	artifact := func(path, settings string) string {
		return fmt.Sprintf("artifact {\nsource = \"%s/%s\"\n%s\n}\n", server.URL, path, settings)
	}
	checksum := func(of string) string {
		return fmt.Sprintf(`options { checksum = "sha256:%x" }`, sha256.Sum256([]byte(of)))
	}
	from := func(source string) string {
		return "template {\nsource = \"local/" + source + "\"\ndestination = \"local/conf\"\n}\n"
	}
	const twice = "restart {\nattempts = 1\ndelay = \"0s\"\n}\nreschedule {\nattempts = 0\nunlimited = false\n}"
	fails := func(name, task, cause string) {
		t.Helper()
		c.Submit(job{name: name, group: twice, task: task}.with(`config { command = "local/web" }`), "--detach").Exits(0)
		s := c.AwaitJob(name, "a failure", func(s *pb.JobStatus) bool { return len(s.Allocs) > 0 && s.Allocs[0].State == pb.Alloc_failed })
		if c.Run("status", name).Exits(0, cause); s.Allocs[0].Tasks[0].Restarts != 1 {
			t.Errorf("%s did not follow its restart policy: %v", name, s.Allocs[0])
		}
	}

	fails("web", artifact("${NOMAD_JOB_NAME}", checksum(program))+artifact("conf.tpl", "")+from("conf.tpl"), "exited with code 1")
	if awaitLines(t, seen, "a", "a"); downloads.Load() != 2 {
		t.Errorf("two artifacts took %d downloads", downloads.Load())
	}
	fails("sum", artifact("web", checksum("other")), "wrong checksum")
	fails("syntax", artifact("bad.tpl", "")+from("bad.tpl"), `template local/conf: line 2: there is no function "nope"`)
	fails("variable", template("local/x", item("a"), ""), `can read no variable "nomad/jobs/web"`)
	fails("escape", `meta { up = "../../.." }`+"\n"+artifact("web", `destination = "local/${NOMAD_META_up}"`), "leads out of the task's directory")
}
