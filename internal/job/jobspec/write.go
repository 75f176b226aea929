package jobspec

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/hashicorp/hcl/v2"
	"github.com/hashicorp/hcl/v2/hclsyntax"
	"github.com/zclconf/go-cty/cty"

	"muster/pb"
)

func quoted(s string) string { return literalOf(cty.StringVal(s)) }

// Standalone returns a job file that gives a version's spec with no other input.
// It is the submitted text, with the variables that were given written in as
// defaults, the files that were read written out, and counts as they were scaled.
func Standalone(v *pb.Version) (string, error) {
	job, err := Parse(v.Source)
	if err != nil {
		return "", err
	}
	// Two rounds, because an edit of the first may cover one of the second.
	text := rewrite(v.Source.Text, func(e *editor, body *hclsyntax.Body) {
		for _, b := range body.Blocks {
			e.pinVariables(b, v.Source.Variables)
			if b.Type == "job" {
				e.pinJob(b, job.Spec, v.Spec)
			}
		}
	})
	return rewrite(text, func(e *editor, body *hclsyntax.Body) { e.inlineFiles(body, v.Source.Files) }), nil
}

// editor changes parts of a text and leaves the rest, comments included, as typed.
type editor struct {
	text  string
	edits []edit
}

type edit struct {
	from, to int
	text     string
}

func rewrite(text string, change func(*editor, *hclsyntax.Body)) string {
	file, _ := hclsyntax.ParseConfig([]byte(text), "", hcl.InitialPos) // it has been read before
	e := &editor{text: text}
	change(e, file.Body.(*hclsyntax.Body))
	slices.SortStableFunc(e.edits, func(a, b edit) int { return cmp.Compare(a.from, b.from) })
	var out strings.Builder
	at := 0
	for _, edit := range e.edits {
		out.WriteString(text[at:edit.from] + edit.text)
		at = edit.to
	}
	return out.String() + text[at:]
}

func (e *editor) replace(r hcl.Range, text string) {
	e.edits = append(e.edits, edit{r.Start.Byte, r.End.Byte, text})
}

func (e *editor) insert(at hcl.Pos, text string) { e.replace(hcl.Range{Start: at, End: at}, text) }

// set gives a block's setting a value, whether or not it had one.
func (e *editor) set(b *hclsyntax.Block, name, literal string) {
	if attr := b.Body.Attributes[name]; attr != nil {
		e.replace(attr.SrcRange, name+" = "+literal)
		return
	}
	indent := strings.Repeat(" ", b.TypeRange.Start.Column-1)
	e.insert(b.OpenBraceRange.End, fmt.Sprintf("\n%s  %s = %s", indent, name, literal))
	if b.OpenBraceRange.Start.Line == b.CloseBraceRange.Start.Line || !e.lineEndsAt(b.OpenBraceRange.End) {
		e.insert(b.OpenBraceRange.End, "\n"+indent+" ")
		e.insert(b.CloseBraceRange.Start, "\n"+indent)
	}
}

func (e *editor) lineEndsAt(at hcl.Pos) bool {
	return strings.HasPrefix(strings.TrimLeft(e.text[at.Byte:], " \t"), "\n")
}

func (e *editor) pinVariables(b *hclsyntax.Block, values map[string]string) {
	for name, literal := range values {
		if b.Type == "variable" && b.Labels[0] == name {
			e.set(b, "default", literal)
		} else if b.Type == "variables" && b.Body.Attributes[name] != nil {
			e.set(b, name, literal)
		}
	}
}

func (e *editor) pinJob(job *hclsyntax.Block, asWritten, spec *pb.JobSpec) {
	if job.Body.Attributes["namespace"] == nil && spec.Namespace != DefaultNamespace {
		e.set(job, "namespace", quoted(spec.Namespace))
	}
	for _, b := range job.Body.Blocks {
		if b.Type == "dynamic" && kindOf(b) == "group" {
			e.pinCounts(b, asWritten, spec)
		}
		if b.Type != "group" && b.Type != "task" {
			continue
		}
		count := spec.Group(b.Labels[0]).GetCount()
		switch {
		case count == asWritten.Group(b.Labels[0]).GetCount():
		case b.Type == "group":
			e.set(b, "count", strconv.Itoa(int(count)))
		default:
			e.insert(b.TypeRange.Start, fmt.Sprintf("group %s {\n  count = %d\n  ", quoted(b.Labels[0]), count))
			e.insert(b.CloseBraceRange.End, "\n  }")
		}
	}
}

// pinCounts has the groups of a dynamic block look up their counts, if any was scaled.
func (e *editor) pinCounts(dynamic *hclsyntax.Block, asWritten, spec *pb.JobSpec) {
	counts, scaled := map[string]cty.Value{}, false
	for _, g := range spec.Groups {
		counts[g.Name], scaled = cty.NumberUIntVal(uint64(g.Count)), scaled || g.Count != asWritten.Group(g.Name).GetCount()
	}
	labels := dynamic.Body.Attributes["labels"].SrcRange
	_, list, _ := strings.Cut(e.text[labels.Start.Byte:labels.End.Byte], "=")
	for _, content := range dynamic.Body.Blocks {
		if scaled {
			e.set(content, "count", fmt.Sprintf("%s[(%s)[0]]", literalOf(cty.ObjectVal(counts)), strings.TrimSpace(list)))
		}
	}
}

// inlineFiles turns each call that reads the disk into a look-up in a table.
func (e *editor) inlineFiles(body *hclsyntax.Body, files map[string]string) {
	contents := map[string]cty.Value{}
	for path, content := range files {
		contents[path] = cty.StringVal(content)
	}
	const table = "local.muster_files"
	hclsyntax.VisitAll(body, func(node hclsyntax.Node) hcl.Diagnostics { //nolint:errcheck // the visitor returns none
		call, ok := node.(*hclsyntax.FunctionCallExpr)
		if !ok || len(files) == 0 {
			return nil
		}
		switch opening := hcl.RangeBetween(call.NameRange, call.OpenParenRange); call.Name {
		case "file":
			if path, diags := call.Args[0].Value(nil); !diags.HasErrors() && path.Type() == cty.String && contents[path.AsString()] != cty.NilVal {
				e.replace(call.Range(), literalOf(contents[path.AsString()]))
				return nil
			}
			e.replace(opening, table+"[")
			e.replace(call.CloseParenRange, "]")
		case "fileexists":
			e.replace(opening, "contains(keys("+table+"), ")
		}
		return nil
	})
	if slices.ContainsFunc(e.edits, func(e edit) bool { return strings.Contains(e.text, table) }) {
		e.edits = append(e.edits, edit{len(e.text), len(e.text), "\nlocals {\n  muster_files = " + literalOf(cty.ObjectVal(contents)) + "\n}\n"})
	}
}
