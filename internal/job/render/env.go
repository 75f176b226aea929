package render

import (
	"encoding/json"
	"fmt"
	"regexp"
	"strings"
)

const byteOrderMark = "\ufeff"

// assignmentPattern matches what a line has before its first equals sign, and captures the key.
var assignmentPattern = regexp.MustCompile(`^(?:export[ \t]+)?([A-Za-z_][\w./-]*)[ \t]*$`)

// ParseEnv reads the result of a template with env = true: lines of KEY=VALUE.
// A value may be in single quotes, or in double quotes with JSON's escapes. An
// error names a line by its number alone, as the line may hold a secret.
func ParseEnv(text string) (map[string]string, error) {
	env := map[string]string{}
	for i, line := range strings.Split(strings.TrimPrefix(text, byteOrderMark), "\n") {
		line = strings.TrimSpace(line)
		if line == "" || line[0] == '#' {
			continue
		}

		left, right, assigns := strings.Cut(line, "=")
		m := assignmentPattern.FindStringSubmatch(left)
		if m == nil || !assigns {
			return nil, fmt.Errorf("line %d of its result is not KEY=VALUE; pass a value of several lines through toJSON", i+1)
		}
		value, ok := parseEnvValue(strings.TrimLeft(right, " \t"))
		if !ok || strings.Contains(value, "\x00") {
			return nil, fmt.Errorf("the value on line %d of its result has an open quote, a bad escape or a zero byte; "+
				"pass it through toJSON", i+1)
		}
		env[strings.Clone(m[1])] = value // A key that is cut from the text would keep all of that in memory.
	}
	return env, nil
}

// parseEnvValue takes the quotes and any comment out of what follows the equals sign.
func parseEnvValue(rest string) (string, bool) {
	var value strings.Builder
	for rest != "" {
		token := nextToken(rest)
		if token == "" {
			return "", false
		}
		rest = rest[len(token):]

		switch token[0] {
		case '"':
			// JSON allows no literal tab in a string.
			var text string
			if err := json.Unmarshal([]byte(strings.ReplaceAll(token, "\t", `\t`)), &text); err != nil {
				return "", false
			}
			value.WriteString(text)
		case '\'':
			value.WriteString(token[1 : len(token)-1])
		case ' ', '\t':
			if isComment := strings.Contains(token, "#"); !isComment {
				value.WriteString(token)
			}
		default:
			value.WriteString(token)
		}
	}
	return value.String(), true
}

// nextToken returns the first part of a value: text in double or single quotes, a comment with the
// blanks before it, other blanks, or bare text. It returns "" for a quote that is not closed.
func nextToken(text string) string {
	switch text[0] {
	case '"':
		for i := 1; i < len(text); i++ {
			if text[i] == '"' {
				return text[:i+1]
			}
			if text[i] == '\\' {
				i++
			}
		}
		return ""
	case '\'':
		if length := strings.IndexByte(text[1:], '\''); length >= 0 {
			return text[:length+2]
		}
		return ""
	case ' ', '\t':
		after := strings.TrimLeft(text, " \t")
		if strings.HasPrefix(after, "#") {
			return text
		}
		return text[:len(text)-len(after)]
	}
	if end := strings.IndexAny(text, "\"' \t"); end >= 0 {
		return text[:end]
	}
	return text
}
