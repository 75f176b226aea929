package jobspec

import (
	"fmt"
	"maps"
	"math/big"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode"

	"github.com/hashicorp/hcl/v2"
	"github.com/hashicorp/hcl/v2/hclsyntax"
	"github.com/zclconf/go-cty/cty"
	"github.com/zclconf/go-cty/cty/convert"
	"google.golang.org/protobuf/types/known/durationpb"

	"muster/internal/base/textfmt"
)

// maxDuration bounds every duration, far from where sums of them overflow.
const maxDuration = 10 * 365 * 24 * time.Hour

// block reads one HCL block. Each getter changes its destination only if the
// setting is there, so defaults and inheritance are what the destination held.
// done then objects to whatever no getter asked for.
type block struct {
	*reader
	what  string // such as "a task block"
	kind  string
	label string
	at    hcl.Range
	body  *hclsyntax.Body
	scope *hcl.EvalContext // has the iterators of the dynamic blocks around it

	attributes, blocks []string // the names that were asked for
}

func (b *block) inner(kind string, at hcl.Range, body *hclsyntax.Body) *block {
	return &block{reader: b.reader, what: "the " + kind + " block", kind: kind, at: at, body: body, scope: b.scope}
}

// absent returns a block with nothing in it.
func (b *block) absent() *block { return b.inner(b.kind, b.at, &hclsyntax.Body{}) }

func (b *block) attribute(name string) *hclsyntax.Attribute {
	b.attributes = append(b.attributes, name)
	return b.body.Attributes[name]
}

func (b *block) has(name string) bool { return b.body.Attributes[name] != nil }

// where returns the place of a setting or an inner block, or of the block if it has none of that name.
func (b *block) where(name string) hcl.Range {
	if attr := b.body.Attributes[name]; attr != nil {
		return attr.NameRange
	}
	for _, child := range b.body.Blocks[:min(len(b.body.Blocks), maxBlocks)] {
		if child.Type == name {
			return child.TypeRange
		}
	}
	return b.at
}

func (b *block) require(name string) {
	// A slip of the pen is reported once, by done, with its suggestion.
	if !b.has(name) && textfmt.Nearest(name, slices.Collect(maps.Keys(b.body.Attributes))) == "" {
		b.fail(b.at, "%s needs the setting %q", b.what, name)
	}
}

// value returns a setting as the wanted type, or false if it is unset, null or wrong.
func (b *block) value(name string, want cty.Type, wanted string) (cty.Value, bool) {
	attr := b.attribute(name)
	if attr == nil {
		return cty.NilVal, false
	}
	return b.convert(attr, want, wanted)
}

func (b *block) convert(attr *hclsyntax.Attribute, want cty.Type, wanted string) (cty.Value, bool) {
	if isWord(attr.Expr) {
		b.fail(attr.NameRange, "%s must be %s; if %s is meant as text, put it in quotes", attr.Name, wanted, hcl.ExprAsKeyword(attr.Expr))
		return cty.NilVal, false
	}
	value, ok := b.evaluateIn(b.scope, attr.Expr)
	if !ok || value.IsNull() {
		return cty.NilVal, false
	}
	if want == cty.String && value.Type() == cty.Number { // cty's own way takes 25 µs for each
		if n, accuracy := value.AsBigFloat().Int64(); accuracy == big.Exact {
			return cty.StringVal(strconv.FormatInt(n, 10)), true
		}
	}
	value, err := convert.Convert(value, want)
	if err != nil {
		b.fail(attr.NameRange, "%s must be %s", attr.Name, wanted)
		return cty.NilVal, false
	}
	for _, v := range cty.DeepValues(value) {
		if v.IsNull() || v.Type() == cty.String && strings.ContainsRune(v.AsString(), 0) {
			b.fail(attr.NameRange, "%s must be %s, with no null and no NUL character", attr.Name, wanted)
			return cty.NilVal, false
		}
	}
	return value, true
}

// isWord reports whether an expression is a name alone, which is most often text without its quotes.
func isWord(expr hclsyntax.Expression) bool {
	ref, ok := expr.(*hclsyntax.ScopeTraversalExpr)
	return ok && len(ref.Traversal) == 1
}

func (b *block) text(name string, dst *string) bool {
	value, ok := b.value(name, cty.String, "a string")
	if ok {
		*dst = value.AsString()
	}
	return ok
}

