package hcl

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/unicode/norm"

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
			file := mustRead(t, text, in)
			if len(file.Warnings) > 0 {
				t.Error(file.Warnings)
			}
			expectSelfContained(t, file)
			expectRoundTrip(t, file.Spec)

			crlf := strings.ReplaceAll(text, "\n", "\r\n")
			for _, saved := range []string{
				crlf, "\ufeff" + crlf, utf16(unicode.LittleEndian, crlf), utf16(unicode.BigEndian, text),
				strings.ReplaceAll(text, "\n", "\r"), strings.TrimSpace(text),
			} {
				expectSpec(t, file.Spec, mustRead(t, saved, in).Spec)
			}
		})
	}
}

func TestTextReadsTheSameHoweverItIsSaved(t *testing.T) {
	const data = "# größe\nname = \"café\"\n\tport = {{ env \"NOMAD_PORT_http\" }}\n"
	clean := inTask("  meta { owner = \"Zoë\" } # ¿qué?\n" +
		"  template {\n    destination = \"local/é\"\n    data = <<EOF\n" + data + "EOF\n  }")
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
		expect.Contains(t, errorText(text, Inputs{}), want)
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
	e, ok := errors.AsType[*Error](err)
	if !ok || len(e.Problems) != 10 || e.Problems[0].Line != 4 || e.Problems[9].Line != 13 {
		t.Errorf("got %v", err)
	}
}

// specialTexts are texts that mean something in HCL.
var specialTexts = []string{
	"", " ", `"`, `\`, `\n`, "a\nb\r\n\t", "}\n}", "# no", "<<EOF", "日本 🙂", "\x1b\u2028\ufeff", "$HOME", "$", "$$", "%", "%%",
	`${file("x")}`, "${", "$${x}", "$$${x}", "%{ if true }", "%%{x}", "$%{x}", "%${x}",
}

func TestVariablesAndFilesStayText(t *testing.T) {
	dir := t.TempDir()
	for _, word := range specialTexts {
		expect.NoError(t, os.WriteFile(filepath.Join(dir, "f"), []byte(word), 0o600))
		text := "variable \"v\" {}\n" + inTask(`env = { V = var.v, F = file("f") }`)
		file := mustRead(t, text, Inputs{Dir: dir, Vars: []string{"v=" + word}})
		if env := file.Spec.Groups[0].Tasks[0].Env; env["V"] != word || env["F"] != word {
			t.Errorf("%q became %q", word, env)
		}
		expectSelfContained(t, file)
	}
}

var transcriptInput = regexp.MustCompile(`(?ms)^(read|job|group|task|docker)\b[^\n]*\n(.*?)^----`)

// The fuzzer is given Parse, which cannot be led to read a file.
func FuzzParse(f *testing.F) {
	for _, text := range examples(f) {
		f.Add(text, `"a"`)
	}
	declarations := "variable \"v\" {}\nlocals { l = [for x in var.v : upper(x)] }\n"
	f.Add(declarations+inTask(`env { A = "${local.l[0]} ${file("f")} ${node.name}" }`), `["a"]`)
	transcripts, _ := filepath.Glob("testdata/*.txt")
	for _, path := range transcripts {
		content, err := os.ReadFile(path)
		expect.NoError(f, err)
		for _, m := range transcriptInput.FindAllStringSubmatch(string(content), -1) {
			f.Add(jobFileOf(m[1], m[2]), `"a"`)
		}
	}
	f.Fuzz(func(t *testing.T, text, variable string) {
		source := &pb.Source{Filename: "j.hcl", Text: text, Files: map[string]string{"f": "content"}}
		if strings.Contains(text, `variable "v"`) {
			source.Variables = map[string]string{"v": variable}
		}
		file, err := Parse(source)
		e, ok := errors.AsType[*Error](err)
		explained := ok && len(e.Problems) > 0
		if err != nil && !explained {
			t.Fatalf("an error with no problem in it: %#v", err)
		}
		if err == nil && !strings.Contains(text, "uuidv4") && !strings.Contains(text, "timestamp") {
			expectSelfContained(t, file)
		}
	})
}

func BenchmarkRead(b *testing.B) {
	everything, err := ReadFile("testdata/everything.hcl")
	expect.NoError(b, err)
	for name, text := range map[string][]byte{"least": []byte(inTask("")), "everything": everything} {
		b.Run(name, func(b *testing.B) {
			b.ReportAllocs()
			for b.Loop() {
				_, err := Read("j.hcl", text, Inputs{})
				expect.NoError(b, err)
			}
		})
	}
}
