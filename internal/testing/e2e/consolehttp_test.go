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
	"testing"

	"muster/internal/base/datadir"
	"muster/internal/base/unixsock"
	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
	"muster/pb"
)

// consoleSession uses the console over HTTP as its script does, with no browser.
type consoleSession struct {
	t           *testing.T
	base        string
	cookie, key string
}

// consoleResponse is a response that has been read whole.
type consoleResponse struct {
	t      *testing.T
	code   int
	header http.Header
	body   string
}

// wantStatus checks the status, and that the body holds each of the parts.
func (a consoleResponse) wantStatus(code int, parts ...string) consoleResponse {
	a.t.Helper()
	if a.code != code {
		a.t.Fatalf("the answer is %d, want %d: %s", a.code, code, a.body)
	}
	expect.Contains(a.t, a.body, parts...)
	return a
}

// wantAbsent checks that the body holds none of the parts.
func (a consoleResponse) wantAbsent(parts ...string) {
	a.t.Helper()
	wantAbsent(a.t, a.body, parts...)
}

// open sends a request in the session. headers holds pairs of a name and a value.
func (s *consoleSession) open(method, path, form string, headers ...string) *http.Response {
	s.t.Helper()
	req, err := http.NewRequestWithContext(s.t.Context(), method, s.base+path, strings.NewReader(form))
	expect.NoError(s.t, err)
	headers = append([]string{
		"Cookie", s.cookie, "Muster-Session-Key", s.key, "Content-Type", "application/x-www-form-urlencoded",
	}, headers...)
	for pair := range slices.Chunk(headers, 2) {
		req.Header.Set(pair[0], pair[1])
		if pair[1] == "" {
			req.Header.Del(pair[0])
		}
	}
	client := &http.Client{
		Timeout:       expect.Timeout,
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	}
	response, err := client.Do(req)
	expect.NoError(s.t, err)
	return response
}

// do is open, and reads the whole response.
func (s *consoleSession) do(method, path, form string, headers ...string) consoleResponse {
	s.t.Helper()
	response := s.open(method, path, form, headers...)
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	expect.NoError(s.t, err)
	return consoleResponse{t: s.t, code: response.StatusCode, header: response.Header, body: string(body)}
}

func (s *consoleSession) get(path string) consoleResponse {
	s.t.Helper()
	return s.do(http.MethodGet, path, "")
}

// newSession signs in by posting a form, which holds a token or a code.
func newSession(t *testing.T, base, form string) *consoleSession {
	t.Helper()
	s := &consoleSession{t: t, base: base}
	answer := s.do(http.MethodPost, "/signin", form).wantStatus(http.StatusOK)
	var reply struct{ Key string }
	expect.NoError(t, json.Unmarshal([]byte(answer.body), &reply))
	expect.Contains(t, answer.header.Get("Set-Cookie"), "HttpOnly", "SameSite=Lax")
	s.cookie, _, _ = strings.Cut(answer.header.Get("Set-Cookie"), ";")
	s.key = reply.Key
	return s
}

// signInByLink signs in with a link from `muster ui`.
func signInByLink(t *testing.T, link string) *consoleSession {
	t.Helper()
	base, code, _ := strings.Cut(strings.TrimSpace(link), "/signin#")
	return newSession(t, base, "code="+code)
}

