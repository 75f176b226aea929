package hcl

import (
	"crypto/md5"
	"crypto/sha1"
	"crypto/sha256"
	"crypto/sha512"
	"encoding/base64"
	"encoding/hex"
	"errors"
	"hash"
	"io/fs"
	"net/url"
	"path"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/google/uuid"
	"github.com/hashicorp/hcl/v2/ext/tryfunc"
	yaml "github.com/zclconf/go-cty-yaml"
	"github.com/zclconf/go-cty/cty"
	"github.com/zclconf/go-cty/cty/function"
	"github.com/zclconf/go-cty/cty/function/stdlib"

	"muster/internal/job"
)

// loadFunctions makes the functions available to expressions. Most files call
// none, and building the table is a large part of the cost of reading those.
func (r *reader) loadFunctions() {
	if r.ctx.Functions == nil {
		r.ctx.Functions = r.functions()
	}
}

// functions returns what a job file may call.
func (r *reader) functions() map[string]function.Function {
	return map[string]function.Function{
		"abs":      stdlib.AbsoluteFunc,
		"ceil":     stdlib.CeilFunc,
		"floor":    stdlib.FloorFunc,
		"log":      stdlib.LogFunc,
		"max":      stdlib.MaxFunc,
		"min":      stdlib.MinFunc,
		"parseint": stdlib.ParseIntFunc,
		"pow":      stdlib.PowFunc,
		"signum":   stdlib.SignumFunc,

		"chomp":       stdlib.ChompFunc,
		"lower":       stdlib.LowerFunc,
		"regex":       stdlib.RegexFunc,
		"regexall":    stdlib.RegexAllFunc,
		"split":       stdlib.SplitFunc,
		"strlen":      stdlib.StrlenFunc,
		"strrev":      stdlib.ReverseFunc,
		"substr":      stdlib.SubstrFunc,
		"title":       stdlib.TitleFunc,
		"trim":        stdlib.TrimFunc,
		"trimprefix":  stdlib.TrimPrefixFunc,
		"trimspace":   stdlib.TrimSpaceFunc,
		"trimsuffix":  stdlib.TrimSuffixFunc,
		"upper":       stdlib.UpperFunc,
		"startswith":  predicateFunc(strings.HasPrefix),
		"endswith":    predicateFunc(strings.HasSuffix),
		"strcontains": predicateFunc(strings.Contains),

		"format":        bounded(stdlib.FormatFunc, formatSize),
		"formatlist":    bounded(stdlib.FormatListFunc, formatListSize),
		"indent":        bounded(stdlib.IndentFunc, indentSize),
		"join":          bounded(stdlib.JoinFunc, joinSize),
		"replace":       bounded(stdlib.ReplaceFunc, replaceSize),
		"regex_replace": bounded(stdlib.RegexReplaceFunc, regexReplaceSize),
		"setproduct":    bounded(stdlib.SetProductFunc, productSize),

		"chunklist":       stdlib.ChunklistFunc,
		"coalesce":        stdlib.CoalesceFunc,
		"coalescelist":    stdlib.CoalesceListFunc,
		"compact":         stdlib.CompactFunc,
		"concat":          stdlib.ConcatFunc,
		"contains":        stdlib.ContainsFunc,
		"distinct":        stdlib.DistinctFunc,
		"element":         stdlib.ElementFunc,
		"flatten":         stdlib.FlattenFunc,
		"index":           indexFunc,
		"keys":            stdlib.KeysFunc,
		"length":          lengthFunc,
		"lookup":          stdlib.LookupFunc,
		"merge":           stdlib.MergeFunc,
		"range":           stdlib.RangeFunc,
		"reverse":         stdlib.ReverseListFunc,
		"setintersection": stdlib.SetIntersectionFunc,
		"setsubtract":     stdlib.SetSubtractFunc,
		"setunion":        stdlib.SetUnionFunc,
		"slice":           stdlib.SliceFunc,
		"sort":            stdlib.SortFunc,
		"values":          stdlib.ValuesFunc,
		"zipmap":          stdlib.ZipmapFunc,

		"tobool":   stdlib.MakeToFunc(cty.Bool),
		"tonumber": stdlib.MakeToFunc(cty.Number),
		"tostring": stdlib.MakeToFunc(cty.String),
		"tolist":   stdlib.MakeToFunc(cty.List(cty.DynamicPseudoType)),
		"tomap":    stdlib.MakeToFunc(cty.Map(cty.DynamicPseudoType)),
		"toset":    stdlib.MakeToFunc(cty.Set(cty.DynamicPseudoType)),
		"can":      tryfunc.CanFunc,
		"try":      tryfunc.TryFunc,

		"csvdecode":    stdlib.CSVDecodeFunc,
		"jsondecode":   stdlib.JSONDecodeFunc,
		"jsonencode":   stdlib.JSONEncodeFunc,
		"yamldecode":   yaml.YAMLDecodeFunc,
		"yamlencode":   yaml.YAMLEncodeFunc,
		"base64encode": transformFunc(func(s string) string { return base64.StdEncoding.EncodeToString([]byte(s)) }),
		"base64decode": fallibleFunc(base64Decode),
		"urlencode":    transformFunc(url.QueryEscape),
		"md5":          digestFunc(md5.New),
		"sha1":         digestFunc(sha1.New),
		"sha256":       digestFunc(sha256.New),
		"sha512":       digestFunc(sha512.New),

		"formatdate": stdlib.FormatDateFunc,
		"timeadd":    stdlib.TimeAddFunc,
		"timestamp":  generatorFunc(func() string { return time.Now().UTC().Format(time.RFC3339) }),
		"uuidv4":     generatorFunc(uuid.NewString),

		"basename":   transformFunc(path.Base),
		"dirname":    transformFunc(path.Dir),
		"file":       fallibleFunc(r.readFile),
		"fileexists": r.fileExistsFunc(),
	}
}

