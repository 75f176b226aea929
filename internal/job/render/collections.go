package render

import (
	"maps"
	"reflect"
	"slices"
	"strings"
	"text/template"
)

// No function changes a list or a map that a template holds. So no value can
// come to hold itself, which would make printing it endless.

// contains looks among a list's elements, among a map's keys, or within text.
func contains(needle, in any) bool {
	text, isText := needle.(string)
	v := reflect.ValueOf(in)
	switch v.Kind() {
	case reflect.String:
		return isText && strings.Contains(v.String(), text)
	case reflect.Map:
		return isText && v.MapIndex(reflect.ValueOf(text)).IsValid()
	case reflect.Slice:
		for i := range v.Len() {
			element := v.Index(i).Interface()
			if variableItem, ok := element.(*item); ok {
				element = variableItem.Value()
			}
			if reflect.DeepEqual(needle, element) {
				return true
			}
		}
	}
	return false
}

func countContained(needles []any, in any) int {
	n := 0
	for _, needle := range needles {
		if contains(needle, in) {
			n++
		}
	}
	return n
}

// isEmpty reports whether a template's if would take a value as false.
func isEmpty(v any) bool {
	truth, _ := template.IsTrue(v)
	return !truth
}

// coalesce returns the first value that is not empty, or else the last.
func coalesce(v any, others ...any) any {
	for _, other := range others {
		if !isEmpty(v) {
			break
		}
		v = other
	}
	return v
}

func ternary(ifTrue, ifFalse any, condition bool) any {
	if condition {
		return ifTrue
	}
	return ifFalse
}

// first returns nil for an empty list.
func first(list []any) any {
	if len(list) == 0 {
		return nil
	}
	return list[0]
}

// last returns nil for an empty list.
func last(list []any) any {
	if len(list) == 0 {
		return nil
	}
	return list[len(list)-1]
}

// uniq leaves out each element that prints like an earlier one.
func uniq(list []any) []any {
	var unique []any
	seen := map[string]bool{}
	for _, v := range list {
		text := toString(v)
		if !seen[text] {
			seen[text] = true
			unique = append(unique, v)
		}
	}
	return unique
}

// dict makes a map of keys and values in turn. A last key with no value gets "".
func dict(keysAndValues ...any) map[string]any {
	m := map[string]any{}
	for entry := range slices.Chunk(keysAndValues, 2) {
		var value any = ""
		if len(entry) == 2 {
			value = entry[1]
		}
		m[toString(entry[0])] = value
	}
	return m
}

// mergeMaps returns a new map with the entries of both, and merges the maps
// within them too. Where both have a key, the value in into stays unless it is
// empty or override is set.
func mergeMaps(into, from map[string]any, override bool) map[string]any {
	merged := map[string]any{}
	maps.Copy(merged, into)
	for key, value := range from {
		oldMap, oldIsMap := merged[key].(map[string]any)
		newMap, newIsMap := value.(map[string]any)
		switch {
		case oldIsMap && newIsMap:
			merged[key] = mergeMaps(oldMap, newMap, override)
		case override || isEmpty(merged[key]):
			merged[key] = value
		}
	}
	return merged
}

// loop returns the numbers from zero to below n, or with two arguments from n to below the second.
func loop(n int, end ...int) ([]int, error) {
	from, to := 0, n
	if len(end) > 0 {
		from, to = n, end[0]
	}
	var list []int
	for i := from; i < to; i++ {
		if err := checkCopies(len(list), numberSize); err != nil {
			return nil, err
		}
		list = append(list, i)
	}
	return list, nil
}
