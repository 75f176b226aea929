package hcl

import (
	"slices"
	"strings"

	"github.com/hashicorp/hcl/v2"
	"github.com/hashicorp/hcl/v2/hclsyntax"
	"github.com/zclconf/go-cty/cty"

	"muster/internal/job"
)

// prepare rewrites every expression in body before any is evaluated. A ${name}
// that only the node can resolve becomes its own text, and whatever can multiply
// is charged to the budget.
//
// iterators holds the names that the dynamic blocks around body bind.
func (r *reader) prepare(body *hclsyntax.Body, iterators ...string) {
	for _, attr := range body.Attributes {
		// A value of the node's needs no quotes.
		ref, isRef := attr.Expr.(*hclsyntax.ScopeTraversalExpr)
		if isRef && !slices.Contains(iterators, ref.Traversal.RootName()) && job.IsReserved(dottedName(ref)) {
			attr.Expr = &hclsyntax.TemplateWrapExpr{Wrapped: ref, SrcRange: ref.SrcRange}
		}
		r.prepareExpr(attr.Expr, iterators...)
	}

	for _, b := range body.Blocks {
		if b.Type == "dynamic" {
			r.prepare(b.Body, append(slices.Clip(iterators), iteratorOf(b))...)
		} else {
			r.prepare(b.Body, iterators...)
		}
	}
}

func (r *reader) prepareExpr(expr hclsyntax.Expression, iterators ...string) {
	if template, ok := expr.(*hclsyntax.TemplateExpr); ok && isPlainString(template) {
		return
	}

	// Variables leaves out the names that a `for` binds.
	unbound := map[hcl.Range]bool{}
	for _, traversal := range expr.Variables() {
		if root := traversal.RootName(); root != "var" && root != "local" && !slices.Contains(iterators, root) {
			unbound[traversal.SourceRange()] = true
		}
	}
	leaveToNode := func(part *hclsyntax.Expression) {
		if ref, ok := (*part).(*hclsyntax.ScopeTraversalExpr); ok && unbound[ref.Traversal.SourceRange()] {
			*part = r.nodeReference(ref)
		}
	}

	// A part that is copied into a result is charged to the budget. One that is only
	// looked at must fit a limit. Parts are wrapped after the walk, so as not to disturb it.
	var charged []*hclsyntax.Expression
	limited := map[*hclsyntax.Expression]int{}
	limit := func(size int, parts ...*hclsyntax.Expression) {
		for _, part := range parts {
			limited[part] = size
		}
	}

	visit(expr, func(node hclsyntax.Node) {
		switch e := node.(type) {
		case *hclsyntax.TemplateWrapExpr:
			leaveToNode(&e.Wrapped)
		case *hclsyntax.TemplateExpr:
			for i := range e.Parts {
				if _, literal := e.Parts[i].(*hclsyntax.LiteralValueExpr); !literal {
					leaveToNode(&e.Parts[i])
					charged = append(charged, &e.Parts[i])
				}
			}
		case *hclsyntax.ForExpr:
			charged = append(charged, &e.CollExpr, &e.ValExpr)
			if e.KeyExpr != nil {
				charged = append(charged, &e.KeyExpr)
			}
		case *hclsyntax.FunctionCallExpr:
			r.loadFunctions()
			for i := range e.Args {
				limit(maxExpansion/len(e.Args), &e.Args[i])
			}
		case *hclsyntax.BinaryOpExpr:
			limit(maxExpansion, &e.LHS, &e.RHS)
		case *hclsyntax.ConditionalExpr:
			limit(maxExpansion, &e.TrueResult, &e.FalseResult)
		case *hclsyntax.IndexExpr:
			limit(maxExpansion, &e.Key)
		case *hclsyntax.ObjectConsExpr:
			for i := range e.Items {
				limit(maxExpansion, &e.Items[i].KeyExpr)
			}
		case *hclsyntax.LiteralValueExpr:
			if outOfRange(e.Val) {
				r.errorf(e.SrcRange, "this number is out of range")
				e.Val = cty.Zero
			}
		}
	})

	for _, part := range charged {
		*part = r.meter(*part, 0)
	}
	for part, size := range limited {
		*part = r.meter(*part, size)
	}
}

// nodeReference returns the text ${name} for a reference that is left to the node,
// and notes where it is.
func (r *reader) nodeReference(ref *hclsyntax.ScopeTraversalExpr) hclsyntax.Expression {
	name := dottedName(ref)
	r.references[name] = append(r.references[name], ref.SrcRange)
	return &hclsyntax.LiteralValueExpr{Val: cty.StringVal("${" + name + "}"), SrcRange: ref.SrcRange}
}

// dottedName returns a reference in the form that the node looks up.
func dottedName(ref *hclsyntax.ScopeTraversalExpr) string {
	parts := []string{ref.Traversal.RootName()}
	for _, step := range ref.Traversal[1:] {
		switch s := step.(type) {
		case hcl.TraverseAttr:
			parts = append(parts, s.Name)
		case hcl.TraverseIndex:
			switch s.Key.Type() {
			case cty.String:
				parts = append(parts, s.Key.AsString())
			case cty.Number:
				parts = append(parts, s.Key.AsBigFloat().Text('g', 10))
			}
		}
	}
	return strings.TrimPrefix(strings.Join(parts, "."), "env.")
}

// evaluate returns the value of an expression outside any dynamic block, or false if it has none.
func (r *reader) evaluate(expr hclsyntax.Expression) (cty.Value, bool) {
	return r.evaluateIn(r.ctx, expr)
}

func (r *reader) evaluateIn(scope *hcl.EvalContext, expr hclsyntax.Expression) (cty.Value, bool) {
	value, ok := r.evaluateMarked(scope, expr)
	return r.sensitive.unmark(value), ok
}

// evaluateMarked is evaluateIn for a value that other expressions will use. It keeps the marks of what is sensitive.
func (r *reader) evaluateMarked(scope *hcl.EvalContext, expr hclsyntax.Expression) (cty.Value, bool) {
	metered := r.meter(expr, 0)
	// Most expressions are a string alone, which its template would only copy.
	if template, ok := expr.(*hclsyntax.TemplateExpr); ok && isPlainString(template) {
		metered.Expression = template.Parts[0]
	}
	r.evaluating.Store(&metered.SrcRange)
	value, diags := metered.Value(scope)
	// An unknown value comes of an error that has been reported where it arose.
	return value, r.checkDiagnostics(diags) && r.budget >= 0 && value.IsWhollyKnown()
}

// isPlainString reports whether a template is literal text, with nothing to put in.
func isPlainString(template *hclsyntax.TemplateExpr) bool {
	return template.IsStringLiteral() && template.Parts[0].(*hclsyntax.LiteralValueExpr).Val.Type() == cty.String
}
