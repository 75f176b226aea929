package hcl

import (
	"cmp"
	"slices"

	"github.com/hashicorp/hcl/v2"
	"github.com/hashicorp/hcl/v2/hclsyntax"
	"github.com/zclconf/go-cty/cty"
	"github.com/zclconf/go-cty/cty/convert"

	"muster/pb"
)

// ConfigSetting is one line of an agent's config file.
type ConfigSetting struct {
	Name string
	Line int
	// Values holds a plain value, or a list's elements, or a map's entries as KEY=VALUE.
	Values []string
}

// ReadConfig reads an agent's config file, within the same limits as a job file.
// Such a file holds values, and no expressions.
func ReadConfig(filename string, content []byte) ([]ConfigSetting, error) {
	text, err := DecodeText(filename, content)
	if err != nil {
		return nil, err
	}
	r := newReader(&pb.Source{})
	body := r.parseHCL(filename, text)
	if body == nil {
		return nil, r.err()
	}

	for _, b := range body.Blocks {
		r.errorf(b.TypeRange, "a config file has no blocks; write each setting as name = value, as `muster agent --help` lists them")
	}
	var settings []ConfigSetting
	for name, attr := range body.Attributes {
		settings = append(settings, ConfigSetting{Name: name, Line: attr.NameRange.Start.Line, Values: r.plainValues(attr.Expr)})
	}
	if len(r.errors) > 0 {
		return nil, r.err()
	}

	slices.SortFunc(settings, func(a, b ConfigSetting) int { return cmp.Compare(a.Line, b.Line) })
	return settings, nil
}

func (r *reader) plainValues(expr hclsyntax.Expression) []string {
	var values []string
	switch expr := expr.(type) {
	case *hclsyntax.TupleConsExpr:
		for _, element := range expr.Exprs {
			values = append(values, r.plainValue(element))
		}
	case *hclsyntax.ObjectConsExpr:
		for _, item := range expr.Items {
			values = append(values, r.plainValue(item.KeyExpr)+"="+r.plainValue(item.ValueExpr))
		}
	default:
		values = append(values, r.plainValue(expr))
	}
	return values
}

// plainValue returns the text of a literal, or of a bare word.
func (r *reader) plainValue(expr hclsyntax.Expression) string {
	if key, ok := expr.(*hclsyntax.ObjectConsKeyExpr); ok {
		expr = key.Wrapped
	}
	if word := hcl.ExprAsKeyword(expr); word != "" {
		return word
	}
	if text, ok := literalText(expr); ok {
		return text
	}
	r.errorf(expr.Range(), "this is not a plain value; put it in quotes")
	return ""
}

func literalText(expr hclsyntax.Expression) (string, bool) {
	switch expr := expr.(type) {
	case *hclsyntax.LiteralValueExpr:
	case *hclsyntax.TemplateExpr:
		if !expr.IsStringLiteral() {
			return "", false
		}
	default:
		return "", false
	}

	value, _ := expr.Value(nil)
	// A number beyond 64 bits, either way, could take very long to write out.
	if value.Type() == cty.Number && value.AsBigFloat().MantExp(nil)/64 != 0 {
		return "", false
	}
	text, err := convert.Convert(value, cty.String)
	if err != nil || text.IsNull() {
		return "", false
	}
	return text.AsString(), true
}
