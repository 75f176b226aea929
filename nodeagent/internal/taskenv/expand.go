package taskenv

import (
	"regexp"
	"strings"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
)

var reference = regexp.MustCompile(`\$\{[^${}]+\}`)

// Expand replaces each ${name} that is known, once, and leaves the others as typed.
func (e *Env) Expand(text string) string {
	if !strings.Contains(text, "${") {
		return text
	}
	return reference.ReplaceAllStringFunc(text, func(ref string) string {
		if value, ok := e.Lookup(ref[len("${") : len(ref)-len("}")]); ok {
			return value
		}
		return ref
	})
}

// expandMap returns an expanded copy. No entry sees another, so their order cannot matter.
func (e *Env) expandMap(values map[string]string) map[string]string {
	expanded := make(map[string]string, len(values))
	for key, value := range values {
		expanded[e.Expand(key)] = e.Expand(value)
	}
	return expanded
}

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
