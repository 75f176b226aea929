package logline

import (
	"bytes"
	"regexp/syntax"
	"slices"
	"unicode/utf8"
)

// longS is matched by (?i)s, and ToLower does not turn it into s. No other letter is like that.
const longS = "ſ"

// needles are plain texts of which each match of a pattern contains one.
// To look for them is ten times quicker than to run the pattern. With none, any text may match.
type needles struct {
	texts   [][]byte
	anyCase bool // texts are in lower case, and are looked for in lower case
}

// needlesOf takes a valid pattern.
func needlesOf(pattern string) (n needles) {
	tree, _ := syntax.Parse(pattern, syntax.Perl)
	for _, literal := range requiredLiterals(tree) {
		n.texts = append(n.texts, []byte(string(literal.Rune)))
		n.anyCase = n.anyCase || literal.Flags&syntax.FoldCase != 0
	}
	if n.anyCase {
		for i, text := range n.texts {
			n.texts[i] = bytes.ToLower(text)
		}
		n.texts = append(n.texts, []byte(longS))
	}
	return n
}

// requiredLiterals returns literals in ASCII of which each match contains one, or nil if it knows of none.
func requiredLiterals(re *syntax.Regexp) (literals []*syntax.Regexp) {
	switch re.Op {
	case syntax.OpLiteral:
		if slices.Max(re.Rune) < utf8.RuneSelf {
			return []*syntax.Regexp{re}
		}
	case syntax.OpCapture, syntax.OpPlus:
		return requiredLiterals(re.Sub[0])
	case syntax.OpConcat:
		for _, part := range re.Sub {
			if candidates := requiredLiterals(part); shortest(candidates) > shortest(literals) {
				literals = candidates
			}
		}
	case syntax.OpAlternate:
		for _, branch := range re.Sub {
			own := requiredLiterals(branch)
			if own == nil {
				return nil
			}
			literals = append(literals, own...)
		}
	default:
	}
	return literals
}

func shortest(literals []*syntax.Regexp) (length int) {
	for i, literal := range literals {
		if i == 0 || len(literal.Rune) < length {
			length = len(literal.Rune)
		}
	}
	return length
}

func (n needles) foundIn(text []byte) bool {
	if n.anyCase {
		text = bytes.ToLower(text)
	}
	return n.texts == nil || slices.ContainsFunc(n.texts, func(needle []byte) bool { return bytes.Contains(text, needle) })
}
