package e2e

import (
	"net/http"
	"net/http/httptest"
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

func TestEachChangeModeActsWhenItsTemplateChanges(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 1)
	dir := rig.TempDir(t)
	put := func(items ...string) { c.Run(append([]string{"var", "put", "nomad/jobs/web"}, items...)...).Exits(0) }
	put("signal=1", "script=1", "quiet=1")
	say := "echo $(cat local/signal alloc-copy/quiet local/once) >> " + dir + "/seen"
	script := "ln -sfn $NOMAD_ALLOC_DIR alloc-copy; trap '" + say + "' HUP; " + say + "; while :; do sleep 900 & wait; done"
	signalled := templateBlock("local/signal", `[[ key "nomad/jobs/web/signal" ]]{{}} `,
		`change_mode = "signal"; change_signal = "SIGHUP"; left_delimiter = "[["; right_delimiter = "]]"; perms = "600"`)
	quiet := templateBlock("${NOMAD_ALLOC_DIR}/quiet", webItem("quiet")+" ", `change_mode = "noop"; wait {; min = "30ms"; }`)
	once := templateBlock("local/once", webItem("quiet"), "once = true")
	scripted := templateBlock("local/script", webItem("script"), `change_mode = "script"; `+
		`change_script {; command = "sh"; fail_on_error = true; args = ["-c", "grep 2 local/script >> `+dir+`/seen"]; }`)
	c.Submit(job{
		name:   "web",
		script: script,
		task:   "kill_signal = \"SIGKILL\"\n" + signalled + quiet + once + scripted,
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
	files := map[string]string{}
	pids := map[string]map[string]int{}
	for name, settings := range map[string]string{
		"waits":  "wait {\nmin = \"9999h\"\nmax = \"9999h\"\n}",
		"splays": `splay = "80000h"`,
	} {
		c.Submit(job{
			name:   name,
			script: sleep,
			task:   "template {\ndestination = \"f\"\ndata = \"{{ key `all` }}\\n\"\n" + settings + "\n}",
		}.String()).Exits(0)
		allocs := c.AwaitRunning(name, 1)
		files[name] = filepath.Join(c.Nodes[0].Dir, "allocs", allocs[0].Id, "main/f")
		pids[name] = rig.Pids(allocs)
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
	expect.SkipUnless(t, os.Geteuid() == 0, "root")
	c := rig.Start(t, 1)
	server := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}))
	defer server.Close()
	c.Run("var", "put", "nomad/jobs/web", "a=one", "password=open-sesame").Exits(0)
	inputs := `user = "4001:4002"
		artifact { source = "` + server.URL + `/a" }
		artifact {
			source = "` + server.URL + `/b"
			chown  = true
		}
		` + templateBlock("secrets/env", "P="+webItem("password"), "env = true") +
		templateBlock("local/c", "", "") +
		templateBlock("local/d", "", "uid = 7; gid = 8") +
		templateBlock("top", "top-"+webItem("a")+"\n", `perms = "400"; change_mode = "noop"`) +
		templateBlock("conf/below", "below-"+webItem("a")+"\n", `change_mode = "noop"`)
	web := job{name: "web", script: "stat -c %n:%u:%g /local/*; while :; do cat /top /conf/below; sleep 0.05; done", task: inputs}
	c.Submit(strings.Replace(web.String(), "raw_exec", "exec", 1)).Exits(0)
	shows := func(parts ...string) {
		for _, part := range parts {
			expect.Eventually(t, part, func() bool { return strings.Contains(c.Run("logs", "web").Stdout, part) })
		}
	}
	shows("/local/a:0:0", "/local/b:4001:4002", "/local/c:4001:4002", "/local/d:7:8", "top-one", "below-one")
	c.Run("var", "put", "nomad/jobs/web", "a=two").Exits(0)
	shows("top-two", "below-two")
	wantOnlyInSecrets(t, c, "open-sesame")
}

func TestOnlyAChangeRestartsATaskWithTemplates(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 3)
	seen := rig.TempDir(t) + "/seen"
	node := c.Add()
	put := func(item string) {
		expect.Eventually(t, "a leader", func() bool { return c.Run("var", "put", "nomad/jobs/web", item).Code == 0 })
	}
	put("a=1")
	put("mark=1")
	c.Submit(job{name: "db", script: sleep, group: `service { name = "db" }`}.String()).Exits(0)
	// The task overwrites its file, and the template reads the clock. Neither is a change.
	c.Submit(job{
		name:   "web",
		job:    constraint("node.unique.name", "d"),
		script: "head -1 local/conf >> " + seen + "; echo > local/conf; " + sleep,
		task: templateBlock("local/conf", webItem("a")+` {{ len (service "db") }}`+"\n"+`{{ timestamp "5.000000" }}`, "") +
			templateBlock("local/mark", webItem("mark")+"\n", `change_mode = "noop"`),
	}.String()).Exits(0)
	awaitLines(t, seen, "1 1")
	allocs := c.AwaitRunning("web", 1)
	// Once the mark has been rendered, so has the other template.
	wantNoRestart := func(mark string) {
		put("mark=" + mark)
		expect.Eventually(t, "the mark", func() bool {
			return slices.Equal(linesIn(filepath.Join(node.Dir, "allocs", allocs[0].Id, "main/local/mark")), []string{mark})
		})
		samePids(t, rig.Pids(allocs), rig.Pids(c.AwaitRunning("web", 1)))
	}

	node.Agent.Kill()
	node.Start()
	wantNoRestart("2")
	leader := c.Leader()
	leader.Stop()
	leader.Start()
	wantNoRestart("3")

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
