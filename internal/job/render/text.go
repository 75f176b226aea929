package render

import (
	"bytes"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"regexp"
	"regexp/syntax"
	"strconv"
	"strings"

	"github.com/BurntSushi/toml"
	yamlv2 "go.yaml.in/yaml/v2"
	"sigs.k8s.io/yaml"
)

// A function whose result can be many times its arguments checks the size before it makes it.

// maxMatching bounds the size of a compiled pattern times the length of the text.
const maxMatching = 1 << 28

func textOf(v any) string {
	if v == nil {
		return ""
	}
	return fmt.Sprint(v)
}

func printer(join func(...any) string) func(...any) (string, error) {
	return func(values ...any) (string, error) {
		if err := printable(1, values...); err != nil {
			return "", err
		}
		return join(values...), nil
	}
}

// verb matches what lies between a percent sign and its letter.
var verb = regexp.MustCompile(`%[^a-zA-Z%]+`)

func printf(format string, values ...any) (string, error) {
	const widest = 1000
	times := 1
	for _, flags := range verb.FindAllString(format, -1) {
		if strings.Contains(flags, "[") {
			times++
		}
		for number := range strings.FieldsFuncSeq(flags, func(c rune) bool { return c != '*' && (c < '0' || c > '9') }) {
			if n, err := strconv.Atoi(number); err != nil || n > widest {
				return "", faultf("a width must be written out, and be at most %d", widest)
			}
		}
	}
	if err := printable(times, values...); err != nil {
		return "", err
	}
	return fmt.Sprintf(format, values...), nil
}

func split(separator, s string) ([]string, error) {
	if s = strings.TrimSpace(s); s == "" {
		return nil, nil
	}
	if err := fits(strings.Count(s, separator), 16); err != nil {
		return nil, err
	}
	return strings.Split(s, separator), nil
}

func splitToMap(between, within, s string) (map[string]string, error) {
	entries, err := split(between, s)
	m := map[string]string{}
	for _, entry := range entries {
		key, value, _ := strings.Cut(entry, within)
		m[key] = value
	}
	return m, err
}

func join(separator string, list []any) (string, error) {
	if err := fits(len(list), len(separator)); err != nil {
		return "", err
	}
	texts := make([]string, len(list))
	for i, v := range list {
		texts[i] = textOf(v)
	}
	return strings.Join(texts, separator), nil
}

func repeat(n int, s string) (string, error) {
	if err := fits(n, len(s)); err != nil {
		return "", err
	}
	return strings.Repeat(s, max(n, 0)), nil
}

func indent(n int, s string) (string, error) {
	if err := fits(1+strings.Count(s, "\n"), n); err != nil {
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

func replaceAll(old, with, s string) (string, error) {
	if err := fits(strings.Count(s, old), len(with)); err != nil {
		return "", err
	}
	return strings.ReplaceAll(s, old, with), nil
}

func compile(pattern, s string) (*regexp.Regexp, error) {
	parsed, err := syntax.Parse(pattern, syntax.Perl)
	if err != nil {
		return nil, fault("the pattern is not a regular expression")
	}
	if program, err := syntax.Compile(parsed.Simplify()); err != nil || len(program.Inst) > maxMatching/(1+len(s)) {
		return nil, fault("the pattern and the text are too large to be matched")
	}
	return regexp.Compile(pattern)
}

func regexMatch(pattern, s string) (bool, error) {
	re, err := compile(pattern, s)
	return err == nil && re.MatchString(s), err
}

func regexReplaceAll(pattern, with, s string) (string, error) {
	re, err := compile(pattern, s)
	if err != nil {
		return "", err
	}
	matches := 0
	re.ReplaceAllStringFunc(s, func(string) string { matches++; return "" })
	if fits(matches, len(with)) != nil || fits(strings.Count(with, "$"), len(s)) != nil {
		return "", errTooLong
	}
	return re.ReplaceAllString(s, with), nil
}

func encoder(e *base64.Encoding) func(string) string {
	return func(s string) string { return e.EncodeToString([]byte(s)) }
}

func decoder(e *base64.Encoding) func(string) (string, error) {
	return parser("base64", func(s string) (string, error) {
		decoded, err := e.DecodeString(s)
		return string(decoded), err
	})
}

// parser reads empty text as the zero value, and drops errors, which quote the text.
func parser[T any](what string, parse func(string) (T, error)) func(string) (T, error) {
	return func(s string) (value T, err error) {
		if len(s) > MaxSource {
			return value, faultf("it reads at most %d MiB", MaxSource>>20)
		}
		if s = strings.TrimRight(s, " \r\n"); s == "" {
			return value, nil
		}
		if value, err = parse(s); err != nil {
			return value, fault("the text is not " + what)
		}
		return value, nil
	}
}

func parseJSON(s string) (value any, err error) {
	err = json.Unmarshal([]byte(s), &value)
	return wholeNumbers(value), err
}

// wholeNumbers makes ints of what JSON reads as floats, or a port of 8080 would be written as 8080.0.
func wholeNumbers(value any) any {
	switch v := value.(type) {
	case float64:
		if v == float64(int(v)) {
			return int(v)
		}
	case []any:
		for i := range v {
			v[i] = wholeNumbers(v[i])
		}
	case map[string]any:
		for key := range v {
			v[key] = wholeNumbers(v[key])
		}
	}
	return value
}

func parseYAML(s string) (any, error) {
	// Aliases share their text until it is written out, so it is weighed before that.
	var shared any
	if err := yamlv2.Unmarshal([]byte(s), &shared); err != nil {
		return nil, err
	}
	if err := printable(1, shared); err != nil {
		return nil, err
	}
	text, err := yaml.YAMLToJSON([]byte(s))
	if err != nil {
		return nil, err
	}
	return parseJSON(string(text))
}

func toJSON(indent string, escape bool) func(any) (string, error) {
	return func(v any) (string, error) {
		if err := printable(1, v); err != nil {
			return "", err
		}
		var out bytes.Buffer
		e := json.NewEncoder(&out)
		e.SetIndent("", indent)
		e.SetEscapeHTML(escape)
		err := e.Encode(v)
		return strings.TrimSuffix(out.String(), "\n"), err
	}
}

func toYAML(v any) (string, error) {
	if err := printable(1, v); err != nil {
		return "", err
	}
	text, err := yaml.Marshal(v)
	return strings.TrimSpace(string(text)), err
}

func toTOML(v any) (string, error) {
	if err := printable(1, v); err != nil {
		return "", err
	}
	text, err := toml.Marshal(v)
	return strings.TrimSpace(string(text)), err
}
