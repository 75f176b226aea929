package jobspec

import (
	"cmp"
	"slices"

	"github.com/hashicorp/hcl/v2"
	"github.com/hashicorp/hcl/v2/hclsyntax"
	"github.com/zclconf/go-cty/cty"
	"github.com/zclconf/go-cty/cty/convert"

	"muster/pb"
)

// Setting is one line of an agent's config file.
type Setting struct {
	Name string
	Line int
	// Values has one for a plain value, a list's elements, or a map's entries as KEY=VALUE.
	Values []string
}

// Settings reads a config file, within the same limits as a job file. It holds values, and no expressions.
func Settings(filename string, content []byte) (settings []Setting, err error) {
	text, err := Text(filename, content)
	if err != nil {
		return nil, err
	}
	r := newReader(&pb.Source{})
	if !r.shallow(filename, text) {
		return nil, &Error{Problems: tidied(r.errors)}
	}
	parsed, diags := hclsyntax.ParseConfig([]byte(text), filename, hcl.InitialPos)
	if !r.check(diags[:min(len(diags), 1)]) {
		return nil, &Error{Problems: tidied(r.errors)}
	}
	body := parsed.Body.(*hclsyntax.Body)
	for _, block := range body.Blocks {
		r.fail(block.TypeRange, "a config file has no blocks; write each setting as name = value, as `muster agent --help` lists them")
	}
	for name, attribute := range body.Attributes {
		s := Setting{Name: name, Line: attribute.NameRange.Start.Line}
		switch e := attribute.Expr.(type) {
		case *hclsyntax.TupleConsExpr:
			for _, element := range e.Exprs {
				s.Values = append(s.Values, r.literal(element))
			}
		case *hclsyntax.ObjectConsExpr:
			for _, item := range e.Items {
				s.Values = append(s.Values, r.literal(item.KeyExpr)+"="+r.literal(item.ValueExpr))
			}
		default:
			s.Values = []string{r.literal(e)}
		}
		settings = append(settings, s)
	}
	if len(r.errors) > 0 {
		return nil, &Error{Problems: tidied(r.errors)}
	}
	slices.SortFunc(settings, func(a, b Setting) int { return cmp.Compare(a.Line, b.Line) })
	return settings, nil
}

// literal takes a bare word for its text.
func (r *reader) literal(e hclsyntax.Expression) string {
	if key, ok := e.(*hclsyntax.ObjectConsKeyExpr); ok {
		e = key.Wrapped
	}
	if word := hcl.ExprAsKeyword(e); word != "" {
		return word
	}
	_, plain := e.(*hclsyntax.LiteralValueExpr)
	if template, ok := e.(*hclsyntax.TemplateExpr); plain || ok && template.IsStringLiteral() {
		value, _ := e.Value(nil)
		huge := value.Type() == cty.Number && value.AsBigFloat().MantExp(nil)/64 != 0
		if !huge {
			if text, err := convert.Convert(value, cty.String); err == nil && !text.IsNull() {
				return text.AsString()
			}
		}
	}
	r.fail(e.Range(), "this is not a plain value; put it in quotes")
	return ""
}
