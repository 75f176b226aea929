package hcl

import (
	"slices"
	"strings"

	"github.com/hashicorp/hcl/v2"
	"github.com/hashicorp/hcl/v2/hclsyntax"
	"github.com/zclconf/go-cty/cty"
)

// This file makes blocks out of values: those of a dynamic block, and those that are written as objects.

// kindOf returns the kind of a block, or for a dynamic block the kind that it generates.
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

// refuseDynamic objects to dynamic blocks of those kinds.
func (b *block) refuseDynamic(kinds ...string) {
	for _, child := range b.body.Blocks {
		if child.Type == "dynamic" && slices.Contains(kinds, kindOf(child)) {
			b.errorf(child.TypeRange, "a %s block cannot be dynamic in %s", kindOf(child), b.description)
		}
	}
}

// generate returns the blocks that a dynamic block stands for, each of which must have that many labels.
func (b *block) generate(syntax *hclsyntax.Block, labels int) []*block {
	kind, iterator := kindOf(syntax), iteratorOf(syntax)
	dynamic := b.newChild("dynamic", syntax.TypeRange, syntax.Body)
	collection, content, ok := dynamic.readDynamic(kind, iterator, labels)
	if !ok {
		return nil
	}

	collection, marks := collection.Unmark()
	var generated []*block
	for it := collection.ElementIterator(); it.Next(); {
		if !b.chargeGenerated(syntax) {
			break
		}
		key, value := it.Element()
		value = value.WithMarks(marks)
		if collection.Type().IsSetType() {
			key = value
		}
		dynamic.scope = b.scope.NewChild()
		dynamic.scope.Variables = map[string]cty.Value{iterator: cty.ObjectVal(map[string]cty.Value{"key": key, "value": value})}

		var names []string
		if list, ok := dynamic.value("labels", cty.List(cty.String), "a list of strings"); ok {
			names = stringsOf(list)
		}
		if len(names) != labels {
			b.errorf(dynamic.rangeOf("labels"), "labels must hold %s for a %s block", [...]string{"nothing", "one name"}[labels], kind)
			return nil
		}

		child := dynamic.newChild(kind, dynamic.at, content.body)
		child.label = strings.Join(names, "")
		generated = append(generated, child)
	}
	return generated
}

// readDynamic checks a dynamic block, and returns what it iterates over and its content block.
func (b *block) readDynamic(kind, iterator string, labels int) (collection cty.Value, content *block, ok bool) {
	b.require("for_each")
	b.refuseDynamic("content")
	forEach := b.attribute("for_each")
	hasLabels := b.attribute("labels") != nil
	b.attribute("iterator")
	content = b.optional("content")

	before := len(b.errors)
	b.done()
	switch {
	case iterator == "" || iterator == "var" || iterator == "local":
		b.errorf(b.rangeOf("iterator"), "iterator must be a name with no quotes, other than var and local")
	case content == nil:
		b.errorf(b.at, "the dynamic block needs a content block, which holds what each %s does", kind)
	case !hasLabels && labels > 0:
		b.errorf(b.at, "each %s needs a name; add one, as in: labels = [%s.key]", kind, iterator)
	}
	if forEach == nil || content == nil || len(b.errors) > before {
		return cty.NilVal, nil, false
	}

	collection, ok = b.evaluateMarked(b.scope, forEach.Expr)
	if !ok {
		return cty.NilVal, nil, false
	}
	if plain := b.sensitive.unmark(collection); plain.IsNull() || !plain.CanIterateElements() {
		b.errorf(forEach.NameRange, "for_each must be a list, a set or a map")
		return cty.NilVal, nil, false
	}
	return collection, content, true
}

// chargeGenerated counts one more copy of a dynamic block's content, and reports
// whether the file is still within its limits.
func (r *reader) chargeGenerated(syntax *hclsyntax.Block) bool {
	within := func() bool { return r.generatedBlocks <= maxGeneratedBlocks && r.generatedBytes <= maxGeneratedBytes }
	if !within() {
		return false
	}

	r.generatedBlocks++
	r.generatedBytes += syntax.CloseBraceRange.End.Byte - syntax.OpenBraceRange.Start.Byte
	if !within() {
		r.errorf(syntax.TypeRange, "the dynamic blocks come to more than the limit of %d blocks or 2 MiB", maxGeneratedBlocks)
	}
	return within()
}

// objects is unlabelled for a map or a driver's config, where a block may also be
// written as a setting that is an object, or a list of them.
func (b *block) objects(kind string) []*block {
	found := b.unlabelled(kind)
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
			b.errorf(attr.NameRange, "%s must be a block, an object, or a list of up to %d objects", kind, maxBlocks)
			break
		}
		found = append(found, b.newChild(kind, attr.NameRange, bodyOf(object, attr.NameRange)))
	}
	return found
}

// object returns the one result of objects, or nil.
func (b *block) object(kind string) *block { return b.atMostOne(b.objects(kind)) }

// bodyOf returns a body with a setting for each member of an object, all at one place.
func bodyOf(object cty.Value, at hcl.Range) *hclsyntax.Body {
	body := &hclsyntax.Body{Attributes: hclsyntax.Attributes{}}
	for name, member := range object.AsValueMap() {
		literal := &hclsyntax.LiteralValueExpr{Val: member, SrcRange: at}
		body.Attributes[name] = &hclsyntax.Attribute{Name: name, NameRange: at, Expr: literal}
	}
	return body
}

func isObject(v cty.Value) bool {
	if v.IsNull() {
		return false
	}
	return v.Type().IsObjectType() || v.Type().IsMapType()
}

// elementsOf returns the elements of a list, and any other value by itself.
func elementsOf(v cty.Value) []cty.Value {
	if v.CanIterateElements() && !isObject(v) {
		return v.AsValueSlice()
	}
	return []cty.Value{v}
}
