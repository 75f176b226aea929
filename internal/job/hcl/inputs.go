package hcl

import (
	"errors"
	"strings"

	"github.com/hashicorp/hcl/v2"
	"github.com/hashicorp/hcl/v2/hclsyntax"
	hcljson "github.com/hashicorp/hcl/v2/json"
	"github.com/zclconf/go-cty/cty"
	"github.com/zclconf/go-cty/cty/convert"
)

// input is a variable's value from outside the file.
type input struct {
	// origin says where it was given, for messages.
	origin string
	// literal is the value as HCL.
	literal string
	// unquoted says that it was typed as NAME=VALUE, where a string has no quotes.
	unquoted bool
	// optional says that the job need not declare the variable. That is so for the
	// environment, which may hold the variables of other jobs.
	optional bool
}

// collectInputs gathers the values of variables, so that a later source overrides an earlier one.
func (r *reader) collectInputs(in Inputs) {
	for _, prefix := range []string{"NOMAD_VAR_", "MUSTER_VAR_"} {
		for _, entry := range in.Environ {
			if rest, ok := strings.CutPrefix(entry, prefix); ok {
				name, value, _ := strings.Cut(rest, "=")
				r.inputs[name] = input{origin: prefix + name, literal: value, unquoted: true, optional: true}
			}
		}
	}

	for _, path := range in.VarFiles {
		if body := r.parseVarFile(path); body != nil {
			r.collectVarFile(body)
		}
	}

	for _, entry := range in.Vars {
		name, value, ok := strings.Cut(entry, "=")
		if !ok {
			r.errorf(hcl.Range{Filename: "--var " + entry}, "write this as NAME=VALUE")
			continue
		}
		name = strings.TrimSpace(name)
		r.inputs[name] = input{origin: "--var " + name, literal: value, unquoted: true}
	}
}

// parseVarFile returns the syntax of a file of variables, in HCL or JSON, or nil if it has errors.
func (r *reader) parseVarFile(path string) hcl.Body {
	content, err := r.readUntimed(path)
	if !r.check(hcl.Range{Filename: "--var-file"}, err) {
		return nil
	}
	text, err := DecodeText(path, content)
	if invalid, ok := errors.AsType[*Error](err); ok {
		r.errors = append(r.errors, invalid.Problems...)
		return nil
	}

	if looksLikeJSON(text) {
		return r.parseJSON(path, text)
	}
	body := r.parse(path, text)
	if body == nil {
		return nil
	}
	r.prepare(body)
	return body
}

func (r *reader) parseJSON(path, text string) hcl.Body {
	if !r.checkTokens(path, text) {
		return nil
	}
	file, diags := hcljson.Parse([]byte(text), path)
	if !r.checkDiagnostics(diags) {
		return nil
	}
	return file.Body
}

func (r *reader) collectVarFile(body hcl.Body) {
	attrs, diags := body.JustAttributes()
	r.checkDiagnostics(diags)
	for name, attr := range attrs {
		r.evaluating.Store(&attr.Range)
		value, diags := attr.Expr.Value(nil)
		if !r.checkDiagnostics(diags) || !value.IsWhollyKnown() {
			continue
		}
		if outOfRange(value) {
			r.errorf(attr.NameRange, "a number in %s is out of range", name)
			continue
		}
		r.inputs[name] = input{origin: attr.NameRange.Filename, literal: literalOf(value)}
	}
}

// evaluateInput returns the value of an input for a variable that seems to be of the expected type.
func (r *reader) evaluateInput(in input, expected cty.Type) cty.Value {
	mayBeString := expected.IsPrimitiveType() || expected == cty.DynamicPseudoType
	if in.unquoted && mayBeString {
		value := cty.StringVal(strings.ToValidUTF8(in.literal, "?"))
		if converted, err := convert.Convert(value, expected); err == nil {
			return converted
		}
		return value
	}

	if !r.checkTokens(in.origin, in.literal) {
		return cty.DynamicVal
	}
	expr, diags := hclsyntax.ParseExpression([]byte(in.literal), in.origin, hcl.InitialPos)
	if !r.checkDiagnostics(diags) {
		return cty.DynamicVal
	}
	r.prepareExpr(expr)
	value, _ := r.evaluate(expr)
	return value
}