func stringParams(n int) []function.Parameter {
	params := make([]function.Parameter, n)
	for i := range params {
		params[i] = function.Parameter{Name: "string", Type: cty.String}
	}
	return params
}

// stringFunc returns a function that takes that many strings.
func stringFunc(params int, result cty.Type, impl func([]cty.Value) (cty.Value, error)) function.Function {
	return function.New(&function.Spec{
		Params: stringParams(params),
		Type:   function.StaticReturnType(result),
		Impl:   func(args []cty.Value, _ cty.Type) (cty.Value, error) { return impl(args) },
	})
}

// fallibleFunc returns a function from a string to a string, which may fail.
func fallibleFunc(f func(string) (string, error)) function.Function {
	return stringFunc(1, cty.String, func(args []cty.Value) (cty.Value, error) {
		s, err := f(args[0].AsString())
		return cty.StringVal(s), err
	})
}

// transformFunc returns a function from a string to a string.
func transformFunc(f func(string) string) function.Function {
	return fallibleFunc(func(s string) (string, error) { return f(s), nil })
}

// generatorFunc returns a function that takes nothing and gives a string.
func generatorFunc(f func() string) function.Function {
	return stringFunc(0, cty.String, func([]cty.Value) (cty.Value, error) { return cty.StringVal(f()), nil })
}

// predicateFunc returns a function that tests two strings.
func predicateFunc(f func(a, b string) bool) function.Function {
	return stringFunc(2, cty.Bool, func(args []cty.Value) (cty.Value, error) {
		return cty.BoolVal(f(args[0].AsString(), args[1].AsString())), nil
	})
}

// digestFunc returns a function that gives the hash of a string, in hex.
func digestFunc(newHash func() hash.Hash) function.Function {
	return transformFunc(func(s string) string {
		h := newHash()
		h.Write([]byte(s))
		return hex.EncodeToString(h.Sum(nil))
	})
}

func base64Decode(s string) (string, error) {
	decoded, err := base64.StdEncoding.DecodeString(s)
	if err == nil && !utf8.Valid(decoded) {
		err = errors.New("the result is not UTF-8 text")
	}
	return string(decoded), err
}

func (r *reader) fileExistsFunc() function.Function {
	return stringFunc(1, cty.Bool, func(args []cty.Value) (cty.Value, error) {
		_, err := r.readFile(args[0].AsString())
		if errors.Is(err, fs.ErrNotExist) {
			return cty.False, nil
		}
		return cty.True, err
	})
}

