package e2e

import (
	"fmt"
	"net"
	"net/http"
	"net/url"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/chromedp/chromedp/kb"

	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
	"muster/pb"
)

// markup would change the page, and its title, if it were not escaped.
const markup = `<img src=x onerror="document.title='owned'"><b>bold</b>`

// startConsole returns a cluster of one node, and where that serves HTTP.
func startConsole(t *testing.T) (*rig.Cluster, string) {
	t.Helper()
	host := rig.NewHost()
	return rig.Start(t, 1, "--http", host+":7480"), "http://" + host + ":7480"
}

func signInLink(c *rig.Cluster) string { return strings.TrimSpace(c.Run("ui").Exits(0).Stdout) }

func (b *browser) signIn(token string) {
	b.t.Helper()
	b.click("[name=token]")
	b.press(token + kb.Enter)
	b.awaitText("#link", "Live")
}

func TestConsolePagesUpdateLiveAndOfferWhatTheRoleAllows(t *testing.T) {
	t.Parallel()
	c, base := startConsole(t)
	b := newBrowser(t)
	web := func(release, update string) string {
		return job{
			name:   "web",
			count:  3,
			update: update,
			script: "echo release " + release + `; echo "$LINE"; printf '\033[31mred\n' >&2; ` + sleep,
			task:   fmt.Sprintf("env { LINE = %q }", markup),
		}.String()
	}
	c.Submit(web("one", "")).Exits(0)

	// Signing in leads to the page that was first asked for.
	b.open(base + "/jobs/default/web")
	b.click("[name=token]")
	b.press("muster1nonsense" + kb.Enter)
	b.awaitText("#refusal", "damaged or cut short")
	b.eval(`document.querySelector("[name=token]").value = ""`)
	b.signIn(tokenFor(c, "operator", "--name", "deployer"))
	b.awaitText("#rollout", "Rollout of version 0 succeeded")
	b.awaitText("#alloc-table", "web[2]")
	b.check("the cookie is kept from scripts", `document.cookie === ""`)

	// A rollout changes the page, and leaves the focus, the selection and the scroll position as they are.
	b.eval(`window.link = document.querySelector("#alloc-table tr:last-child a"), link.focus(), scrollTo(0, 40)`)
	b.eval(`getSelection().selectAllChildren(document.querySelector("#facts span:nth-child(2)"))`)
	c.Submit(web("two", "canary = 1")).Exits(4)
	b.awaitText("#rollout", "Rollout of version 1 awaits promotion")
	b.awaitText("#rollout", "1 of 3 placed, 1 healthy")
	b.check("the focus has stayed", `document.activeElement === link`)
	b.check("the page has not scrolled back", `scrollY >= 40`)
	b.check("the selection has stayed", `getSelection().toString() === "version 0"`)
	b.eval(`getSelection().removeAllRanges()`)
	b.awaitText("#facts", "version 1")

	// Nor does it close a confirmation, or undo what is typed there.
	b.click("[data-action=scale]")
	b.await(`document.activeElement.name === "count"`)
	b.eval(`document.activeElement.select()`)
	b.press("7")
	c.Run("promote", "web").Exits(0)
	b.awaitText("#rollout", "Rollout of version 1 succeeded")
	b.check("the confirmation has stayed", `document.querySelector("dialog").open && document.activeElement.value === "7"`)
	b.press(kb.Escape)
	b.check("the page was never reloaded", `window.link`)

	b.click("#tabs a[href$=logs]")
	b.awaitText("#log", "release two")
	b.awaitText("#log", markup)
	b.awaitText("#log .colour1", "red")
	b.check("a line is only text", `!document.querySelector("#log img, #log b:not(:empty)") && document.title !== "owned"`)

	b.click("#tabs a[href$=versions]")
	b.awaitText("#version-1 ins:last-child", "release two")
	b.click("#version-0 [data-action=revert]")
	b.awaitText("dialog ins", "release one")
	if version := c.Job("web").Job.Version; version != 1 {
		t.Fatalf("before the revert is confirmed, the job is at version %d", version)
	}
	b.click("#confirmed")
	b.awaitText("#rollout", "Rollout of version 2 succeeded")
	c.Run("history", "web").Exits(0, "token:deployer")
	c.Run("inspect", "web").Exits(0, "release one")

	// The keyboard alone leads to the list of nodes, and into the first. An operator may not drain it.
	b.press("gn")
	b.await(`location.pathname === "/nodes" && document.querySelector("#link").innerText`)
	b.press("j" + kb.Enter)
	b.awaitText("#alloc-table", "web[0]")
	b.check("an operator is offered nothing on a node", `!document.querySelector("[data-action]")`)

	// A viewer is offered no action on any page, and is signed out when the token is revoked.
	c.Submit(`job "slow" {
		type = "batch"
		group "g" {
			task "t" {
				driver = "raw_exec"
				config {
					command = "sleep"
					args = ["900"]
				}
			}
		}
	}`, "--detach").Exits(0)
	c.Submit(web("three", "canary = 1")).Exits(4)
	b.click("[popovertarget]")
	b.click("#account button")
	b.signIn(tokenFor(c, "viewer", "--name", "onlooker"))
	slow := c.AwaitRunning("slow", 1)[0]
	for path, text := range map[string]string{
		"/": "awaits promotion", "/jobs/default/web": "awaits promotion", "/jobs/default/web/versions": "Version 0",
		"/jobs/default/slow": "Newest runs", "/runs/" + slow.Run: "slow[0]", "/allocs/" + slow.Id: "Tasks", "/nodes/a": "slow[0]",
	} {
		b.open(base + path)
		b.awaitText("main", text)
		b.check("a viewer is offered nothing at "+path, `!document.querySelector("[data-action]")`)
	}
	b.awaitText("#link", "Live")
	c.Run("token", "revoke", "onlooker").Exits(0)
	b.awaitText("h1", "Sign in")
}

