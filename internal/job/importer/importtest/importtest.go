// Package importtest helps to test importers. It runs their transcripts, and runs
// the jobs that they write as a node would.
package importtest

import (
	"fmt"
	"maps"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"

	"github.com/cockroachdb/datadriven"
	hashihcl "github.com/hashicorp/hcl/v2"
	"github.com/hashicorp/hcl/v2/hclsyntax"

	"muster/internal/job/hcl"
	"muster/internal/job/importer"
)

// owner is the user whose crontab a test imports.
const owner = "ann"

// Importer is the Import function of a format.
type Importer func(text string, o importer.Options) ([]importer.File, []importer.Problem, error)

// Fataler is the part of a test that these helpers need, which a property test has too.
type Fataler interface{ Fatalf(string, ...any) }

// Parse returns the syntax of a file, which must be valid HCL.
func Parse(t Fataler, f importer.File) *hclsyntax.Body {
	file, diags := hclsyntax.ParseConfig([]byte(f.Text), f.Name, hashihcl.InitialPos)
	if diags.HasErrors() {
		t.Fatalf("%v in:\n%s", diags, f.Text)
	}
	return file.Body.(*hclsyntax.Body)
}

// RunTranscripts runs the files in testdata. A command takes the arguments system, zone=NAME
// and user=NAME. With only=(a,b), each file is cut down to the settings so named.
func RunTranscripts(t *testing.T, convert Importer) {
	datadriven.Walk(t, "testdata", func(t *testing.T, path string) {
		datadriven.RunTest(t, path, func(t *testing.T, d *datadriven.TestData) string { return runCommand(t, d, convert) })
	})
}

func runCommand(t *testing.T, d *datadriven.TestData, convert Importer) string {
	options := importer.Options{System: d.HasArg("system")}
	d.MaybeScanArgs(t, "user", &options.User)
	d.MaybeScanArgs(t, "zone", &options.Zone)
	var only []string
	d.MaybeScanArgs(t, "only", &only)
	files, problems, err := convert(d.Input, options)
	if err != nil {
		return "error: " + err.Error()
	}

	var out strings.Builder
	for _, f := range files {
		if read, err := hcl.Read(f.Name, []byte(f.Text), hcl.Inputs{}); err != nil || len(read.Warnings) > 0 {
			t.Errorf("%s: the reader objects: %v %v\n%s", d.Pos, err, read, f.Text)
		}
		if only == nil {
			out.WriteString(f.Text)
		} else {
			out.WriteString(summarize(t, f, only))
		}
	}
	for _, p := range problems {
		fmt.Fprintf(&out, "line %d: %s\n", p.Line, p.Message)
	}
	return out.String()
}

// summarize returns a line with a file's name and its settings of those names.
func summarize(t *testing.T, f importer.File, names []string) string {
	body := Parse(t, f)
	line := f.Name + ":"
	for _, name := range names {
		for _, attr := range findSettings(body, name) {
			text := string(attr.Expr.Range().SliceBytes([]byte(f.Text)))
			line += fmt.Sprintf(" %s=%s", name, strings.Join(strings.Fields(text), " "))
		}
	}
	return line + "\n"
}

// findSettings returns the settings of a name at any depth.
func findSettings(body *hclsyntax.Body, name string) []*hclsyntax.Attribute {
	var found []*hclsyntax.Attribute
	if attr := body.Attributes[name]; attr != nil {
		found = append(found, attr)
	}
	for _, b := range body.Blocks {
		found = append(found, findSettings(b.Body, name)...)
	}
	return found
}

// Process returns what a node would hand to the process of a file's job. An importer must
// escape a ${name} that stands for another entry of env, so here such a one only gets a placeholder.
func Process(t Fataler, f importer.File) (argv []string, env map[string]string) {
	read, err := hcl.Read(f.Name, []byte(f.Text), hcl.Inputs{})
	if err != nil {
		t.Fatalf("%v in:\n%s", err, f.Text)
	}
	task := read.Spec.Groups[0].Tasks[0]

	env = map[string]string{"PATH": os.Getenv("PATH"), "NOMAD_DC": "dc1", "HOME": "/home/" + owner}
	reference := regexp.MustCompile(`\$\{[^${}]+\}`)
	expand := func(text string) string {
		return reference.ReplaceAllStringFunc(text, func(ref string) string {
			if value, ok := env[ref[len("${"):len(ref)-len("}")]]; ok {
				return value
			}
			return ref
		})
	}
	add := func(prefix string, variables map[string]string) {
		expanded := map[string]string{}
		for name, value := range variables {
			expanded[prefix+name] = expand(value)
		}
		maps.Copy(env, expanded)
	}
	add("MUSTER_META_", task.Meta)
	for name := range task.Env {
		env[name] = "the value of " + name
	}
	add("", task.Env)

	config := task.GetRawExec()
	argv = []string{expand(config.Command)}
	for _, arg := range config.Args {
		argv = append(argv, expand(arg))
	}
	return argv, env
}

// Run imports a text that has one job and no problem, runs the job, and returns its output.
func Run(t *testing.T, convert Importer, text string) (string, error) {
	t.Helper()
	files, problems, err := convert(text, importer.Options{User: owner})
	if err != nil || len(files) != 1 || len(problems) != 0 {
		t.Fatalf("%d files, %v, %v", len(files), problems, err)
	}

	argv, env := Process(t, files[0])
	cmd := exec.Command(argv[0], argv[1:]...)
	for name, value := range env {
		cmd.Env = append(cmd.Env, name+"="+value)
	}
	out, err := cmd.Output()
	return string(out), err
}

// Fuzz checks that whatever an importer writes is valid HCL.
func Fuzz(f *testing.F, convert Importer) {
	f.Fuzz(func(t *testing.T, text string) {
		files, _, _ := convert(strings.ToValidUTF8(text, "?"), importer.Options{})
		for _, file := range files {
			Parse(t, file)
		}
	})
}
