package e2e

import (
	"bufio"
	"encoding/json"
	"fmt"
	"html"
	"io"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"

	"muster/internal/base/datadir"
	"muster/internal/base/unixsock"
	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
	"muster/pb"
)

// session is the console as its script sees it, with no browser.
type session struct {
	t           *testing.T
	base        string
	cookie, key string
}

type consoleAnswer struct {
	t      *testing.T
	code   int
	header http.Header
	body   string
}

func (a consoleAnswer) is(code int, parts ...string) consoleAnswer {
	a.t.Helper()
	if a.code != code {
		a.t.Fatalf("the answer is %d, want %d: %s", a.code, code, a.body)
	}
	expect.Contains(a.t, a.body, parts...)
	return a
}

func (a consoleAnswer) lacks(parts ...string) {
	a.t.Helper()
	for _, part := range parts {
		if strings.Contains(a.body, part) {
			a.t.Errorf("%q is in:\n%s", part, a.body)
		}
	}
}

func (s *session) open(method, path, form string, headers ...string) *http.Response {
	s.t.Helper()
	req, err := http.NewRequestWithContext(s.t.Context(), method, s.base+path, strings.NewReader(form))
	expect.NoError(s.t, err)
	headers = append([]string{"Cookie", s.cookie, "Muster-Session-Key", s.key, "Content-Type", "application/x-www-form-urlencoded"}, headers...)
	for pair := range slices.Chunk(headers, 2) {
		req.Header.Set(pair[0], pair[1])
	}
	client := &http.Client{Timeout: expect.Patience, CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }}
	response, err := client.Do(req)
	expect.NoError(s.t, err)
	return response
}

func (s *session) ask(method, path, form string, headers ...string) consoleAnswer {
	s.t.Helper()
	response := s.open(method, path, form, headers...)
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	expect.NoError(s.t, err)
	return consoleAnswer{s.t, response.StatusCode, response.Header, string(body)}
}

func (s *session) get(path string) consoleAnswer {
	s.t.Helper()
	return s.ask(http.MethodGet, path, "")
}

func newSession(t *testing.T, base, form string) *session {
	t.Helper()
	s := &session{t: t, base: base}
	answer := s.ask(http.MethodPost, "/signin", form).is(http.StatusOK)
	var reply struct{ Key string }
	expect.NoError(t, json.Unmarshal([]byte(answer.body), &reply))
	expect.Contains(t, answer.header.Get("Set-Cookie"), "HttpOnly", "SameSite=Lax")
	s.cookie, _, _ = strings.Cut(answer.header.Get("Set-Cookie"), ";")
	s.key = reply.Key
	return s
}

// redeem signs in by a link from `muster ui`.
func redeem(t *testing.T, link string) *session {
	t.Helper()
	base, code, _ := strings.Cut(strings.TrimSpace(link), "/signin#")
	return newSession(t, base, "code="+code)
}

