package jobspec

import (
	"maps"
	"regexp"
	"slices"
	"strings"

	"github.com/hashicorp/hcl/v2"
	"github.com/hashicorp/hcl/v2/hclsyntax"
	"github.com/zclconf/go-cty/cty"

	"muster/pb"
)

// prepare rewrites every expression in body before any is evaluated. A ${name}
// that only the node can resolve becomes its own text, and what can multiply
// is charged to the budget.
//
// bound holds the iterators of the dynamic blocks around body.
func (r *reader) prepare(body *hclsyntax.Body, bound ...string) {
	for _, attr := range body.Attributes {
		// A value of the node's needs no quotes.
		if ref, ok := attr.Expr.(*hclsyntax.ScopeTraversalExpr); ok && !slices.Contains(bound, ref.Traversal.RootName()) && ofTheNode(dotted(ref)) {
			attr.Expr = &hclsyntax.TemplateWrapExpr{Wrapped: ref, SrcRange: ref.SrcRange}
		}
		r.prepareExpr(attr.Expr, bound...)
	}
	for _, b := range body.Blocks {
		if b.Type == "dynamic" {
			r.prepare(b.Body, append(slices.Clip(bound), iteratorOf(b))...)
		} else {
			r.prepare(b.Body, bound...)
		}
	}
}

func (r *reader) prepareExpr(expr hclsyntax.Expression, bound ...string) {
	free := map[hcl.Range]bool{} // leaves out the names that a `for` binds
	for _, traversal := range expr.Variables() {
		if root := traversal.RootName(); root != "var" && root != "local" && !slices.Contains(bound, root) {
			free[traversal.SourceRange()] = true
		}
	}
	keep := func(part *hclsyntax.Expression) {
		if ref, ok := (*part).(*hclsyntax.ScopeTraversalExpr); ok && free[ref.Traversal.SourceRange()] {
			*part = &hclsyntax.LiteralValueExpr{Val: cty.StringVal("${" + r.runtimeName(ref) + "}"), SrcRange: ref.SrcRange}
		}
	}
	// What is copied into a result is charged. What is only looked at must fit a limit.
	var charged []*hclsyntax.Expression
	limited := map[*hclsyntax.Expression]int{}
	limit := func(most int, parts ...*hclsyntax.Expression) {
		for _, part := range parts {
			limited[part] = most
		}
	}
	hclsyntax.VisitAll(expr, func(node hclsyntax.Node) hcl.Diagnostics { //nolint:errcheck // the visitor returns none
		switch e := node.(type) {
		case *hclsyntax.TemplateWrapExpr:
			keep(&e.Wrapped)
		case *hclsyntax.TemplateExpr:
			for i := range e.Parts {
				if _, literal := e.Parts[i].(*hclsyntax.LiteralValueExpr); !literal {
					keep(&e.Parts[i])
					charged = append(charged, &e.Parts[i])
				}
			}
		case *hclsyntax.ForExpr:
			charged = append(charged, &e.CollExpr, &e.ValExpr)
			if e.KeyExpr != nil {
				charged = append(charged, &e.KeyExpr)
			}
		case *hclsyntax.FunctionCallExpr:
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
				r.fail(e.SrcRange, "this number is out of range")
				e.Val = cty.Zero
			}
		}
		return nil
	})
	for _, part := range charged {
		*part = r.meter(*part, 0)
	}
	for part, most := range limited {
		*part = r.meter(*part, most)
	}
}

// runtimeName is dotted, and notes a name that the node may not know.
func (r *reader) runtimeName(ref *hclsyntax.ScopeTraversalExpr) string {
	name := dotted(ref)
	if _, seen := r.unknown[name]; !seen && !ofTheNode(name) {
		r.unknown[name] = ref.SrcRange
	}
	return name
}

func ofTheNode(name string) bool {
	return slices.ContainsFunc([]string{"NOMAD_", "MUSTER_", "attr.", "node.", "meta."}, func(prefix string) bool { return strings.HasPrefix(name, prefix) })
}

// dotted returns a reference in the form that the node looks up.
func dotted(ref *hclsyntax.ScopeTraversalExpr) string {
	parts := []string{ref.Traversal.RootName()}
	for _, step := range ref.Traversal[1:] {
		switch s := step.(type) {
		case hcl.TraverseAttr:
			parts = append(parts, s.Name)
		case hcl.TraverseIndex:
			if s.Key.Type() == cty.String {
				parts = append(parts, s.Key.AsString())
			} else if s.Key.Type() == cty.Number {
				parts = append(parts, s.Key.AsBigFloat().Text('g', 10))
			}
		}
	}
	return strings.TrimPrefix(strings.Join(parts, "."), "env.")
}

