package e2e

import (
	"bufio"
	"context"
	"encoding/json"
	"io"
	"net/http"
	"slices"
	"strings"
	"testing"

	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"

	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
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
	node := c.Add(append(flags, "--http", address)...)
	return httpNode{Node: node, t: t, url: "http://" + address, token: c.Token("--role", "admin")}
}

func startHTTP(t *testing.T) (*rig.Cluster, httpNode) {
	c := rig.Empty(t)
	return c, addHTTP(t, c)
}

// as returns the node as the holder of another token sees it.
func (n httpNode) as(token string) httpNode {
	n.token = token
	return n
}

// open sends a request, and returns once the headers have come. header holds pairs of a name and a value.
// The body is closed when the test ends.
func (n httpNode) open(method, path string, body io.Reader, header ...string) (int, http.Header, io.ReadCloser) {
	n.t.Helper()
	ctx, cancel := context.WithTimeout(n.t.Context(), expect.Timeout)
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

// wantResponse sends a request such as "GET /healthz". It checks the status, and that the body holds each
// of the parts. For an error, it checks and returns the message in the body.
func (n httpNode) wantResponse(request, body string, status int, parts ...string) string {
	n.t.Helper()
	method, path, _ := strings.Cut(request, " ")
	got, header, reader := n.open(method, path, strings.NewReader(body))
	text, err := io.ReadAll(reader)
	expect.NoError(n.t, err)
	var reason struct{ Message string }
	if got != status {
		n.t.Errorf("%.100s: status %d, want %d: %.500s", request, got, status, text)
	} else if status >= 400 {
		err := json.Unmarshal(text, &reason)
		if err != nil || reason.Message == "" || header.Get("Content-Type") != "application/json" {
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
		expect.NoError(n.t, json.Unmarshal(line, &frame))
		if frame.Error == nil {
			expect.NoError(n.t, protojson.Unmarshal(frame.Result, into))
		}
		return string(frame.Error)
	}
}
