package e2e

import (
	"net/http"
	"strings"
	"testing"

	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
	"muster/pb"
)

func wantAbsent(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if strings.Contains(text, part) {
			t.Errorf("%q is in:\n%s", part, text)
		}
	}
}

func TestWhatPeopleDoIsOnRecordAndOutlivesItsJob(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 1)
	token := tokenFor(c, "operator", "--name", "ann")
	ann := func(args ...string) rig.Result { return runWithToken(t, token, "", args...) }

	ann("run", rig.File(t, "web.hcl", job{name: "web", script: sleep}.String())).Exits(0)
	ann("exec", "web", "--", "echo", "two words").Exits(0)
	ann("var", "put", "db", "password=hunter2").Exits(0)
	ann("var", "get", "db").Exits(0)
	report := batch{name: "report", script: sleep, job: `parameterized { meta_required = ["day"] }`}
	ann("run", rig.File(t, "report.hcl", report.String())).Exits(0)
	ann("trigger", "report", "--meta", "day=monday", "--detach").Exits(0)
	run := c.AwaitRunning("report", 1)[0].Run
	ann("cancel", run).Exits(0)
	c.Run("node", "cordon", "a").Exits(0)
	c.Run("gc").Exits(0)
	c.Add("--join", tokenFor(c, "worker", "--name", "rack-1"))
	ann("stop", "web", "--purge").Exits(0)

	c.Nodes[0].Stop()
	c.Nodes[0].Start()
	all := c.Run("events", "--audit").Exits(0,
		"web: version 0 submitted (by token:ann): app=1 (sh)",
		"(by token:ann): echo 'two words'",
		"cluster: variable default/db written (by token:ann): added password",
		"cluster: variable default/db read (by token:ann): version 0, with password",
		"report: run "+run[:8]+" triggered (by token:ann): day=monday",
		"report: run "+run[:8]+" cancelled (by token:ann)",
		"node a: cordoned (by ",
		"node b: joined as a worker (by token:rack-1)",
		"garbage collected on every node (by ",
		"operator token ann created (by ",
	).Stdout
	wantAbsent(t, all, "hunter2", "placed", "no longer kept")
	c.Run("events", "web").Exits(0, "web: exec in task main of web[0]", "web: purged at version 0 (by token:ann)")
	c.Run("events", "wob").Exits(1, "no job")

	// A command may have a secret in it.
	seen := runWithToken(t, tokenFor(c, "viewer"), "", "events").Exits(0, "exec in task main").Stdout
	wantAbsent(t, seen, "two words")
	seen = runWithToken(t, tokenFor(c, "operator", "--namespace", "shop"), "", "events", "--audit").Exits(0).Stdout
	wantAbsent(t, seen, "ann")
}

func TestAListOfEventsSaysWhatItLacks(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 1)
	c.Run("run", "--name", "tick", "--cron", "0 2 1 1 *", "--retries", "0", "--", "false").Exits(0)
	control := c.Nodes[0].Control()
	for range 110 { // Each run's failure is an event, and a job's history has room for 100.
		_, err := control.TriggerJob(t.Context(), &pb.TriggerJobRequest{Job: &pb.JobRef{Name: "tick"}})
		expect.NoError(t, err)
	}
	expect.Eventually(t, "the history to overflow", func() bool {
		return strings.Contains(c.Run("events", "tick").Stderr, "are no longer kept")
	})
	resumed, err := control.ReadEvents(t.Context(), &pb.ReadEventsRequest{After: 1})
	expect.NoError(t, err)
	if first, err := resumed.Recv(); !first.GetGap() {
		t.Errorf("a reader who resumes is told of no gap (%v)", err)
	}
	audit := c.Run("events", "tick", "--audit").Exits(0, "version 0 submitted")
	if n := strings.Count(audit.Stdout, "triggered"); n != 110 || audit.Stderr != "" {
		t.Errorf("%d triggers are on record, and the list says %q", n, audit.Stderr)
	}

	ref := &pb.VariableRef{Path: "v"}
	c.Run("var", "put", "v", "a=b").Exits(0)
	for range 1000 {
		_, err := control.GetVariable(t.Context(), ref)
		expect.NoError(t, err)
	}
	c.Run("events").Exits(0, "older events. --since prints them.")
	var batch pb.EventBatch
	c.Read(&batch, "events", "--since", "1h")
	if len(batch.Events) < 1200 || batch.Omitted != 0 {
		t.Errorf("--since gives %d events, and omits %d", len(batch.Events), batch.Omitted)
	}
}

