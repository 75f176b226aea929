package render

import (
	"fmt"
	"maps"
	"math"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"text/template"
)

// No function changes a value that a template holds, so none can come to hold itself.

func same(a, b any) bool {
	if i, ok := b.(*item); ok {
		b = i.Value()
	}
	return reflect.DeepEqual(a, b)
}

// contains looks among a list's elements, a map's keys, or within text.
func contains(needle, in any) bool {
	text, isText := needle.(string)
	switch v := reflect.ValueOf(in); v.Kind() {
	case reflect.String:
		return isText && strings.Contains(v.String(), text)
	case reflect.Map:
		return isText && v.MapIndex(reflect.ValueOf(text)).IsValid()
	case reflect.Slice:
		for i := range v.Len() {
			if same(needle, v.Index(i).Interface()) {
				return true
			}
		}
	}
	return false
}

func countIn(needles []any, in any) (n int) {
	for _, needle := range needles {
		if contains(needle, in) {
			n++
		}
	}
	return n
}

func empty(v any) bool {
	truth, _ := template.IsTrue(v)
	return !truth
}

// coalesce returns the first value that is not empty, or else the last.
func coalesce(v any, others ...any) any {
	for ; empty(v) && len(others) > 0; others = others[1:] {
		v = others[0]
	}
	return v
}

func uniq(list []any) (unique []any) {
	seen := map[string]bool{}
	for _, v := range list {
		if text := textOf(v); !seen[text] {
			seen[text], unique = true, append(unique, v)
		}
	}
	return unique
}

func dict(pairs ...any) map[string]any {
	m := map[string]any{}
	for p := range slices.Chunk(pairs, 2) {
		m[textOf(p[0])] = append(p, "")[1]
	}
	return m
}

func merger(override bool) func(into, from map[string]any) map[string]any {
	var merge func(into, from map[string]any) map[string]any
	merge = func(into, from map[string]any) map[string]any {
		merged := map[string]any{}
		maps.Copy(merged, into)
		for key, value := range from {
			mine, isMap := merged[key].(map[string]any)
			if theirs, both := value.(map[string]any); isMap && both {
				merged[key] = merge(mine, theirs)
			} else if override || empty(merged[key]) {
				merged[key] = value
			}
		}
		return merged
	}
	return merge
}

// loop counts from zero to below first, or from first to below the next.
func loop(first int, next ...int) (list []int, err error) {
	from, to := 0, first
	if len(next) > 0 {
		from, to = first, next[0]
	}
	for ; from < to && err == nil; from++ {
		list, err = append(list, from), fits(len(list), 8)
	}
	return list, err
}

type number struct {
	whole   int
	real    float64
	isWhole bool
}

func numberOf(value any) (number, error) {
	if text, ok := value.(string); ok {
		if n, err := strconv.Atoi(text); err == nil {
			value = n
		} else if f, err := strconv.ParseFloat(text, 64); err == nil {
			value = f
		}
	}
	switch v := reflect.ValueOf(value); {
	case v.CanInt():
		return number{int(v.Int()), float64(v.Int()), true}, nil
	case v.CanUint():
		return number{int(v.Uint()), float64(v.Uint()), true}, nil
	case v.CanFloat():
		return number{int(v.Float()), v.Float(), false}, nil
	}
	return number{}, fault("it takes numbers")
}

type operation func(a, b any) (any, error)

var (
	add      = arithmetic(func(a, b int) int { return a + b }, func(a, b float64) float64 { return a + b })
	subtract = arithmetic(func(a, b int) int { return a - b }, func(a, b float64) float64 { return a - b })
	multiply = arithmetic(func(a, b int) int { return a * b }, func(a, b float64) float64 { return a * b })
	divide   = byNonZero(arithmetic(func(a, b int) int { return a / b }, func(a, b float64) float64 { return a / b }))
	modulo   = byNonZero(arithmetic(func(a, b int) int { return a % b }, math.Mod))
	minimum  = arithmetic(func(a, b int) int { return min(a, b) }, math.Min)
	maximum  = arithmetic(func(a, b int) int { return max(a, b) }, math.Max)
)

func arithmetic(whole func(a, b int) int, fractional func(a, b float64) float64) operation {
	return func(first, second any) (any, error) {
		a, err := numberOf(first)
		if err != nil {
			return nil, err
		}
		b, err := numberOf(second)
		if err != nil {
			return nil, err
		}
		if a.isWhole && b.isWhole {
			return whole(a.whole, b.whole), nil
		}
		return fractional(a.real, b.real), nil
	}
}

func byNonZero(op operation) operation {
	return func(a, b any) (any, error) {
		if n, err := numberOf(b); err == nil && n.real == 0 {
			return nil, fault("it cannot divide by zero")
		}
		return op(a, b)
	}
}

// scratch is where a template keeps values from one action to the next.
type scratch struct {
	pay    func(any) error
	values map[string]any
}

// Format keeps printf from following one that was stored in itself.
func (s *scratch) Format(fmt.State, rune) {}

func (s *scratch) Key(key string) bool { return contains(key, s.values) }
func (s *scratch) Get(key string) any  { return s.values[key] }

func (s *scratch) Set(key string, value any) (string, error) {
	s.values[key] = value
	return "", s.pay([]any{key, value})
}

func (s *scratch) SetX(key string, value any) (string, error) {
	if s.Key(key) {
		return "", nil
	}
	return s.Set(key, value)
}

func (s *scratch) MapSet(key, inner string, value any) (string, error) {
	m, _ := s.values[key].(map[string]any)
	next := map[string]any{}
	maps.Copy(next, m)
	next[inner] = value
	return s.Set(key, next)
}

func (s *scratch) MapSetX(key, inner string, value any) (string, error) {
	if contains(inner, s.values[key]) {
		return "", nil
	}
	return s.MapSet(key, inner, value)
}

func (s *scratch) MapValues(key string) (values []any) {
	m, _ := s.values[key].(map[string]any)
	for _, inner := range slices.Sorted(maps.Keys(m)) {
		values = append(values, m[inner])
	}
	return values
}
