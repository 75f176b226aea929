package jobspec

import (
	"maps"
	"slices"
	"strings"

	"github.com/hashicorp/hcl/v2"
	"github.com/hashicorp/hcl/v2/ext/typeexpr"
	"github.com/hashicorp/hcl/v2/hclsyntax"
	"github.com/hashicorp/hcl/v2/hclwrite"
	hcljson "github.com/hashicorp/hcl/v2/json"
	"github.com/zclconf/go-cty/cty"
	"github.com/zclconf/go-cty/cty/convert"

	"muster/internal/base/textfmt"
)

// given is a variable's value from outside the file.
type given struct {
	origin string // for messages
	// literal is HCL, unless bare says that it was typed as NAME=VALUE, where a
	// string has no quotes.
	literal string
	bare    bool
	// optional is for the environment, which may hold other jobs' variables.
	optional bool
}

func literalOf(v cty.Value) string { return string(hclwrite.TokensForValue(v).Bytes()) }

func (r *reader) takeInputs(in Inputs) {
	for _, prefix := range []string{"NOMAD_VAR_", "MUSTER_VAR_"} {
		for _, entry := range in.Environ {
			if rest, ok := strings.CutPrefix(entry, prefix); ok {
				name, value, _ := strings.Cut(rest, "=")
				r.given[name] = given{origin: prefix + name, literal: value, bare: true, optional: true}
			}
		}
	}
	for _, path := range in.VarFiles {
		r.takeVarFile(path)
	}
	for _, entry := range in.Vars {
		name, value, ok := strings.Cut(entry, "=")
		if !ok {
			r.fail(hcl.Range{Filename: "--var " + entry}, "write this as NAME=VALUE")
			continue
		}
		name = strings.TrimSpace(name)
		r.given[name] = given{origin: "--var " + name, literal: value, bare: true}
	}
}

func (r *reader) takeVarFile(path string) {
	content, err := r.load(path)
	if err != nil {
		r.fail(hcl.Range{Filename: "--var-file"}, "%v", err)
		return
	}
	text, err := Text(path, content)
	if err != nil {
		r.errors = append(r.errors, err.(*Error).Problems...) //nolint:errorlint // Text returns no other
		return
	}
	var body hcl.Body
	if !strings.HasPrefix(strings.TrimSpace(text), "{") {
		parsed := r.parse(path, text)
		if parsed == nil {
			return
		}
		r.prepare(parsed)
		body = parsed
	} else if !r.shallow(path, text) {
		return
	} else if file, diags := hcljson.Parse([]byte(text), path); r.check(diags) {
		body = file.Body
	} else {
		return
	}
	attrs, diags := body.JustAttributes()
	r.check(diags)
	for name, attr := range attrs {
		r.evaluating.Store(&attr.Range)
		switch value, diags := attr.Expr.Value(nil); {
		case !r.check(diags) || !value.IsWhollyKnown():
		case outOfRange(value):
			r.fail(attr.NameRange, "a number in %s is out of range", name)
		default:
			r.given[name] = given{origin: attr.NameRange.Filename, literal: literalOf(value)}
		}
	}
}

// variables evaluates the variable and variables blocks into `var`.
func (r *reader) variables(top *block) {
	values := map[string]cty.Value{}
	inputsFailed := len(r.errors) > 0
	declare := func(name string, at hcl.Range, kind cty.Type, fallback cty.Value) {
		if inputsFailed && fallback == cty.NilVal {
			fallback = cty.DynamicVal // its value may be in the input that could not be read
		}
		if _, twice := values[name]; twice {
			r.fail(at, "the variable %q is declared twice", name)
		}
		values[name] = r.variable(name, at, kind, fallback)
	}
	declared := top.labelled("variable")
	for _, b := range declared {
		kind := cty.DynamicPseudoType
		if attr := b.attribute("type"); attr != nil {
			var diags hcl.Diagnostics
			kind, diags = typeexpr.TypeConstraint(attr.Expr)
			r.check(diags)
		}
		fallback := cty.NilVal
		if attr := b.attribute("default"); attr != nil {
			fallback, _ = r.evaluate(attr.Expr)
		}
		b.text("description", new(string))
		declare(b.label, b.at, kind, fallback)
	}
	for _, b := range top.all("variables") {
		for name, attr := range b.body.Attributes {
			value, _ := r.evaluate(b.attribute(name).Expr)
			declare(name, attr.NameRange, cty.DynamicPseudoType, value)
		}
		b.done()
	}
	for name, g := range r.given {
		if _, ok := values[name]; !ok && !g.optional {
			r.fail(hcl.Range{Filename: g.origin}, "the job declares no variable %q%s", name, textfmt.Suggest(name, slices.Collect(maps.Keys(values)), ""))
		}
	}
	r.ctx.Variables["var"] = cty.ObjectVal(values)

	for _, b := range declared {
		for _, rule := range b.all("validation") {
			holds, message := true, "it does not meet its validation rule"
			rule.require("condition")
			rule.boolean("condition", &holds)
			rule.text("error_message", &message)
			if rule.done(); !holds {
				r.fail(rule.at, "the variable %q is not valid: %s", b.label, message)
			}
		}
		b.done()
	}
}