func TestConsoleSessionsHaveOnlyTheirTokensRights(t *testing.T) {
	t.Parallel()
	c, base := startConsole(t)
	c.Submit(job{name: "web", script: sleep}.String()).Exits(0)
	c.Submit(job{name: "till", script: sleep, job: `namespace = "shop"`, group: `service { name = "till" }`}.String()).Exits(0)
	const stop = "/do/stop?namespace=default&job=web"

	nobody := &consoleSession{t: t, base: base}
	nobody.get("/jobs").wantStatus(http.StatusSeeOther)
	nobody.do(http.MethodPost, stop, "").wantStatus(http.StatusUnauthorized, "not signed in")
	nobody.do(http.MethodPost, "/signin", "token="+c.Token()).wantStatus(http.StatusForbidden, "for nodes to join with")
	nobody.do(http.MethodPost, "/signin", "token="+strings.Repeat("x", 4<<20)).wantStatus(http.StatusBadRequest, "at most 4096 KiB")
	policy := nobody.get("/signin").wantStatus(http.StatusOK).header.Get("Content-Security-Policy")
	expect.Contains(t, policy, "default-src 'none'", "frame-ancestors 'none'")

	link := signInLink(c)
	admin := signInByLink(t, link)
	_, code, _ := strings.Cut(link, "#")
	nobody.do(http.MethodPost, "/signin", "code="+code).wantStatus(http.StatusNotFound, "has been used")
	admin.do(http.MethodPost, stop, "", "Muster-Session-Key", "").wantStatus(http.StatusForbidden, "key of its session")
	admin.do(http.MethodPost, stop, "", "Sec-Fetch-Site", "same-site").wantStatus(http.StatusForbidden, "another site")
	admin.do(http.MethodPost, stop, "", "Origin", strings.Replace(base, "7480", "7481", 1)).
		wantStatus(http.StatusForbidden, "another site")
	admin.get(stop).wantStatus(http.StatusOK, "Stop web?")
	admin.get("/api/v1/jobs").wantStatus(http.StatusUnauthorized)
	admin.do(http.MethodPost, "/do/scale?namespace=default&job=web", "count=many").wantStatus(http.StatusBadRequest, "whole number")
	admin.do(http.MethodPost, "/do/revert?namespace=default&job=web&version=0", "change=99").
		wantStatus(http.StatusConflict, "has changed since")
	admin.get("/jobs/default/wob").wantStatus(http.StatusNotFound, "did you mean")
	admin.get("/jobs?from=-1&q=%ff").wantStatus(http.StatusOK, "Nothing matches")

	// A link that is made with a token gives that token's rights, for as long as it has them.
	ui := rig.Command(t, "ui")
	ui.Env = append(ui.Env, "MUSTER_TOKEN="+tokenFor(c, "viewer", "--name", "onlooker"))
	viewer := signInByLink(t, rig.Spawn(t, ui).Wait().Exits(0).Stdout)
	viewer.get(stop).wantStatus(http.StatusForbidden, "role operator")
	viewer.do(http.MethodPost, stop, "").wantStatus(http.StatusForbidden, "role operator")
	c.Run("token", "revoke", "onlooker").Exits(0)
	viewer.get("/").wantStatus(http.StatusSeeOther)
	web := c.AwaitRunning("web", 1)[0]

	// A worker serves the console too. A token with a namespace sees nothing else.
	elsewhere := rig.NewHost() + ":7480"
	c.Add("--join", tokenFor(c, "worker"), "--http", elsewhere)
	scoped := newSession(t, "http://"+elsewhere, "token="+tokenFor(c, "operator", "--namespace", "shop"))
	for _, path := range []string{
		"/", "/jobs", "/allocs", "/events", "/services", "/ingress", "/search?q=l", "/jobs/shop/till", "/services/shop/till",
	} {
		scoped.get(path).wantStatus(http.StatusOK).wantAbsent("web", `href="/nodes`, "joined")
	}
	for _, path := range []string{"/nodes", "/nodes/a", "/jobs/default/web", "/services/default/web"} {
		scoped.get(path).wantStatus(http.StatusForbidden)
	}
	scoped.get("/allocs/"+web.Id).wantStatus(http.StatusOK, "No alloc with this id is on record").wantAbsent("web")
	scoped.do(http.MethodPost, stop, "").wantStatus(http.StatusForbidden, "only the namespace shop")

	got := c.Run("ui", "--url", "https://muster.example.com/").Exits(0).Stdout
	if !strings.HasPrefix(got, "https://muster.example.com/signin#") {
		t.Errorf("the link is %s", got)
	}
}

