package hcl

import (
	"maps"
	"slices"
	"strings"

	"github.com/hashicorp/hcl/v2"
	"github.com/hashicorp/hcl/v2/hclsyntax"

	"muster/internal/base/textfmt"
)

// block is one HCL block that is being read. It remembers which settings and
// inner blocks it was asked for, so that done can object to any others.
type block struct {
	*reader
	kind  string
	label string
	// description is how messages refer to the block, such as "the task block".
	description string
	at          hcl.Range
	body        *hclsyntax.Body
	// scope has the iterators of the dynamic blocks around this one.
	scope *hcl.EvalContext

	askedSettings, askedBlocks []string
	// nulls holds the names of the settings that have been found to be null.
	nulls []string
}

func (b *block) newChild(kind string, at hcl.Range, body *hclsyntax.Body) *block {
	return &block{reader: b.reader, kind: kind, description: "the " + kind + " block", at: at, body: body, scope: b.scope}
}

// attribute returns a setting, or nil, and notes that the block may have it.
func (b *block) attribute(name string) *hclsyntax.Attribute {
	b.askedSettings = appendName(b.askedSettings, name)
	return b.body.Attributes[name]
}

// appendName is append for a list of names, which it starts with room for what most blocks need.
func appendName(names []string, name string) []string {
	if names == nil {
		names = make([]string, 0, 16)
	}
	return append(names, name)
}

// has reports whether the block has a setting, whatever its value.
func (b *block) has(name string) bool { return b.body.Attributes[name] != nil }

// rangeOf returns the place of a setting or an inner block, or of the block if it has none of that name.
func (b *block) rangeOf(name string) hcl.Range {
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

// require objects if the block lacks a setting. A misspelling of it is left to
// done, which reports it once, with a suggestion.
func (b *block) require(name string) {
	if slices.Contains(b.nulls, name) {
		b.errorf(b.body.Attributes[name].NameRange, "%s is null, and %s needs a value for it", name, b.description)
	}
	if !b.has(name) && textfmt.Nearest(name, slices.Collect(maps.Keys(b.body.Attributes))) == "" {
		b.errorf(b.at, "%s needs the setting %q", b.description, name)
	}
}

// children returns the inner blocks of a kind, each of which must have that many labels.
func (b *block) children(kind string, labels int) []*block {
	b.askedBlocks = appendName(b.askedBlocks, kind)
	var found []*block
	for _, syntax := range b.body.Blocks {
		switch {
		case kindOf(syntax) != kind:
		case syntax.Type == "dynamic":
			found = append(found, b.generate(syntax, labels)...)
		case len(syntax.Labels) == labels:
			child := b.newChild(kind, syntax.TypeRange, syntax.Body)
			child.label = strings.Join(syntax.Labels, "")
			found = append(found, child)
		case labels == 0:
			b.errorf(syntax.TypeRange, "a %s block takes no name; write: %[1]s { ... }", kind)
		default:
			b.errorf(syntax.TypeRange, `a %s block takes one name; write: %[1]s "name" { ... }`, kind)
		}
	}
	return b.atMost(maxBlocks, found)
}

func (b *block) unlabelled(kind string) []*block { return b.children(kind, 0) }
func (b *block) labelled(kind string) []*block   { return b.children(kind, 1) }

// optional returns the one inner block of a kind, or nil.
func (b *block) optional(kind string) *block { return b.atMostOne(b.unlabelled(kind)) }

func (b *block) atMostOne(found []*block) *block {
	if len(found) == 0 {
		return nil
	}
	if len(found) > 1 {
		b.errorf(found[1].at, "%s has two %s blocks; merge them", b.description, found[1].kind)
	}
	return found[0]
}

// atMost objects to the blocks beyond a limit, and returns the others.
func (b *block) atMost(limit int, blocks []*block) []*block {
	if len(blocks) <= limit {
		return blocks
	}
	b.errorf(blocks[limit].at, "%s has more than %d of these, which is the limit", b.description, limit)
	return blocks[:limit]
}

// withoutNil returns the blocks that are present.
func withoutNil(blocks ...*block) []*block {
	return slices.DeleteFunc(blocks, func(b *block) bool { return b == nil })
}

// ignore accepts a setting that has no effect, with a warning.
func (b *block) ignore(name, why string) {
	if attr := b.attribute(name); attr != nil {
		b.warnf(attr.NameRange, "%s has no effect: %s", name, why)
	}
}

// ignoreBlocks accepts whole blocks that have no effect, with a warning. It skips those that are nil.
func ignoreBlocks(why string, blocks ...*block) {
	for _, b := range blocks {
		if b != nil {
			b.warnf(b.at, "%s has no effect: %s", b.kind, why)
		}
	}
}

// refuseTrue accepts a switch that Muster lacks, as long as it is off.
func (b *block) refuseTrue(name, advice string) {
	if on, _ := b.boolean(name); on {
		b.errorf(b.rangeOf(name), "Muster does not have %s; %s", name, advice)
	}
}

// done objects to each setting and block that was not asked for.
func (b *block) done() {
	for name, attr := range b.body.Attributes {
		switch {
		case slices.Contains(b.askedSettings, name):
		case slices.Contains(b.askedBlocks, name):
			b.errorf(attr.NameRange, "%s is a block; write it without the equals sign: %[1]s { ... }", name)
		default:
			b.refuseUnknown("setting", name, attr.NameRange)
		}
	}

	for _, child := range b.body.Blocks {
		kind := kindOf(child)
		switch {
		case slices.Contains(b.askedBlocks, kind):
		case kind == "dynamic":
			b.errorf(child.TypeRange, `a dynamic block names the kind of block that it makes; write: dynamic "port" { ... }`)
		case slices.Contains(b.askedSettings, kind):
			b.errorf(child.TypeRange, "%s is a setting; write it with an equals sign: %[1]s = ...", kind)
		default:
			b.refuseUnknown("block", kind, child.TypeRange)
		}
	}
}

// refuseUnknown objects to a name that the block cannot hold. noun is "setting" or "block".
func (b *block) refuseUnknown(noun, name string, at hcl.Range) {
	for _, key := range []string{b.kind + "." + name, name} {
		if advice, ok := unsupported[key]; ok {
			b.errorf(at, "Muster does not have the %s %q%s", noun, name, advice)
			return
		}
	}

	hint := textfmt.Suggest(name, slices.Concat(b.askedSettings, b.askedBlocks), "; see docs/job-file.md for what it may hold")
	if place, ok := properPlaces[name]; ok {
		hint = "; it belongs in " + place
	}
	b.errorf(at, "%s has no %s %q%s", b.description, noun, name, hint)
}