func (b *block) boolean(name string, dst *bool) {
	if value, ok := b.value(name, cty.Bool, "true or false"); ok {
		*dst = value.True()
	}
}

func (b *block) number(name string, dst *uint32, least, most uint32) {
	wanted := fmt.Sprintf("a whole number from %d to %d", least, most)
	value, ok := b.value(name, cty.Number, wanted)
	if !ok {
		return
	}
	if n, accuracy := value.AsBigFloat().Int64(); accuracy == big.Exact && n >= int64(least) && n <= int64(most) {
		*dst = uint32(n)
	} else {
		b.fail(b.where(name), "%s must be %s", name, wanted)
	}
}

func (b *block) bytes(name string, dst *uint64) {
	const wanted = "a whole number of bytes"
	if value, ok := b.value(name, cty.Number, wanted); ok {
		n, _ := value.AsBigFloat().Uint64()
		if *dst = n; !value.AsBigFloat().IsInt() || value.AsBigFloat().Sign() < 0 || n > 1<<50 {
			b.fail(b.where(name), "%s must be %s", name, wanted)
		}
	}
}

func (b *block) duration(name string, dst **durationpb.Duration, least time.Duration) {
	var text string
	if !b.text(name, &text) {
		return
	}
	switch d, err := time.ParseDuration(strings.ToLower(strings.Join(strings.Fields(text), ""))); {
	case err != nil:
		b.fail(b.where(name), `%s must be a duration with a unit (ms, s, m or h), such as "30s" or "1h30m", not %q`, name, text)
	case d < least || d > maxDuration:
		b.fail(b.where(name), "%s must be from %s to ten years", name, textfmt.Duration(least))
	default:
		*dst = durationpb.New(d)
	}
}

func (b *block) texts(name string, dst *[]string) {
	if value, ok := b.value(name, cty.List(cty.String), `a list of strings, such as ["a", "b"]`); ok {
		*dst = stringsOf(value)
	}
}

func stringsOf(list cty.Value) []string {
	var texts []string
	for _, element := range list.AsValueSlice() {
		texts = append(texts, element.AsString())
	}
	return texts
}

// choice reads a setting that is one of a few words.
func choice[T any](b *block, name string, dst *T, options map[string]T) {
	var word string
	if !b.text(name, &word) {
		return
	}
	if value, ok := options[strings.ToLower(strings.TrimSpace(word))]; ok {
		*dst = value
	} else if advice, ok := missing[b.kind+"."+name+"="+word]; ok {
		b.fail(b.where(name), "Muster does not have %s = %q%s", name, word, advice)
	} else {
		names := slices.DeleteFunc(slices.Sorted(maps.Keys(options)), func(name string) bool { return name == "" })
		b.fail(b.where(name), "%s cannot be %q%s", name, word, textfmt.Suggest(word, names, "; it is one of: "+strings.Join(names, ", ")))
	}
}

// entries reads a map, which may be written as blocks or as objects.
func (b *block) entries(name string, want cty.Type, wanted string, add func(key string, value cty.Value, at hcl.Range)) {
	for _, inner := range b.objects(name) {
		for key, attr := range inner.body.Attributes {
			if word := hcl.ExprAsKeyword(attr.Expr); isWord(attr.Expr) && want == cty.String {
				b.warn(attr.NameRange, "%s is read as ${%[1]s}; if it is meant as text, put it in quotes", word)
				add(key, cty.StringVal("${"+word+"}"), attr.NameRange)
			} else if value, ok := inner.convert(attr, want, wanted); ok {
				add(key, value, attr.NameRange)
			}
		}
		for _, child := range inner.body.Blocks {
			b.fail(child.TypeRange, "%s holds settings, such as NAME = \"value\", and no blocks", name)
		}
	}
}

// textMap returns inherited with the entries of a map setting laid over it.
func (b *block) textMap(name string, inherited map[string]string) map[string]string {
	merged := map[string]string{}
	maps.Copy(merged, inherited)
	b.entries(name, cty.String, "a string", func(key string, value cty.Value, at hcl.Range) {
		if key == "" || strings.ContainsAny(key, "=\x00") {
			b.fail(at, "%q cannot be the name of a variable in %s", key, name)
		}
		merged[key] = value.AsString()
	})
	return merged
}