var consoleLink = regexp.MustCompile(`(?:href|data-ask)="([/?][^"]*)`)

// This test crawls every page from the overview, in a cluster whose names need escaping in HTML and in URLs.
func TestConsoleLinksLeadSomewhere(t *testing.T) {
	t.Parallel()
	c, _ := startConsole(t)
	meta := fmt.Sprintf("meta { note = %q }", markup)
	for _, name := range []string{"..", "/", "100% <b>bold</b>"} {
		c.Submit(job{
			name:   name,
			script: sleep,
			job:    meta,
			group:  fmt.Sprintf("service {\nname = \"s\"\ntags = [%q]\n%s\n}", markup, meta),
		}.String()).Exits(0)
	}
	c.Run("scale", "..", "2").Exits(0)
	c.Submit(job{name: "huge", script: sleep, task: "resources { memory = 200000 }"}.String()).Exits(3)
	c.Run("run", "--name", "broken", "--type", "batch", "--retries", "0", "--", "sh", "-c", "exit 7").Exits(7)
	s := signInByLink(t, signInLink(c))
	s.get("/").wantStatus(http.StatusOK, "needs 200000 MiB", "of broken failed", "exited with code 7")

	seen := map[string]bool{"/": true}
	kinds := map[string]bool{}
	for queue := []string{"/"}; len(queue) > 0; queue = queue[1:] {
		page := s.get(queue[0])
		if page.code != http.StatusOK {
			t.Errorf("%s: %d %s", queue[0], page.code, page.body)
		}
		page.wantAbsent("<b>bold", "<img src=x", "ZgotmplZ")
		here, _ := url.Parse(queue[0])
		kinds[strings.Split(here.Path, "/")[1]] = true
		for _, match := range consoleLink.FindAllStringSubmatch(page.body, -1) {
			next, err := here.Parse(html.UnescapeString(match[1]))
			expect.NoError(t, err)
			if path := next.RequestURI(); !seen[path] {
				seen[path] = true
				queue = append(queue, path)
			}
		}
	}
	for _, kind := range []string{"jobs", "allocs", "runs", "nodes", "services", "events", "do", "static"} {
		if !kinds[kind] {
			t.Errorf("no link leads to /%s", kind)
		}
	}
}

func TestPagesOfAllocsMakeUpTheWholeList(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 1)
	c.Submit(job{name: "web", count: 5, script: sleep}.String()).Exits(0)
	c.Run("scale", "web", "3").Exits(0)
	c.Run("run", "--name", "broken", "--type", "batch", "--retries", "0", "--", "false").Exits(1)
	c.AwaitRunning("web", 3)
	conn, err := unixsock.NewClient(datadir.SocketPath(c.Nodes[0].Dir))
	expect.NoError(t, err)
	defer conn.Close()

	want := []string{"web[0]", "web[1]", "web[2]", "broken[0]", "web[3]", "web[4]"} // The live ones come first.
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
	c.Submit(job{
		name:   "web",
		script: "echo first; until [ -e " + gate + " ]; do sleep 0.05; done; echo second; " + sleep,
	}.String()).Exits(0)
	s := signInByLink(t, signInLink(c))
	var chunk struct {
		Lines  []string
		Cursor string
	}
	for _, want := range []string{"first", "second"} {
		form := ""
		if chunk.Cursor != "" {
			form = "resume=" + chunk.Cursor
		}
		response := s.open(http.MethodPost, "/logs?namespace=default&target=web&tail=100", form)
		line, err := bufio.NewReader(response.Body).ReadBytes('\n')
		response.Body.Close()
		expect.NoError(t, err)
		expect.NoError(t, json.Unmarshal(line, &chunk))
		if !slices.Equal(chunk.Lines, []string{want}) {
			t.Errorf("the lines are %q, want %s", chunk.Lines, want)
		}
		expect.NoError(t, os.WriteFile(gate, nil, 0o644))
	}
}
