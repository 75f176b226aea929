package web

import (
	"regexp"
	"strings"

	"github.com/pmezard/go-difflib/difflib"
)

const (
	// contextLines is how many equal lines are shown around a change.
	contextLines = 3
	// Matching can take the square of a length. Beyond these, all that lies between equal ends counts as changed.
	maxMatchedLines = 4000
	maxMatchedWords = 400
)

// diffLine is a line of a comparison.
type diffLine struct {
	// Kind is "same", "removed" or "added", or "skipped" for equal lines that are left out.
	Kind string
	// Old and New are its numbers, or zero.
	Old, New int
	Words    []diffWords
}

// diffWords is a stretch of a line.
type diffWords struct {
	Text    string
	Changed bool
}

// diffTexts compares two texts by line, and the lines that have changed by word. It returns nothing if they are equal.
func diffTexts(old, next string) []diffLine {
	a, b := splitLines(old), splitLines(next)
	edits := editsBetween(a, b, maxMatchedLines)
	var lines []diffLine
	for n, edit := range edits {
		if edit.Tag != 'e' {
			removed, added := markWords(a[edit.I1:edit.I2], b[edit.J1:edit.J2])
			for i, words := range removed {
				lines = append(lines, diffLine{Kind: "removed", Old: edit.I1 + i + 1, Words: words})
			}
			for i, words := range added {
				lines = append(lines, diffLine{Kind: "added", New: edit.J1 + i + 1, Words: words})
			}
			continue
		}

		for i := range edit.I2 - edit.I1 {
			followsChange := n > 0 && i < contextLines
			precedesChange := n < len(edits)-1 && edit.I1+i >= edit.I2-contextLines
			switch {
			case followsChange || precedesChange:
				lines = append(lines, diffLine{Kind: "same", Old: edit.I1 + i + 1, New: edit.J1 + i + 1, Words: []diffWords{{Text: a[edit.I1+i]}}})
			case len(edits) > 1 && (len(lines) == 0 || lines[len(lines)-1].Kind != "skipped"):
				lines = append(lines, diffLine{Kind: "skipped"})
			}
		}
	}
	return lines
}

func splitLines(text string) []string {
	return strings.Split(strings.TrimSuffix(strings.ReplaceAll(text, "\r\n", "\n"), "\n"), "\n")
}

// editsBetween returns the steps from a to b, with the equal stretches too.
func editsBetween(a, b []string, limit int) []difflib.OpCode {
	if len(a) <= limit && len(b) <= limit {
		return difflib.NewMatcher(a, b).GetOpCodes()
	}
	head, endA, endB := 0, len(a), len(b)
	for head < min(endA, endB) && a[head] == b[head] {
		head++
	}
	for head < min(endA, endB) && a[endA-1] == b[endB-1] {
		endA--
		endB--
	}
	if head == len(a) && head == len(b) {
		return nil
	}
	return []difflib.OpCode{
		{Tag: 'e', I2: head, J2: head},
		{Tag: 'r', I1: head, I2: endA, J1: head, J2: endB},
		{Tag: 'e', I1: endA, I2: len(a), J1: endB, J2: len(b)},
	}
}

var wordPattern = regexp.MustCompile(`[\pL\pN_]+|\s+|.`)

// markWords pairs the lines in their order, and marks the words in which each pair differs.
func markWords(removed, added []string) (old, next [][]diffWords) {
	for i := range max(len(removed), len(added)) {
		switch {
		case i >= len(added):
			old = append(old, []diffWords{{Text: removed[i]}})
		case i >= len(removed):
			next = append(next, []diffWords{{Text: added[i]}})
		default:
			a, b := wordPattern.FindAllString(removed[i], -1), wordPattern.FindAllString(added[i], -1)
			var oldWords, nextWords []diffWords
			for _, edit := range editsBetween(a, b, maxMatchedWords) {
				oldWords = appendWords(oldWords, a[edit.I1:edit.I2], edit.Tag != 'e')
				nextWords = appendWords(nextWords, b[edit.J1:edit.J2], edit.Tag != 'e')
			}
			old, next = append(old, oldWords), append(next, nextWords)
		}
	}
	return old, next
}

func appendWords(line []diffWords, words []string, changed bool) []diffWords {
	if len(words) == 0 {
		return line
	}
	return append(line, diffWords{Text: strings.Join(words, ""), Changed: changed})
}
