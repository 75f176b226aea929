package render

import (
	"encoding/json"
	"fmt"
	"regexp"
	"strings"
)

const byteOrderMark = "\ufeff"

var (
	// assignmentPattern matches a line up to its value, and captures the key.
	assignmentPattern = regexp.MustCompile(`^(?:export[ \t]+)?([A-Za-z_][\w./-]*)[ \t]*=[ \t]*`)
	// tokenPattern matches the next part of a value: text in double or single
	// quotes, a comment with the blanks before it, bare text, or one blank.
	tokenPattern = regexp.MustCompile(`^(?:"(?:[^"\\]|\\.)*"|'[^']*'|[ \t]+#.*|[^"' \t]+|[ \t])`)
)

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

		m := assignmentPattern.FindStringSubmatch(line)
		if m == nil {
			return nil, fmt.Errorf("line %d of its result is not KEY=VALUE; pass a value of several lines through toJSON", i+1)
		}
		value, ok := parseEnvValue(line[len(m[0]):])
		if !ok || strings.Contains(value, "\x00") {
			return nil, fmt.Errorf("the value on line %d of its result has an open quote, a bad escape or a zero byte; "+
				"pass it through toJSON", i+1)
		}
		env[m[1]] = value
	}
	return env, nil
}

// parseEnvValue takes the quotes and any comment out of what follows the equals sign.
func parseEnvValue(rest string) (string, bool) {
	var value strings.Builder
	for rest != "" {
		token := tokenPattern.FindString(rest)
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
			if isComment := len(token) > 1; !isComment {
				value.WriteString(token)
			}
		default:
			value.WriteString(token)
		}
	}
	return value.String(), true
}
