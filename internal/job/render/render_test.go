package render

import (
	"context"
	"errors"
	"maps"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/google/go-cmp/cmp"

	"muster/internal/testing/expect"
	"muster/pb"
)

const secret = "hunter2"

var testVariables = map[string]map[string]string{
	"nomad/jobs/web":    {"user": "ann", "password": secret, "cert": "a\n\"b\"", "doc": `{"port":8080,"hosts":["x","y"]}`},
	"nomad/jobs/web/db": {"port": "5432"},
	"motd":              {"value": "hello"},
}

var testInstances = []*pb.Instance{
	{
		Id: "1", Name: "api", Namespace: "default", Datacenter: "dc1", Address: "10.0.0.1", Port: 81,
		Tags: []string{"v1"}, Healthy: true, Meta: map[string]string{"shard": "7"},
	},
	{
		Id: "2", Name: "api", Namespace: "default", Datacenter: "dc2", Address: "10.0.0.2", Port: 82,
		Tags: []string{"v2"}, Healthy: true,
	},
	{Id: "3", Name: "api", Namespace: "default", Port: 83},
	{Id: "4", Name: "api", Namespace: "other", Port: 84, Healthy: true},
}

var testServices = []*pb.ServiceSummary{
	{Namespace: "default", Name: "api", Tags: []string{"v1", "v2"}},
	{Namespace: "other", Name: "api", Tags: []string{"a"}},
	{Namespace: "other", Name: "db"},
}

var testSource = Source{Namespace: "default", Job: "web", Env: lookupTestEnv, Query: answerTestQuery}

func lookupTestEnv(name string) (string, bool) {
	value, ok := map[string]string{"NOMAD_DC": "dc1", "EMPTY": ""}[name]
	return value, ok
}

func answerTestQuery(_ context.Context, kind pb.Query_Kind, name string) (*pb.Answer, error) {
	answer := &pb.Answer{Services: testServices}
	for _, path := range slices.Sorted(maps.Keys(testVariables)) {
		named := kind == pb.Query_variable && path == name
		listed := kind == pb.Query_variables && strings.HasPrefix(path, name)
		if named || listed {
			answer.Variables = append(answer.Variables, &pb.OpenVariable{Path: path, Items: testVariables[path]})
		}
	}
	if kind == pb.Query_service && name == "api" {
		answer.Instances = testInstances
	}
	return answer, nil
}

func render(t *testing.T, text string) (string, error) {
	result, err := Render(t.Context(), text, &pb.Template{}, testSource)
	return result.Text, err
}

// withWebVariable returns a template in which the dot of body is the variable nomad/jobs/web.
func withWebVariable(body string) string {
	return `{{ with nomadVar "nomad/jobs/web" }}` + body + `{{ end }}`
}

// portsOf returns a template that prints the port of each instance that call returns.
func portsOf(call string) string { return `{{ range ` + call + ` }}{{ .Port }} {{ end }}` }

