package hcl

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"muster/internal/job"
	"muster/internal/testing/expect"
	"muster/pb"
)

func TestDynamicBlocksCannotMultiplyWithoutBound(t *testing.T) {
	dynamic := func(kind, content string) string {
		return fmt.Sprintf("dynamic %q {\nfor_each = range(100)\nlabels = [\"n${%[1]s.key}\"]\ncontent {\n%s\n}\n}", kind, content)
	}
	unlabelled := func(kind, content string) string {
		return fmt.Sprintf("dynamic %q {\nfor_each = range(100)\ncontent {\n%s\n}\n}", kind, content)
	}
	for _, text := range []string{
		inJob(dynamic("group", dynamic("task", driverAndConfig+"\n"+unlabelled("service", unlabelled("meta", ""))))),
		inTask(unlabelled("env", numbered(10_000, "A%d = 1"))),
	} {
		expect.Contains(t, errorText(text, Inputs{}), "more than the limit of 10000 blocks or 2 MiB")
	}
}

// numbered returns n lines of the format, each with its number.
func numbered(n int, format string) string {
	var lines strings.Builder
	for i := range n {
		fmt.Fprintf(&lines, format+"\n", i)
	}
	return lines.String()
}

func TestEachLimitIsExact(t *testing.T) {
	task := "task \"t%d\" {\n" + driverAndConfig + "\n}"
	group := func(text string) string { return inGroup(text + "\n" + numbered(1, task)) }
	local := func(expr string) string { return "locals {\na = " + expr + "\n}\n" + inTask("") }
	setting := func(in func(string) string, format string) func(int) string {
		return func(n int) string { return in(fmt.Sprintf(format, n)) }
	}
	for _, c := range []struct {
		limit int
		text  func(n int) string
		want  string
	}{
		{100, func(n int) string { return inJob(numbered(n, task)) }, "more than 100"},
		{32, func(n int) string { return inGroup(numbered(n, task)) }, "more than 32"},
		{32, func(n int) string { return group("network {\n" + numbered(n, `port "p%d" {}`) + "}") }, "more than 32"},
		{32, func(n int) string {
			return group(numbered(n, "service {\nport = 8%d\ncheck { type = \"tcp\" }\n}"))
		}, "more than 32 checks"},
		{100, func(n int) string { return group(numbered(n, `volume "v%d" { source = "s" }`)) }, "more than 100"},
		{100, func(n int) string { return inTask(numbered(n, `artifact { source = "http://a/%d" }`)) }, "more than 100"},
		{1000, func(n int) string { return inTask(numbered(n, `env { A%d = 1 }`)) }, "more than 1000"},
		{128, func(n int) string { return strings.Replace(inTask(""), `"g"`, `"`+strings.Repeat("g", n)+`"`, 1) }, "1 to 128 bytes"},
		{64, func(n int) string { return local(strings.Repeat("[", n-1) + strings.Repeat("]", n-1)) }, "more than 64 deep"},
		{5000, func(n int) string { return local("[" + strings.Repeat("-1,", n) + "]") }, "more than 5000 operators"},
		{1_000_000, setting(group, "count = %d"), "from 0 to 1000000"},
		{65535, setting(group, "network {\nport \"p\" { static = %d }\n}"), "to 65535"},
		{100, setting(group, "reschedule {\nattempts = %d\ninterval = \"1h\"\n}"), "from 0 to 100"},
		{1 << 26, setting(inTask, "resources { memory = %d }"), "from 1 to 67108864"},
		{1000, setting(inTask, "logs { max_files = %d }"), "from 1 to 1000"},
		{2048, setting(inTask, "logs { max_file_size = %d }"), "from 1 to 2048"},
		{87600, setting(inTask, `kill_timeout = "%dh"`), "ten years"},
	} {
		expect.Contains(t, errorText(c.text(c.limit), Inputs{}), "<nil>")
		expect.Contains(t, errorText(c.text(c.limit+1), Inputs{}), c.want)
	}
}