func TestConsoleSessions(t *testing.T) {
	t.Parallel()
	c, base := startConsole(t)
	c.Submit(job{name: "web", script: sleep}.String()).Exits(0)
	c.Submit(job{name: "till", script: sleep, job: `namespace = "shop"`, group: `service { name = "till" }`}.String()).Exits(0)
	const stop = "/do/stop?namespace=default&job=web"

	nobody := &session{t: t, base: base}
	nobody.get("/jobs").is(http.StatusSeeOther)
	nobody.ask(http.MethodPost, stop, "").is(http.StatusUnauthorized, "not signed in")
	nobody.ask(http.MethodPost, "/signin", "token="+c.Token()).is(http.StatusForbidden, "for nodes to join with")
	nobody.ask(http.MethodPost, "/signin", "token="+strings.Repeat("x", 1<<20)).is(http.StatusBadRequest, "at most 1024 KiB")
	expect.Contains(t, nobody.get("/signin").is(http.StatusOK).header.Get("Content-Security-Policy"), "default-src 'none'", "frame-ancestors 'none'")

	link := signInLink(c)
	admin := redeem(t, link)
	_, code, _ := strings.Cut(link, "#")
	nobody.ask(http.MethodPost, "/signin", "code="+code).is(http.StatusNotFound, "has been used")
	admin.ask(http.MethodPost, stop, "", "Muster-Session-Key", "").is(http.StatusForbidden, "key of its session")
	admin.ask(http.MethodPost, stop, "", "Sec-Fetch-Site", "same-site").is(http.StatusForbidden, "another site")
	admin.ask(http.MethodPost, stop, "", "Origin", strings.Replace(base, "7480", "7481", 1)).is(http.StatusForbidden, "another site")
	admin.get(stop).is(http.StatusOK, "Stop web?")
	admin.get("/api/v1/jobs").is(http.StatusUnauthorized)
	admin.ask(http.MethodPost, "/do/scale?namespace=default&job=web", "count=many").is(http.StatusBadRequest, "whole number")
	admin.ask(http.MethodPost, "/do/revert?namespace=default&job=web&version=0", "change=99").is(http.StatusConflict, "has changed since")
	admin.get("/jobs/default/wob").is(http.StatusNotFound, "did you mean")
	admin.get("/jobs?from=-1&q=%ff").is(http.StatusOK, "Nothing matches")

	// A link that is made with a token gives that token's rights, for as long as it has them.
	ui := rig.Command(t, "ui")
	ui.Env = append(ui.Env, "MUSTER_TOKEN="+newToken(c, "--role", "viewer", "--name", "onlooker"))
	viewer := redeem(t, rig.Spawn(t, ui).Wait().Exits(0).Stdout)
	viewer.get(stop).is(http.StatusForbidden, "role operator")
	viewer.ask(http.MethodPost, stop, "").is(http.StatusForbidden, "role operator")
	c.Run("token", "revoke", "onlooker").Exits(0)
	viewer.get("/").is(http.StatusSeeOther)
	web := c.AwaitRunning("web", 1)[0]

	// A worker serves the console too. A token with a namespace sees nothing else.
	elsewhere := rig.NewHost() + ":7480"
	c.Add("--join", newToken(c, "--role", "worker"), "--http", elsewhere)
	scoped := newSession(t, "http://"+elsewhere, "token="+newToken(c, "--role", "operator", "--namespace", "shop"))
	for _, path := range []string{"/", "/jobs", "/allocs", "/events", "/services", "/search?q=l", "/jobs/shop/till", "/services/shop/till"} {
		scoped.get(path).is(http.StatusOK).lacks("web", `href="/nodes`, "joined")
	}
	for _, path := range []string{"/nodes", "/nodes/a", "/jobs/default/web", "/services/default/web"} {
		scoped.get(path).is(http.StatusForbidden)
	}
	scoped.get("/allocs/" + web.Id).is(http.StatusNotFound)
	scoped.ask(http.MethodPost, stop, "").is(http.StatusForbidden, "only the namespace shop")
	if got := c.Run("ui", "--url", "https://muster.example.com/").Exits(0).Stdout; !strings.HasPrefix(got, "https://muster.example.com/signin#") {
		t.Errorf("the link is %s", got)
	}
}

var consoleLink = regexp.MustCompile(`(?:href|data-ask)="([/?][^"]*)`)

// Each page is reached from the overview, in a cluster whose names are hard on pages and addresses.
func TestConsoleLinksLeadSomewhere(t *testing.T) {
	t.Parallel()
	c, _ := startConsole(t)
	meta := fmt.Sprintf("meta { note = %q }", markup)
	for _, name := range []string{"..", "/", "100% <b>bold</b>"} {
		c.Submit(job{name: name, script: sleep, job: meta, group: fmt.Sprintf("service {\nname = \"s\"\ntags = [%q]\n%s\n}", markup, meta)}.String()).Exits(0)
	}
	c.Run("scale", "..", "2").Exits(0)
	c.Submit(job{name: "huge", script: sleep, task: "resources { memory = 200000 }"}.String()).Exits(3)
	c.Run("run", "--name", "broken", "--type", "batch", "--retries", "0", "--", "sh", "-c", "exit 7").Exits(7)
	s := redeem(t, signInLink(c))
	s.get("/").is(http.StatusOK, "needs 200000 MiB", "The last run failed", "exited with code 7")

	seen, kinds := map[string]bool{"/": true}, map[string]bool{}
	for queue := []string{"/"}; len(queue) > 0; queue = queue[1:] {
		page := s.get(queue[0])
		if page.code != http.StatusOK {
			t.Errorf("%s: %d %s", queue[0], page.code, page.body)
		}
		page.lacks("<b>bold", "<img src=x", "ZgotmplZ")
		here, _ := url.Parse(queue[0])
		kinds[strings.Split(here.Path, "/")[1]] = true
		for _, match := range consoleLink.FindAllStringSubmatch(page.body, -1) {
			next, err := here.Parse(html.UnescapeString(match[1]))
			expect.NoError(t, err)
			if path := next.RequestURI(); !seen[path] {
				seen[path], queue = true, append(queue, path)
			}
		}
	}
	for _, kind := range []string{"jobs", "allocs", "runs", "nodes", "services", "events", "do", "static"} {
		if !kinds[kind] {
			t.Errorf("no link leads to /%s", kind)
		}
	}
}

