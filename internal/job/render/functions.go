package render

import (
	"cmp"
	"encoding/base64"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"text/template"
	"time"
)

// sprigPrefix begins the name by which a template calls each of sprigFunctions.
const sprigPrefix = "sprig_"

// functions returns all that a template can call, apart from the builtins. A
// value that is piped into a function is its last argument.
func (r *renderer) functions() template.FuncMap {
	all := template.FuncMap{
		"env":          r.env,
		"envOrDefault": r.envOrDefault,
		"mustEnv":      r.mustEnv,

		"nomadVar":         r.nomadVar,
		"nomadVarExists":   r.nomadVarExists,
		"nomadVarList":     r.nomadVarList,
		"nomadVarListSafe": r.nomadVarListSafe,

		"key":          r.key,
		"keyExists":    r.keyExists,
		"keyOrDefault": r.keyOrDefault,
		"ls":           r.ls,
		"tree":         r.tree,
		"safeLs":       r.safeLs,
		"safeTree":     r.safeTree,

		"service":       r.service,
		"services":      r.services,
		"nomadService":  r.nomadService,
		"nomadServices": r.nomadServices,

		"scratch":         func() *scratch { return r.scratch },
		"executeTemplate": r.executeTemplate,
		"timestamp":       r.timestamp,
	}
	maps.Copy(all, pureFunctions)
	for name, f := range sprigFunctions {
		all[sprigPrefix+name] = f
	}
	return all
}

// pureFunctions holds the functions that depend on their arguments alone.
var pureFunctions = template.FuncMap{
	// These replace builtins, to check the size of what they print.
	"print":    limitedPrinter(fmt.Sprint),
	"println":  limitedPrinter(fmt.Sprintln),
	"printf":   printf,
	"html":     limitedPrinter(template.HTMLEscaper),
	"js":       limitedPrinter(template.JSEscaper),
	"urlquery": limitedPrinter(template.URLQueryEscaper),

	"toLower":         strings.ToLower,
	"toUpper":         strings.ToUpper,
	"toTitle":         title,
	"trim":            swapArgs(strings.Trim),
	"trimSpace":       strings.TrimSpace,
	"trimPrefix":      swapArgs(strings.TrimPrefix),
	"trimSuffix":      swapArgs(strings.TrimSuffix),
	"split":           split,
	"splitToMap":      splitToMap,
	"join":            join,
	"indent":          indent,
	"replaceAll":      replaceAll,
	"regexMatch":      regexMatch,
	"regexReplaceAll": regexReplaceAll,

	"base64Encode":    base64Encoder(base64.StdEncoding),
	"base64Decode":    base64Decoder(base64.StdEncoding),
	"base64URLEncode": base64Encoder(base64.URLEncoding),
	"base64URLDecode": base64Decoder(base64.URLEncoding),
	"md5sum":          md5Hex,
	"sha256Hex":       sha256Hex,
	"hmacSHA256Hex":   hmacSHA256Hex,

	"parseBool":  safeParser("true or false", strconv.ParseBool),
	"parseInt":   safeParser("a whole number", strconv.Atoi),
	"parseUint":  safeParser("a whole number with no sign", parseUint),
	"parseFloat": safeParser("a number", parseFloat),
	"parseJSON":  safeParser("JSON", parseJSON),
	"parseYAML":  safeParser("YAML", parseYAML),

	"toJSON":                jsonFormat{escapeHTML: true}.encode,
	"toJSONPretty":          jsonFormat{escapeHTML: true, indent: "  "}.encode,
	"toUnescapedJSON":       jsonFormat{}.encode,
	"toUnescapedJSONPretty": jsonFormat{indent: "  "}.encode,
	"toYAML":                toYAML,
	"toTOML":                toTOML,

	"contains":             contains,
	"in":                   swapArgs(contains),
	"containsAll":          func(needles []any, in any) bool { return countContained(needles, in) == len(needles) },
	"containsNotAll":       func(needles []any, in any) bool { return countContained(needles, in) < len(needles) },
	"containsAny":          func(needles []any, in any) bool { return countContained(needles, in) > 0 },
	"containsNone":         func(needles []any, in any) bool { return countContained(needles, in) == 0 },
	"loop":                 loop,
	"byKey":                byKey,
	"byTag":                byTag,
	"byMeta":               byMeta,
	"explode":              explode,
	"mergeMap":             func(into, from map[string]any) map[string]any { return mergeMaps(into, from, false) },
	"mergeMapWithOverride": func(into, from map[string]any) map[string]any { return mergeMaps(into, from, true) },

	// The operands are swapped so that 5 | subtract 2 is 3.
	"add":      add,
	"subtract": subtract.swapped(),
	"multiply": multiply,
	"divide":   divide.swapped(),
	"modulo":   modulo.swapped(),
	"minimum":  minimum,
	"maximum":  maximum,
}

