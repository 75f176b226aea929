package hcl

import (
	"bytes"
	"maps"
	"slices"
	"strings"
	"unicode"

	"github.com/hashicorp/hcl/v2/hclsyntax"
	"github.com/hashicorp/hcl/v2/hclwrite"
	"github.com/zclconf/go-cty/cty"

	"muster/internal/job"
)

// maxListWidth is how long the items of a list may be before each gets a line.
const maxListWidth = 80

// printer builds HCL text, and notes the strings that HCL cannot carry. It leaves
// indenting and aligning to hclwrite.Format.
type printer struct {
	out      bytes.Buffer
	comments Comments
	depth    int

	// These are as in Written.
	hasNUL     bool
	recomposed string
}

func (p *printer) line(text string) { p.out.WriteString(text + "\n") }

// commentsAt prints the comments for a path.
func (p *printer) commentsAt(path job.Path) {
	controlToSpace := func(r rune) rune {
		if unicode.IsControl(r) {
			return ' '
		}
		return r
	}
	for _, text := range p.comments[path] {
		p.line(strings.TrimSpace("# " + strings.Map(controlToSpace, text)))
	}
}

// block prints a block, after a blank line unless it is the first thing in its
// parent. It reports whether body printed anything.
func (p *printer) block(header string, body func()) bool {
	if p.depth > 0 && !bytes.HasSuffix(p.out.Bytes(), []byte("{\n")) {
		p.line("")
	}
	p.line(header + " {")
	start := p.out.Len()

	p.depth++
	body()
	p.depth--

	empty := p.out.Len() == start
	if empty {
		p.out.Truncate(start - len("\n"))
	}
	p.line("}")
	return !empty
}

// optionalBlock prints a block, unless it would be empty.
func (p *printer) optionalBlock(header string, body func()) {
	start := p.out.Len()
	if !p.block(header, body) {
		p.out.Truncate(start)
	}
}

// labelledBlock prints a block that has a name.
func (p *printer) labelledBlock(kind, label string, body func()) {
	p.block(kind+" "+p.quote(label), body)
}

// expression prints a setting whose value is HCL already.
func (p *printer) expression(name, expr string) { p.line(name + " = " + expr) }

func (p *printer) text(name, value string) { p.expression(name, p.quote(value)) }

func (p *printer) list(name string, values []string) {
	items := make([]string, len(values))
	for i, value := range values {
		items[i] = p.quote(value)
	}
	if oneLine := strings.Join(items, ", "); len(items) <= 2 || len(oneLine) <= maxListWidth {
		p.expression(name, "["+oneLine+"]")
		return
	}
	p.expression(name, "[\n"+strings.Join(items, ",\n")+",\n]")
}

// table prints the map at a path as a block of settings, or as an object if a key needs quotes.
func (p *printer) table(name string, path job.Path, values map[string]string) {
	keys := slices.Sorted(maps.Keys(values))
	asObject := slices.ContainsFunc(keys, func(key string) bool { return !hclsyntax.ValidIdentifier(key) })
	if asObject {
		name += " ="
	}

	p.optionalBlock(name, func() {
		for _, key := range keys {
			p.commentsAt(path.Field(key))
			if asObject {
				p.text(p.quote(key), values[key])
			} else {
				p.text(key, values[key])
			}
		}
	})
}

// quote returns a string literal that evaluates to text, whatever that holds.
func (p *printer) quote(text string) string {
	value := cty.StringVal(text)
	if value.AsString() != text {
		p.recomposed = text
	}
	if strings.ContainsRune(text, 0) {
		p.hasNUL = true
	}
	return literalOf(value)
}

// literalOf returns a value as HCL.
func literalOf(v cty.Value) string { return string(hclwrite.TokensForValue(v).Bytes()) }
