package jobspec

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/unicode/norm"
	"google.golang.org/protobuf/proto"

	"muster/internal/testing/expect"
	"muster/pb"
)

func examples(tb testing.TB) map[string]string {
	paths, _ := filepath.Glob("../../../examples/*.hcl")
	if len(paths) == 0 {
		tb.Fatal("there are no examples")
	}
	texts := map[string]string{}
	for _, path := range paths {
		content, err := ReadFile(path)
		expect.NoError(tb, err)
		texts[filepath.Base(path)] = string(content)
	}
	return texts
}

func TestExamplesReadTheSameHoweverTheyAreSaved(t *testing.T) {
	utf16 := func(order unicode.Endianness, text string) string {
		encoded, err := unicode.UTF16(order, unicode.UseBOM).NewEncoder().String(text)
		expect.NoError(t, err)
		return encoded
	}
	for name, text := range examples(t) {
		t.Run(name, func(t *testing.T) {
			in := Inputs{Dir: "../../../examples"}
			job := mustRead(t, text, in)
			if len(job.Warnings) > 0 {
				t.Error(job.Warnings)
			}
			expectSelfContained(t, job)
			crlf := strings.ReplaceAll(text, "\n", "\r\n")
			for _, saved := range []string{
				crlf, "\ufeff" + crlf, utf16(unicode.LittleEndian, crlf), utf16(unicode.BigEndian, text),
				strings.ReplaceAll(text, "\n", "\r"), strings.TrimSpace(text),
			} {
				expectSpec(t, job.Spec, mustRead(t, saved, in).Spec)
			}
		})
	}
}

func TestTextReadsTheSameHoweverItIsSaved(t *testing.T) {
	const data = "# größe\nname = \"café\"\n\tport = {{ env \"NOMAD_PORT_http\" }}\n"
	clean := inTask("  meta { owner = \"Zoë\" } # ¿qué?\n  template {\n    destination = \"local/é\"\n    data = <<EOF\n" + data + "EOF\n  }")
	want := mustRead(t, clean, Inputs{}).Spec
	if task := want.Groups[0].Tasks[0]; task.Templates[0].Data != data || task.Meta["owner"] != "Zoë" {
		t.Errorf("got %v", task)
	}
	for _, saved := range []string{
		"\ufeff" + strings.ReplaceAll(clean, "\n", "\r\n"), strings.ReplaceAll(clean, "  ", "\t"), norm.NFD.String(clean),
	} {
		expectSpec(t, want, mustRead(t, saved, Inputs{}).Spec)
	}
}

func TestDynamicBlocksCannotMultiplyWithoutBound(t *testing.T) {
	dynamic := func(kind, content string) string {
		return fmt.Sprintf("dynamic %q {\nfor_each = range(100)\nlabels = [\"n${%[1]s.key}\"]\ncontent {\n%s\n}\n}", kind, content)
	}
	unlabelled := func(kind, content string) string {
		return fmt.Sprintf("dynamic %q {\nfor_each = range(100)\ncontent {\n%s\n}\n}", kind, content)
	}
	for _, text := range []string{
		inJob(dynamic("group", dynamic("task", runs+"\n"+unlabelled("service", unlabelled("meta", ""))))),
		inTask(unlabelled("env", numbered(10_000, "A%d = 1"))),
	} {
		expect.Contains(t, problemsOf(text, Inputs{}), "more than the limit of 10000 blocks or 2 MiB")
	}
}

func TestStandaloneKeepsTheCountsOfDynamicGroups(t *testing.T) {
	job := mustRead(t, inJob("dynamic \"group\" {\nfor_each = { a = 2, b = 3 }\nlabels = [group.key]\ncontent {\ncount = group.value\ntask \"t\" {\n"+runs+"\n}\n}\n}"), Inputs{})
	scaled := proto.CloneOf(job.Spec)
	scaled.Groups[1].Count = 7
	expectStandalone(t, &pb.Version{Source: job.Source, Spec: scaled})
}

