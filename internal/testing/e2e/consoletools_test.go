package e2e

import (
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/chromedp/chromedp/kb"

	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
	"muster/pb"
)

// openConsole returns a cluster of one node, and a browser that is signed in to it.
func openConsole(t *testing.T) (c *rig.Cluster, b *browser, base string) {
	t.Helper()
	c, base = startConsole(t)
	b = newBrowser(t)
	b.open(signInLink(c))
	b.awaitText("#link", "Live")
	return c, b, base
}

// ask opens the dialog of an action, and checks that it says each of the parts.
func (b *browser) ask(selector string, parts ...string) {
	b.t.Helper()
	b.click(selector)
	for _, part := range parts {
		b.awaitText("dialog[open]", part)
	}
}

// setValue puts text in a field, as a paste does.
func (b *browser) setValue(selector, text string) {
	b.t.Helper()
	b.await(fmt.Sprintf("document.querySelector(%q)", selector))
	b.eval(fmt.Sprintf(`(e => (e.value = %q, e.dispatchEvent(new Event("input", {bubbles: true}))))(document.querySelector(%q))`, text, selector))
}

func TestTheConsoleSearchesAndPagesThroughAllOutput(t *testing.T) {
	t.Parallel()
	c, b, base := openConsole(t)
	first := `echo before it; printf '\033[1;31mPANIC\033[0m: the first crash\n' >&2; sleep 0.1; echo after it; ` + sleep
	c.Submit(job{name: "web", script: first}.String()).Exits(0)
	expect.Eventually(t, "its output", func() bool { return strings.Contains(c.Run("logs", "web").Stdout, "after it") })
	c.Submit(job{name: "web", script: "for i in $(seq 0 15); do seq -f 'line %g' ${i}01 $((i+1))00; sleep 0.02; done; " + sleep}.String()).Exits(0)

	b.open(base + "/jobs/default/web/logs")
	b.awaitText("#log", "line 1600")
	b.click("#log input")
	b.press("panic")
	b.await(`document.querySelector(".lines").dataset.note.includes("None of the latest lines")`)

	t.Log("a search finds the output of an alloc that has ended, in its colours and with its context")
	b.press(kb.Enter)
	b.awaitText("#log .match", "PANIC: the first crash")
	b.check("the colour is kept", `document.querySelector(".match .colour1.bold").innerText === "PANIC"`)
	b.click("#log .match")
	b.awaitText("#log .context", "before it")
	b.awaitText("#log .context", "after it")
	b.awaitText("#log .own", "PANIC")
	b.photograph("log-search")
	b.click("#log input")
	b.press(" nowhere" + kb.Enter)
	b.await(`document.querySelector(".lines").dataset.note.includes("No line that is kept")`)

	t.Log("Escape empties the box, and the view follows again")
	b.press(kb.Escape)
	b.awaitText("#log [role=status]", "Following")
	b.awaitText("#log", "line 1600")

	t.Log("earlier pages have each line once")
	b.click("[name=earlier]")
	b.awaitText("#log [role=status]", "The last")
	for b.eval(`document.querySelector("[name=earlier]").hidden`) == "false" {
		shown := b.eval(`document.querySelector(".lines").childElementCount`)
		b.click("[name=earlier]")
		b.await(`document.querySelector(".lines").childElementCount > ` + shown)
	}
	b.awaitText("#log [role=status]", "All 1,603 lines")
	b.check("they are in order", `[...document.querySelectorAll(".lines > div")].slice(3).every((e, i) => e.textContent === "line " + (i + 1))`)

	saved := rig.TempDir(t)
	b.saveDownloadsIn(saved)
	b.click("[name=download]")
	var file []byte
	expect.Eventually(t, "the download", func() bool {
		file, _ = os.ReadFile(filepath.Join(saved, "web.log"))
		return len(file) > 0
	})
	expect.Contains(t, string(file), "web[0] a stderr | \x1b[1;31mPANIC", "| line 1600\n")
}

func TestAPageOfLogsIsFoundAtTheEndOfFarMore(t *testing.T) {
	t.Parallel()
	c := startWatchedCluster(t)
	c.Submit(job{name: "web", script: "seq 30000; sleep 1.5; seq 30001 60000; sleep 1.5; echo the end; " + sleep}.String()).Exits(0)
	expect.Eventually(t, "its output", func() bool { return strings.Contains(c.Run("logs", "web", "--tail", "1").Stdout, "the end") })

	var page struct {
		Lines   []struct{ Text string }
		Earlier string
	}
	answer := c.console.do(http.MethodPost, "/logs/history", "target=web").wantStatus(http.StatusOK)
	expect.NoError(t, json.Unmarshal([]byte(answer.body), &page))
	lines := len(page.Lines)
	if lines < 500 || page.Earlier == "" || page.Lines[lines-1].Text != "the end" || page.Lines[0].Text != fmt.Sprint(60002-lines) {
		t.Errorf("the page has %d lines, and is %.200s", lines, answer.body)
	}
}

