package e2e

import (
	"bufio"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"

	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
	"muster/pb"
)

// httpNode is a node's HTTP port, as the holder of a token sees it.
type httpNode struct {
	*rig.Node
	t          *testing.T
	url, token string
}

// addHTTP adds a node that serves HTTP. The token is an admin's.
func addHTTP(t *testing.T, c *rig.Cluster, flags ...string) httpNode {
	address := rig.NewHost() + ":7480"
	return httpNode{c.Add(append(flags, "--http", address)...), t, "http://" + address, c.Token("--role", "admin")}
}

func startHTTP(t *testing.T) (*rig.Cluster, httpNode) {
	c := rig.Empty(t)
	return c, addHTTP(t, c)
}

func (n httpNode) as(token string) httpNode {
	n.token = token
	return n
}

// open returns once the headers have come. The body is closed with the test.
func (n httpNode) open(method, path string, body io.Reader, header ...string) (int, http.Header, io.ReadCloser) {
	n.t.Helper()
	ctx, cancel := context.WithTimeout(n.t.Context(), expect.Patience)
	n.t.Cleanup(cancel)
	req, err := http.NewRequestWithContext(ctx, method, n.url+path, body)
	expect.NoError(n.t, err)
	if n.token != "" {
		req.Header.Set("Authorization", "Bearer "+n.token)
	}
	for pair := range slices.Chunk(header, 2) {
		req.Header.Set(pair[0], pair[1])
	}
	answer, err := (&http.Transport{DisableKeepAlives: true}).RoundTrip(req)
	expect.NoError(n.t, err)
	return answer.StatusCode, answer.Header, answer.Body
}

// answers checks the status of a request such as "GET /healthz", and that the body holds each of the parts.
func (n httpNode) answers(request, body string, status int, parts ...string) string {
	n.t.Helper()
	method, path, _ := strings.Cut(request, " ")
	got, header, reader := n.open(method, path, strings.NewReader(body))
	text, err := io.ReadAll(reader)
	expect.NoError(n.t, err)
	var reason struct{ Message string }
	if got != status {
		n.t.Errorf("%.100s: status %d, want %d: %.500s", request, got, status, text)
	} else if status >= 400 {
		if json.Unmarshal(text, &reason) != nil || reason.Message == "" || header.Get("Content-Type") != "application/json" {
			n.t.Errorf("%.100s: no reason in JSON: %.500s", request, text)
		}
		text = []byte(reason.Message)
	}
	expect.Contains(n.t, string(text), parts...)
	return string(text)
}

// follow returns a function that reads the next result of a stream, or returns its error.
func (n httpNode) follow(path string) func(into proto.Message) (failure string) {
	n.t.Helper()
	_, _, body := n.open("GET", path, nil)
	lines := bufio.NewReader(body)
	return func(into proto.Message) string {
		n.t.Helper()
		line, err := lines.ReadBytes('\n')
		expect.NoError(n.t, err)
		var frame struct{ Result, Error json.RawMessage }
		if expect.NoError(n.t, json.Unmarshal(line, &frame)); frame.Error == nil {
			expect.NoError(n.t, protojson.Unmarshal(frame.Result, into))
		}
		return string(frame.Error)
	}
}

func submission(j job) string {
	return protojson.Format(&pb.SubmitJobRequest{Source: &pb.Source{Text: j.String()}})
}

func program(t *testing.T, name string) string {
	t.Helper()
	path, err := exec.LookPath(name)
	expect.Machine(t, err == nil, name)
	return path
}