// variable returns a variable's value, and keeps one that was given in the source.
func (r *reader) variable(name string, at hcl.Range, kind cty.Type, value cty.Value) cty.Value {
	r.evaluating.Store(&at)
	g, isGiven := r.given[name]
	if isGiven {
		// With no declared type, the default says what a bare value is meant to be.
		shape := kind
		if kind == cty.DynamicPseudoType && value != cty.NilVal {
			shape = value.Type()
		}
		value = r.givenValue(g, shape)
	} else if value == cty.NilVal {
		r.fail(at, "the variable %q has no value; give it one with --var %[1]s=VALUE, or a default", name)
		return cty.DynamicVal
	}
	converted, err := convert.Convert(value, kind)
	if err != nil {
		r.fail(at, "the value of the variable %q is not a %s: %v", name, typeexpr.TypeString(kind), err)
		return cty.DynamicVal
	}
	if outOfRange(converted) {
		r.fail(at, "a number in the variable %q is out of range", name)
		return cty.DynamicVal
	}
	if isGiven && converted.IsWhollyKnown() {
		if r.source.Variables == nil {
			r.source.Variables = map[string]string{}
		}
		r.source.Variables[name] = literalOf(converted)
	}
	return converted
}

func (r *reader) givenValue(g given, shape cty.Type) cty.Value {
	if g.bare && (shape.IsPrimitiveType() || shape == cty.DynamicPseudoType) {
		value := cty.StringVal(strings.ToValidUTF8(g.literal, "?"))
		if converted, err := convert.Convert(value, shape); err == nil {
			return converted
		}
		return value
	}
	if !r.shallow(g.origin, g.literal) {
		return cty.DynamicVal
	}
	expr, diags := hclsyntax.ParseExpression([]byte(g.literal), g.origin, hcl.InitialPos)
	if !r.check(diags) {
		return cty.DynamicVal
	}
	r.prepareExpr(expr)
	value, _ := r.evaluate(expr)
	return value
}

// locals evaluates the locals blocks into `local`, each after those it refers to.
func (r *reader) locals(top *block) {
	attrs := map[string]*hclsyntax.Attribute{}
	for _, b := range top.all("locals") {
		for name := range b.body.Attributes {
			if attrs[name] != nil {
				r.fail(b.attribute(name).NameRange, "the local %q is declared twice", name)
			}
			attrs[name] = b.attribute(name)
		}
		b.done()
	}

	values, begun := map[string]cty.Value{}, map[string]bool{}
	var resolve func(name string)
	resolve = func(name string) {
		attr := attrs[name]
		if _, done := values[name]; done || attr == nil {
			return
		}
		if begun[name] {
			r.fail(attr.NameRange, "the local %q depends on itself", name)
			values[name] = cty.DynamicVal
			return
		}
		begun[name] = true
		needs := map[string]cty.Value{}
		for _, other := range localsIn(attr.Expr) {
			if resolve(other); attrs[other] != nil {
				needs[other] = values[other]
			}
		}
		r.ctx.Variables["local"] = cty.ObjectVal(needs)
		values[name], _ = r.evaluate(attr.Expr)
	}
	for _, name := range slices.Sorted(maps.Keys(attrs)) {
		resolve(name)
	}
	r.ctx.Variables["local"] = cty.ObjectVal(values)
}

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