func (b *block) children(kind string, labels int) []*block {
	b.blocks = append(b.blocks, kind)
	var found []*block
	for _, child := range b.body.Blocks {
		switch {
		case kindOf(child) != kind:
		case child.Type != kind:
			found = append(found, b.generate(child, labels)...)
		case len(child.Labels) != labels && labels == 0:
			b.fail(child.TypeRange, "a %s block takes no name; write: %[1]s { ... }", kind)
		case len(child.Labels) != labels:
			b.fail(child.TypeRange, `a %s block takes one name; write: %[1]s "name" { ... }`, kind)
		default:
			inner := b.inner(kind, child.TypeRange, child.Body)
			inner.label = strings.Join(child.Labels, "")
			found = append(found, inner)
		}
	}
	return b.atMost(maxBlocks, found)
}

func (b *block) atMost(limit int, blocks []*block) []*block {
	if len(blocks) > limit {
		b.fail(blocks[limit].at, "%s has more than %d of these, which is the limit", b.what, limit)
	}
	return blocks[:min(len(blocks), limit)]
}

func (b *block) all(kind string) []*block      { return b.children(kind, 0) }
func (b *block) labelled(kind string) []*block { return b.children(kind, 1) }

// one returns the block of that kind, or nil.
func (b *block) one(kind string) *block { return b.only(b.all(kind)) }

func (b *block) only(found []*block) *block {
	if len(found) == 0 {
		return nil
	}
	if len(found) > 1 {
		b.fail(found[1].at, "%s has two %s blocks; merge them", b.what, found[1].kind)
	}
	return found[0]
}

// named checks the labels of blocks, of which there may be at most limit.
func (b *block) named(blocks []*block, limit int) []*block {
	seen := map[string]bool{}
	blocks = b.atMost(limit, blocks)
	for _, child := range blocks {
		if seen[child.label] {
			b.fail(child.at, "the name %q is used twice; give this %s another", child.label, child.kind)
		}
		seen[child.label] = true
		if err := CheckName(child.label); err != nil {
			b.fail(child.at, "%v", err)
		}
	}
	return blocks
}

// CheckName says whether a job, group, task or tag may have that name.
func CheckName(name string) error {
	unprintable := func(r rune) bool { return !unicode.IsPrint(r) || r == unicode.ReplacementChar }
	if name == "" || len(name) > maxName || strings.TrimSpace(name) != name || strings.ContainsFunc(name, unprintable) {
		return fmt.Errorf("%q cannot be a name: use 1 to %d bytes of printable text, with no space at either end", textfmt.Clip(name, 40), maxName)
	}
	return nil
}

// noEffect takes a setting that means nothing in Muster, with a warning.
func (b *block) noEffect(name, why string) {
	if attr := b.attribute(name); attr != nil {
		b.warn(attr.NameRange, "%s has no effect: %s", name, why)
	}
}

// done objects to each setting and block that was not asked for.
func (b *block) done() {
	for name, attr := range b.body.Attributes {
		switch {
		case slices.Contains(b.attributes, name):
		case slices.Contains(b.blocks, name):
			b.fail(attr.NameRange, "%s is a block; write it without the equals sign: %[1]s { ... }", name)
		default:
			b.unexpected("setting", name, attr.NameRange)
		}
	}
	for _, child := range b.body.Blocks {
		switch kind := kindOf(child); {
		case slices.Contains(b.blocks, kind):
		case kind == "dynamic":
			b.fail(child.TypeRange, `a dynamic block names the kind of block that it makes; write: dynamic "port" { ... }`)
		case slices.Contains(b.attributes, kind):
			b.fail(child.TypeRange, "%s is a setting; write it with an equals sign: %[1]s = ...", kind)
		default:
			b.unexpected("block", kind, child.TypeRange)
		}
	}
}

func (b *block) unexpected(sort, name string, at hcl.Range) {
	for _, key := range []string{b.kind + "." + name, name} {
		if advice, ok := missing[key]; ok {
			b.fail(at, "Muster does not have the %s %q%s", sort, name, advice)
			return
		}
	}
	hint := textfmt.Suggest(name, slices.Concat(b.attributes, b.blocks), "; see docs/job-file.md for what it may hold")
	if home, ok := homes[name]; ok {
		hint = "; it belongs in " + home
	}
	b.fail(at, "%s has no %s %q%s", b.what, sort, name, hint)
}
