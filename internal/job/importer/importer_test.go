package importer

import (
	"fmt"
	"strings"
	"testing"

	"github.com/cockroachdb/datadriven"
	"github.com/hashicorp/hcl/v2"
	"github.com/hashicorp/hcl/v2/hclsyntax"

	"muster/internal/job/jobspec"
)

type fataler interface{ Fatalf(string, ...any) }

func parse(t fataler, f File) *hclsyntax.Body {
	file, diags := hclsyntax.ParseConfig([]byte(f.Text), f.Name, hcl.InitialPos)
	if diags.HasErrors() {
		t.Fatalf("%v in:\n%s", diags, f.Text)
	}
	return file.Body.(*hclsyntax.Body)
}

// TestTranscripts runs "crontab" and "dkron", with the arguments system and
// zone=NAME. With only=(a,b), a file is cut down to the settings so named.
func TestTranscripts(t *testing.T) {
	formats := map[string]func(string, Options) ([]File, []Problem, error){"crontab": Crontab, "dkron": Dkron}
	datadriven.Walk(t, "testdata", func(t *testing.T, path string) {
		datadriven.RunTest(t, path, func(t *testing.T, d *datadriven.TestData) string {
			o := Options{System: d.HasArg("system")}
			var only []string
			d.MaybeScanArgs(t, "zone", &o.Zone)
			d.MaybeScanArgs(t, "only", &only)
			files, problems, err := formats[d.Cmd](d.Input, o)
			if err != nil {
				return "error: " + err.Error()
			}
			var out strings.Builder
			for _, f := range files {
				body := parse(t, f)
				if job, err := jobspec.Read(f.Name, []byte(f.Text), jobspec.Inputs{}); err != nil || len(job.Warnings) > 0 {
					t.Errorf("%s: the reader objects: %v %v\n%s", d.Pos, err, job, f.Text)
				}
				if only == nil {
					out.WriteString(f.Text)
					continue
				}
				out.WriteString(f.Name + ":")
				for _, name := range only {
					for _, attr := range attributes(body, name) {
						text := string(attr.Expr.Range().SliceBytes([]byte(f.Text)))
						fmt.Fprintf(&out, " %s=%s", name, strings.Join(strings.Fields(text), " "))
					}
				}
				out.WriteString("\n")
			}
			for _, p := range problems {
				fmt.Fprintf(&out, "line %d: %s\n", p.Line, p.Message)
			}
			return out.String()
		})
	})
}

// attributes finds the settings of a name at any depth.
func attributes(body *hclsyntax.Body, name string) []*hclsyntax.Attribute {
	var found []*hclsyntax.Attribute
	if attr := body.Attributes[name]; attr != nil {
		found = append(found, attr)
	}
	for _, b := range body.Blocks {
		found = append(found, attributes(b.Body, name)...)
	}
	return found
}

func TestBounds(t *testing.T) {
	if _, _, err := Dkron(strings.Repeat("[", 1<<20), Options{}); err == nil || !strings.Contains(err.Error(), "nested") {
		t.Errorf("deep JSON: %v", err)
	}
	r := &result{written: maxOutput}
	if err := r.add(7, &job{argv: []string{"true"}}); err == nil || !strings.HasPrefix(err.Error(), "line 7:") {
		t.Errorf("too much output: %v", err)
	}
	files, problems, err := Crontab("@daily echo "+strings.Repeat(`"`, 600_000), Options{})
	if err != nil || len(files) != 0 || len(problems) != 1 {
		t.Errorf("a huge job: %d files, %v, %v", len(files), problems, err)
	}
}

func FuzzImport(f *testing.F) {
	f.Add("A='b'\n# c\n~/5 */24 */2 jan 5-7 root a%b\\%")
	f.Add(`[{"name":"a","schedule":"~ 0 0 * * ?","tags":{"a b":"c:2"},"executor":"shell","executor_config":{"command":"a 'b'","env":"a.b=c"}}]`)
	f.Add(`{"name":"a","parent_job":"b","metadata":{"for":"${a}"},"executor":"http","executor_config":{"url":"http://a","expectCode":200}}`)
	f.Fuzz(func(t *testing.T, text string) {
		text = strings.ToValidUTF8(text, "?")
		fromCron, _, _ := Crontab(text, Options{})
		fromDkron, _, _ := Dkron(text, Options{})
		for _, file := range append(fromCron, fromDkron...) {
			parse(t, file)
		}
	})
}