func TestAPageOfLinesOfOneInstantLeadsToThoseBefore(t *testing.T) {
	t.Parallel()
	c := startWatchedCluster(t)
	script := "yes '' | head -30000 > burst; echo the end >> burst; echo the start; sleep 1.5; cat burst; " + sleep
	c.Submit(job{name: "web", script: script}.String()).Exits(0)
	expect.Eventually(t, "its output", func() bool { return strings.Contains(c.Run("logs", "web", "--tail", "1").Stdout, "the end") })

	answer := c.console.do(http.MethodPost, "/logs/history", "target=web").wantStatus(http.StatusOK)
	if !strings.Contains(answer.body, `"earlier"`) && !strings.Contains(answer.body, "the start") {
		t.Errorf("the page has neither the first line nor a way to it: %.200s", answer.body)
	}
}

func TestTheConsoleEditsComparesAndSaysWhatAChangeWillDo(t *testing.T) {
	t.Parallel()
	c, b, base := openConsole(t)
	web := func(release string) string {
		return job{name: "web", count: 2, update: "canary = 1", script: "echo release " + release + "; " + sleep}.String()
	}
	c.Submit(web("one")).Exits(0)

	b.open(base + "/jobs/default/web/file")
	b.click("#edit")
	b.setValue("#editor textarea", strings.Replace(web("two"), "count", "cuont", 1))
	b.click("#editor button")
	b.awaitText("#editor .refusal", "web.hcl:4")
	b.photograph("edit")
	b.setValue("#editor textarea", web("two"))
	b.ask("#editor button", "It becomes version 1", "release two", "stops at its canaries", "2 to replace")
	b.photograph("plan")
	if version := c.Job("web").Job.Version; version != 0 {
		t.Fatalf("before the plan is confirmed, the job is at version %d", version)
	}
	b.click("#confirmed")
	b.awaitText("#rollout", "awaits promotion")
	b.confirmAction("promote")
	b.awaitText("#rollout", "version 1 succeeded")
	c.Run("scale", "web", "1").Exits(0)

	t.Log("any two versions are compared by line and by word")
	b.open(base + "/jobs/default/web/versions")
	b.setValue("#compare [name=old]", "0")
	b.click("#compare button")
	b.awaitText("#comparison", "From version 0 to 2")
	b.check("only the words differ", `[...document.querySelectorAll("#comparison mark")].map(e => e.innerText).join() === "2,1,one,two"`)
	b.photograph("compare")

	t.Log("a revert says that it needs a promotion, or starts a stopped job")
	b.open(base + "/jobs/default/web/versions")
	b.ask("#version-0 [data-action=revert]", "stops at its canaries")
	b.press(kb.Escape)
	c.Run("stop", "web").Exits(0)
	b.ask("#version-0 [data-action=revert]", "The job is stopped, and this starts it", "2 to start")
	b.click("#confirmed")
	b.awaitText("#toast", "version 3 submitted, and the job started")

	t.Log("a trigger says that it is skipped, or cancels a live run")
	for overlap, says := range map[string]string{"skip": "will be skipped", "replace": "cancels 1 live run"} {
		c.Submit(batch{name: overlap, script: sleep, job: "periodic {\ncron = \"0 2 1 1 *\"\noverlap = \"" + overlap + "\"\n}"}.String()).Exits(0)
		c.Run("trigger", overlap, "--detach").Exits(0)
		b.open(base + "/jobs/default/" + overlap)
		b.ask("[data-action=trigger]", says)
	}
	b.open(base + "/jobs/default/skip")
	b.confirmAction("trigger")
	b.awaitText("#toast", "was skipped, since run")

	t.Log("a start says that it runs nothing")
	c.Run("stop", "skip").Exits(0)
	b.open(base + "/jobs/default/skip")
	b.ask("[data-action=start]", "This runs nothing now")
	b.click("#confirmed")
	b.awaitText("#toast", "nothing runs now")

	t.Log("the result is told although the dialog was closed")
	b.ask("[data-action=pause]", "Pause skip?")
	c.Run("stop", "--purge", "skip").Exits(0)
	c.Nodes[0].Agent.Signal(syscall.SIGSTOP)
	b.click("#confirmed")
	b.press(kb.Escape)
	b.await(`!document.querySelector("dialog[open]")`)
	c.Nodes[0].Agent.Signal(syscall.SIGCONT)
	b.awaitText("#toast", `Pause skip? There is no job "skip"`)
}

