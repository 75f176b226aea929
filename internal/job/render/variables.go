package render

import (
	"maps"
	"slices"
	"strings"
	"time"

	"muster/pb"
)

// The exported fields and methods of the types in this file are what templates use.

// variable is a variable with its values.
type variable struct {
	metadata
	Items items
}

// metadata describes a variable. It prints as the path.
type metadata struct {
	Namespace  string
	Path       string
	ModifyTime time.Time
}

func (m metadata) String() string { return m.Path }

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

// items is what nomadVar returns. Its methods list the items in the order of their keys.
type items map[string]*item

// tuple is an item's key and value.
type tuple struct{ K, V string }

func (m items) Keys() []string { return slices.Sorted(maps.Keys(m)) }

func (m items) Values() []string {
	var values []string
	for _, key := range m.Keys() {
		values = append(values, m[key].value)
	}
	return values
}

func (m items) Tuples() []tuple {
	var tuples []tuple
	for _, key := range m.Keys() {
		tuples = append(tuples, tuple{K: key, V: m[key].value})
	}
	return tuples
}

// Parent returns the variable that holds the items. Any one of them points to it.
func (m items) Parent() *variable {
	for _, i := range m {
		return i.parent
	}
	return &variable{}
}

func (m items) Metadata() metadata { return m.Parent().metadata }

// variablePath returns the path in a name of the form PATH[@NAMESPACE]. ok is
// false for another namespace than the job's, whose variables it cannot read.
func (r *renderer) variablePath(name string) (path string, ok bool) {
	path, namespace, _ := strings.Cut(name, "@")
	path = strings.Trim(strings.TrimSpace(path), "/")
	return path, namespace == "" || namespace == r.source.Namespace
}

// readVariable returns nil if there is no variable of that name that the job may read.
func (r *renderer) readVariable(name string) (items, error) {
	path, ok := r.variablePath(name)
	if !ok {
		return nil, nil
	}
	answer, err := r.query(pb.Query_variable, path)
	if err != nil || len(answer.GetVariables()) == 0 {
		return nil, err
	}

	r.readSecret = true
	open := answer.Variables[0]
	v := &variable{metadata: r.metadataOf(open), Items: items{}}
	for key, value := range open.Items {
		v.Items[key] = &item{Key: key, value: value, parent: v}
	}
	return v.Items, nil
}

func (r *renderer) metadataOf(v *pb.OpenVariable) metadata {
	return metadata{Namespace: r.source.Namespace, Path: v.Path, ModifyTime: pb.AsTime(v.Time)}
}

func (r *renderer) nomadVar(name string) (items, error) {
	found, err := r.readVariable(name)
	if err == nil && found == nil {
		return nil, safeErrorf("job %s can read no variable %s; `muster var put` makes one, or opens it to the job",
			r.source.Job, r.quoteName(name))
	}
	return found, err
}

func (r *renderer) nomadVarExists(name string) (bool, error) {
	found, err := r.readVariable(name)
	return found != nil, err
}

// nomadVarList describes the variables under a prefix, which is optional.
func (r *renderer) nomadVarList(prefix ...string) ([]metadata, error) {
	path, ok := r.variablePath(strings.Join(prefix, ""))
	if !ok {
		return nil, nil
	}
	answer, err := r.query(pb.Query_variables, path)
	if err != nil {
		return nil, err
	}
	var list []metadata
	for _, v := range answer.GetVariables() {
		list = append(list, r.metadataOf(v))
	}
	return list, nil
}

// nomadVarListSafe is nomadVarList, and fails if there are none.
func (r *renderer) nomadVarListSafe(prefix ...string) ([]metadata, error) {
	list, err := r.nomadVarList(prefix...)
	if err == nil && len(list) == 0 {
		return nil, r.nothingUnderError(strings.Join(prefix, ""))
	}
	return list, err
}

func (r *renderer) nothingUnderError(prefix string) error {
	return safeErrorf("job %s can read no variable under the path %s", r.source.Job, r.quoteName(prefix))
}
