package render

import (
	"cmp"
	"crypto/hmac"
	"crypto/md5"
	"crypto/sha256"
	"encoding/base64"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"text/template"
	"time"

	"golang.org/x/text/cases"
	"golang.org/x/text/language"
)

// functions returns all that a template can call. What is piped in is the last argument.
func (r *rendering) functions() template.FuncMap {
	all := template.FuncMap{
		"env":          func(name string) string { value, _ := r.source.Env(name); return value },
		"envOrDefault": r.envOrDefault,
		"mustEnv":      r.mustEnv,

		"nomadVar":       r.nomadVar,
		"nomadVarExists": r.nomadVarExists,
		"nomadVarList":   r.nomadVarList,
		"nomadVarListSafe": func(prefix ...string) ([]metadata, error) {
			list, err := r.nomadVarList(prefix...)
			return required(r, strings.Join(prefix, ""), list, err)
		},
		"key":          r.key,
		"keyExists":    r.keyExists,
		"keyOrDefault": r.keyOrDefault,
		"ls":           r.ls,
		"tree":         r.tree,
		"safeLs":       func(prefix string) ([]pair, error) { l, err := r.ls(prefix); return required(r, prefix, l, err) },
		"safeTree":     func(prefix string) ([]pair, error) { l, err := r.tree(prefix); return required(r, prefix, l, err) },

		"service":       r.service,
		"services":      func() ([]*summary, error) { return r.summaries("") },
		"nomadService":  r.nomadService,
		"nomadServices": func() ([]*summary, error) { return r.summaries(r.source.Namespace) },

		"scratch":         func() *scratch { return r.scratch },
		"executeTemplate": r.executeTemplate,
		"timestamp":       r.timestamp,
	}
	maps.Copy(all, helpers)
	for name, f := range sprig {
		all["sprig_"+name] = f
	}
	return all
}

var helpers = template.FuncMap{
	"print": printer(fmt.Sprint), "println": printer(fmt.Sprintln), "printf": printf,
	"html": printer(template.HTMLEscaper), "js": printer(template.JSEscaper), "urlquery": printer(template.URLQueryEscaper),

	"toLower": strings.ToLower, "toUpper": strings.ToUpper, "toTitle": title,
	"trim": flipped(strings.Trim), "trimSpace": strings.TrimSpace,
	"trimPrefix": flipped(strings.TrimPrefix), "trimSuffix": flipped(strings.TrimSuffix),
	"split": split, "splitToMap": splitToMap, "join": join, "indent": indent, "replaceAll": replaceAll,
	"regexMatch": regexMatch, "regexReplaceAll": regexReplaceAll,

	"base64Encode": encoder(base64.StdEncoding), "base64Decode": decoder(base64.StdEncoding),
	"base64URLEncode": encoder(base64.URLEncoding), "base64URLDecode": decoder(base64.URLEncoding),
	"md5sum":        func(s string) string { return fmt.Sprintf("%x", md5.Sum([]byte(s))) },
	"sha256Hex":     sha256Hex,
	"hmacSHA256Hex": hmacSHA256Hex,

	"parseBool":  parser("true or false", strconv.ParseBool),
	"parseInt":   parser("a whole number", strconv.Atoi),
	"parseUint":  parser("a whole number with no sign", func(s string) (uint64, error) { return strconv.ParseUint(s, 10, 64) }),
	"parseFloat": parser("a number", func(s string) (float64, error) { return strconv.ParseFloat(s, 64) }),
	"parseJSON":  parser("JSON", parseJSON),
	"parseYAML":  parser("YAML", parseYAML),

	"toJSON": toJSON("", true), "toJSONPretty": toJSON("  ", true),
	"toUnescapedJSON": toJSON("", false), "toUnescapedJSONPretty": toJSON("  ", false),
	"toYAML": toYAML, "toTOML": toTOML,

	"contains": contains, "in": flipped(contains),
	"containsAll":    func(needles []any, in any) bool { return countIn(needles, in) == len(needles) },
	"containsNotAll": func(needles []any, in any) bool { return countIn(needles, in) < len(needles) },
	"containsAny":    func(needles []any, in any) bool { return countIn(needles, in) > 0 },
	"containsNone":   func(needles []any, in any) bool { return countIn(needles, in) == 0 },
	"loop":           loop, "byKey": byKey, "byTag": byTag, "byMeta": byMeta, "explode": explode,
	"mergeMap": merger(false), "mergeMapWithOverride": merger(true),

	"add": add, "subtract": flipped2(subtract), "multiply": multiply, "divide": flipped2(divide), "modulo": flipped2(modulo),
	"minimum": minimum, "maximum": maximum,
}

