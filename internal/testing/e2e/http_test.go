package e2e

import (
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/url"
	"slices"
	"strings"
	"testing"

	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"

	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
	"muster/pb"
)

// submitBody returns the JSON of a request that submits the job.
func submitBody(j job) string {
	return protojson.Format(&pb.SubmitJobRequest{Source: &pb.Source{Text: j.String()}})
}

func TestHTTPGivesWhatATokenAllowsAndNoMore(t *testing.T) {
	t.Parallel()
	c, leader := startHTTP(t)
	worker := addHTTP(t, c, "--join", c.Token("--role", "worker"))
	c.Submit(job{name: "web", script: sleep}.String(), "--detach").Exits(0)
	viewer := c.Token("--role", "viewer", "--name", "v")
	shop := c.Token("--role", "operator", "--namespace", "shop")

	for _, n := range []httpNode{leader, worker} {
		for _, path := range []string{
			"/api/v1/jobs",
			"/api/v1/events",
			"/api/v1/openapi.json",
			"/metrics",
			"/v1/services",
			"/v1/service/web",
			"/v1/event/stream?topic=Service",
		} {
			n.as("").wantResponse("GET "+path, "", 401, "needs a token")
			n.as("nonsense").wantResponse("GET "+path, "", 401, "not a Muster token")
			n.as(c.Token()).wantResponse("GET "+path, "", 403, "for nodes to join")
		}
		n.as("").wantResponse("GET /healthz", "", 200, "ok")
		n.as("").wantResponse("GET /readyz", "", 200, "ok")
		n.as(viewer).wantResponse("GET /api/v1/jobs/web", "", 200, `"paused":false`, `"allocs_wanted":1`)
		n.as(viewer).wantResponse("GET /api/v1/openapi.json", "", 200, `"/api/v1/jobs"`)
		n.as(viewer).wantResponse("GET /metrics", "", 200, "muster_sees_leader 1")
		n.as(viewer).wantResponse("POST /api/v1/jobs/web/stop", "", 403, "operator")
		n.as(viewer).wantResponse("POST /api/v1/exec", `{"start": {"target": {"name": "web"}, "argv": ["true"]}}`, 403, "operator")
		n.as(viewer).wantResponse("POST /api/v1/gc", "", 403, "admin")
		n.wantResponse("POST /api/v1/gc", `{"node": "b"}`, 200, `"node":"b"`, `"error":""`)
		n.as(shop).wantResponse("GET /api/v1/jobs/web", "", 404)
		n.as(shop).wantResponse("GET /api/v1/allocs", "", 200, `"allocs":[]`)
		n.as(shop).wantResponse("GET /metrics", "", 403, "only the namespace shop")
		n.as(shop).wantResponse("GET /v1/services?namespace=default", "", 403, "only the namespace shop")
		if status, _, _ := n.as("").open("GET", "/v1/services", nil, "X-Nomad-Token", viewer); status != 200 {
			t.Errorf("with X-Nomad-Token: status %d", status)
		}
		// This is all that another site can make a browser send.
		status, header, _ := n.as("").open("POST", "/api/v1/jobs/web/stop", nil,
			"Cookie", "token="+n.token, "Origin", "http://other.example")
		if status != 401 || header.Get("Access-Control-Allow-Origin") != "" {
			t.Errorf("from another site: status %d, with %v", status, header)
		}
	}

	next := worker.as(viewer).follow("/api/v1/events?follow=true&job.name=web")
	failure := next(&pb.EventBatch{})
	worker.wantResponse("DELETE /api/v1/tokens/v", "", 200)
	for failure == "" {
		failure = next(&pb.EventBatch{})
	}
	expect.Contains(t, failure, "revoked")
	leader.as(viewer).wantResponse("GET /metrics", "", 401, "revoked")
}

func TestBadRequestsGetAReason(t *testing.T) {
	t.Parallel()
	c, n := startHTTP(t)
	n.wantResponse("POST /api/v1/jobs", "\ufeff"+submitBody(job{name: "web", script: sleep})+"\r\n", 200, `"new_version"`)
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
		n.wantResponse(bad.request, bad.body, bad.status, bad.reason)
	}

	// This is more than the sockets hold, so the client is still sending when it is refused.
	tooLarge := strings.Repeat(" ", 11<<20)
	n.as("").wantResponse("POST /api/v1/jobs", tooLarge, 401, "token")
	for _, body := range []io.Reader{
		strings.NewReader(tooLarge[:3<<20+1]),
		strings.NewReader(tooLarge),
		io.MultiReader(strings.NewReader(tooLarge)), // This one is sent without its length.
	} {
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
		unplaceable := job{name: name, script: sleep, job: `datacenters = ["none"]`}
		n.wantResponse("POST /api/v1/jobs?namespace=shop", submitBody(unplaceable), 200, `"namespace":"shop"`)
	}
	var seen []string
	for token, pages := "", 0; pages == 0 || token != ""; pages++ {
		var list pb.ListJobsResponse
		body := n.wantResponse("GET /api/v1/jobs?page_size=3&page_token="+token, "", 200)
		expect.NoError(t, protojson.Unmarshal([]byte(body), &list))
		token = list.NextPageToken
		if len(list.Jobs) != min(3, len(names)-3*pages) {
			t.Fatalf("page %d has %d jobs", pages, len(list.Jobs))
		}
		// Purging the jobs of one page must not shift those of the next.
		for _, j := range list.Jobs {
			seen = append(seen, j.Name)
			n.wantResponse("GET /api/v1/jobs/"+url.PathEscape(j.Name)+"?namespace=shop", "", 200, fmt.Sprintf(`"name":%q`, j.Name))
			n.wantResponse("POST /api/v1/jobs/"+url.PathEscape(j.Name)+"/stop", `{"purge": true}`, 200, `"purged"`)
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
			failure := next(&batch)
			if failure != "" || batch.Gap {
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

	// A client that resumes from a revision which this cluster has not reached, as after a restore, is told of the gap.
	second.wantResponse(fmt.Sprintf("GET /api/v1/events?after=%d", batch.Revision+1e6), "", 200, `"gap":true`)
}

func TestStalledClientsHoldNothingUp(t *testing.T) {
	t.Parallel()
	c, n := startHTTP(t)
	written := rig.TempDir(t) + "/written"
	script := "yes 0123456789012345678901234567890123456789 | head -c 16000000; echo > " + written + "; " + sleep
	c.Submit(job{name: "loud", script: script}.String()).Exits(0)
	expect.Eventually(t, "the output", func() bool { return len(linesIn(written)) == 1 })
	for range 5 {
		n.open("GET", "/api/v1/logs/loud?options.follow=true", nil) // The body is never read.
		conn, err := net.Dial("tcp", strings.TrimPrefix(n.url, "http://"))
		expect.NoError(t, err)
		defer conn.Close()
		fmt.Fprintf(conn,
			"POST /api/v1/jobs HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer %s\r\nContent-Length: 100\r\n\r\n{", n.token)
	}
	n.wantResponse("GET /api/v1/logs/loud?options.tail=1", "", 200, `"label":"loud[0]"`)
	n.wantResponse("POST /api/v1/jobs/loud/scale", `{"count": 0}`, 200)
	c.AwaitRunning("loud", 0)
	n.Stop()
}
