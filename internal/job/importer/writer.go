package importer

import (
	"bytes"
	"maps"
	"slices"
	"strings"
	"unicode"

	"github.com/hashicorp/hcl/v2/hclsyntax"
	"github.com/hashicorp/hcl/v2/hclwrite"
	"github.com/zclconf/go-cty/cty"
)

// A writer builds HCL, and notes the text that HCL cannot carry.
type writer struct {
	out        bytes.Buffer
	depth      int
	hasNUL     bool
	recomposed string // a text that is not in Unicode's NFC
}

func (w *writer) text() string { return string(hclwrite.Format(w.out.Bytes())) }

func (w *writer) line(text string) { w.out.WriteString(text + "\n") }

func (w *writer) comment(text string) {
	text = strings.Map(func(r rune) rune {
		if unicode.IsControl(r) {
			return ' '
		}
		return r
	}, text)
	w.line(strings.TrimSpace("# " + text))
}

func (w *writer) block(header string, body func()) {
	if w.depth > 0 && !bytes.HasSuffix(w.out.Bytes(), []byte("{\n")) {
		w.line("")
	}
	w.line(header + " {")
	w.depth++
	body()
	w.depth--
	w.line("}")
}

func (w *writer) raw(name, expr string) { w.line(name + " = " + expr) }

func (w *writer) set(name, value string) { w.raw(name, w.quote(value)) }

func (w *writer) list(name string, values []string) {
	items := make([]string, len(values))
	for i, value := range values {
		items[i] = w.quote(value)
	}
	if inOneLine := strings.Join(items, ", "); len(items) <= 2 || len(inOneLine) <= 80 {
		w.raw(name, "["+inOneLine+"]")
		return
	}
	w.raw(name, "[\n"+strings.Join(items, ",\n")+",\n]")
}

// table writes a block of settings, or a map if a key needs quotes.
func (w *writer) table(name string, values map[string]string) {
	if len(values) == 0 {
		return
	}
	keys := slices.Sorted(maps.Keys(values))
	quoted := slices.ContainsFunc(keys, func(key string) bool { return !hclsyntax.ValidIdentifier(key) })
	if quoted {
		name += " ="
	}
	w.block(name, func() {
		for _, key := range keys {
			if quoted {
				w.set(w.quote(key), values[key])
			} else {
				w.set(key, values[key])
			}
		}
	})
}

func (w *writer) quote(text string) string {
	value := cty.StringVal(text)
	if value.AsString() != text {
		w.recomposed = text
	}
	w.hasNUL = w.hasNUL || strings.Contains(text, "\x00")
	return string(hclwrite.TokensForValue(value).Bytes())
}