func TestFunctions(t *testing.T) {
	for _, c := range []struct{ text, want string }{
		{``, ""},
		{`{{ env "NOMAD_DC" }}|{{ env "HOME" }}|{{ envOrDefault "X" "d" }}|{{ envOrDefault "EMPTY" "d" }}`, "dc1||d|"},

		{
			withWebVariable(`{{ .user }} {{ .user.Value | toUpper }} {{ .user | base64Encode }} {{ .cert | toJSON }}`),
			`ann ANN YW5u "a\n\"b\""`,
		},
		{
			withWebVariable(`[{{ .absent }}] {{ if .absent }}yes{{ else }}no{{ end }} {{ .absent | sprig_default 3 }}`),
			"[] no 3",
		},
		{
			withWebVariable(`{{ range . }}{{ if .Key | contains "use" }}{{ . }}{{ end }}{{ end }} {{ .Keys }}`),
			"ann [cert doc password user]",
		},
		{
			withWebVariable(`{{ with .doc | parseJSON }}{{ .port }} {{ .hosts | join "+" }} {{ toTOML . }}{{ end }}`),
			"8080 x+y hosts = [\"x\", \"y\"]\nport = 8080",
		},

		{
			`{{ with nomadVar "nomad/jobs/web/db@default" }}{{ range .Tuples }}{{ .K }}={{ .V }}{{ end }} ` +
				`{{ .Metadata.Path }} {{ .Parent.Items | toJSON }}{{ end }}`,
			`port=5432 nomad/jobs/web/db {"port":"5432"}`,
		},

		{`{{ nomadVarExists "motd" }} {{ nomadVarExists "none" }} {{ nomadVarExists "motd@other" }}`, "true false false"},
		{`{{ range nomadVarList "nomad" }}{{ . }} {{ end }}`, "nomad/jobs/web nomad/jobs/web/db "},
		{
			`{{ key "nomad/jobs/web/db/port" }} {{ key "motd@dc1" }} {{ keyOrDefault "a/b" "c" }} {{ keyExists "motd/none" }}`,
			"5432 hello c false",
		},
		{
			`{{ range ls "nomad/jobs/web" }}{{ .Key }} {{ end }}{{ (tree "nomad/jobs/web" | explode).db | toYAML }}`,
			`cert doc password user port: "5432"`,
		},

		{portsOf(`service "api"`), "81 82 "},
		{`{{ print (service "api") | contains "10.0.0.2" }} {{ nomadServices }}`, "true [&{api [v1 v2]}]"},
		{portsOf(`nomadService "api"`), "81 82 "},
		{portsOf(`service "v2.API"`) + portsOf(`service "api@dc1"`), "82 81 "},
		{portsOf(`service "api|any"`), "81 82 83 "},
		{portsOf(`service "api?ns=other"`), "84 "},
		{`{{ len (nomadService 1 "k" "api") }}`, "1"},
		{`{{ range service "none" }}x{{ else }}empty{{ end }}`, "empty"},
		{`{{ range services }}{{ .Name }}{{ .Tags }} {{ end }}`, "api[v1 v2] db[] "},
		{`{{ range nomadServices }}{{ .Name }}{{ end }}`, "api"},
		{`{{ range $t, $_ := service "api" | byTag }}{{ $t }}{{ end }}`, "v1v2"},
		{`{{ range $m, $_ := service "v1.api" | byMeta "shard|int" }}{{ $m }}{{ end }}`, "00007"},

		{
			`{{ 5 | subtract 2 }} {{ 10 | divide 4 }} {{ 10.0 | divide 4 }} {{ 5 | modulo 2 }} {{ sprig_sub 5 2 }} {{ maximum 2 "5" }}`,
			"3 2 2.5 1 3 5",
		},
		{`{{ range loop 2 }}{{ . }}{{ end }} {{ range loop 5 ("7" | parseInt) }}{{ . }}{{ end }}`, "01 56"},
		{`{{ "a.b" | replaceAll "." "_" | regexReplaceAll "(a)_" "${1}-" | toTitle }} {{ "a\nb" | indent 2 }}`, "A-B   a\n  b"},
		{
			`{{ $l := "a,b" | split "," }}{{ in $l "a" }} {{ containsAll (sprig_list "a" "c") $l }} {{ containsAny $l $l }}`,
			"true false true",
		},
		{
			`{{ scratch.MapSet "m" "b" 2 }}{{ scratch.MapSet "m" "a" 1 }}{{ scratch.MapSetX "m" "a" 9 }}{{ scratch.MapValues "m" }}`,
			"[1 2]",
		},
		{`{{ define "d" }}<{{ . }}>{{ end }}{{ executeTemplate "d" 4 | toUpper }}{{ template "d" 5 }}`, "<4><5>"},
		{`{{ mergeMap ("a: 1" | parseYAML) (sprig_dict "a" 2 "b" 3) | toJSON }} {{ printf "%03d" 7 }}`, `{"a":1,"b":3} 007`},
		{
			`{{ scratch.Set "s" scratch }}{{ printf "%d" scratch }}{{ scratch.MapSet "m" "m" (scratch.Get "m") }}{{ scratch.Get "m" }}`,
			"map[m:<nil>]",
		},
	} {
		if got, err := render(t, c.text); err != nil || got != c.want {
			t.Errorf("%s\n got %q, %v\nwant %q", c.text, got, err, c.want)
		}
	}
}

func TestCheck(t *testing.T) {
	for _, c := range []struct{ text, want string }{
		{"a\n{{ nomadVr \"x\" }}", `line 2: there is no function "nomadVr"; did you mean "nomadVar"?`},
		{`{{ default 1 2 }}`, `did you mean "sprig_default"?`},
		{`{{ secret "kv/x" }}`, "muster var put"},
		{`{{ file "/etc/hosts" }}`, "cannot touch files"},
		{`{{ _leave }}`, "there is no function"},
		{"\n\n{{ 1 | env \"a\" }}", "line 3: env: it takes 1 argument, not 2"},
		{`{{ if 1 }}`, "line 1: unexpected EOF"},
		{strings.Repeat("{{if 1}}x", 200) + strings.Repeat("{{end}}", 200), "nested more than 100 deep"},
		{"{{" + strings.Repeat("(", 200) + "1" + strings.Repeat(")", 200) + "}}", "nested more than 100 deep"},
	} {
		if err := Check(c.text, "", ""); err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("%.60s: got %v, want %q", c.text, err, c.want)
		}
	}
	expect.NoError(t, Check(`{{ other }} [[ env "A" ]]`, "[[", "]]"))
}

