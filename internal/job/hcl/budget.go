package hcl

import (
	"github.com/hashicorp/hcl/v2"
	"github.com/hashicorp/hcl/v2/hclsyntax"
	"github.com/zclconf/go-cty/cty"
)

// meteredExpr is an expression whose results are charged to the reader's budget.
type meteredExpr struct {
	// The parentheses make a walk of the syntax visit the expression, and not only its children.
	*hclsyntax.ParenthesesExpr
	reader *reader
	// limit, if it is not zero, bounds each result by itself, and nothing is charged.
	limit int
}

func (r *reader) meter(expr hclsyntax.Expression, limit int) meteredExpr {
	return meteredExpr{
		ParenthesesExpr: &hclsyntax.ParenthesesExpr{Expression: expr, SrcRange: expr.Range()},
		reader:          r,
		limit:           limit,
	}
}

// UnwrapExpression lets a type such as list(string) be read from its syntax.
func (m meteredExpr) UnwrapExpression() hcl.Expression { return m.Expression }

// Value evaluates the expression. Once the budget is spent, every value is unknown.
func (m meteredExpr) Value(ctx *hcl.EvalContext) (cty.Value, hcl.Diagnostics) {
	r := m.reader
	if r.budget < 0 {
		return cty.DynamicVal, nil
	}
	value, diags := m.Expression.Value(ctx)
	if r.budget < 0 {
		return cty.DynamicVal, nil // A part of the expression has been reported.
	}

	if m.limit == 0 {
		r.budget -= sizeOf(value, r.budget)
	} else if sizeOf(value, m.limit) > m.limit {
		r.budget = -1
	}
	if r.budget < 0 {
		// The error is recorded here, because try() and can() would swallow a diagnostic.
		r.errorf(m.Range(), "this expands to more than the limit of 16 MiB; keep large data outside the job")
		return cty.DynamicVal, nil
	}
	r.sensitive.noteResult(m.Expression, value)
	return value, diags
}

// sizeOf returns about how many bytes a value takes. It stops counting once that is over limit.
func sizeOf(v cty.Value, limit int) int {
	const overhead = 64
	v, _ = v.Unmark()
	switch {
	case !v.IsKnown() || v.IsNull():
	case v.Type() == cty.String:
		return overhead + len(v.AsString())
	case v.Type() == cty.Number:
		digits := binaryDigits(v)
		if digits > maxBinaryDigits {
			return maxExpansion + 1
		}
		return overhead + digits/3
	case v.CanIterateElements():
		n := overhead
		for it := v.ElementIterator(); n <= limit && it.Next(); {
			_, element := it.Element()
			n += sizeOf(element, limit-n)
		}
		return n
	}
	return overhead
}

// binaryDigits returns how far a number's first binary digit is from its point.
func binaryDigits(number cty.Value) int {
	exponent := number.AsBigFloat().MantExp(nil)
	return max(exponent, -exponent)
}

// maxBinaryDigits comes to about a thousand decimal digits. Writing out a number
// such as 1e600000000 would take hours.
const maxBinaryDigits = 3000

// outOfRange reports whether a value holds a number that cannot be written as HCL.
func outOfRange(value cty.Value) bool {
	for _, v := range cty.DeepValues(value) {
		if v.Type() != cty.Number || !v.IsKnown() || v.IsNull() {
			continue
		}
		if v.AsBigFloat().IsInf() || binaryDigits(v) > maxBinaryDigits {
			return true
		}
	}
	return false
}