func TestTheExamplesOfTheAPIPage(t *testing.T) {
	t.Parallel()
	for _, name := range []string{"curl", "jq", "grpcurl"} {
		program(t, name)
	}
	_, n := startHTTP(t)
	page, err := os.ReadFile("../../../docs/api.md")
	expect.NoError(t, err)
	var script string
	for _, block := range regexp.MustCompile("(?s)```sh\n(.*?)```").FindAllStringSubmatch(string(page), -1) {
		script += strings.NewReplacer("http://127.0.0.1:7480", n.url, "127.0.0.1:7460", n.Address()).Replace(block[1])
	}
	shell := exec.Command(program(t, "bash"), "-euo", "pipefail", "-c", script)
	shell.Dir, shell.Env = rig.TempDir(t), n.Command().Env
	shell.Env = append(shell.Env, "PATH="+filepath.Dir(rig.Binary(t))+":"+os.Getenv("PATH"))
	expect.NoError(t, os.CopyFS(shell.Dir+"/examples", os.DirFS("../../../examples")))
	output := rig.Spawn(t, shell).Wait().Exits(0).Stdout

	promised, rest := regexp.MustCompile(`(?m)^# → (.*)$`).FindAllStringSubmatch(script, -1), strings.Split(output, "\n")
	for _, line := range promised {
		i := slices.Index(rest, line[1])
		if i < 0 {
			t.Fatalf("the examples did not print %q in its turn:\n%s", line[1], output)
		}
		rest = rest[i+1:]
	}
	if len(promised) == 0 {
		t.Error("the page has no examples")
	}
}

func TestHTTPGivesWhatATokenAllowsAndNoMore(t *testing.T) {
	t.Parallel()
	c, leader := startHTTP(t)
	worker := addHTTP(t, c, "--join", c.Token("--role", "worker"))
	c.Submit(job{name: "web", script: sleep}.String(), "--detach").Exits(0)
	viewer, shop := c.Token("--role", "viewer", "--name", "v"), c.Token("--role", "operator", "--namespace", "shop")

	for _, n := range []httpNode{leader, worker} {
		for _, path := range []string{"/api/v1/jobs", "/api/v1/events", "/api/v1/openapi.json", "/metrics", "/v1/services", "/v1/service/web", "/v1/event/stream?topic=Service"} {
			n.as("").answers("GET "+path, "", 401, "needs a token")
			n.as("nonsense").answers("GET "+path, "", 401, "not a Muster token")
			n.as(c.Token()).answers("GET "+path, "", 403, "for nodes to join")
		}
		n.as("").answers("GET /healthz", "", 200, "ok")
		n.as("").answers("GET /readyz", "", 200, "ok")
		n.as(viewer).answers("GET /api/v1/jobs/web", "", 200, `"paused":false`, `"allocs_wanted":1`)
		n.as(viewer).answers("GET /api/v1/openapi.json", "", 200, `"/api/v1/jobs"`)
		n.as(viewer).answers("GET /metrics", "", 200, "muster_sees_leader 1")
		n.as(viewer).answers("POST /api/v1/jobs/web/stop", "", 403, "operator")
		n.as(viewer).answers("POST /api/v1/exec", `{"start": {"target": {"name": "web"}, "argv": ["true"]}}`, 403, "operator")
		n.as(shop).answers("GET /api/v1/jobs/web", "", 404)
		n.as(shop).answers("GET /api/v1/allocs", "", 200, `"allocs":[]`)
		n.as(shop).answers("GET /metrics", "", 403, "only the namespace shop")
		n.as(shop).answers("GET /v1/services?namespace=default", "", 403, "only the namespace shop")
		if status, _, _ := n.as("").open("GET", "/v1/services", nil, "X-Nomad-Token", viewer); status != 200 {
			t.Errorf("with X-Nomad-Token: status %d", status)
		}
		// All that another site can make a browser send.
		status, header, _ := n.as("").open("POST", "/api/v1/jobs/web/stop", nil, "Cookie", "token="+n.token, "Origin", "http://other.example")
		if status != 401 || header.Get("Access-Control-Allow-Origin") != "" {
			t.Errorf("from another site: status %d, with %v", status, header)
		}
	}

	next := worker.as(viewer).follow("/api/v1/events?follow=true&job.name=web")
	failure := next(&pb.EventBatch{})
	worker.answers("DELETE /api/v1/tokens/v", "", 200)
	for failure == "" {
		failure = next(&pb.EventBatch{})
	}
	expect.Contains(t, failure, "revoked")
	leader.as(viewer).answers("GET /metrics", "", 401, "revoked")
}

