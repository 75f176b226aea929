package jobspec

import (
	"slices"
	"strings"

	"github.com/hashicorp/hcl/v2"
	"github.com/hashicorp/hcl/v2/hclsyntax"
	"github.com/zclconf/go-cty/cty"
)

// This file makes blocks out of values: those of a dynamic block, and those that are written as objects.

// kindOf returns the kind of block that one is, or generates.
func kindOf(b *hclsyntax.Block) string {
	if b.Type == "dynamic" && len(b.Labels) == 1 {
		return b.Labels[0]
	}
	return b.Type
}

// iteratorOf returns the name that a dynamic block binds in its labels and its content.
func iteratorOf(b *hclsyntax.Block) string {
	if attr := b.Body.Attributes["iterator"]; attr != nil {
		return hcl.ExprAsKeyword(attr.Expr)
	}
	return kindOf(b)
}

// generate returns the blocks that a dynamic block stands for.
func (b *block) generate(syntax *hclsyntax.Block, labels int) (generated []*block) {
	kind, iterator := kindOf(syntax), iteratorOf(syntax)
	d := b.inner("dynamic", syntax.TypeRange, syntax.Body)
	d.require("for_each")
	d.static("content")
	each, labelled, content := d.attribute("for_each"), d.attribute("labels"), d.one("content")
	d.attribute("iterator")
	before := len(b.errors)
	switch d.done(); {
	case iterator == "" || iterator == "var" || iterator == "local":
		b.fail(d.where("iterator"), "iterator must be a name with no quotes, other than var and local")
	case content == nil:
		b.fail(d.at, "the dynamic block needs a content block, which holds what each %s does", kind)
	case labelled == nil && labels > 0:
		b.fail(d.at, "each %s needs a name; add one, as in: labels = [%s.key]", kind, iterator)
	}
	if each == nil || content == nil || len(b.errors) > before {
		return nil
	}
	collection, ok := b.evaluateIn(b.scope, each.Expr)
	if !ok {
		return nil
	} else if collection.IsNull() || !collection.CanIterateElements() {
		b.fail(each.NameRange, "for_each must be a list, a set or a map")
		return nil
	}

	for it := collection.ElementIterator(); it.Next() && b.mayGenerate(syntax); {
		key, value := it.Element()
		d.scope = b.scope.NewChild()
		d.scope.Variables = map[string]cty.Value{iterator: cty.ObjectVal(map[string]cty.Value{"key": key, "value": value})}
		var names []string
		if labelled != nil {
			if value, ok := d.convert(labelled, cty.List(cty.String), "a list of strings"); ok {
				names = stringsOf(value)
			}
		}
		if len(names) != labels {
			b.fail(d.where("labels"), "labels must hold %s for a %s block", [...]string{"nothing", "one name"}[labels], kind)
			return nil
		}
		child := d.inner(kind, d.at, content.body)
		child.label = strings.Join(names, "")
		generated = append(generated, child)
	}
	return generated
}

// mayGenerate charges one more copy of a dynamic block's content to the file's limits.
func (r *reader) mayGenerate(syntax *hclsyntax.Block) bool {
	within := func() bool { return r.generated <= maxGenerated && r.generatedText <= 2*MaxSize }
	if !within() {
		return false
	}
	r.generated++
	r.generatedText += syntax.CloseBraceRange.End.Byte - syntax.OpenBraceRange.Start.Byte
	if !within() {
		r.fail(syntax.TypeRange, "the dynamic blocks come to more than the limit of %d blocks or 2 MiB", maxGenerated)
	}
	return within()
}

// objects is all for a driver's config, where a block may also be written as a
// setting that is an object, or a list of them.
func (b *block) objects(kind string) []*block {
	found := b.all(kind)
	attr := b.attribute(kind)
	if attr == nil {
		return found
	}
	value, ok := b.evaluateIn(b.scope, attr.Expr)
	if !ok || value.IsNull() {
		return found
	}
	for i, object := range elementsOf(value) {
		if !isObject(object) || i == maxBlocks {
			b.fail(attr.NameRange, "%s must be a block, an object, or a list of up to %d objects", kind, maxBlocks)
			break
		}
		body := &hclsyntax.Body{Attributes: hclsyntax.Attributes{}}
		for name, member := range object.AsValueMap() {
			body.Attributes[name] = &hclsyntax.Attribute{Name: name, NameRange: attr.NameRange, Expr: &hclsyntax.LiteralValueExpr{Val: member, SrcRange: attr.NameRange}}
		}
		found = append(found, b.inner(kind, attr.NameRange, body))
	}
	return found
}

// object is one, as objects is all.
func (b *block) object(kind string) *block { return b.only(b.objects(kind)) }

func isObject(v cty.Value) bool {
	return !v.IsNull() && (v.Type().IsObjectType() || v.Type().IsMapType())
}

// elementsOf returns the elements of a list, and anything else by itself.
func elementsOf(v cty.Value) []cty.Value {
	if v.CanIterateElements() && !isObject(v) {
		return v.AsValueSlice()
	}
	return []cty.Value{v}
}

// static refuses dynamic blocks of those kinds.
func (b *block) static(kinds ...string) {
	for _, child := range b.body.Blocks {
		if child.Type == "dynamic" && slices.Contains(kinds, kindOf(child)) {
			b.fail(child.TypeRange, "a %s block cannot be dynamic in %s", kindOf(child), b.what)
		}
	}
}
