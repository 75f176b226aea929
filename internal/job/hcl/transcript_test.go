package hcl

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/cockroachdb/datadriven"
	"github.com/google/go-cmp/cmp"
	"google.golang.org/protobuf/testing/protocmp"

	"muster/internal/job/specdiff"
	"muster/internal/testing/expect"
	"muster/pb"
)

// These put text inside what a job needs around it.
func inJob(text string) string   { return "job \"j\" {\n" + text + "\n}\n" }
func inGroup(text string) string { return inJob("group \"g\" {\n" + text + "\n}") }
func inTask(text string) string {
	return inGroup("task \"t\" {\n" + text + "\n" + driverAndConfig + "\n}")
}

const driverAndConfig = "driver = \"raw_exec\"\nconfig { command = \"true\" }"

// TestTranscripts runs testdata/*.txt. After a change that was meant, run it with -rewrite.
//
//	write NAME  saves a file for var-file or file()
//	read        reads a job file; takes var, var-file, env and namespace
//	job, group  read the inside of such a block, with a task added
//	task        reads the inside of a task
//	docker      reads the inside of a container's config, after its image
//
// The output is the problems, and the settings whose paths hold a word in show.
// RUNS in the input stands for a driver and its config.
func TestTranscripts(t *testing.T) {
	paths, err := filepath.Glob("testdata/*.txt")
	expect.NoError(t, err)
	for _, path := range paths {
		t.Run(filepath.Base(path), func(t *testing.T) {
			dir := t.TempDir()
			datadriven.RunTest(t, path, func(t *testing.T, d *datadriven.TestData) string {
				return strings.ReplaceAll(runCommand(t, d, dir), dir+"/", "")
			})
		})
	}
}

// jobFileOf returns the job file that a command's input stands for.
func jobFileOf(command, input string) string {
	text := strings.ReplaceAll(input, "RUNS", driverAndConfig)
	task := "\ntask \"t\" {\n" + driverAndConfig + "\n}"
	switch command {
	case "job":
		return inJob(text + task)
	case "group":
		return inGroup(text + task)
	case "task":
		return inTask(text)
	case "docker":
		return inGroup("task \"t\" {\ndriver = \"docker\"\nconfig {\nimage = \"app:1\"\n" + text + "\n}\n}")
	}
	return text
}

func runCommand(t *testing.T, d *datadriven.TestData, dir string) string {
	text := jobFileOf(d.Cmd, d.Input)
	if d.Cmd == "write" {
		expect.NoError(t, os.WriteFile(filepath.Join(dir, d.CmdArgs[0].Key), []byte(text), 0o600))
		return ""
	}
	values := func(key string) []string {
		arg, _ := d.Arg(key)
		return arg.Vals
	}
	in := Inputs{Dir: dir, Vars: values("var"), Environ: values("env"), Namespace: strings.Join(values("namespace"), "")}
	for _, name := range values("var-file") {
		in.VarFiles = append(in.VarFiles, filepath.Join(dir, name))
	}
	file, err := Read("j.hcl", []byte(text), in)
	if err != nil {
		return err.Error()
	}
	expectSelfContained(t, file)
	expectRoundTrip(t, file.Spec)

	var lines []string
	for _, warning := range file.Warnings {
		lines = append(lines, "warning: "+warning.String())
	}
	short := strings.NewReplacer(`group["g"].`, "", `group["t"].`, "", `task["t"].`, "")
	for _, setting := range specdiff.Diff(nil, file.Spec, nil) {
		if slices.ContainsFunc(values("show"), func(word string) bool { return strings.Contains(setting.Path, word) }) {
			lines = append(lines, short.Replace(setting.Path)+" = "+setting.GetNew())
		}
	}
	return strings.Join(lines, "\n")
}

// expectSelfContained checks that the leader reads what the command line did,
// and that the job's standalone file says the same again.
func expectSelfContained(t *testing.T, file *File) {
	t.Helper()
	atLeader, err := Parse(file.Source)
	expect.NoError(t, err)
	expectSpec(t, file.Spec, atLeader.Spec)
	expectStandalone(t, &pb.Version{Source: file.Source, Spec: file.Spec})
}

func expectStandalone(t *testing.T, v *pb.Version) string {
	t.Helper()
	text, err := Standalone(v)
	expect.NoError(t, err)
	again, err := Parse(&pb.Source{Filename: "standalone.hcl", Text: text})
	if err != nil {
		t.Fatalf("%v\n%s", err, text)
	}
	expectSpec(t, v.Spec, again.Spec)
	return text
}

func expectSpec(t *testing.T, want, got *pb.JobSpec) {
	t.Helper()
	if diff := cmp.Diff(want, got, protocmp.Transform()); diff != "" {
		t.Error(diff)
	}
}

func mustRead(t *testing.T, text string, in Inputs) *File {
	t.Helper()
	file, err := Read("j.hcl", []byte(text), in)
	expect.NoError(t, err)
	return file
}

// errorText returns the error's text, or "<nil>".
func errorText(text string, in Inputs) string {
	_, err := Read("j.hcl", []byte(text), in)
	return fmt.Sprint(err)
}
