package hcl

import (
	"maps"
	"slices"
	"strings"

	"github.com/hashicorp/hcl/v2"
	"github.com/hashicorp/hcl/v2/hclsyntax"
	"github.com/zclconf/go-cty/cty"
	"github.com/zclconf/go-cty/cty/convert"

	"muster/internal/job/redact"
)

// This file follows the values of sensitive variables through a file's expressions.
//
// Such a value has a mark, which HCL passes on to all that is computed from it. Each marked text is
// noted, and ends up in Source.sensitive. The mark is taken off when a setting gets its value.

// sensitiveMark is that mark.
type sensitiveMark struct{}

// sensitiveTexts is the texts that have been noted. The zero value has none.
type sensitiveTexts struct {
	texts map[string]bool
	// hasShort says that one is too short to be found within other text.
	hasShort bool
}

// noteResult notes the marked parts of an expression's result. A template's result needs
// no note if each of its parts can be found in it, and then only those parts are hidden.
func (s *sensitiveTexts) noteResult(expr hclsyntax.Expression, result cty.Value) {
	if _, isTemplate := expr.(*hclsyntax.TemplateExpr); len(s.texts) > 0 && (!isTemplate || s.hasShort) {
		s.note(result, false)
	}
}

// note notes the strings and the numbers in a value that are marked, or are within something that is.
func (s *sensitiveTexts) note(value cty.Value, marked bool) {
	value, marks := value.Unmark()
	marked = marked || len(marks) > 0
	switch {
	case !value.IsKnown() || value.IsNull():
	case value.CanIterateElements():
		for _, element := range value.Elements() {
			s.note(element, marked)
		}
	case marked && value.Type() != cty.Bool && !outOfRange(value):
		if text, err := convert.Convert(value, cty.String); err == nil {
			s.add(text.AsString())
		}
	}
}

func (s *sensitiveTexts) add(text string) {
	if s.texts == nil {
		s.texts = map[string]bool{}
	}
	s.texts[text] = true
	s.hasShort = s.hasShort || (text != "" && len(text) < redact.MinLength)
}

// noteParts notes the parts that a setting's text has been taken apart into, if that may have cut through a sensitive one.
func (s *sensitiveTexts) noteParts(whole string, parts ...string) {
	for _, text := range s.sorted() {
		hasIt := func(part string) bool { return strings.Contains(part, text) }
		if hasIt(whole) && !slices.ContainsFunc(parts, hasIt) {
			for _, part := range parts {
				s.add(part)
			}
			return
		}
	}
}

// sorted returns the texts, but for the empty one.
func (s *sensitiveTexts) sorted() []string {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(s.texts)), func(text string) bool { return text == "" })
}

// markSensitive returns a variable's value with the mark, and notes it.
func (s *sensitiveTexts) markSensitive(value cty.Value) cty.Value {
	s.add("") // From here on, results are looked through.
	s.note(value, true)
	return value.Mark(sensitiveMark{})
}

// unmark returns a value as a setting takes it.
func (s *sensitiveTexts) unmark(value cty.Value) cty.Value {
	if len(s.texts) > 0 {
		value, _ = value.UnmarkDeep()
	}
	return value
}

// hideIn takes the texts out of problems.
func (s *sensitiveTexts) hideIn(problems []Problem) []Problem {
	texts := s.sorted()
	for _, text := range texts { // A setting may be put in one case before it is checked.
		texts = append(texts, strings.ToUpper(text), strings.ToLower(text))
	}
	secrets := redact.New(texts)
	for i, p := range problems {
		problems[i].Message = secrets.Text(p.Message)
		problems[i].Excerpt = secrets.Text(p.Excerpt)
	}
	return problems
}

// HiddenNotice heads a file that has been written for someone who is not shown the job's secrets.
const HiddenNotice = "This is the job as it runs, with its secrets hidden. An operator is shown the file that was submitted."

// refuseHidden keeps such a file from replacing the job's secrets with what stands in their place.
func (r *reader) refuseHidden() {
	text := r.source.Text
	if !strings.Contains(text, HiddenNotice) {
		return
	}
	if i := strings.Index(text, redact.Hidden); i >= 0 {
		at := hcl.Range{Start: hcl.Pos{Line: 1 + strings.Count(text[:i], "\n"), Byte: i}}
		r.errorf(at, "this file is a viewer's, and lacks the secret that was here; put it in, or run `muster inspect` as an operator")
	}
}
