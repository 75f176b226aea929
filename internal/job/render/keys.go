package render

import (
	"path"
	"slices"
	"strings"
)

// This file shows variables as a tree of keys, for templates that were written
// for Consul. The key a/b/c is the item c of the variable a/b, or else the item
// "value" of the variable a/b/c.

// valueItem is the item whose key is its variable's own path.
const valueItem = "value"

// pair is a key and its value, as templates see them. Path is the whole key,
// and Key is relative to the prefix that was asked for.
type pair struct{ Path, Key, Value string }

// keyPath drops the @DATACENTER from a key, since every datacenter has the same variables.
func keyPath(key string) string {
	key, _, _ = strings.Cut(key, "@")
	return strings.Trim(key, "/")
}

// findKey returns the item that a key stands for, or nil.
func (r *renderer) findKey(key string) (*item, error) {
	key = keyPath(key)
	if dir, name := path.Split(key); dir != "" {
		found, err := r.readVariable(dir)
		if err != nil || found[name] != nil {
			return found[name], err
		}
	}
	found, err := r.readVariable(key)
	return found[valueItem], err
}

func (r *renderer) key(key string) (string, error) {
	found, err := r.findKey(key)
	if err == nil && found == nil {
		return "", safeErrorf("job %s can read no key %s; "+
			"a key is a variable's path and the name of an item, which `muster var put` sets", r.source.Job, r.quoteName(key))
	}
	return found.Value(), err
}

func (r *renderer) keyExists(key string) (bool, error) {
	found, err := r.findKey(key)
	return found != nil, err
}

func (r *renderer) keyOrDefault(key, otherwise string) (string, error) {
	found, err := r.findKey(key)
	if found == nil {
		return otherwise, err
	}
	return found.value, err
}

// tree returns the keys at any depth under a prefix, in order.
func (r *renderer) tree(prefix string) ([]pair, error) {
	prefix = keyPath(prefix)
	variables, err := r.nomadVarList(prefix)
	if err != nil {
		return nil, err
	}

	var pairs []pair
	for _, v := range variables {
		found, err := r.readVariable(v.Path)
		if err != nil {
			return nil, err
		}
		for name, i := range found {
			whole := v.Path + "/" + name
			if name == valueItem && v.Path != prefix {
				whole = v.Path
			}
			relative, under := strings.CutPrefix(whole, prefix+"/")
			if under || prefix == "" {
				pairs = append(pairs, pair{Path: whole, Key: relative, Value: i.value})
			}
		}
	}
	slices.SortStableFunc(pairs, func(a, b pair) int { return strings.Compare(a.Key, b.Key) })
	return pairs, nil
}

// ls returns the keys directly under a prefix, in order.
func (r *renderer) ls(prefix string) ([]pair, error) {
	pairs, err := r.tree(prefix)
	return slices.DeleteFunc(pairs, func(p pair) bool { return strings.Contains(p.Key, "/") }), err
}

// safeTree is tree, and fails if there are no keys.
func (r *renderer) safeTree(prefix string) ([]pair, error) { return r.requireKeys(r.tree, prefix) }

// safeLs is ls, and fails if there are no keys.
func (r *renderer) safeLs(prefix string) ([]pair, error) { return r.requireKeys(r.ls, prefix) }

func (r *renderer) requireKeys(list func(prefix string) ([]pair, error), prefix string) ([]pair, error) {
	pairs, err := list(prefix)
	if err == nil && len(pairs) == 0 {
		return nil, r.nothingUnderError(prefix)
	}
	return pairs, err
}

// byKey groups keys by their first segment, and leaves out those that have only one.
func byKey(pairs []pair) map[string][]pair {
	groups := map[string][]pair{}
	for _, p := range pairs {
		if top, rest, nested := strings.Cut(p.Key, "/"); nested {
			groups[top] = append(groups[top], pair{Path: p.Path, Key: rest, Value: p.Value})
		}
	}
	return groups
}

// explode turns keys into nested maps, with one level for each segment.
func explode(pairs []pair) (map[string]any, error) {
	root := map[string]any{}
	for _, p := range pairs {
		segments := strings.Split(p.Key, "/")
		parent := root
		for _, segment := range segments[:len(segments)-1] {
			if parent[segment] == nil {
				parent[segment] = map[string]any{}
			}
			child, isMap := parent[segment].(map[string]any)
			if !isMap {
				return nil, safeError("a key has both a value and keys below it")
			}
			parent = child
		}
		parent[segments[len(segments)-1]] = p.Value
	}
	return root, nil
}
