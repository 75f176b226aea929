package hcl

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/hashicorp/hcl/v2"
	"github.com/hashicorp/hcl/v2/hclsyntax"
	"github.com/zclconf/go-cty/cty"

	"muster/internal/job"
	"muster/pb"
)

// Standalone returns a job file that gives a version's spec with no other input.
// It is the submitted text, with the variables that were given written in as
// defaults, the files that were read written out, and counts as they were scaled.
//
// It evaluates nothing, because any viewer can have the leader call it. A text
// that needs no edit is not even parsed.
func Standalone(v *pb.Version) (string, error) {
	source := v.Source
	text := source.GetText()
	var err error

	// Only a version that the cluster made has a note, and only such a one can have been scaled.
	mayBeScaled := v.Note != ""
	if mayBeScaled || len(source.GetVariables()) > 0 || v.Spec.Namespace != job.DefaultNamespace {
		text, err = rewrite(text, func(e *editor) { e.pinInputs(v, mayBeScaled) })
	}
	// This is a round of its own, because an edit of the first may cover one of the second.
	if err == nil && len(source.GetFiles()) > 0 {
		text, err = rewrite(text, func(e *editor) { e.inlineFiles(source.Files) })
	}
	return text, err
}

// editor changes parts of a text and leaves the rest, comments included, as typed.
type editor struct {
	text  string
	body  *hclsyntax.Body
	edits []edit
}

// edit replaces the bytes from start up to end.
type edit struct {
	start, end int
	text       string
}

func rewrite(text string, change func(*editor)) (string, error) {
	file, diags := hclsyntax.ParseConfig([]byte(text), "", hcl.InitialPos)
	if diags.HasErrors() {
		return "", fmt.Errorf("parsing the stored job file: %w", diags)
	}
	e := &editor{text: text, body: file.Body.(*hclsyntax.Body)}
	change(e)

	slices.SortStableFunc(e.edits, func(a, b edit) int { return cmp.Compare(a.start, b.start) })
	var out strings.Builder
	copied := 0
	for _, edit := range e.edits {
		out.WriteString(text[copied:edit.start])
		out.WriteString(edit.text)
		copied = edit.end
	}
	out.WriteString(text[copied:])
	return out.String(), nil
}

func (e *editor) replace(r hcl.Range, text string) {
	e.edits = append(e.edits, edit{start: r.Start.Byte, end: r.End.Byte, text: text})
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
	// What followed the opening brace on its line needs a line of its own.
	if b.OpenBraceRange.Start.Line == b.CloseBraceRange.Start.Line || !e.lineEndsAt(b.OpenBraceRange.End) {
		e.insert(b.OpenBraceRange.End, "\n"+indent+" ")
		e.insert(b.CloseBraceRange.Start, "\n"+indent)
	}
}

func (e *editor) lineEndsAt(at hcl.Pos) bool {
	return strings.HasPrefix(strings.TrimLeft(e.text[at.Byte:], " \t"), "\n")
}

func quoted(s string) string { return literalOf(cty.StringVal(s)) }

// pinInputs writes in what the version got from outside its text: variables, the namespace and counts.
func (e *editor) pinInputs(v *pb.Version, mayBeScaled bool) {
	inputs := v.Source.Variables
	// numbers holds each variable that is known to be a whole number, in decimal.
	numbers := map[string]string{}
	pin := func(b *hclsyntax.Block, setting, variable string) {
		if literal, given := inputs[variable]; given {
			e.set(b, setting, literal)
			numbers[variable] = strings.Trim(literal, `"`)
		} else if attr := b.Body.Attributes[setting]; attr != nil {
			numbers[variable] = writtenNumber(attr.Expr, nil)
		}
	}
	for _, b := range e.body.Blocks {
		switch b.Type {
		case "variable":
			pin(b, "default", b.Labels[0])
		case "variables":
			for name := range b.Body.Attributes {
				pin(b, name, name)
			}
		}
	}

	for _, b := range e.body.Blocks {
		if b.Type != "job" {
			continue
		}
		if b.Body.Attributes["namespace"] == nil && v.Spec.Namespace != job.DefaultNamespace {
			e.set(b, "namespace", quoted(v.Spec.Namespace))
		}
		if mayBeScaled {
			e.pinCounts(b, v.Spec, numbers)
		}
	}
}