var assignment = regexp.MustCompile(`([\w.]+)[ \t]*=`)

// warnUnknown warns of each ${name} that nothing will resolve.
func (r *reader) warnUnknown(spec *pb.JobSpec) {
	for _, g := range spec.Groups {
		for _, t := range g.Tasks {
			for name := range t.Env {
				delete(r.unknown, name)
			}
			for _, template := range t.Templates {
				if template.Env {
					for _, m := range assignment.FindAllStringSubmatch(template.Data, -1) {
						delete(r.unknown, m[1])
					}
				}
			}
		}
	}
	for _, name := range slices.Sorted(maps.Keys(r.unknown)) {
		if !slices.Contains(serviceNameParts, name) {
			r.warn(r.unknown[name], "${%s} is not a variable of the job or the node, and stays as typed; write $${%[1]s} if that is what you want", name)
		}
	}
}

// maxExpansion is the reader's whole budget.
const maxExpansion = 16 * MaxSize

// metered is an expression whose results are charged to the reader's budget,
// or only held to a limit if it has one.
type metered struct {
	// The parentheses make a walk of the syntax visit the expression, and not only its children.
	*hclsyntax.ParenthesesExpr
	reader *reader
	limit  int
}

func (r *reader) meter(expr hclsyntax.Expression, limit int) metered {
	return metered{&hclsyntax.ParenthesesExpr{Expression: expr, SrcRange: expr.Range()}, r, limit}
}

// UnwrapExpression lets a type such as list(string) be read from its syntax.
func (m metered) UnwrapExpression() hcl.Expression { return m.Expression }

func (m metered) Value(ctx *hcl.EvalContext) (cty.Value, hcl.Diagnostics) {
	r := m.reader
	if r.budget < 0 {
		return cty.DynamicVal, nil
	}
	value, diags := m.Expression.Value(ctx)
	if r.budget < 0 {
		return cty.DynamicVal, nil // a part of it has been reported
	}
	if m.limit == 0 {
		r.budget -= size(value, r.budget)
	} else if size(value, m.limit) > m.limit {
		r.budget = -1
	}
	if r.budget < 0 {
		// Recorded here, because try() and can() would swallow a diagnostic.
		r.fail(m.Range(), "this expands to more than the limit of 16 MiB; keep large data outside the job")
		return cty.DynamicVal, nil
	}
	return value, diags
}

// tooManyDigits reports whether a number has more than about a thousand.
// Writing out one such as 1e600000000 would take hours.
func tooManyDigits(number cty.Value) bool {
	exponent := number.AsBigFloat().MantExp(nil)
	return max(exponent, -exponent) > 3000
}

// outOfRange reports whether a value holds a number that cannot be written as HCL.
func outOfRange(value cty.Value) bool {
	for _, v := range cty.DeepValues(value) {
		if v.Type() == cty.Number && v.IsKnown() && !v.IsNull() && (v.AsBigFloat().IsInf() || tooManyDigits(v)) {
			return true
		}
	}
	return false
}

// size returns about how many bytes a value takes, or anything over limit if it is more.
func size(v cty.Value, limit int) int {
	const overhead = 64
	switch {
	case !v.IsKnown() || v.IsNull():
	case v.Type() == cty.String:
		return overhead + len(v.AsString())
	case v.Type() == cty.Number && tooManyDigits(v):
		return maxExpansion + 1
	case v.Type() == cty.Number:
		exponent := v.AsBigFloat().MantExp(nil)
		return overhead + max(exponent, -exponent)/3
	case v.CanIterateElements():
		n := overhead
		for it := v.ElementIterator(); n <= limit && it.Next(); {
			_, element := it.Element()
			n += size(element, limit-n)
		}
		return n
	}
	return overhead
}

// evaluate returns an expression's value, or false if it has none.
func (r *reader) evaluate(expr hclsyntax.Expression) (cty.Value, bool) {
	return r.evaluateIn(r.ctx, expr)
}

func (r *reader) evaluateIn(scope *hcl.EvalContext, expr hclsyntax.Expression) (cty.Value, bool) {
	whole := r.meter(expr, 0)
	r.evaluating.Store(&whole.SrcRange)
	value, diags := whole.Value(scope)
	// An unknown value comes of an error that has been reported where it arose.
	return value, r.check(diags) && r.budget >= 0 && value.IsWhollyKnown()
}