// lengthFunc takes strings and objects too, which the standard one does not.
var lengthFunc = function.New(&function.Spec{
	Params: []function.Parameter{{Name: "value", Type: cty.DynamicPseudoType}},
	Type:   function.StaticReturnType(cty.Number),
	Impl: func(args []cty.Value, _ cty.Type) (cty.Value, error) {
		switch v := args[0]; {
		case v.Type() == cty.String:
			return stdlib.Strlen(v)
		case v.CanIterateElements():
			return cty.NumberIntVal(int64(v.LengthInt())), nil
		}
		return cty.NilVal, errors.New("only a string or a collection has a length")
	},
})

// indexFunc finds a value's position. The standard one of that name is list[i].
var indexFunc = function.New(&function.Spec{
	Params: []function.Parameter{{Name: "list", Type: cty.DynamicPseudoType}, {Name: "value", Type: cty.DynamicPseudoType}},
	Type:   function.StaticReturnType(cty.Number),
	Impl: func(args []cty.Value, _ cty.Type) (cty.Value, error) {
		if kind := args[0].Type(); !kind.IsListType() && !kind.IsTupleType() {
			return cty.NilVal, errors.New("only a list can be searched")
		}
		if i := slices.IndexFunc(args[0].AsValueSlice(), args[1].RawEquals); i >= 0 {
			return cty.NumberIntVal(int64(i)), nil
		}
		return cty.NilVal, errors.New("the value is not in the list; to take an element by its position, write list[i]")
	},
})

// bounded guards a function whose result can be far larger than its arguments.
func bounded(f function.Function, estimate func([]cty.Value) int) function.Function {
	return function.New(&function.Spec{
		Params:   f.Params(),
		VarParam: f.VarParam(),
		Type:     f.ReturnTypeForValues,
		Impl: func(args []cty.Value, result cty.Type) (cty.Value, error) {
			if !cty.TupleVal(args).IsWhollyKnown() {
				return cty.UnknownVal(result), nil
			}
			if estimate(args) > maxExpansion {
				return cty.NilVal, errors.New("the result would be larger than the limit of 16 MiB")
			}
			return f.Call(args)
		},
	})
}

// The functions below estimate the size of a result from the arguments.

// maxEstimate caps the factors of an estimate, so that their product cannot overflow.
const maxEstimate = 1 << 30

func indentSize(args []cty.Value) int {
	spaces, _ := args[0].AsBigFloat().Int64()
	return int(min(spaces, maxEstimate)) * strings.Count(args[1].AsString(), "\n")
}

func joinSize(args []cty.Value) int { return len(args[0].AsString()) * longestCollection(args[1:]) }

func replaceSize(args []cty.Value) int {
	return strings.Count(args[0].AsString(), args[1].AsString()) * len(args[2].AsString())
}

// regexReplaceSize supposes a match in every eight bytes.
func regexReplaceSize(args []cty.Value) int {
	return len(args[0].AsString()) * len(args[2].AsString()) / 8
}

func formatListSize(args []cty.Value) int { return formatSize(args) * longestCollection(args[1:]) }

// longestCollection returns the length of the longest collection among values, and at least 1.
func longestCollection(values []cty.Value) int {
	n := 1
	for _, v := range values {
		if !v.IsNull() && v.CanIterateElements() {
			n = max(n, v.LengthInt())
		}
	}
	return n
}

func productSize(sets []cty.Value) int {
	n := 64
	for i := range sets {
		n = min(n*longestCollection(sets[i:i+1]), maxEstimate)
	}
	return n
}

// formatWidth matches the width and the precision of a verb in a format.
var formatWidth = regexp.MustCompile(`%[-+# 0]*(\d*)\.?(\d*)`)

func formatSize(args []cty.Value) int {
	format := args[0].AsString()
	n := len(format)
	largest := 0
	for _, arg := range args[1:] {
		largest = max(largest, sizeOf(arg, job.MaxSize)/longestCollection([]cty.Value{arg}))
	}
	for _, verb := range formatWidth.FindAllStringSubmatch(format, -1) {
		width, _ := strconv.ParseInt(verb[1], 10, 32) // A number out of range gives the largest value.
		precision, _ := strconv.ParseInt(verb[2], 10, 32)
		n = min(n+largest+int(width+precision), maxEstimate)
	}
	return n
}