func TestAVariableKeepsItsLastVersions(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 1)
	c.Run("var", "put", "db", "user=app", "password=first-secret").Exits(0)
	c.Run("var", "put", "db", "password=second-secret", "--readers", "web").Exits(0)
	c.Run("var", "put", "db", "password=second-secret").Exits(0)
	c.Run("var", "put", "db", "--remove", "user").Exits(0)
	history := c.Run("var", "history", "db").Exits(0, "added password, user", "changed password; opened to web", "removed user").Stdout
	wantAbsent(t, history, "secret", "\n3 ")
	c.Run("var", "get", "db", "password", "--version", "0").Exits(0, "first-secret")

	c.Run("var", "revert", "db", "0").Exits(0, "at version 3")
	c.Run("var", "get", "db").Exits(0, "first-secret", "app")
	c.Run("var", "history", "db").Exits(0, "added user; changed password; closed to other jobs")
	c.Run("var", "revert", "db", "9").Exits(1, "keeps those from 0 to 3")
	c.Run("var", "revert", "db", "last").Exits(2, "must be a number")
	runWithToken(t, tokenFor(c, "viewer"), "", "var", "history", "db").Exits(1, "role operator")

	for i := range 10 {
		c.Run("var", "put", "db", "n="+strings.Repeat("x", i+1)).Exits(0)
	}
	c.Run("var", "revert", "db", "2").Exits(1, "keeps those from 3 to 13")
	c.Run("var", "delete", "db").Exits(0)
	c.Run("var", "put", "db", "a=b").Exits(0)
	c.Run("var", "revert", "db", "5").Exits(1, "keeps those from 0 to 0")
}

func TestAViewerIsShownNoSecretOfAJob(t *testing.T) {
	t.Parallel()
	c, base := startConsole(t)
	const variable = "variable \"password\" {\nsensitive = true\n}\n"
	web := variable + job{
		name:  "web",
		job:   `notify { url = "http://127.0.0.1:1/hook-secret" }`,
		group: "restart {\nattempts = 0\nmode = \"fail\"\n}",
		task:  `env { PASSWORD = base64encode(var.password) }`,
	}.with(`config { command = "/missing/${var.password}/app" }`)
	image := variable + `job "image" {
	  constraint {
	    attribute = "${meta.licence}"
	    value     = var.password
	  }
	  task "t" {
	    driver = "docker"
	    config {
	      image = "app"
	      auth {
	        username = "me"
	        password = "registry-secret"
	      }
	    }
	  }
	}`
	secrets := []string{"first-secret", "Zmlyc3Qtc2VjcmV0", "other-secret", "b3RoZXItc2VjcmV0", "hook-secret", "127.0.0.1:1", "registry-secret"}
	for _, text := range []string{web, image} {
		c.Submit(text, "--var", "password=first-secret", "--detach").Exits(0)
		wantAbsent(t, c.Run("plan", rig.File(t, "j.hcl", text), "--var", "password=other-secret").Stdout, secrets...)
		c.Submit(text, "--var", "password=other-secret", "--detach").Exits(0)
	}
	expect.Eventually(t, "the cause of the failure", func() bool {
		return strings.Contains(c.Run("status", "web", "--json").Stdout, "/missing/(hidden)/app")
	})

	token := tokenFor(c, "viewer")
	console := newSession(t, base, "token="+token)
	for _, name := range []string{"web", "image"} {
		for _, args := range [][]string{{"inspect"}, {"inspect", "--version", "0"}, {"history", "--diff"}, {"status"}, {"why"}, {"events"}, {"problems"}} {
			shown := runWithToken(t, token, "", append(args, name, "--json")...)
			wantAbsent(t, shown.Stdout+shown.Stderr, secrets...)
			expect.Contains(t, shown.Stdout, "{")
		}
		for _, tab := range []string{"", "/file", "/versions", "/compare", "/events"} {
			console.get("/jobs/default/" + name + tab).wantStatus(http.StatusOK).wantAbsent(secrets...)
		}
		file := runWithToken(t, token, "", "inspect", name).Exits(0, "with its secrets hidden", `"(hidden)"`).Stdout
		c.Submit(file).Exits(2, "lacks the secret that was here")
	}
	wantAbsent(t, c.Run("events").Stdout, "with its secrets")

	c.Run("inspect", "web").Exits(0, "other-secret", "hook-secret", "sensitive = true")
	c.Run("events", "web").Exits(0, "version 1 read, with its secrets (by ")

	// Marking a variable changes nothing that runs, and must still take effect.
	plain := "variable \"password\" {\n}\n" + job{name: "late", script: sleep, task: "env { PASSWORD = var.password }"}.String()
	c.Submit(plain, "--var", "password=first-secret").Exits(0)
	before := rig.Pids(c.AwaitRunning("late", 1))
	c.Submit(strings.Replace(plain, "{\n}", "{\nsensitive = true\n}", 1), "--var", "password=first-secret").Exits(0, "version 1")
	wantAbsent(t, runWithToken(t, token, "", "inspect", "late", "--version", "0").Exits(0).Stdout, secrets...)
	samePids(t, before, rig.Pids(c.AwaitRunning("late", 1)))
}
