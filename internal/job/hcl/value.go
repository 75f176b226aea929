package hcl

import (
	"maps"
	"math/big"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/hashicorp/hcl/v2"
	"github.com/hashicorp/hcl/v2/hclsyntax"
	"github.com/zclconf/go-cty/cty"
	"github.com/zclconf/go-cty/cty/convert"

	"muster/internal/base/textfmt"
	"muster/internal/job"
)

// This file evaluates a block's settings to Go values. Each method returns false
// if its setting is absent, null or wrong, and has then reported what is wrong.

// value returns a setting as the wanted type. expected describes that type, to follow "must be".
func (b *block) value(name string, want cty.Type, expected string) (cty.Value, bool) {
	attr := b.attribute(name)
	if attr == nil {
		return cty.NilVal, false
	}
	return b.convert(attr, want, expected)
}

func (b *block) convert(attr *hclsyntax.Attribute, want cty.Type, expected string) (cty.Value, bool) {
	if isBareWord(attr.Expr) {
		b.errorf(attr.NameRange, "%s must be %s; if %s is meant as text, put it in quotes",
			attr.Name, expected, hcl.ExprAsKeyword(attr.Expr))
		return cty.NilVal, false
	}
	value, ok := b.evaluateIn(b.scope, attr.Expr)
	if !ok {
		return cty.NilVal, false
	}
	if value.IsNull() {
		b.nulls = appendName(b.nulls, attr.Name)
		return cty.NilVal, false
	}

	// These two are shortcuts. Most values need no conversion, and cty takes 25 µs
	// to turn a number into a string.
	if needsNoConversion(value, want) {
		return value, true
	}
	if want == cty.String && value.Type() == cty.Number {
		if n, exact := wholeNumber(value); exact {
			return cty.StringVal(strconv.FormatInt(n, 10)), true
		}
	}

	value, err := convert.Convert(value, want)
	if err != nil {
		b.errorf(attr.NameRange, "%s must be %s", attr.Name, expected)
		return cty.NilVal, false
	}
	for _, v := range cty.DeepValues(value) {
		if v.IsNull() || hasNUL(v) {
			b.errorf(attr.NameRange, "%s must be %s, with no null and no NUL character", attr.Name, expected)
			return cty.NilVal, false
		}
	}
	return value, true
}

// needsNoConversion reports whether a value that is not null is valid and can be
// used as the wanted type. A tuple of strings serves as a list of them.
func needsNoConversion(v cty.Value, want cty.Type) bool {
	if want.IsPrimitiveType() {
		return v.Type() == want && !hasNUL(v)
	}
	if !want.IsListType() || !v.Type().IsTupleType() {
		return false
	}
	for _, element := range v.AsValueSlice() {
		if element.IsNull() || !needsNoConversion(element, want.ElementType()) {
			return false
		}
	}
	return true
}

func hasNUL(v cty.Value) bool { return v.Type() == cty.String && strings.ContainsRune(v.AsString(), 0) }

func wholeNumber(v cty.Value) (n int64, exact bool) {
	n, accuracy := v.AsBigFloat().Int64()
	return n, accuracy == big.Exact
}

// isBareWord reports whether an expression is a name alone, which is most often text without its quotes.
func isBareWord(expr hclsyntax.Expression) bool {
	ref, ok := expr.(*hclsyntax.ScopeTraversalExpr)
	return ok && len(ref.Traversal) == 1
}

func (b *block) text(name string) (string, bool) {
	value, ok := b.value(name, cty.String, "a string")
	if !ok {
		return "", false
	}
	return value.AsString(), true
}

func (b *block) texts(name string) ([]string, bool) {
	value, ok := b.value(name, cty.List(cty.String), `a list of strings, such as ["a", "b"]`)
	if !ok {
		return nil, false
	}
	return stringsOf(value), true
}

func stringsOf(list cty.Value) []string {
	var texts []string
	for _, element := range list.AsValueSlice() {
		texts = append(texts, element.AsString())
	}
	return texts
}

func (b *block) boolean(name string) (on, ok bool) {
	value, ok := b.value(name, cty.Bool, "true or false")
	return ok && value.True(), ok
}

func (b *block) number(name string, limit job.Limit) (int64, bool) {
	attr := b.attribute(name)
	if attr == nil {
		return 0, false
	}
	expected := limit.String()
	value, ok := b.convert(attr, cty.Number, expected)
	if !ok {
		return 0, false
	}

	n, exact := wholeNumber(value)
	if !exact || !limit.Allows(n) {
		b.errorf(attr.NameRange, "%s must be %s", name, expected)
		return 0, false
	}
	return n, true
}