func TestTheConsoleKeepsVariablesAndShowsAValueOnlyWhenAsked(t *testing.T) {
	t.Parallel()
	c, b, base := openConsole(t)
	b.open(base + "/variables")
	b.click("[data-action=new-variable]")
	b.setValue("dialog [name=path]", "nomad/jobs/web")
	b.setValue("dialog [name=key]", "password")
	b.setValue("dialog [name=value]", "\nhunter2\n"+markup)
	b.click("#confirmed")
	b.awaitText("#items", "password")
	c.Run("var", "get", "nomad/jobs/web", "password").Exits(0, "\nhunter2\n"+markup)
	b.check("the page has no value", `!document.documentElement.outerHTML.includes("hunter2")`)
	c.Run("var", "put", "nomad/jobs/web", "user=ann").Exits(0)
	b.awaitText("#items", "user")
	b.photograph("variable")

	b.ask("[data-action=edit-item]", "password of nomad/jobs/web")
	b.check("the dialog has it whole", fmt.Sprintf(`document.querySelector("dialog textarea").value === %q`, "\nhunter2\n"+markup))
	b.setValue("dialog [name=value]", "changed")
	b.click("#confirmed")
	b.awaitText("#toast", "password saved")
	b.await(`!document.querySelector("dialog textarea")`)
	b.confirmAction("remove-item")
	b.await(`document.querySelectorAll("#items tbody tr").length === 1`)
	c.Run("var", "get", "nomad/jobs/web", "password").Exits(1)

	viewer := newSession(t, base, "token="+tokenFor(c, "viewer"))
	viewer.get("/variables").wantStatus(http.StatusOK, "nomad/jobs/web").wantAbsent("data-action", `href="/variables/default`)
	viewer.get("/variables/default/nomad%2Fjobs%2Fweb").wantStatus(http.StatusForbidden)
	viewer.get("/do/edit-item?path=nomad/jobs/web&key=user").wantStatus(http.StatusForbidden)

	b.open(base + "/variables")
	b.photograph("variables")
	b.click("#variable-table a")
	b.confirmAction("delete-variable")
	b.awaitText("main", "No variables yet")
}

func TestAPageSaysSinceWhenItIsStaleAndRecoversWhole(t *testing.T) {
	t.Parallel()
	c, b, base := openConsole(t)
	c.Submit(job{name: "web", script: "while echo tick; do sleep 0.2; done"}.String()).Exits(0)

	t.Log("many open pages of logs hold up neither an action nor each other")
	var windows []*browser
	for range 4 {
		window := b.newWindow()
		window.open(base + "/jobs/default/web/logs")
		window.awaitText("#log", "tick")
		windows = append(windows, window)
	}
	b.open(base + "/jobs/default/web")
	b.confirmAction("restart")
	b.awaitText("#toast", "restarting")
	for _, window := range windows {
		window.check("the page is in view", "!document.hidden")
		window.await(`document.querySelector(".lines").childElementCount > ` + window.eval(`document.querySelector(".lines").childElementCount`))
		window.open("about:blank")
	}

	t.Log("a node that hangs")
	b.awaitText("#link", "Live")
	c.Nodes[0].Agent.Signal(syscall.SIGSTOP)
	b.await(`/Stale since \d\d:\d\d:\d\d/.test(document.querySelector("#link").innerText)`)
	b.photograph("stale")
	c.Nodes[0].Agent.Signal(syscall.SIGCONT)
	b.awaitText("#link", "Live")

	t.Log("a page that is loaded with no leader")
	c.Add()
	c.Add()
	c.AwaitVoters(3)
	c.Nodes[1].Agent.Kill()
	c.Nodes[2].Agent.Kill()
	b.awaitText("#link", "No leader, stale since")
	b.open(base + "/jobs/default/web")
	b.awaitText("h1", "no leader")
	c.Nodes[1].Start()
	b.await(`document.title.startsWith("web") && document.querySelector(".bar [aria-current]").innerText.includes("Jobs") &&
		document.querySelector("#account strong") && document.querySelector("[data-action=stop]")`)

	t.Log("a dead member's text promises no standby")
	awaitClusterStatus(t, c, "no standby is ready")
	b.open(base + "/nodes/c")
	b.awaitText("#problems", "node c is d")
	b.awaitText("#allocs", "It gets no work until it is back")
	b.photograph("dead-node")
	b.open(base + "/")
	b.check("the overview promises none", `!document.querySelector("main").innerText.includes("standby")`)
}