func TestCommandRunsInItsImageOrAsTheNodeCan(t *testing.T) {
	task := func(c Command) *pb.Task {
		c.Name, c.Type, c.Count = "j", "service", 1
		return mustRead(t, c.File(), Inputs{}).Spec.Groups[0].Tasks[0]
	}
	if d := task(Command{Image: "redis:7"}).GetDocker(); d.GetImage() != "redis:7" || d.Command != "" {
		t.Errorf("got %v", d)
	}
	if d := task(Command{Image: "alpine", Argv: []string{"echo", "a"}}).GetDocker(); d.GetCommand() != "echo" || !slices.Equal(d.Args, []string{"a"}) {
		t.Errorf("got %v", d)
	}
	for want, offered := range map[string][]string{"raw_exec": {"exec", "raw_exec"}, "exec": {"exec"}} {
		if got := task(Command{Argv: []string{"date"}}).On(&pb.NodeInfo{Drivers: offered}).DriverName(); got != want {
			t.Errorf("a node with %v runs it with %s", offered, got)
		}
	}
}

func TestUnreadableFileIsExplained(t *testing.T) {
	for text, want := range map[string]string{
		" \n":                   "j.hcl: the file is empty",
		"a = <<-EOF \nb\nEOF":   "j.hcl:1: a heredoc opens with",
		"\x1b[32mjob":           "1 | \ufffd[32mjob",
		"# to do\n":             "j.hcl: there is no job",
		`{"Job": {}}`:           "j.hcl: this looks like JSON",
		"\x7fELF\x00":           "j.hcl: this is a binary file",
		"\n# caf\xe9\n":         "j.hcl:2: this line is not valid UTF-8",
		"\ufeff\n# caf\xe9\n":   "j.hcl:2: this line is not valid UTF-8",
		inTask("") + inTask(""): "a file holds one job",
	} {
		expect.Contains(t, problemsOf(text, Inputs{}), want)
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
	task := "task \"t%d\" {\n" + runs + "\n}"
	group := func(text string) string { return inGroup(text + "\n" + numbered(1, task)) }
	local := func(expr string) string { return "locals {\na = " + expr + "\n}\n" + inTask("") }
	setting := func(in func(string) string, format string) func(int) string {
		return func(n int) string { return in(fmt.Sprintf(format, n)) }
	}
	for _, c := range []struct {
		most int
		job  func(n int) string
		want string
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
		expect.Contains(t, problemsOf(c.job(c.most), Inputs{}), "<nil>")
		expect.Contains(t, problemsOf(c.job(c.most+1), Inputs{}), c.want)
	}
}

func TestSizeCountsAllThatAJobBrings(t *testing.T) {
	dir, most := t.TempDir(), strings.Repeat("x", MaxSize*2/3)
	for name, content := range map[string]string{"a": most, "b": most, "huge": most + most} {
		expect.NoError(t, os.WriteFile(filepath.Join(dir, name), []byte(content), 0o600))
	}
	in := Inputs{Dir: dir}
	mustRead(t, inTask(`env { A = file("a") }`), in)
	for _, text := range []string{
		inTask("# " + most + most),
		inTask(`env { A = md5(file("huge")) }`),
		inTask(`env { A = [md5(file("a")), md5(file("b"))][0] }`),
		inTask(`env = { A = file("a"), B = file("a") }`),
	} {
		expect.Contains(t, problemsOf(text, in), "limit of 1 MiB")
	}
	_, err := Parse(&pb.Source{Text: inTask(""), Variables: map[string]string{"a": most, "b": most}})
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
		got := problemsOf("locals {\nbig = "+megabyte+"\na = "+expr+"\n}\n"+inTask(""), Inputs{})
		expect.Contains(t, got, "j.hcl:3: ", "limit of 16 MiB")
	}
}

