package taskenv

import (
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	"muster/internal/job"
)

// Expand replaces each ${name} that is known, and leaves as typed the others and those that
// are a script's own. It leaves all as typed if the result would be larger than MaxSize.
func (e *Env) Expand(text string) string {
	if !job.IsUnresolved(text) {
		return text
	}
	r := e.newResolver()
	if r.size(text) > MaxSize {
		return text
	}
	return r.replace(text, e.nodeReferences(text))
}

// Size returns about how many bytes the variables and a part of a spec take once
// they are expanded. It builds neither, so it is safe to ask however large they are.
func (e *Env) Size(m proto.Message) int {
	r := e.newResolver()
	total := 0
	for _, name := range e.names() {
		size, _ := r.valueSize(name)
		total = min(total+len(name)+size+entryOverhead, 2*MaxSize)
	}
	job.EachText(m, func(_ job.Path, text string) {
		total = min(total+r.size(text)+entryOverhead, 2*MaxSize)
	})
	return total
}

// entryOverhead is what a variable or an argument takes besides its text.
const entryOverhead = 16

// Resolve returns a copy of a part of a spec, with every string in it expanded.
func Resolve[M proto.Message](e *Env, m M) M {
	m = proto.CloneOf(m)
	e.expandMessage(m.ProtoReflect())
	return m
}

func (e *Env) expandMessage(m protoreflect.Message) {
	m.Range(func(field protoreflect.FieldDescriptor, v protoreflect.Value) bool {
		switch {
		case field.IsList():
			list := v.List()
			for i := range list.Len() {
				list.Set(i, e.expandValue(list.Get(i)))
			}
		case field.IsMap():
			expanded := m.NewField(field)
			for key, value := range v.Map().Range {
				expanded.Map().Set(e.expandValue(key.Value()).MapKey(), e.expandValue(value))
			}
			m.Set(field, expanded)
		default:
			m.Set(field, e.expandValue(v))
		}
		return true
	})
}

func (e *Env) expandValue(v protoreflect.Value) protoreflect.Value {
	switch held := v.Interface().(type) {
	case string:
		return protoreflect.ValueOfString(e.Expand(held))
	case protoreflect.Message:
		e.expandMessage(held)
	}
	return v
}