func TestBadRequestsGetAReason(t *testing.T) {
	t.Parallel()
	c, n := startHTTP(t)
	n.answers("POST /api/v1/jobs", "\ufeff"+submission(job{name: "web", script: sleep})+"\r\n", 200, `"new_version"`)
	for _, bad := range []struct {
		request, body string
		status        int
		reason        string
	}{
		{"POST /api/v1/jobs", `{"source": `, 400, "not JSON"},
		{"POST /api/v1/jobs", `{} {}`, 400, "not JSON"},
		{"POST /api/v1/jobs", strings.Repeat("[", 100_000), 400, "not JSON"},
		{"POST /api/v1/jobs", `[]`, 400, "unexpected token"},
		{"POST /api/v1/jobs", `{"sauce": {}}`, 400, `unknown field "sauce"`},
		{"POST /api/v1/jobs", "{\"source\": {\"text\": \"\xff\"}}", 400, "UTF-8"},
		{"POST /api/v1/jobs", ``, 400, "no source"},
		{"POST /api/v1/jobs", `{"source": {"filename": "j.hcl", "text": "job {"}}`, 400, "j.hcl:1"},
		{"POST /api/v1/jobs", `{"source": {"text": "` + strings.Repeat("#", 2<<20) + `"}}`, 400, "limit of 1 MiB"},
		{"POST /api/v1/jobs/web/scale", `{}`, 400, "give a count"},
		{"POST /api/v1/jobs/web/scale", `{"count": -1}`, 400, "-1"},
		{"POST /api/v1/jobs/web/stop?purge=true", ``, 400, "in the body"},
		{"POST /api/v1/jobs/web/stop?namespace=a", `{"job": {"namespace": "b"}}`, 400, "two namespaces"},
		{"POST /api/v1/jobs/web/stop?namespace=shop", ``, 404, "in namespace shop"},
		{"POST /api/v1/jobs/web/revert", `{"version": "7"}`, 409, "7"},
		{"POST /api/v1/nodes/a/explode", ``, 400, "explode"},
		{"POST /api/v1/exec", `{"begin": {}}`, 400, `unknown field "begin"`},
		{"POST /api/v1/exec", `{}`, 400, "no command"},
		{"DELETE /api/v1/nodes/a", `{"force": true}`, 400, "in the query"},
		{"DELETE /api/v1/jobs", ``, 405, "DELETE"},
		{"GET /api/v1/jobs/web/stop", ``, 405, "GET"},
		{"POST /metrics", ``, 405, "only GET"},
		{"GET /api/v1/jobs?pagesize=1", ``, 400, `did you mean "page_size"`},
		{"GET /api/v1/jobs?page_size=many", ``, 400, "many"},
		{"GET /api/v1/jobs?page_token=abcd", ``, 400, "page_token"},
		{"GET /api/v1/jobs?namespace=%ff", ``, 400, "UTF-8"},
		{"GET /api/v1/jobs?%zz", ``, 400, "the query"},
		{"GET /api/v1/jobs/%ff", ``, 400, "UTF-8"},
		{"GET /api/v1/jobs/" + strings.Repeat("a", 9000), ``, 414, "8 KiB"},
		{"GET /api/v1/events?folow=true", ``, 400, `did you mean "follow"`},
		{"GET /api/v1/logs/wbe", ``, 404, `did you mean "web"`},
		{"GET /api/v2/jobs", ``, 404, "no route"},
		{"GET /v1/jobs", ``, 404, "allowEmptyServices"},
		{"GET /v1/services?index=x", ``, 400, "index"},
		{"GET /v1/service/web?filter=Port+%3D%3D+1", ``, 400, "Tags contains"},
		{"GET /v1/event/stream", ``, 400, "topic=Service"},
	} {
		n.answers(bad.request, bad.body, bad.status, bad.reason)
	}
	tooLarge := strings.Repeat(" ", 11<<20) // more than the sockets hold, so the client is still sending when it is refused
	n.as("").answers("POST /api/v1/jobs", tooLarge, 401, "token")
	for _, body := range []io.Reader{strings.NewReader(tooLarge[:3<<20+1]), strings.NewReader(tooLarge), io.MultiReader(strings.NewReader(tooLarge))} { // with its length, and without
		status, _, answer := n.open("POST", "/api/v1/jobs", body)
		if reason, _ := io.ReadAll(answer); status != 413 || !json.Valid(reason) {
			t.Errorf("a body that is too large: status %d, %s", status, reason)
		}
	}
	if status, _, _ := n.open("GET", "/api/v1/jobs", nil, "X-Padding", strings.Repeat("x", 40<<10)); status != 431 {
		t.Errorf("headers that are too large: status %d", status)
	}
	if j := c.Job("web").Job; j.Version != 0 || j.State == pb.Job_stopped {
		t.Errorf("a bad request has changed the job: %v", j)
	}
}