func TestTheConsoleFindsAndShowsWhatAnOperatorLooksFor(t *testing.T) {
	t.Parallel()
	c, b, base := openConsole(t)
	c.Submit(job{name: "api", script: usesSome, job: `namespace = "shop"`, group: "network {\nport \"http\" {}\n}"}.String()).Exits(0)
	c.Submit(batch{name: "report", script: sleep, job: `parameterized { meta_required = ["customer"] }`}.String()).Exits(0)
	c.Run("trigger", "report", "--meta", "customer=acme-industries", "--detach").Exits(0)
	c.Submit(batch{name: "mail", script: "true", job: `after { jobs = ["report"] }`}.String()).Exits(0)
	c.Submit(job{
		name: "broken", script: "echo its last words; exit 3", update: `min_healthy_time = "2s"`,
		group: "restart {\nattempts = 0\nmode = \"fail\"\n}",
	}.String()).Exits(1)

	t.Log("a failed rollout leads to its alloc's log")
	b.open(base + "/jobs/default/broken")
	b.photograph("failed-rollout")
	b.click(`#problems a[href$="#logs"]`)
	b.awaitText("#log", "its last words")

	t.Log("a job with an after block can be paused, and looks it")
	b.open(base + "/jobs/default/mail")
	b.confirmAction("pause")
	b.awaitText(".title", "paused")
	b.awaitText("#paused", "until it is resumed")

	t.Log("search and filters")
	address := c.AwaitRunning("api", 1)[0].Ports["http"]
	for words, found := range map[string][2]string{
		"shop/api": {"#found-jobs", "shop/api"}, "shop": {"#found-allocs", "api[0]"}, address: {"#found-allocs", "api[0]"},
		"paused": {"#found-jobs", "mail"}, "healthy": {"#found-allocs", "api[0]"}, "leader": {"#found-nodes", "a"},
		"acme": {"#found-runs", "customer=acme-industries"}, "xyzzy": {"main", "Nothing matches"},
	} {
		b.open(base + "/search?q=" + words)
		b.awaitText(found[0], found[1])
	}
	b.open(base + "/jobs")
	b.click("#filter input")
	b.press("xyzzy")
	b.awaitText("main", "Nothing matches")
	b.press(kb.Escape)
	b.await(`document.querySelector("#filter input").value === "" && document.querySelectorAll("tbody tr").length === 4`)
	b.photograph("jobs")

	t.Log("graphs of use")
	for _, path := range []string{"/jobs/shop/api", "/nodes/a", "/usage"} {
		b.open(base + path)
		b.await(`[...document.querySelectorAll(".graph .line")].some(line => line.getBBox().width > 0)`)
		b.photograph("use" + strings.ReplaceAll(path, "/", "-"))
	}

	t.Log("a drain's deadline can be changed")
	b.open(base + "/nodes/a")
	b.confirmAction("drain")
	b.ask("[data-action=deadline]", "The deadline is in")
	b.setValue("dialog select", "")
	b.click("#confirmed")
	c.AwaitNodes("a drain with no deadline", func(nodes []*pb.Node) bool { return nodes[0].Drain != nil && nodes[0].Drain.Deadline == nil })
	b.open(base + "/")
	b.photograph("overview")

	t.Log("on a phone")
	b.resize(phoneWidth)
	for path, shown := range map[string]string{
		"/jobs/default/report": "#run-table time", "/jobs/default/report/runs": "#run-table time", "/jobs/shop/api": "#alloc-table .tag",
		"/": "#problems", "/nodes/a": "#usage", "/jobs/shop/api/logs": "#log", "/jobs/shop/api/edit": "#editor", "/variables": "h1",
		"/ingress": "h1",
	} {
		b.open(base + path)
		b.await(fmt.Sprintf(`document.querySelector(%q)?.checkVisibility()`, shown))
		b.check("no button is cut at "+path, `[...document.querySelectorAll("button, .button, .bar nav a")].every(e =>
			e.getBoundingClientRect().right <= document.documentElement.clientWidth && e.scrollWidth <= e.clientWidth + 1)`)
	}
	b.open(base + "/jobs/default/report")
	b.photograph("runs")
}

// photograph saves the page wide and narrow, light and dark, if MUSTER_SCREENSHOTS names a directory.
func (b *browser) photograph(name string) {
	b.t.Helper()
	dir := os.Getenv("MUSTER_SCREENSHOTS")
	if dir == "" {
		return
	}
	for _, width := range []int64{phoneWidth, deskWidth} {
		b.resize(width)
		for _, theme := range []string{"dark", "light"} {
			b.eval(fmt.Sprintf("document.documentElement.dataset.theme = %q", theme))
			expect.NoError(b.t, os.WriteFile(filepath.Join(dir, fmt.Sprintf("%s-%d-%s.png", name, width, theme)), b.screenshot(), 0o644))
		}
	}
}
