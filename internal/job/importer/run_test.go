package importer

import (
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/hashicorp/hcl/v2/hclsyntax"
	"pgregory.net/rapid"
)

func blockAt(body *hclsyntax.Body, path ...string) *hclsyntax.Body {
	if len(path) == 0 {
		return body
	}
	for _, b := range body.Blocks {
		if b.Type == path[0] {
			return blockAt(b.Body, path[1:]...)
		}
	}
	return &hclsyntax.Body{}
}

// onNode returns what a node would hand the process: meta, env and config are
// expanded in turn, each once, against what came before.
func onNode(t fataler, f File) (argv []string, env map[string]string) {
	task := blockAt(parse(t, f), "job", "group", "task")
	env = map[string]string{"PATH": os.Getenv("PATH"), "NOMAD_DC": "dc1"}
	texts := func(attr *hclsyntax.Attribute) []string {
		if attr == nil {
			return nil
		}
		exprs := []hclsyntax.Expression{attr.Expr}
		if tuple, ok := attr.Expr.(*hclsyntax.TupleConsExpr); ok {
			exprs = tuple.Exprs
		}
		var texts []string
		for _, expr := range exprs {
			v, diags := expr.Value(nil)
			if diags.HasErrors() {
				t.Fatalf("%v in:\n%s", diags, f.Text)
			}
			texts = append(texts, reference.ReplaceAllStringFunc(v.AsString(), func(ref string) string {
				if value, ok := env[ref[2:len(ref)-1]]; ok {
					return value
				}
				return ref
			}))
		}
		return texts
	}
	for _, step := range [][2]string{{"meta", "MUSTER_META_"}, {"env", ""}} {
		added := map[string]string{}
		for name, attr := range blockAt(task, step[0]).Attributes {
			added[step[1]+name] = texts(attr)[0]
		}
		maps.Copy(env, added)
	}
	config := blockAt(task, "config").Attributes
	return slices.Concat(texts(config["command"]), texts(config["args"])), env
}

// run runs the only job of an import.
func run(t *testing.T, read func(string, Options) ([]File, []Problem, error), text string) (string, error) {
	t.Helper()
	files, problems, err := read(text, Options{})
	if err != nil || len(files) != 1 || len(problems) != 0 {
		t.Fatalf("%d files, %v, %v", len(files), problems, err)
	}
	argv, env := onNode(t, files[0])
	cmd := exec.Command(argv[0], argv[1:]...)
	for name, value := range env {
		cmd.Env = append(cmd.Env, name+"="+value)
	}
	out, err := cmd.Output()
	return string(out), err
}

func TestCommandsInARealShell(t *testing.T) {
	for _, c := range []struct{ crontab, want string }{
		{`@daily printf '\%s|' "a  b" 'c"d' e\ f # no comment to cron`, `a  b|c"d|e f|`},
		{`@daily cat%one%it's 100\% "$two" \n`, "one\nit's 100% \"$two\" \\n\n"},
		{`@daily cat; echo end%one%`, "one\nend\n"},
		{`@daily cat; echo $#%`, "0\n"},
		{`@daily printf \%s '\\'%unread`, `\\`},
		{`@daily printf \%s '\%{a} $${b} ${NOMAD_DC}'`, "%{a} $${b} ${NOMAD_DC}"},
		{"A=1\n@daily A=2; echo ${A} '${A}'", "2 ${A}\n"},
		{"@daily PATH=/x; echo ${PATH}", "/x\n"},
		{"A = ' ${PATH} 5% '\nB=${A}\n@daily echo \"[$A]\" \"$B\"", "[ ${PATH} 5% ] ${A}\n"},
	} {
		if got, err := run(t, Crontab, c.crontab); err != nil || got != c.want {
			t.Errorf("%s\nprinted %q, %v; want %q", c.crontab, got, err, c.want)
		}
	}
	if _, err := run(t, Crontab, "@daily exit 3%input"); err == nil || err.Error() != "exit status 3" {
		t.Errorf("the exit status was lost: %v", err)
	}
}

func TestWeekdayIsChecked(t *testing.T) {
	dir := t.TempDir()
	if err := os.WriteFile(filepath.Join(dir, "date"), []byte("#!/bin/sh\necho $TODAY\n"), 0o755); err != nil {
		t.Fatal(err)
	}
	for today, want := range []string{"ran\n", "", "", "", "", "", "ran\n"} {
		got, err := run(t, Crontab, fmt.Sprintf("PATH=%s\nTODAY=%d\n0 0 */2 * 6-7 echo ran", dir, today))
		if err != nil || got != want {
			t.Errorf("on day %d it printed %q, %v", today, got, err)
		}
	}
}

func TestTextArrivesUnchanged(t *testing.T) {
	pieces := []string{"$", "%", "{", "}", "${", "A", "PATH", "${A}", "${PATH}", "${MUSTER_META_dollar}", `\`, `"`, "\n", "\r", "\t", "~", "é", "\u200b", "😀"}
	text := rapid.Map(rapid.SliceOf(rapid.SampledFrom(pieces)), func(s []string) string { return strings.Join(s, "") })
	rapid.Check(t, func(t *rapid.T) {
		j := &job{argv: []string{"echo", text.Draw(t, "arg")}, env: map[string]string{"A": text.Draw(t, "env")}}
		argv, env := onNode(t, File{Text: write(j).text()})
		if !slices.Equal(argv, j.argv) || env["A"] != j.env["A"] {
			t.Fatalf("got %q and A=%q", argv, env["A"])
		}
	})
}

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
		got, err := run(t, Dkron, string(text))
		if diff := cmp.Diff(c.want, got); diff != "" || (err != nil) != c.fails {
			t.Errorf("%v: %v (-want +got):\n%s", c.config, err, diff)
		}
	}
}