func TestPagesHoldEachItemOnceAndAnyNameWorks(t *testing.T) {
	t.Parallel()
	_, n := startHTTP(t)
	names := []string{"50%", "a b", "a/b", "a:stop", "a?b#c", "b%2Fc", "é<b>"}
	for _, name := range names {
		n.answers("POST /api/v1/jobs?namespace=shop", submission(job{name: name, script: sleep, job: `datacenters = ["none"]`}), 200, `"namespace":"shop"`)
	}
	var seen []string
	for token, pages := "", 0; pages == 0 || token != ""; pages++ {
		var list pb.ListJobsResponse
		expect.NoError(t, protojson.Unmarshal([]byte(n.answers("GET /api/v1/jobs?page_size=3&page_token="+token, "", 200)), &list))
		if token = list.NextPageToken; len(list.Jobs) != min(3, len(names)-3*pages) {
			t.Fatalf("page %d has %d jobs", pages, len(list.Jobs))
		}
		for _, j := range list.Jobs { // and taking them away moves none of the rest
			seen = append(seen, j.Name)
			n.answers("GET /api/v1/jobs/"+url.PathEscape(j.Name)+"?namespace=shop", "", 200, fmt.Sprintf(`"name":%q`, j.Name))
			n.answers("POST /api/v1/jobs/"+url.PathEscape(j.Name)+"/stop", `{"purge": true}`, 200, `"purged"`)
		}
	}
	if !slices.Equal(seen, names) {
		t.Errorf("the pages held %q", seen)
	}
}

func TestEventsResumeOnAnotherNodeAfterAnElection(t *testing.T) {
	t.Parallel()
	c, first := startHTTP(t)
	second := addHTTP(t, c)
	c.Add()
	c.AwaitVoters(3)
	submit := func(name string) { c.Submit(job{name: name, script: sleep}.String(), "--detach").Exits(0) }
	var batch pb.EventBatch
	var submitted []string
	readUntil := func(name string, next func(proto.Message) string) {
		for !slices.Contains(submitted, name) {
			if failure := next(&batch); failure != "" || batch.Gap {
				t.Fatalf("the stream gave %v%s", &batch, failure)
			}
			for _, e := range batch.Events {
				if e.Message == "version 0 submitted" {
					submitted = append(submitted, e.Subject)
				}
			}
		}
	}
	next := first.follow("/api/v1/events?follow=true")
	submit("one")
	readUntil("one", next)
	submit("two")
	first.Stop()
	submit("three")
	next = second.follow(fmt.Sprintf("/api/v1/events?follow=true&after=%d", batch.Revision))
	submit("four")
	readUntil("four", next)
	expect.Contains(t, fmt.Sprint(submitted), "[one two three four]")

	for i := range 101 {
		second.answers("POST /api/v1/jobs/one/versions/0/tag", fmt.Sprintf(`{"tag": "t", "remove": %t}`, i%2 == 1), 200)
	}
	second.answers(fmt.Sprintf("GET /api/v1/events?after=%d", batch.Revision), "", 200, `"gap":true`)
}

func TestStalledClientsHoldNothingUp(t *testing.T) {
	t.Parallel()
	c, n := startHTTP(t)
	written := rig.TempDir(t) + "/written"
	c.Submit(job{name: "loud", script: "yes 0123456789012345678901234567890123456789 | head -c 16000000; echo > " + written + "; " + sleep}.String()).Exits(0)
	expect.Eventually(t, "the output", func() bool { return len(linesIn(written)) == 1 })
	for range 5 {
		n.open("GET", "/api/v1/logs/loud?options.follow=true", nil) // and never read
		conn, err := net.Dial("tcp", strings.TrimPrefix(n.url, "http://"))
		expect.NoError(t, err)
		defer conn.Close()
		fmt.Fprintf(conn, "POST /api/v1/jobs HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer %s\r\nContent-Length: 100\r\n\r\n{", n.token)
	}
	n.answers("GET /api/v1/logs/loud?options.tail=1", "", 200, `"label":"loud[0]"`)
	n.answers("POST /api/v1/jobs/loud/scale", `{"count": 0}`, 200)
	c.AwaitRunning("loud", 0)
	n.Stop()
}
