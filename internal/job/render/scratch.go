package render

import (
	"fmt"
	"maps"
	"slices"
)

// scratch is where a template keeps values from one action to the next. Its
// exported methods are what templates call. Those that set return "", so that
// they print nothing.
type scratch struct {
	charge func(any) error // takes a value's size from the budget
	values map[string]any
}

// Format prints nothing, which keeps printf from following a scratch that was stored in itself.
func (s *scratch) Format(fmt.State, rune) {}

// Key reports whether a key is set.
func (s *scratch) Key(key string) bool {
	_, set := s.values[key]
	return set
}

// Get returns the value of a key, or nil.
func (s *scratch) Get(key string) any { return s.values[key] }

// Set stores a value.
func (s *scratch) Set(key string, value any) (string, error) {
	s.values[key] = value
	return "", s.charge([]any{key, value})
}

// SetX is Set, unless the key is set already.
func (s *scratch) SetX(key string, value any) (string, error) {
	if s.Key(key) {
		return "", nil
	}
	return s.Set(key, value)
}

// MapSet stores a value in the map under a key. It copies the map, which the template may hold.
func (s *scratch) MapSet(key, mapKey string, value any) (string, error) {
	old, _ := s.values[key].(map[string]any)
	updated := map[string]any{}
	maps.Copy(updated, old)
	updated[mapKey] = value
	return s.Set(key, updated)
}

// MapSetX is MapSet, unless the map has that entry already.
func (s *scratch) MapSetX(key, mapKey string, value any) (string, error) {
	if contains(mapKey, s.values[key]) {
		return "", nil
	}
	return s.MapSet(key, mapKey, value)
}

// MapValues returns the values of the map under a key, in the order of their own keys.
func (s *scratch) MapValues(key string) []any {
	m, _ := s.values[key].(map[string]any)
	var values []any
	for _, mapKey := range slices.Sorted(maps.Keys(m)) {
		values = append(values, m[mapKey])
	}
	return values
}
