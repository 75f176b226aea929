package dkron

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os/exec"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"muster/internal/job/importer"
	"muster/internal/job/importer/importtest"
)

func TestTranscripts(t *testing.T) { importtest.RunTranscripts(t, Import) }

func TestRequestsWithRealCurl(t *testing.T) {
	if _, err := exec.LookPath("curl"); err != nil {
		t.Skip("needs curl")
	}
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		if r.URL.Path == "/missing" {
			w.WriteHeader(http.StatusNotFound)
		}
		fmt.Fprintf(w, "%s %s [%s] %s", r.Method, r.RequestURI, r.Header.Get("Content-Type"), body)
	}))
	defer server.Close()

	type config = map[string]string
	for _, c := range []struct {
		config config
		want   string
		fails  bool
	}{
		{config{"url": "/?a[]={1,2}"}, "GET /?a[]={1,2} [] ", false},
		{config{"url": "/missing"}, "", true},
		{config{"url": "/", "method": "POST", "body": "@it's\n${PATH}"}, "POST / [] @it's\n${PATH}", false},
		{config{"url": "/", "method": "PUT", "body": "{}", "headers": `["Content-Type: a/b"]`}, "PUT / [a/b] {}", false},
		{config{"url": "/missing", "expectCode": "200, 404"}, "GET /missing [] \nHTTP status 404\n", false},
		{config{"url": "/", "expectCode": "204"}, "GET / [] \nHTTP status 200\n", true},
	} {
		c.config["url"] = server.URL + c.config["url"]
		text, _ := json.Marshal(map[string]any{"name": "a", "schedule": "@daily", "executor": "http", "executor_config": c.config})
		got, err := importtest.Run(t, Import, string(text))
		if diff := cmp.Diff(c.want, got); diff != "" || (err != nil) != c.fails {
			t.Errorf("%v: %v (-want +got):\n%s", c.config, err, diff)
		}
	}
}

func TestDeepJSONIsRefused(t *testing.T) {
	_, _, err := Import(strings.Repeat("[", 1<<20), importer.Options{})
	if err == nil || !strings.Contains(err.Error(), "nested") {
		t.Errorf("got %v", err)
	}
}

func FuzzImport(f *testing.F) {
	f.Add(`[{"name":"a","schedule":"~ 0 0 * * ?","tags":{"a b":"c:2"},"executor":"shell",` +
		`"executor_config":{"command":"a 'b'","env":"a.b=c"}}]`)
	f.Add(`{"name":"a","parent_job":"b","metadata":{"for":"${a}"},"executor":"http",` +
		`"executor_config":{"url":"http://a","expectCode":200}}`)
	importtest.Fuzz(f, Import)
}
