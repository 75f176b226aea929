package web

import (
	"fmt"
	"strings"
	"testing"
)

// sketch shows a comparison with a line for each of its own, and the changed words in brackets.
func sketch(lines []diffLine) string {
	var text strings.Builder
	for _, line := range lines {
		fmt.Fprintf(&text, "%s %d ", line.Kind, max(line.Old, line.New))
		for _, words := range line.Words {
			if words.Changed {
				words.Text = "[" + words.Text + "]"
			}
			text.WriteString(words.Text)
		}
		text.WriteString("|")
	}
	return text.String()
}

func TestTextsAreComparedByLineAndByWord(t *testing.T) {
	long := strings.Repeat("x\n", maxMatchedLines)
	for _, c := range []struct{ old, next, want string }{
		{"a\nb\n", "a\r\nb", ""},
		{long + "a", long + "a", ""},
		{"count = 2", "count = 10\nmore", "removed 1 count = [2]|added 1 count = [10]|added 2 more|"},
		{"1\n2\n3\n4\n5\nold one", "1\n2\n3\n4\n5\nnew one", "skipped 0 |same 3 3|same 4 4|same 5 5|removed 6 [old] one|added 6 [new] one|"},
		{"a\n" + long, "b\n" + long, "removed 1 [a]|added 1 [b]|same 2 x|same 3 x|same 4 x|skipped 0 |"},
	} {
		if got := sketch(diffTexts(c.old, c.next)); got != c.want {
			t.Errorf("from %.30q to %.30q:\n got %s\nwant %s", c.old, c.next, got, c.want)
		}
	}
}
