package hcl

import (
	"maps"
	"slices"

	"github.com/hashicorp/hcl/v2"
	"github.com/hashicorp/hcl/v2/ext/typeexpr"
	"github.com/hashicorp/hcl/v2/hclsyntax"
	"github.com/zclconf/go-cty/cty"
	"github.com/zclconf/go-cty/cty/convert"

	"muster/internal/base/textfmt"
)

// declaration is a variable as the file declares it.
type declaration struct {
	name string
	at   hcl.Range
	// valueType is cty.DynamicPseudoType if the file gives none.
	valueType cty.Type
	// defaultValue is cty.NilVal if the file gives none.
	defaultValue cty.Value
	sensitive    bool
}

// evaluateVariables evaluates the variable and variables blocks into `var`.
func (r *reader) evaluateVariables(top *block) {
	values := map[string]cty.Value{}
	inputsFailed := len(r.errors) > 0
	declare := func(d declaration) {
		if inputsFailed && d.defaultValue == cty.NilVal {
			d.defaultValue = cty.DynamicVal // Its value may be in the input that could not be read.
		}
		if _, twice := values[d.name]; twice {
			r.errorf(d.at, "the variable %q is declared twice", d.name)
		}
		values[d.name] = r.evaluateVariable(d)
		if d.sensitive {
			values[d.name] = r.sensitive.markSensitive(values[d.name])
		}
	}

	variableBlocks := top.labelled("variable")
	for _, b := range variableBlocks {
		declare(b.readDeclaration())
	}
	for _, b := range top.unlabelled("variables") {
		for name := range b.body.Attributes {
			attr := b.attribute(name)
			value, _ := r.evaluate(attr.Expr)
			declare(declaration{name: name, at: attr.NameRange, valueType: cty.DynamicPseudoType, defaultValue: value})
		}
		b.done()
	}

	for name, in := range r.inputs {
		if _, declared := values[name]; !declared && !in.optional {
			hint := textfmt.Suggest(name, slices.Collect(maps.Keys(values)), "")
			r.errorf(hcl.Range{Filename: in.origin}, "the job declares no variable %q%s", name, hint)
		}
	}
	r.ctx.Variables["var"] = cty.ObjectVal(values)

	for _, b := range variableBlocks {
		b.validateVariable()
		b.done()
	}
}

func (b *block) readDeclaration() declaration {
	d := declaration{name: b.label, at: b.at, valueType: cty.DynamicPseudoType}
	if attr := b.attribute("type"); attr != nil {
		var diags hcl.Diagnostics
		d.valueType, diags = typeexpr.TypeConstraint(attr.Expr)
		b.checkDiagnostics(diags)
	}
	if attr := b.attribute("default"); attr != nil {
		d.defaultValue, _ = b.evaluate(attr.Expr)
	}
	b.text("description")
	d.sensitive, _ = b.boolean("sensitive")
	return d
}

// validateVariable checks the validation blocks of a variable block.
func (b *block) validateVariable() {
	for _, validation := range b.unlabelled("validation") {
		validation.require("condition")
		holds, known := validation.boolean("condition")
		message, ok := validation.text("error_message")
		if !ok {
			message = "it does not meet its validation rule"
		}
		validation.done()
		if known && !holds {
			b.errorf(validation.at, "the variable %q is not valid: %s", b.label, message)
		}
	}
}

// evaluateVariable returns a variable's value. It keeps one that came from outside in the source.
func (r *reader) evaluateVariable(d declaration) cty.Value {
	r.evaluating.Store(&d.at)
	value := d.defaultValue
	in, given := r.inputs[d.name]
	if given {
		// With no declared type, the default says what an unquoted value is meant to be.
		expected := d.valueType
		if expected == cty.DynamicPseudoType && d.defaultValue != cty.NilVal {
			expected = d.defaultValue.Type()
		}
		value = r.evaluateInput(in, expected)
	} else if value == cty.NilVal {
		r.errorf(d.at, "the variable %q has no value; give it one with --var %[1]s=VALUE, or a default", d.name)
		return cty.DynamicVal
	}

	value, err := convert.Convert(value, d.valueType)
	if err != nil {
		r.errorf(d.at, "the value of the variable %q is not a %s: %v", d.name, typeexpr.TypeString(d.valueType), err)
		return cty.DynamicVal
	}
	if outOfRange(value) {
		r.errorf(d.at, "a number in the variable %q is out of range", d.name)
		return cty.DynamicVal
	}

	if given && value.IsWhollyKnown() {
		if r.source.Variables == nil {
			r.source.Variables = map[string]string{}
		}
		r.source.Variables[d.name] = literalOf(value)
	}
	return value
}

// evaluateLocals evaluates the locals blocks into `local`, each after those that it refers to.
func (r *reader) evaluateLocals(top *block) {
	attrs := map[string]*hclsyntax.Attribute{}
	for _, b := range top.unlabelled("locals") {
		for name := range b.body.Attributes {
			attr := b.attribute(name)
			if attrs[name] != nil {
				r.errorf(attr.NameRange, "the local %q is declared twice", name)
			}
			attrs[name] = attr
		}
		b.done()
	}

	values := map[string]cty.Value{}
	started := map[string]bool{}
	var resolve func(name string)
	resolve = func(name string) {
		if _, done := values[name]; done {
			return
		}
		attr := attrs[name]
		if started[name] {
			r.errorf(attr.NameRange, "the local %q depends on itself", name)
			values[name] = cty.DynamicVal
			return
		}
		started[name] = true

		needed := map[string]cty.Value{}
		for _, other := range localsIn(attr.Expr) {
			if attrs[other] != nil {
				resolve(other)
				needed[other] = values[other]
			}
		}
		r.ctx.Variables["local"] = cty.ObjectVal(needed)
		values[name], _ = r.evaluateMarked(r.ctx, attr.Expr)
	}
	for _, name := range slices.Sorted(maps.Keys(attrs)) {
		resolve(name)
	}
	r.ctx.Variables["local"] = cty.ObjectVal(values)
}

// localsIn returns the names of the locals that an expression refers to.
func localsIn(expr hclsyntax.Expression) []string {
	var names []string
	for _, traversal := range expr.Variables() {
		if traversal.RootName() != "local" || len(traversal) < 2 {
			continue
		}
		switch step := traversal[1].(type) {
		case hcl.TraverseAttr:
			names = append(names, step.Name)
		case hcl.TraverseIndex:
			if step.Key.Type() == cty.String {
				names = append(names, step.Key.AsString())
			}
		}
	}
	return names
}