// sprigFunctions holds the better known functions of the Sprig library, with its order of arguments.
var sprigFunctions = template.FuncMap{
	"lower":           strings.ToLower,
	"upper":           strings.ToUpper,
	"title":           title,
	"trim":            strings.TrimSpace,
	"trimAll":         swapArgs(strings.Trim),
	"trimPrefix":      swapArgs(strings.TrimPrefix),
	"trimSuffix":      swapArgs(strings.TrimSuffix),
	"contains":        swapArgs(strings.Contains),
	"hasPrefix":       swapArgs(strings.HasPrefix),
	"hasSuffix":       swapArgs(strings.HasSuffix),
	"replace":         replaceAll,
	"regexMatch":      regexMatch,
	"regexReplaceAll": func(pattern, s, with string) (string, error) { return regexReplaceAll(pattern, with, s) },
	"splitList":       split,
	"join":            join,
	"indent":          indent,
	"nindent":         indentOnNewLine,
	"repeat":          repeat,
	"quote":           func(v any) string { return strconv.Quote(toString(v)) },
	"squote":          func(v any) string { return "'" + toString(v) + "'" },
	"toString":        toString,
	"int":             intOrZero,
	"atoi":            atoiOrZero,

	"b64enc":       base64Encoder(base64.StdEncoding),
	"b64dec":       base64Decoder(base64.StdEncoding),
	"sha256sum":    sha256Hex,
	"toJson":       jsonFormat{escapeHTML: true}.encode,
	"toPrettyJson": jsonFormat{escapeHTML: true, indent: "  "}.encode,
	"toRawJson":    jsonFormat{}.encode,
	"fromJson":     safeParser("JSON", parseJSON),

	"empty":    isEmpty,
	"default":  func(otherwise, v any) any { return coalesce(v, otherwise) },
	"coalesce": coalesce,
	"ternary":  ternary,

	"list":      func(v ...any) []any { return v },
	"append":    func(list []any, v any) []any { return append(slices.Clip(list), v) },
	"first":     first,
	"last":      last,
	"has":       contains,
	"until":     func(n int) ([]int, error) { return loop(n) },
	"sortAlpha": func(list []string) []string { return slices.Sorted(slices.Values(list)) },
	"uniq":      uniq,
	"dict":      dict,
	"hasKey":    swapArgs(contains),

	"add":  add,
	"add1": func(v any) (any, error) { return add(v, 1) },
	"sub":  subtract,
	"mul":  multiply,
	"div":  divide,
	"mod":  modulo,
	"min":  minimum,
	"max":  maximum,
}

// swapArgs returns f with its two arguments in the other order.
func swapArgs[A, B, R any](f func(A, B) R) func(B, A) R {
	return func(b B, a A) R { return f(a, b) }
}

func (r *renderer) env(name string) string {
	value, _ := r.source.Env(name)
	return value
}

func (r *renderer) envOrDefault(name, otherwise string) string {
	if value, set := r.source.Env(name); set {
		return value
	}
	return otherwise
}

func (r *renderer) mustEnv(name string) (string, error) {
	if value := r.env(name); value != "" {
		return value, nil
	}
	return "", safeErrorf("the task has no environment variable %s", r.quoteName(name))
}

// timestamp returns the time in UTC: in a layout of package time, as "unix" seconds, or else in RFC 3339.
func (r *renderer) timestamp(layout ...string) string {
	r.readClock = true
	if slices.Equal(layout, []string{"unix"}) {
		return strconv.FormatInt(r.now.Unix(), 10)
	}
	return r.now.UTC().Format(cmp.Or(cmp.Or(layout...), time.RFC3339))
}
