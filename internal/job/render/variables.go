package render

import (
	"maps"
	"path"
	"slices"
	"strings"
	"time"

	"muster/pb"
)

// The exported names of the types in this file are what templates call.

// item is one value of a variable. It prints as that value, and a nil one as nothing.
type item struct {
	Key    string
	value  string
	parent *variable
}

func (i *item) Value() string {
	if i == nil {
		return ""
	}
	return i.value
}

func (i *item) String() string               { return i.Value() }
func (i *item) MarshalText() ([]byte, error) { return []byte(i.Value()), nil }

type items map[string]*item

type tuple struct{ K, V string }

func (m items) Keys() []string { return slices.Sorted(maps.Keys(m)) }

func (m items) Values() (values []string) {
	for _, key := range m.Keys() {
		values = append(values, m[key].value)
	}
	return values
}

func (m items) Tuples() (tuples []tuple) {
	for _, key := range m.Keys() {
		tuples = append(tuples, tuple{key, m[key].value})
	}
	return tuples
}

func (m items) Parent() *variable {
	for _, i := range m {
		return i.parent
	}
	return &variable{}
}

func (m items) Metadata() metadata { return m.Parent().metadata }

type variable struct {
	metadata
	Items items
}

type metadata struct {
	Namespace  string
	Path       string
	ModifyTime time.Time
}

func (m metadata) String() string { return m.Path }

// ownPath takes "path@namespace". No variable of another namespace can be read.
func (r *rendering) ownPath(name string) (path string, own bool) {
	path, namespace, _ := strings.Cut(name, "@")
	return strings.Trim(strings.TrimSpace(path), "/"), namespace == "" || namespace == r.source.Namespace
}

// variable returns nil if there is none that the job may read.
func (r *rendering) variable(name string) (items, error) {
	path, own := r.ownPath(name)
	if !own {
		return nil, nil
	}
	answer, err := r.ask(pb.Query_variable, path)
	if len(answer.GetVariables()) == 0 {
		return nil, err
	}
	r.readSecret = true
	open := answer.Variables[0]
	v := &variable{r.metadata(open), items{}}
	for key, value := range open.Items {
		v.Items[key] = &item{key, value, v}
	}
	return v.Items, nil
}

func (r *rendering) metadata(v *pb.OpenVariable) metadata {
	return metadata{r.source.Namespace, v.Path, pb.AsTime(v.Time)}
}

func (r *rendering) nomadVar(name string) (items, error) {
	found, err := r.variable(name)
	if found == nil && err == nil {
		err = faultf("job %s can read no variable %s; `muster var put` makes one, or opens it to the job", r.source.Job, r.quote(name))
	}
	return found, err
}

func (r *rendering) nomadVarExists(name string) (bool, error) {
	found, err := r.variable(name)
	return found != nil, err
}

func (r *rendering) nomadVarList(prefix ...string) (list []metadata, err error) {
	path, own := r.ownPath(strings.Join(prefix, ""))
	if !own {
		return nil, nil
	}
	answer, err := r.ask(pb.Query_variables, path)
	for _, v := range answer.GetVariables() {
		list = append(list, r.metadata(v))
	}
	return list, err
}

// required makes an empty list an error.
func required[T any](r *rendering, prefix string, list []T, err error) ([]T, error) {
	if len(list) == 0 && err == nil {
		err = faultf("job %s can read no variable under the path %s", r.source.Job, r.quote(prefix))
	}
	return list, err
}

// plainItem is the item that stands for a variable's own path among keys.
const plainItem = "value"

// keyPath drops the datacenter, since all have the same variables.
func keyPath(key string) string {
	key, _, _ = strings.Cut(key, "@")
	return strings.Trim(key, "/")
}

// findKey reads a/b/c as the item c of a/b, or else as the plain item of a/b/c. It returns nil if there is neither.
func (r *rendering) findKey(key string) (*item, error) {
	key = keyPath(key)
	if dir, name := path.Split(key); dir != "" {
		if found, err := r.variable(dir); found[name] != nil || err != nil {
			return found[name], err
		}
	}
	found, err := r.variable(key)
	return found[plainItem], err
}

func (r *rendering) key(key string) (string, error) {
	found, err := r.findKey(key)
	if found == nil && err == nil {
		err = faultf("job %s can read no key %s; a key is a variable's path and the name of an item, which `muster var put` sets", r.source.Job, r.quote(key))
	}
	return found.Value(), err
}

func (r *rendering) keyExists(key string) (bool, error) {
	found, err := r.findKey(key)
	return found != nil, err
}

func (r *rendering) keyOrDefault(key, otherwise string) (string, error) {
	found, err := r.findKey(key)
	if found == nil {
		return otherwise, err
	}
	return found.value, err
}

// pair is a key, with Key relative to the prefix that was asked for.
type pair struct{ Path, Key, Value string }

func (r *rendering) tree(prefix string) ([]pair, error) {
	prefix = keyPath(prefix)
	list, err := r.nomadVarList(prefix)
	if err != nil {
		return nil, err
	}
	var pairs []pair
	for _, v := range list {
		found, err := r.variable(v.Path)
		if err != nil {
			return nil, err
		}
		for name, i := range found {
			full := v.Path + "/" + name
			if name == plainItem && v.Path != prefix {
				full = v.Path
			}
			if key, under := strings.CutPrefix(full, prefix+"/"); under || prefix == "" {
				pairs = append(pairs, pair{full, key, i.value})
			}
		}
	}
	slices.SortStableFunc(pairs, func(a, b pair) int { return strings.Compare(a.Key, b.Key) })
	return pairs, nil
}

func (r *rendering) ls(prefix string) ([]pair, error) {
	pairs, err := r.tree(prefix)
	return slices.DeleteFunc(pairs, func(p pair) bool { return strings.Contains(p.Key, "/") }), err
}

func byKey(pairs []pair) map[string][]pair {
	groups := map[string][]pair{}
	for _, p := range pairs {
		if top, rest, nested := strings.Cut(p.Key, "/"); nested {
			groups[top] = append(groups[top], pair{p.Path, rest, p.Value})
		}
	}
	return groups
}

func explode(pairs []pair) (map[string]any, error) {
	root := map[string]any{}
	for _, p := range pairs {
		at, names := root, strings.Split(p.Key, "/")
		for _, name := range names[:len(names)-1] {
			if at[name] == nil {
				at[name] = map[string]any{}
			}
			var isMap bool
			if at, isMap = at[name].(map[string]any); !isMap {
				return nil, fault("a key has both a value and keys below it")
			}
		}
		at[names[len(names)-1]] = p.Value
	}
	return root, nil
}
