package render

import (
	"bytes"
	"crypto/hmac"
	"crypto/md5"
	"crypto/sha256"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"strconv"
	"strings"

	"github.com/BurntSushi/toml"
	yamlv2 "go.yaml.in/yaml/v2"
	"sigs.k8s.io/yaml"
)

func md5Hex(s string) string    { return fmt.Sprintf("%x", md5.Sum([]byte(s))) }
func sha256Hex(s string) string { return fmt.Sprintf("%x", sha256.Sum256([]byte(s))) }

func hmacSHA256Hex(key, message string) string {
	mac := hmac.New(sha256.New, []byte(key))
	mac.Write([]byte(message))
	return fmt.Sprintf("%x", mac.Sum(nil))
}

func base64Encoder(encoding *base64.Encoding) func(string) string {
	return func(s string) string { return encoding.EncodeToString([]byte(s)) }
}

func base64Decoder(encoding *base64.Encoding) func(string) (string, error) {
	return safeParser("base64", func(s string) (string, error) {
		decoded, err := encoding.DecodeString(s)
		return string(decoded), err
	})
}

// safeParser wraps parse for templates. It bounds the text, and reads empty text
// as the zero value. It replaces the errors of parse, which may quote a secret,
// with one that says what the text should have been.
func safeParser[T any](expected string, parse func(string) (T, error)) func(string) (T, error) {
	return func(s string) (T, error) {
		var zero T
		if len(s) > MaxTextBytes {
			return zero, safeErrorf("it reads at most %d MiB", MaxTextBytes>>20)
		}
		s = strings.TrimRight(s, " \r\n")
		if s == "" {
			return zero, nil
		}
		value, err := parse(s)
		if err != nil {
			return zero, safeError("the text is not " + expected)
		}
		return value, nil
	}
}

func parseUint(s string) (uint64, error)   { return strconv.ParseUint(s, 10, 64) }
func parseFloat(s string) (float64, error) { return strconv.ParseFloat(s, 64) }

func parseJSON(s string) (any, error) {
	var value any
	if err := json.Unmarshal([]byte(s), &value); err != nil {
		return nil, err
	}
	return restoreInts(value), nil
}

// restoreInts makes ints of the whole numbers that JSON reads as floats.
// Otherwise a port of 8080 would be written as 8080.0.
func restoreInts(value any) any {
	switch v := value.(type) {
	case float64:
		if v == float64(int(v)) {
			return int(v)
		}
	case []any:
		for i := range v {
			v[i] = restoreInts(v[i])
		}
	case map[string]any:
		for key := range v {
			v[key] = restoreInts(v[key])
		}
	}
	return value
}

func parseYAML(s string) (any, error) {
	// Aliases can make a small document stand for a huge one. They share their
	// text until it is converted to JSON, so the size is checked before that.
	var shared any
	if err := yamlv2.Unmarshal([]byte(s), &shared); err != nil {
		return nil, err
	}
	if err := checkPrintable(1, shared); err != nil {
		return nil, err
	}

	text, err := yaml.YAMLToJSON([]byte(s))
	if err != nil {
		return nil, err
	}
	return parseJSON(string(text))
}

// jsonFormat is one way to write JSON.
type jsonFormat struct {
	indent     string
	escapeHTML bool
}

func (f jsonFormat) encode(v any) (string, error) {
	if err := checkPrintable(1, v); err != nil {
		return "", err
	}
	var out bytes.Buffer
	encoder := json.NewEncoder(&out)
	encoder.SetIndent("", f.indent)
	encoder.SetEscapeHTML(f.escapeHTML)
	err := encoder.Encode(v)
	return strings.TrimSuffix(out.String(), "\n"), err
}

func toYAML(v any) (string, error) { return marshalText(yaml.Marshal, v) }
func toTOML(v any) (string, error) { return marshalText(toml.Marshal, v) }

func marshalText(marshal func(any) ([]byte, error), v any) (string, error) {
	if err := checkPrintable(1, v); err != nil {
		return "", err
	}
	text, err := marshal(v)
	return strings.TrimSpace(string(text)), err
}
