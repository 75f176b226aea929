package cli

import (
	"fmt"
	"io"
	"strings"
	"unicode/utf8"

	"muster/internal/base/textfmt"
)

// table is rows of cells, printed in columns. A column with a heading and
// nothing under it is left out.
type table struct {
	headed bool
	rows   [][]string
}

func newTable(headings ...string) *table {
	t := &table{headed: len(headings) > 0}
	if t.headed {
		t.rows = append(t.rows, headings)
	}
	return t
}

func (t *table) add(cells ...string) {
	for i, cell := range cells {
		cells[i] = textfmt.Printable(cell, "")
	}
	t.rows = append(t.rows, cells)
}

// field adds a name and its value, if it has one.
func (t *table) field(name, value string) {
	if value != "" {
		t.add(name, value)
	}
}

func (t *table) write(w io.Writer) {
	widths, used := map[int]int{}, map[int]bool{}
	for r, row := range t.rows {
		for i, cell := range row {
			widths[i] = max(widths[i], utf8.RuneCountInString(cell))
			used[i] = used[i] || cell != "" && (r > 0 || !t.headed)
		}
	}
	var out strings.Builder
	for _, row := range t.rows {
		var line strings.Builder
		for i, cell := range row {
			if used[i] {
				fmt.Fprintf(&line, "%-*s  ", widths[i], cell)
			}
		}
		out.WriteString(strings.TrimRight(line.String(), " ") + "\n")
	}
	fmt.Fprint(w, out.String())
}

// section writes the table after a blank line, unless it is empty.
func (t *table) section(w io.Writer) {
	if len(t.rows) > 1 || len(t.rows) == 1 && !t.headed {
		fmt.Fprintln(w)
		t.write(w)
	}
}
