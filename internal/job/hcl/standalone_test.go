package hcl

import (
	"strings"
	"testing"

	"google.golang.org/protobuf/proto"

	"muster/internal/job"
	"muster/internal/testing/expect"
	"muster/pb"
)

func TestStandaloneKeepsTheCountsOfDynamicGroups(t *testing.T) {
	content := "content {\ncount = group.value\ntask \"t\" {\n" + driverAndConfig + "\n}\n}"
	file := mustRead(t, inJob("dynamic \"group\" {\nfor_each = { a = 2, b = 3 }\nlabels = [group.key]\n"+content+"\n}"), Inputs{})
	scaled := proto.CloneOf(file.Spec)
	scaled.Groups[1].Count = 7
	expectStandalone(t, &pb.Version{Source: file.Source, Spec: scaled, Note: "scaled"})
}

func TestStandaloneKeepsCommentsAndScaledCounts(t *testing.T) {
	task := "task \"t\" {\n" + driverAndConfig + "\n}\n"
	groups := "group \"a\" {\ncount = 1 + 1 # why\n" + task + "}\ngroup \"b\" { # how\n" + task + "}\n"
	file := mustRead(t, inJob(groups+task), Inputs{})
	scaled := proto.CloneOf(file.Spec)
	for i, count := range []uint32{5, 0, 7} {
		scaled.Groups[i].Count = count
	}
	expect.Contains(t, expectStandalone(t, &pb.Version{Source: file.Source, Spec: scaled, Note: "scaled"}), "# why", "# how")
}

// Any viewer can have the leader call Standalone, so it must not pay for the file's expressions.
func TestStandaloneEvaluatesNothing(t *testing.T) {
	// Each of these expressions fails if it is evaluated, and the first would not end.
	const endless = `"${"1e600000000" + 0} "`
	text := "variable \"v\" {}\nlocals {\na = file(" + endless + ")\nb = nothing(1)\n}\n" + inGroup("count = local.b")
	for _, note := range []string{"", "scaled g from 1 to 3"} {
		got, err := Standalone(&pb.Version{
			Note:   note,
			Spec:   &pb.JobSpec{Namespace: "team", Groups: []*pb.Group{{Name: "g", Count: 3}}},
			Source: &pb.Source{Text: text, Variables: map[string]string{"v": "nothing(2)"}, Files: map[string]string{"f": "x"}},
		})
		expect.NoError(t, err)
		expect.Contains(t, got, "default = nothing(2)", `namespace = "team"`, "local.muster_files["+endless+"]")
		if pinned := strings.Contains(got, "count = 3"); pinned != (note != "") {
			t.Errorf("with the note %q:\n%s", note, got)
		}
	}
}

func TestStandaloneLeavesCountsThatItCanSeeAreRight(t *testing.T) {
	group := func(name, count string) string {
		return "group \"" + name + "\" {\n" + count + "\ntask \"t\" {\n" + driverAndConfig + "\n}\n}\n"
	}
	text := "variable \"given\" {}\nvariables { fixed = 4 }\n" + inJob(
		group("a", "count = var.given")+group("b", "count = var.fixed")+group("c", "")+group("d", "count = 2 * 3"))
	file := mustRead(t, text, Inputs{Vars: []string{"given=5"}})

	submitted := expectStandalone(t, &pb.Version{Source: file.Source, Spec: file.Spec})
	expect.Contains(t, submitted, "count = var.given", "count = var.fixed", "count = 2 * 3")

	reverted := expectStandalone(t, &pb.Version{Source: file.Source, Spec: file.Spec, Note: "reverted to version 0"})
	expect.Contains(t, reverted, "count = var.given", "count = var.fixed", "count = 6")
	if strings.Contains(reverted, "count = 1") {
		t.Errorf("the default count was written in:\n%s", reverted)
	}
}

func TestStandaloneDoesNotRepeatAFileWithoutBound(t *testing.T) {
	content := strings.Repeat("x", job.MaxSize/2)
	calls := inJob("region = [" + strings.Repeat(`file("f"),`, 100) + "file()]")
	text, err := Standalone(&pb.Version{
		Spec:   &pb.JobSpec{Namespace: job.DefaultNamespace},
		Source: &pb.Source{Text: calls, Files: map[string]string{"f": content}},
	})
	expect.NoError(t, err)
	if len(text) > 2*job.MaxSize {
		t.Errorf("the text has grown to %d bytes", len(text))
	}
}