// writtenNumber returns, in decimal, the whole number that an expression can be
// seen to be: a literal, or a variable in numbers. For any other it returns "".
func writtenNumber(expr hclsyntax.Expression, numbers map[string]string) string {
	switch expr := expr.(type) {
	case *hclsyntax.LiteralValueExpr:
		if expr.Val.Type() != cty.Number {
			return ""
		}
		if n, exact := wholeNumber(expr.Val); exact {
			return strconv.FormatInt(n, 10)
		}
	case *hclsyntax.ScopeTraversalExpr:
		if name, ok := strings.CutPrefix(dottedName(expr), "var."); ok && len(expr.Traversal) == 2 {
			return numbers[name]
		}
	}
	return ""
}

// writtenCount is writtenNumber for the count in the body of a group.
func writtenCount(group *hclsyntax.Body, numbers map[string]string) string {
	if attr := group.Attributes["count"]; attr != nil {
		return writtenNumber(attr.Expr, numbers)
	}
	return strconv.Itoa(job.DefaultCount)
}

// pinCounts writes in the count of each group, unless the text can be seen to give it already.
func (e *editor) pinCounts(jobBlock *hclsyntax.Block, spec *pb.JobSpec, numbers map[string]string) {
	generated := map[string]uint32{} // the counts of the groups that dynamic blocks make
	for _, g := range spec.Groups {
		generated[g.Name] = g.Count
	}

	for _, b := range jobBlock.Body.Blocks {
		if b.Type != "group" && b.Type != "task" {
			continue
		}
		name := b.Labels[0]
		count := strconv.Itoa(int(spec.Group(name).GetCount()))
		delete(generated, name)
		switch {
		case count == writtenCount(b.Body, numbers):
		case b.Type == "group":
			e.set(b, "count", count)
		default:
			e.insert(b.TypeRange.Start, fmt.Sprintf("group %s {\n  count = %s\n  ", quoted(name), count))
			e.insert(b.CloseBraceRange.End, "\n  }")
		}
	}

	for _, b := range jobBlock.Body.Blocks {
		if b.Type == "dynamic" && kindOf(b) == "group" {
			e.pinGeneratedCounts(b, generated, numbers)
		}
	}
}

// pinGeneratedCounts has the groups of a dynamic block look up their counts by their labels.
func (e *editor) pinGeneratedCounts(dynamic *hclsyntax.Block, counts map[string]uint32, numbers map[string]string) {
	labels := dynamic.Body.Attributes["labels"].SrcRange
	_, list, _ := strings.Cut(e.text[labels.Start.Byte:labels.End.Byte], "=")

	for _, content := range dynamic.Body.Blocks {
		written := writtenCount(content.Body, numbers)
		table := map[string]cty.Value{}
		differs := false
		for name, count := range counts {
			table[name] = cty.NumberUIntVal(uint64(count))
			differs = differs || strconv.Itoa(int(count)) != written
		}
		if differs {
			e.set(content, "count", fmt.Sprintf("%s[(%s)[0]]", literalOf(cty.ObjectVal(table)), strings.TrimSpace(list)))
		}
	}
}

// inlineFiles replaces each call that reads the disk. A file with a literal path is
// written out in place, and any other call becomes a look-up in a table of the files.
func (e *editor) inlineFiles(files map[string]string) {
	const table = "local.muster_files"
	needsTable := false
	// A file may be named any number of times, so only so much is written in place.
	budget := job.MaxSize

	visit(e.body, func(node hclsyntax.Node) {
		call, ok := node.(*hclsyntax.FunctionCallExpr)
		if !ok || len(call.Args) != 1 {
			return
		}
		opening := hcl.RangeBetween(call.NameRange, call.OpenParenRange)
		switch call.Name {
		case "file":
			if content, ok := literalFile(call.Args[0], files); ok && len(content) <= budget {
				budget -= len(content)
				e.replace(call.Range(), quoted(content))
				return
			}
			e.replace(opening, table+"[")
			e.replace(call.CloseParenRange, "]")
			needsTable = true
		case "fileexists":
			e.replace(opening, "contains(keys("+table+"), ")
			needsTable = true
		}
	})
	if !needsTable {
		return
	}

	contents := map[string]cty.Value{}
	for path, content := range files {
		contents[path] = cty.StringVal(content)
	}
	e.insert(hcl.Pos{Byte: len(e.text)}, "\nlocals {\n  muster_files = "+literalOf(cty.ObjectVal(contents))+"\n}\n")
}

// literalFile returns the content of the file whose path an expression spells out.
func literalFile(expr hclsyntax.Expression, files map[string]string) (string, bool) {
	template, ok := expr.(*hclsyntax.TemplateExpr)
	if !ok || !isPlainString(template) {
		return "", false
	}
	path := template.Parts[0].(*hclsyntax.LiteralValueExpr).Val
	content, ok := files[path.AsString()]
	return content, ok
}
