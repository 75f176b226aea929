package cli

import (
	"strings"
	"unicode"
)

// splitShellWords splits a line as a shell would, and expands nothing. The last
// word is the one that is being typed, and may be empty. If it has left a quote
// open, that is returned too.
func splitShellWords(line string) (words []string, openQuote rune) {
	var word strings.Builder
	var inWord, escaped bool
	for _, r := range line {
		quoted := openQuote != 0
		if !quoted && !escaped && unicode.IsSpace(r) {
			if inWord {
				words = append(words, word.String())
			}
			word.Reset()
			inWord = false
			continue
		}

		inWord = true
		isQuote := r == '\'' || r == '"'
		switch {
		case escaped:
			word.WriteRune(r)
			escaped = false
		case r == '\\' && openQuote != '\'':
			escaped = true
		case quoted && r == openQuote:
			openQuote = 0
		case !quoted && isQuote:
			openQuote = r
		default:
			word.WriteRune(r)
		}
	}
	return append(words, word.String()), openQuote
}

// quoteForBash escapes text that bash will put on the command line after
// openQuote, so that a name cannot act as a command. Zsh and fish do this
// themselves.
func quoteForBash(text string, openQuote rune) string {
	switch openQuote {
	case '\'':
		return strings.ReplaceAll(text, `'`, `'\''`)
	case '"':
		return strings.NewReplacer(`\`, `\\`, `"`, `\"`, `$`, `\$`, "`", "\\`", `!`, `"\!"`).Replace(text)
	}

	var quoted strings.Builder
	for _, r := range text {
		isPlain := r >= unicode.MaxASCII || unicode.IsLetter(r) || unicode.IsDigit(r) || strings.ContainsRune("-_./+", r)
		if !isPlain {
			quoted.WriteByte('\\')
		}
		quoted.WriteRune(r)
	}
	return quoted.String()
}
