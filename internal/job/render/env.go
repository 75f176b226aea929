package render

import (
	"encoding/json"
	"fmt"
	"regexp"
	"strings"
)

// assignment matches a line up to its value.
var assignment = regexp.MustCompile(`^(?:export[ \t]+)?([A-Za-z_][\w./-]*)[ \t]*=[ \t]*`)

// ParseEnv reads the result of a template with env = true: lines of KEY=VALUE.
// A value may be in single quotes, or in double quotes with JSON's escapes.
func ParseEnv(text string) (map[string]string, error) {
	env := map[string]string{}
	for i, line := range strings.Split(strings.TrimPrefix(text, "\ufeff"), "\n") {
		if line = strings.TrimSpace(line); line == "" || line[0] == '#' {
			continue
		}
		m := assignment.FindStringSubmatch(line)
		if m == nil {
			return nil, fmt.Errorf("line %d of its result is not KEY=VALUE; pass a value of several lines through toJSON", i+1)
		}
		value, ok := unquote(line[len(m[0]):])
		if !ok || strings.Contains(value, "\x00") {
			return nil, fmt.Errorf("the value on line %d of its result has an open quote, a bad escape or a zero byte; pass it through toJSON", i+1)
		}
		env[m[1]] = value
	}
	return env, nil
}

// piece matches the next part of a value: quoted text, a comment, or bare text.
var piece = regexp.MustCompile(`^(?:"(?:[^"\\]|\\.)*"|'[^']*'|[ \t]+#.*|[^"' \t]+|[ \t])`)

func unquote(rest string) (string, bool) {
	var value strings.Builder
	for rest != "" {
		next := piece.FindString(rest)
		switch rest = rest[len(next):]; {
		case next == "":
			return "", false
		case next[0] == '"':
			var text string
			if json.Unmarshal([]byte(strings.ReplaceAll(next, "\t", `\t`)), &text) != nil {
				return "", false
			}
			value.WriteString(text)
		case next[0] == '\'':
			value.WriteString(next[1 : len(next)-1])
		case len(next) == 1 || next[0] != ' ' && next[0] != '\t':
			value.WriteString(next)
		}
	}
	return value.String(), true
}
