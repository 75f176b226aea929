package cli

import (
	"fmt"
	"io"
	"strings"
	"unicode/utf8"

	"muster/internal/base/textfmt"
)

// table is rows of cells, printed in columns. A column whose cells are all empty
// is left out, along with its heading.
type table struct {
	hasHeadings bool
	// rows begins with the headings, if there are any.
	rows [][]string
}

// newTable returns an empty table. One without headings is for addField.
func newTable(headings ...string) *table {
	if len(headings) == 0 {
		return &table{}
	}
	return &table{hasHeadings: true, rows: [][]string{headings}}
}

// addRow adds a row, and escapes the control characters in it.
func (t *table) addRow(cells ...string) {
	for i, cell := range cells {
		cells[i] = textfmt.EscapeControls(cell, "")
	}
	t.rows = append(t.rows, cells)
}

// addField adds a row of a name and its value, unless the value is empty.
func (t *table) addField(name, value string) {
	if value != "" {
		t.addRow(name, value)
	}
}

// body returns the rows below the headings.
func (t *table) body() [][]string {
	if t.hasHeadings {
		return t.rows[1:]
	}
	return t.rows
}

// String returns one line for each row, headings included.
func (t *table) String() string {
	widths := map[int]int{}
	for _, row := range t.rows {
		for column, cell := range row {
			widths[column] = max(widths[column], utf8.RuneCountInString(cell))
		}
	}
	used := map[int]bool{}
	for _, row := range t.body() {
		for column, cell := range row {
			if cell != "" {
				used[column] = true
			}
		}
	}

	var text strings.Builder
	for _, row := range t.rows {
		var line strings.Builder
		for column, cell := range row {
			if used[column] {
				fmt.Fprintf(&line, "%-*s  ", widths[column], cell)
			}
		}
		text.WriteString(strings.TrimRight(line.String(), " ") + "\n")
	}
	return text.String()
}

func (t *table) write(w io.Writer) { fmt.Fprint(w, t.String()) }

// writeSection writes the table after a blank line, or nothing if its body is empty.
func (t *table) writeSection(w io.Writer) {
	if len(t.body()) > 0 {
		fmt.Fprintln(w)
		t.write(w)
	}
}
