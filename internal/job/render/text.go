package render

import (
	"fmt"
	"regexp"
	"regexp/syntax"
	"strconv"
	"strings"

	"golang.org/x/text/cases"
	"golang.org/x/text/language"
)

const (
	// maxMatchSteps bounds the size of a compiled pattern times the length of the
	// text, because the deadline cannot interrupt a match.
	maxMatchSteps = 1 << 28
	// maxPrintfWidth bounds a width or a precision in printf's format.
	maxPrintfWidth = 1000
)

// toString prints a value, and nil as nothing.
func toString(v any) string {
	if v == nil {
		return ""
	}
	return fmt.Sprint(v)
}

// limitedPrinter wraps a function like fmt.Sprint to check the size of what it prints.
func limitedPrinter(sprint func(...any) string) func(...any) (string, error) {
	return func(values ...any) (string, error) {
		if err := checkPrintable(1, values...); err != nil {
			return "", err
		}
		return sprint(values...), nil
	}
}

// verbFlagsPattern matches a percent sign and what lies between it and its letter.
var verbFlagsPattern = regexp.MustCompile(`%[^a-zA-Z%]+`)

// printf is fmt.Sprintf with a check of the result's size.
func printf(format string, values ...any) (string, error) {
	isSeparator := func(c rune) bool { return !strings.ContainsRune("0123456789*", c) }
	times := 1
	for _, flags := range verbFlagsPattern.FindAllString(format, -1) {
		if strings.Contains(flags, "[") {
			times++ // With an index, a verb may print the values again.
		}
		for width := range strings.FieldsFuncSeq(flags, isSeparator) {
			if n, err := strconv.Atoi(width); err != nil || n > maxPrintfWidth {
				return "", safeErrorf("a width must be written out, and be at most %d", maxPrintfWidth)
			}
		}
	}

	if err := checkPrintable(times, values...); err != nil {
		return "", err
	}
	return fmt.Sprintf(format, values...), nil
}

func title(s string) string { return cases.Title(language.Und, cases.NoLower).String(s) }

// split returns no parts for text that is blank.
func split(separator, s string) ([]string, error) {
	s = strings.TrimSpace(s)
	if s == "" {
		return nil, nil
	}
	if err := checkCopies(strings.Count(s, separator), stringHeaderSize); err != nil {
		return nil, err
	}
	return strings.Split(s, separator), nil
}

func splitToMap(entrySeparator, keySeparator, s string) (map[string]string, error) {
	entries, err := split(entrySeparator, s)
	if err != nil {
		return nil, err
	}
	m := map[string]string{}
	for _, entry := range entries {
		key, value, _ := strings.Cut(entry, keySeparator)
		m[key] = value
	}
	return m, nil
}

func join(separator string, list []any) (string, error) {
	if err := checkCopies(len(list), len(separator)); err != nil {
		return "", err
	}
	texts := make([]string, len(list))
	for i, v := range list {
		texts[i] = toString(v)
	}
	return strings.Join(texts, separator), nil
}

func repeat(n int, s string) (string, error) {
	if err := checkCopies(n, len(s)); err != nil {
		return "", err
	}
	return strings.Repeat(s, max(n, 0)), nil
}

// indent puts n spaces before each line that is not empty.
func indent(n int, s string) (string, error) {
	if err := checkCopies(1+strings.Count(s, "\n"), n); err != nil {
		return "", err
	}
	var out strings.Builder
	for line := range strings.Lines(s) {
		if line != "\n" {
			out.WriteString(strings.Repeat(" ", max(n, 0)))
		}
		out.WriteString(line)
	}
	return out.String(), nil
}

func indentOnNewLine(n int, s string) (string, error) {
	indented, err := indent(n, s)
	return "\n" + indented, err
}

func replaceAll(old, with, s string) (string, error) {
	if err := checkCopies(strings.Count(s, old), len(with)); err != nil {
		return "", err
	}
	return strings.ReplaceAll(s, old, with), nil
}

// compileRegexp compiles a pattern, unless matching it against s could take too long.
func compileRegexp(pattern, s string) (*regexp.Regexp, error) {
	parsed, err := syntax.Parse(pattern, syntax.Perl)
	if err != nil {
		return nil, safeError("the pattern is not a regular expression")
	}
	program, err := syntax.Compile(parsed.Simplify())
	if err != nil || len(program.Inst) > maxMatchSteps/(1+len(s)) {
		return nil, safeError("the pattern and the text are too large to be matched")
	}
	return regexp.Compile(pattern)
}

func regexMatch(pattern, s string) (bool, error) {
	re, err := compileRegexp(pattern, s)
	if err != nil {
		return false, err
	}
	return re.MatchString(s), nil
}

func regexReplaceAll(pattern, with, s string) (string, error) {
	re, err := compileRegexp(pattern, s)
	if err != nil {
		return "", err
	}

	// This counts the matches without making a list of them.
	matches := 0
	re.ReplaceAllStringFunc(s, func(string) string {
		matches++
		return ""
	})
	if err := checkCopies(matches, len(with)); err != nil {
		return "", err
	}
	// Over all the matches, each $ in the replacement can copy the whole text.
	if err := checkCopies(strings.Count(with, "$"), len(s)); err != nil {
		return "", err
	}
	return re.ReplaceAllString(s, with), nil
}