func TestStretchesOfAllocsMakeUpTheList(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 1)
	c.Submit(job{name: "web", count: 5, script: sleep}.String()).Exits(0)
	c.Run("scale", "web", "3").Exits(0)
	c.Run("run", "--name", "broken", "--type", "batch", "--retries", "0", "--", "false").Exits(1)
	c.AwaitRunning("web", 3)
	conn, err := unixsock.NewClient(datadir.Socket(c.Nodes[0].Dir))
	expect.NoError(t, err)
	defer conn.Close()

	want := []string{"web[0]", "web[1]", "web[2]", "broken[0]", "web[3]", "web[4]"} // the live ones first
	for limit := uint32(1); limit <= 7; limit++ {
		var got []string
		for offset := uint32(0); offset <= 7; offset += limit {
			found, err := pb.NewConsoleClient(conn).FindAllocs(t.Context(), &pb.FindRequest{Offset: offset, Limit: limit})
			expect.NoError(t, err)
			for _, a := range found.Allocs {
				got = append(got, a.Slot)
			}
		}
		if !slices.Equal(got, want) {
			t.Errorf("%d at a time, the allocs are %q", limit, got)
		}
	}
}

func TestConsoleLogsResume(t *testing.T) {
	t.Parallel()
	c, _ := startConsole(t)
	gate := filepath.Join(rig.TempDir(t), "gate")
	c.Submit(job{name: "web", script: "echo first; until [ -e " + gate + " ]; do sleep 0.05; done; echo second; " + sleep}.String()).Exits(0)
	s := redeem(t, signInLink(c))
	var piece struct {
		Lines  []string
		Cursor string
	}
	for _, want := range []string{"first", "second"} {
		form := ""
		if piece.Cursor != "" {
			form = "resume=" + piece.Cursor
		}
		response := s.open(http.MethodPost, "/logs?namespace=default&target=web&tail=100", form)
		line, err := bufio.NewReader(response.Body).ReadBytes('\n')
		response.Body.Close()
		expect.NoError(t, err)
		expect.NoError(t, json.Unmarshal(line, &piece))
		if !slices.Equal(piece.Lines, []string{want}) {
			t.Errorf("the lines are %q, want %s", piece.Lines, want)
		}
		expect.NoError(t, os.WriteFile(gate, nil, 0o644))
	}
}

func TestUIOpensTheBrowserAndDevPrintsALink(t *testing.T) {
	t.Parallel()
	cmd, tmp := rig.Command(t, "dev"), "TMPDIR="+rig.TempDir(t)
	cmd.Env = append(cmd.Env, tmp)
	dev, link := rig.Spawn(t, cmd), regexp.MustCompile(`http://127.0.0.1:\d+/signin#\w+ `)
	expect.Eventually(t, "the console's address", func() bool { return link.MatchString(dev.Stderr()) })
	redeem(t, link.FindString(dev.Stderr())).get("/").is(http.StatusOK, "Nothing is wrong", "node-1")

	opened := filepath.Join(rig.TempDir(t), "opened")
	ui := rig.Command(t, "ui")
	ui.Env = append(ui.Env, tmp, "BROWSER=sh "+rig.File(t, "browser", `echo "$1" > `+opened))
	printed := rig.Spawn(t, ui).Wait().Exits(0, "Opening the console").Stdout
	expect.Eventually(t, "the browser to be started", func() bool { return len(linesIn(opened)) == 1 })
	redeem(t, linesIn(opened)[0]).get("/nodes/node-1").is(http.StatusOK, "Drain")
	redeem(t, printed).get("/").is(http.StatusOK)
	dev.Signal(syscall.SIGINT)
	dev.Wait().Exits(0)

	rig.Start(t, 1).Run("ui").Exits(1, "start an agent with --http")
}