func TestConsoleActionsChangeJobsRunsAndNodes(t *testing.T) {
	t.Parallel()
	c, base := startConsole(t)
	b := newBrowser(t)
	b.open(signInLink(c))
	b.awaitText("main", "No jobs yet")
	b.check("the code has left the address", fmt.Sprintf("location.href === %q", base+"/"))

	// The name would be markup on a page, and several parts of an address.
	const name = `<i>a/b?c#d&"e"</i>`
	c.Submit(job{name: name, script: sleep}.String()).Exits(0)
	b.click("#map .shares a")
	b.awaitText("h1", name)
	b.click("[data-action=scale]")
	b.await(`document.activeElement.name === "count"`)
	b.press(kb.ArrowUp + kb.Enter)
	b.awaitText("#toast", name+": version 1 submitted")
	c.AwaitRunning(name, 2)
	c.Submit(job{name: name, count: 2, script: "true; " + sleep, update: "canary = 1"}.String()).Exits(4)
	b.confirmAction("promote")
	b.awaitText("#rollout", "version 2 succeeded")
	b.confirmAction("stop")
	c.AwaitRunning(name, 0)
	b.confirmAction("start")
	c.AwaitRunning(name, 2)

	// Another port of the same host gets the cookie from the browser, and can do nothing through it.
	var cookies atomic.Int32
	stop := base + "/do/stop?" + url.Values{"namespace": {"default"}, "job": {name}}.Encode()
	neighbour, err := net.Listen("tcp", strings.TrimSuffix(strings.TrimPrefix(base, "http://"), "7480")+"0")
	expect.NoError(t, err)
	server := &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		cookies.Add(int32(len(r.Cookies())))
		fmt.Fprintf(w, `<!doctype html><form method="post" action="%s"><button>Go</button></form>`, stop)
	})}
	go func() { _ = server.Serve(neighbour) }()
	defer server.Close()
	b.open("http://" + neighbour.Addr().String())
	b.click("button")
	b.awaitText("body", "came from another site")
	if state := c.Job(name).Job.State; state != pb.Job_running || cookies.Load() == 0 {
		t.Errorf("the job is %s, and the other port saw %d cookies", state, cookies.Load())
	}

	c.Run("run", "--name", "nightly", "--cron", "0 2 1 1 *", "--", "sh", "-c", "echo working; "+sleep).Exits(0)
	b.open(base + "/jobs/default/nightly")
	b.awaitText("#next-due", "Next due")
	b.confirmAction("trigger")
	b.awaitText("#log", "working")
	b.confirmAction("cancel")
	b.awaitText(".title", "cancelled")
	b.open(base + "/jobs/default/nightly")
	b.await(`document.querySelectorAll("#timeline svg a").length === 1 &&
		document.querySelectorAll("#timeline circle").length === 3`)

	b.open(base + "/jobs")
	b.awaitText("#link", "Live")
	b.click("#filter input")
	b.press("nigh")
	b.await(`document.querySelectorAll("tbody tr").length === 1 && document.activeElement.value === "nigh"`)

	b.open(base + "/nodes/a")
	b.confirmAction("drain")
	b.awaitText("#problems", "cannot finish its drain yet")
	b.confirmAction("undrain")
	b.awaitText(".title", "ready")

	// The session and the page outlast the agent.
	c.Nodes[0].Stop()
	b.awaitText("#link", "Offline")
	c.Nodes[0].Start()
	b.awaitText("#link", "Live")
	b.confirmAction("cordon")
	b.awaitText(".title", "cordoned")
}