// sprig holds the better known functions of that library, with its order of arguments.
var sprig = template.FuncMap{
	"lower": strings.ToLower, "upper": strings.ToUpper, "title": title,
	"trim": strings.TrimSpace, "trimAll": flipped(strings.Trim),
	"trimPrefix": flipped(strings.TrimPrefix), "trimSuffix": flipped(strings.TrimSuffix),
	"contains": flipped(strings.Contains), "hasPrefix": flipped(strings.HasPrefix), "hasSuffix": flipped(strings.HasSuffix),
	"replace": replaceAll, "regexMatch": regexMatch, "splitList": split, "join": join, "indent": indent,
	"regexReplaceAll": func(pattern, s, with string) (string, error) { return regexReplaceAll(pattern, with, s) },
	"nindent":         func(n int, s string) (string, error) { s, err := indent(n, s); return "\n" + s, err },
	"repeat":          repeat,
	"quote":           func(v any) string { return strconv.Quote(textOf(v)) },
	"squote":          func(v any) string { return "'" + textOf(v) + "'" },
	"toString":        textOf,
	"int":             func(v any) int { n, _ := numberOf(v); return n.whole },
	"atoi":            func(s string) int { n, _ := strconv.Atoi(s); return n },

	"b64enc": encoder(base64.StdEncoding), "b64dec": decoder(base64.StdEncoding), "sha256sum": sha256Hex,
	"toJson": toJSON("", true), "toPrettyJson": toJSON("  ", true), "toRawJson": toJSON("", false), "fromJson": parser("JSON", parseJSON),

	"empty":    empty,
	"default":  func(otherwise, v any) any { return coalesce(v, otherwise) },
	"coalesce": coalesce,
	"ternary":  func(yes, no any, which bool) any { return map[bool]any{true: yes, false: no}[which] },

	"list":      func(v ...any) []any { return v },
	"append":    func(list []any, v any) []any { return append(slices.Clip(list), v) },
	"first":     func(list []any) any { return append(slices.Clip(list), nil)[0] },
	"last":      func(list []any) any { return append([]any{nil}, list...)[len(list)] },
	"has":       contains,
	"until":     func(n int) ([]int, error) { return loop(n) },
	"sortAlpha": func(list []string) []string { return slices.Sorted(slices.Values(list)) },
	"uniq":      uniq,
	"dict":      dict,
	"hasKey":    flipped(contains),

	"add": add, "sub": subtract, "mul": multiply, "div": divide, "mod": modulo, "min": minimum, "max": maximum,
	"add1": func(v any) (any, error) { return add(v, 1) },
}

func flipped[A, B, R any](f func(A, B) R) func(B, A) R { return func(b B, a A) R { return f(a, b) } }

func flipped2(f operation) operation { return func(b, a any) (any, error) { return f(a, b) } }

func (r *rendering) envOrDefault(name, otherwise string) string {
	if value, set := r.source.Env(name); set {
		return value
	}
	return otherwise
}

func (r *rendering) mustEnv(name string) (string, error) {
	if value, _ := r.source.Env(name); value != "" {
		return value, nil
	}
	return "", faultf("the task has no environment variable %s", r.quote(name))
}

func (r *rendering) timestamp(layout ...string) string {
	r.readClock = true
	if slices.Equal(layout, []string{"unix"}) {
		return strconv.FormatInt(r.now.Unix(), 10)
	}
	return r.now.UTC().Format(cmp.Or(append(layout, time.RFC3339)...))
}

func title(s string) string { return cases.Title(language.Und, cases.NoLower).String(s) }

func sha256Hex(s string) string { return fmt.Sprintf("%x", sha256.Sum256([]byte(s))) }

func hmacSHA256Hex(key, message string) string {
	mac := hmac.New(sha256.New, []byte(key))
	mac.Write([]byte(message))
	return fmt.Sprintf("%x", mac.Sum(nil))
}