func TestOnlyASmallFileThatComputesNothingIsPlain(t *testing.T) {
	for text, want := range map[string]bool{
		inTask(`env = { A = "on ${node.unique.name}", B = NOMAD_TASK_NAME, C = 1 }`): true,
		inTask("# " + strings.Repeat("x", maxPlain)):                                 false,
		inTask(`env { A = upper("a") }`):                                             false,
		inTask(`env { A = "${"1" + 1}" }`):                                           false,
		inTask(`env = { (1 + 1) = 1 }`):                                              false,
		inTask(`env = { for a in ["a"] : a => a }`):                                  false,
		inTask(`dynamic "env" {}`):                                                   false,
		"locals {}\n" + inTask(""):                                                   false,
		`variable "a" {}`:                                                            false,
	} {
		r := newReader(&pb.Source{Text: text})
		if got := r.plain(r.parse("j.hcl", text)); got != want {
			t.Errorf("plain is %v for %.200s", got, text)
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
	job := "variable \"n\" {\ntype = number\ndefault = 1\n}\n" + inTask(`env { N = var.n }`)
	for _, in := range []Inputs{
		{Vars: []string{"n=" + huge}}, {Vars: []string{"n=Inf"}},
		varFile("number.hcl", "n = "+huge), varFile("text.hcl", `n = "`+huge+`"`), varFile("number.json", `{"n": `+huge+`}`),
	} {
		expect.Contains(t, problemsOf(job, in), "out of range")
	}
}

func TestLeaderReadsNoFileOfItsOwn(t *testing.T) {
	path := filepath.Join(t.TempDir(), "secret")
	expect.NoError(t, os.WriteFile(path, []byte("x"), 0o600))
	_, err := Parse(&pb.Source{Text: inTask(fmt.Sprintf("env { A = file(%q) }", path))})
	expect.Contains(t, fmt.Sprint(err), "was not sent with the job")
}

func TestOnlyTheFirstProblemsAreReported(t *testing.T) {
	_, err := Read("j.hcl", []byte(inTask(numbered(50, "unheard_of_%d = 1"))), Inputs{})
	if e, ok := errors.AsType[*Error](err); !ok || len(e.Problems) != 10 || e.Problems[0].Line != 4 || e.Problems[9].Line != 13 {
		t.Errorf("got %v", err)
	}
}

func TestStandaloneKeepsCommentsAndScaledCounts(t *testing.T) {
	task := "task \"t\" {\n" + runs + "\n}\n"
	job := mustRead(t, inJob("group \"a\" {\ncount = 1 + 1 # why\n"+task+"}\ngroup \"b\" { # how\n"+task+"}\n"+task), Inputs{})
	scaled := proto.CloneOf(job.Spec)
	for i, count := range []uint32{5, 0, 7} {
		scaled.Groups[i].Count = count
	}
	expect.Contains(t, expectStandalone(t, &pb.Version{Source: job.Source, Spec: scaled}), "# why", "# how")
}

// awkward are texts that mean something in HCL.
var awkward = []string{
	"", " ", `"`, `\`, `\n`, "a\nb\r\n\t", "}\n}", "# no", "<<EOF", "日本 🙂", "\x1b\u2028\ufeff", "$HOME", "$", "$$", "%", "%%",
	`${file("x")}`, "${", "$${x}", "$$${x}", "%{ if true }", "%%{x}", "$%{x}", "%${x}",
}

func TestCommandLineStaysText(t *testing.T) {
	for _, word := range awkward {
		argv := []string{"echo" + word, word, "a" + word + "b"}
		job := mustRead(t, Command{Name: `a "${job}"`, Type: "service", Count: 1, Argv: argv}.File(), Inputs{})
		config := job.Spec.Groups[0].Tasks[0].GetRawExec()
		if got := append([]string{config.Command}, config.Args...); !slices.Equal(got, argv) || job.Spec.Name != `a "${job}"` || len(job.Warnings) > 0 {
			t.Errorf("%q became %q in job %q, with warnings %v", argv, got, job.Spec.Name, job.Warnings)
		}
	}
}

func TestVariablesAndFilesStayText(t *testing.T) {
	dir := t.TempDir()
	for _, word := range awkward {
		expect.NoError(t, os.WriteFile(filepath.Join(dir, "f"), []byte(word), 0o600))
		job := mustRead(t, "variable \"v\" {}\n"+inTask(`env = { V = var.v, F = file("f") }`), Inputs{Dir: dir, Vars: []string{"v=" + word}})
		if env := job.Spec.Groups[0].Tasks[0].Env; env["V"] != word || env["F"] != word {
			t.Errorf("%q became %q", word, env)
		}
		expectSelfContained(t, job)
	}
}

func TestFunctions(t *testing.T) {
	for expr, want := range map[string]string{
		`format("%03d-%s", 7, upper("a"))`:                                                    "007-A",
		`join(",", formatlist("%s!", ["a", "b"]))`:                                            "a!,b!",
		`replace(regex_replace("a1", "[0-9]", "-"), "a", "b")`:                                "b-",
		`indent(2, "a\nb")`:                                                                   "a\n  b",
		`length(setproduct([1, 2], [3, 4]))`:                                                  "4",
		`jsonencode([length("né"), length({ a = 1 }), length([])])`:                           "[2,1,0]",
		`startswith("ab", "a") && endswith("ab", "b")`:                                        "true",
		`strcontains("a", "abc")`:                                                             "false",
		`"${base64encode("é?>")} ${base64decode("aGk=")}"`:                                    "w6k/Pg== hi",
		`urlencode("a b&c")`:                                                                  "a+b%26c",
		`join(" ", [for s in [md5(""), sha1(""), sha256(""), sha512("")] : substr(s, 0, 4)])`: "d41d da39 e3b0 cf83",
		`"${dirname("a/b/c")} ${basename("a/b/c")}"`:                                          "a/b c",
		`yamldecode("a: [x]").a[0]`:                                                           "x",
		`try(base64decode("/w=="), "not text")`:                                               "not text",
		`can(length(1))`:                                                                      "false",
		`uuidv4() != uuidv4() && can(timeadd(timestamp(), "1h"))`:                             "true",
		`index(["a", "b"], "b")`:                                                              "1",
		`"%{ for x in [1, 2] }${x};%{ endfor }%{ if true }y%{ endif }"`:                       "1;2;y",
	} {
		job, err := Read("j.hcl", []byte(inTask("env { A = "+expr+" }")), Inputs{})
		if err != nil {
			t.Error(err)
		} else if got := job.Spec.Groups[0].Tasks[0].Env["A"]; got != want {
			t.Errorf("%s = %q, want %q", expr, got, want)
		}
	}
}

var transcribed = regexp.MustCompile(`(?ms)^(read|job|group|task|docker)\b[^\n]*\n(.*?)^----`)

// The fuzzer is given Parse, which cannot be led to read a file.
func FuzzParse(f *testing.F) {
	for _, text := range examples(f) {
		f.Add(text, `"a"`)
	}
	f.Add("variable \"v\" {}\nlocals { l = [for x in var.v : upper(x)] }\n"+inTask(`env { A = "${local.l[0]} ${file("f")} ${node.name}" }`), `["a"]`)
	transcripts, _ := filepath.Glob("testdata/*.txt")
	for _, path := range transcripts {
		content, err := os.ReadFile(path)
		expect.NoError(f, err)
		for _, m := range transcribed.FindAllStringSubmatch(string(content), -1) {
			f.Add(wrapped(m[1], m[2]), `"a"`)
		}
	}
	f.Fuzz(func(t *testing.T, text, variable string) {
		source := &pb.Source{Filename: "j.hcl", Text: text, Files: map[string]string{"f": "content"}}
		if strings.Contains(text, `variable "v"`) {
			source.Variables = map[string]string{"v": variable}
		}
		job, err := Parse(source)
		if e, ok := errors.AsType[*Error](err); err != nil && (!ok || len(e.Problems) == 0) {
			t.Fatalf("an error with no problem in it: %#v", err)
		}
		if err == nil && !strings.Contains(text, "uuidv4") && !strings.Contains(text, "timestamp") {
			expectSelfContained(t, job)
		}
	})
}