func TestSizeCountsAllThatAJobBrings(t *testing.T) {
	dir := t.TempDir()
	large := strings.Repeat("x", job.MaxSize*2/3)
	for name, content := range map[string]string{"a": large, "b": large, "huge": large + large} {
		expect.NoError(t, os.WriteFile(filepath.Join(dir, name), []byte(content), 0o600))
	}
	in := Inputs{Dir: dir}
	mustRead(t, inTask(`env { A = file("a") }`), in)
	for _, text := range []string{
		inTask("# " + large + large),
		inTask(`env { A = md5(file("huge")) }`),
		inTask(`env { A = [md5(file("a")), md5(file("b"))][0] }`),
		inTask(`env = { A = file("a"), B = file("a") }`),
	} {
		expect.Contains(t, errorText(text, in), "limit of 1 MiB")
	}
	_, err := Parse(&pb.Source{Text: inTask(""), Variables: map[string]string{"a": large, "b": large}})
	expect.Contains(t, fmt.Sprint(err), "limit of 1 MiB")
}

// The leader evaluates what it is sent, so a slip here would cost the cluster its leader.
func TestSmallFileCannotExpandWithoutBound(t *testing.T) {
	const megabyte = `format("%1000000s", "")`
	for _, expr := range []string{
		`format("%999999999s", "")`,
		`indent(999999999, "a\nb")`,
		`formatlist("%1000000s", range(1000))`,
		`join(` + megabyte + `, range(1000))`,
		`replace(` + megabyte + `, " ", ` + megabyte + `)`,
		`regex_replace(` + megabyte + `, " ", ` + megabyte + `)`,
		`setproduct(range(1000), range(1000), range(1000))`,
		`try([for a in range(1000) : [for b in range(1000) : local.big]], "")`,
		`length({ for a in range(1000) : "${a}${local.big}" => 1 })`,
		`length("` + strings.Repeat("${local.big}", 100) + `")`,
		`"n${tonumber("1e600000000")}"`,
		`upper(tonumber("1e600000000"))`,
		`true ? -"1e-600000000" : ""`,
		`{ (-"1e600000000") = 1 }`,
		`{ a = 1 }[-"1e600000000"]`,
		`length(jsonencode([` + strings.Repeat("local.big, ", 100) + `]))`,
		`length(concat(` + strings.Repeat("[local.big], ", 100) + `))`,
	} {
		got := errorText("locals {\nbig = "+megabyte+"\na = "+expr+"\n}\n"+inTask(""), Inputs{})
		expect.Contains(t, got, "j.hcl:3: ", "limit of 16 MiB")
	}
}

func TestOnlyASmallFileThatComputesNothingIsTrivial(t *testing.T) {
	for text, want := range map[string]bool{
		inTask(`env = { A = "on ${node.unique.name}", B = NOMAD_TASK_NAME, C = 1 }`): true,
		inTask("# " + strings.Repeat("x", maxTrivialSize)):                           false,
		inTask(`env { A = upper("a") }`):                                             false,
		inTask(`env { A = "${"1" + 1}" }`):                                           false,
		inTask(`env = { (1 + 1) = 1 }`):                                              false,
		inTask(`env = { for a in ["a"] : a => a }`):                                  false,
		inTask(`dynamic "env" {}`):                                                   false,
		"locals {}\n" + inTask(""):                                                   false,
		`variable "a" {}`:                                                            false,
	} {
		r := newReader(&pb.Source{Text: text})
		if got := r.isTrivial(r.parse("j.hcl", text)); got != want {
			t.Errorf("isTrivial is %v for %.200s", got, text)
		}
	}
}

func TestLookingAtALargeValueIsFree(t *testing.T) {
	mustRead(t, `locals { table = { big = format("%100000s", ""), small = "x" } }`+"\n"+
		inTask(`env { A = join("", [for i in range(500) : lookup(local.table, "small", "")]) }`), Inputs{})
}

func TestNumberTooLongToWriteOutIsRefused(t *testing.T) {
	const huge = "1e600000000"
	dir := t.TempDir()
	varFile := func(name, content string) Inputs {
		expect.NoError(t, os.WriteFile(filepath.Join(dir, name), []byte(content), 0o600))
		return Inputs{VarFiles: []string{filepath.Join(dir, name)}}
	}
	text := "variable \"n\" {\ntype = number\ndefault = 1\n}\n" + inTask(`env { N = var.n }`)
	for _, in := range []Inputs{
		{Vars: []string{"n=" + huge}}, {Vars: []string{"n=Inf"}},
		varFile("number.hcl", "n = "+huge), varFile("text.hcl", `n = "`+huge+`"`), varFile("number.json", `{"n": `+huge+`}`),
	} {
		expect.Contains(t, errorText(text, in), "out of range")
	}
}