func TestErrorsNameTheCauseAndNoValue(t *testing.T) {
	for _, c := range []struct{ text, want string }{
		{"\n" + `{{ nomadVar "none" }}`, `line 2: nomadVar: job web can read no variable "none"`},
		{`{{ key "a/b" }}`, `can read no key "a/b"`},
		{`{{ nomadVarListSafe "none" }}`, `no variable under the path "none"`},
		{`{{ mustEnv "EMPTY" }}`, `no environment variable "EMPTY"`},
		{`{{ 1 | divide 0 }}`, "cannot divide by zero"},
		{`{{ toUpper 1 }}`, "toUpper: argument 1 must be text, not a number"},
		{`{{ index (service "none") 0 }}`, "index out of range"},
		{`{{ range service "api" }}{{ .Prt }}{{ end }}`, "can't evaluate field Prt"},
		{withWebVariable(`{{ .password | parseInt }}`), "parseInt: the text is not a whole number"},
		{withWebVariable(`{{ .password | parseJSON }}`), "the text is not JSON"},
		{withWebVariable(`{{ range .password.Value }}{{ end }}`), "range needs a list"},
		{withWebVariable(`{{ nomadVar .password }}`), "the name that is computed here"},
		{withWebVariable(`{{ eq .Values .Values }}`), "not of the kind"},
		{withWebVariable(`{{ executeTemplate .password }}`), "no template is defined"},

		{withWebVariable(`{{ regexMatch (print .password "(") "" }}`), "not a regular expression"},
	} {
		_, err := render(t, c.text)
		_, isMistake := errors.AsType[*Error](err)
		if !isMistake || !strings.Contains(err.Error(), c.want) || strings.Contains(err.Error(), secret) {
			t.Errorf("%s: got %v, want %q", c.text, err, c.want)
		}
	}
	_, err := Render(t.Context(), withWebVariable(`{{ .absent }}`), &pb.Template{ErrorOnMissingKey: true}, testSource)
	expect.Contains(t, err.Error(), `no entry for key "absent"`)
}

func TestLimits(t *testing.T) {
	const big = `{{ $s := sprig_repeat 1000000 "x" }}`
	for _, c := range []struct {
		text string
		want error
	}{
		{big + `{{ range 100 }}{{ $s }}{{ end }}`, errOutputLimit},
		{big + `{{ range 100 }}{{ $s = print $s $s }}{{ end }}`, errOutputLimit},
		{big + `{{ replaceAll "x" $s $s }}`, errOutputLimit},
		{big + `{{ printf (sprig_repeat 1000 "%[1]s") $s }}`, errOutputLimit},
		{big + `{{ $l := sprig_list $s }}{{ range 99 }}{{ $l = sprig_list $l $l }}{{ end }}`, errTotalLimit},
		{`{{ loop 1000000000000 }}`, errOutputLimit},
		{`{{ define "a" }}{{ template "a" }}{{ end }}{{ template "a" }}`, errDepthLimit},
		{`{{ define "a" }}{{ executeTemplate "a" }}{{ end }}{{ template "a" }}`, errDepthLimit},
		{`{{ $l := 1 }}{{ range 200 }}{{ $l = sprig_list $l }}{{ end }}`, errDepthLimit},
	} {
		if _, err := render(t, c.text); err == nil || err.Error() != c.want.Error() {
			t.Errorf("%s: got %v, want %v", c.text, err, c.want)
		}
	}
}

func TestTimeIsLimitedButWaitingIsNot(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		slow := testSource
		slow.Env = func(string) (string, bool) {
			time.Sleep(maxTime + 1)
			return "", true
		}
		slow.Query = func(context.Context, pb.Query_Kind, string) (*pb.Answer, error) {
			time.Sleep(time.Hour)
			return &pb.Answer{}, nil
		}
		_, err := Render(t.Context(), `{{ services }}{{ service "a" }}`, &pb.Template{}, slow)
		expect.NoError(t, err)
		_, err = Render(t.Context(), `{{ env "A" }}`, &pb.Template{}, slow)
		expect.Contains(t, err.Error(), "longer than 5s")
	})
}

func TestALoopThatDoesNothingCanBeEnded(t *testing.T) {
	ctx, cancel := context.WithTimeout(t.Context(), 10*time.Millisecond)
	defer cancel()
	_, err := Render(ctx, `{{ range 1000000000000000 }}{{ end }}`, &pb.Template{}, testSource)
	if !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("got %v", err)
	}
}

func TestTheTimeOfDayIsNoChange(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		first, _ := Render(t.Context(), `{{ timestamp }}`, &pb.Template{}, testSource)
		time.Sleep(time.Hour)
		second, _ := Render(t.Context(), `{{ timestamp }}`, &pb.Template{}, testSource)
		if second.Text != "2000-01-01T01:00:00Z" || first.Digest != second.Digest {
			t.Errorf("got %v, then %v", first, second)
		}
	})
}

func TestParseEnv(t *testing.T) {
	env, err := ParseEnv("# note\r\n  A=1\r\n\nexport B = two words # why\nC=\"a\\n\\\"b\\\" # c\"\nD='x\\n'\nE=\nF=a#b=c\ng.h=\"x\"y\n")
	expect.NoError(t, err)
	want := map[string]string{"A": "1", "B": "two words", "C": "a\n\"b\" # c", "D": `x\n`, "E": "", "F": "a#b=c", "g.h": "xy"}
	if diff := cmp.Diff(want, env); diff != "" {
		t.Error(diff)
	}
	for _, text := range []string{"A=1\n" + secret, "\nA=\"" + secret, "\nA=\"\\q" + secret + "\""} {
		if _, err := ParseEnv(text); err == nil || !strings.Contains(err.Error(), "line 2") || strings.Contains(err.Error(), secret) {
			t.Errorf("%q: got %v", text, err)
		}
	}
}