// isMinusOne reports whether a setting is -1, which several take to mean "none" or "no limit".
func (b *block) isMinusOne(name string) bool {
	value, ok := b.value(name, cty.DynamicPseudoType, "a number")
	return ok && value.RawEquals(cty.NumberIntVal(-1))
}

func (b *block) duration(name string, limit job.Limit) (time.Duration, bool) {
	text, ok := b.text(name)
	if !ok {
		return 0, false
	}
	d, err := time.ParseDuration(strings.ToLower(strings.Join(strings.Fields(text), "")))
	if err != nil {
		b.errorf(b.rangeOf(name), `%s must be a duration with a unit (ms, s, m or h), such as "30s" or "1h30m", not %q`, name, text)
		return 0, false
	}
	return d, b.check(b.rangeOf(name), limit.CheckDuration(name, d))
}

// timestamp reads a time, which is in the zone unless it has an offset. In place
// of false it returns the zero time.
func (b *block) timestamp(name string, zone *time.Location) time.Time {
	text, ok := b.text(name)
	if !ok {
		return time.Time{}
	}

	cleaned := strings.Replace(strings.ToUpper(strings.TrimSpace(text)), " ", "T", 1)
	for _, layout := range []string{time.RFC3339, "2006-01-02T15:04:05", "2006-01-02T15:04", time.DateOnly} {
		if t, err := time.ParseInLocation(layout, cleaned, zone); err == nil && t.Year() >= 1970 && t.Year() < 9999 {
			return t
		}
	}
	b.errorf(b.rangeOf(name), `%s must be a time such as "2030-01-31T09:00:00Z", not %q`, name, text)
	return time.Time{}
}

// oneOf reads a setting that is one of a few words, in any case.
func (b *block) oneOf(name string, words ...string) (string, bool) {
	typed, ok := b.text(name)
	if !ok {
		return "", false
	}
	if word := strings.ToLower(strings.TrimSpace(typed)); slices.Contains(words, word) {
		return word, true
	}

	if advice, ok := unsupported[b.kind+"."+name+"="+typed]; ok {
		b.errorf(b.rangeOf(name), "Muster does not have %s = %q%s", name, typed, advice)
		return "", false
	}
	listed := slices.DeleteFunc(slices.Compact(slices.Sorted(slices.Values(words))), func(word string) bool { return word == "" })
	hint := textfmt.Suggest(typed, listed, "; it is one of: "+strings.Join(listed, ", "))
	b.errorf(b.rangeOf(name), "%s cannot be %q%s", name, typed, hint)
	return "", false
}

// entry is one key of a map, with its value and the block that it is a setting of.
type entry struct {
	key   string
	value cty.Value
	block *block
}

func (e entry) at() hcl.Range { return e.block.rangeOf(e.key) }

func (e entry) origin() origin { return origin{block: e.block, name: e.key, presence: job.Given} }

// entries reads a map, which may be written as blocks or as objects.
func (b *block) entries(name string, want cty.Type, expected string) []entry {
	var entries []entry
	for _, inner := range b.objects(name) {
		for key, attr := range inner.body.Attributes {
			if isBareWord(attr.Expr) && want == cty.String {
				word := hcl.ExprAsKeyword(attr.Expr)
				b.warnf(attr.NameRange, "%s is read as ${%[1]s}; if it is meant as text, put it in quotes", word)
				entries = append(entries, entry{key: key, value: cty.StringVal("${" + word + "}"), block: inner})
				continue
			}
			if value, ok := inner.convert(attr, want, expected); ok {
				entries = append(entries, entry{key: key, value: value, block: inner})
			}
		}
		for _, child := range inner.body.Blocks {
			b.errorf(child.TypeRange, `%s holds settings, such as NAME = "value", and no blocks`, name)
		}
	}
	return entries
}

// textMap returns a copy of inherited with the entries of a map setting laid over it.
func (b *block) textMap(name string, inherited map[string]string) map[string]string {
	merged := map[string]string{}
	maps.Copy(merged, inherited)
	for _, e := range b.entries(name, cty.String, "a string") {
		if b.check(e.at(), job.CheckKey(name, e.key)) {
			merged[e.key] = e.value.AsString()
		}
	}
	return merged
}
