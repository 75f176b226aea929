package pb

import (
	"slices"
	"sync"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
)

// FeaturesUsedBy returns the features whose Stores a record holds any of.
func FeaturesUsedBy(record proto.Message) []*Feature {
	message := record.ProtoReflect()
	var used []*Feature
	for _, f := range possibleFeatures(message.Descriptor()) {
		if f.usedBy(message) {
			used = append(used, f)
		}
	}
	return used
}

// featuresByMessage caches possibleFeatures. Every write asks, and for most
// kinds of record the answer is none, which saves a walk over their fields.
var featuresByMessage sync.Map

// possibleFeatures returns the features that a message of that type could use.
func possibleFeatures(message protoreflect.MessageDescriptor) []*Feature {
	if cached, ok := featuresByMessage.Load(message); ok {
		return cached.([]*Feature)
	}
	var possible []*Feature
	for i := range Features {
		if Features[i].canBeIn(message, nil) {
			possible = append(possible, &Features[i])
		}
	}
	featuresByMessage.Store(message, possible)
	return possible
}

// canBeIn reports whether a type of message has room for anything that the feature
// stores. outer lists the types that led to it, so that a recursive type ends.
func (f *Feature) canBeIn(message protoreflect.MessageDescriptor, outer []protoreflect.FullName) bool {
	name := message.FullName()
	if slices.Contains(outer, name) {
		return false
	}
	if slices.Contains(f.Stores, name) {
		return true
	}
	for i := range message.Fields().Len() {
		field := message.Fields().Get(i)
		switch {
		case slices.Contains(f.Stores, field.FullName()):
			return true
		case field.Enum() != nil && f.storesValueOf(field.Enum()):
			return true
		case field.Message() != nil && f.canBeIn(field.Message(), append(outer, name)):
			return true
		}
	}
	return false
}

func (f *Feature) storesValueOf(enum protoreflect.EnumDescriptor) bool {
	for i := range enum.Values().Len() {
		if slices.Contains(f.Stores, enum.Values().Get(i).FullName()) {
			return true
		}
	}
	return false
}

// usedBy reports whether a record holds anything that only this feature stores.
func (f *Feature) usedBy(record protoreflect.Message) bool {
	used := slices.Contains(f.Stores, record.Descriptor().FullName())
	for field, value := range record.Range {
		used = used || slices.Contains(f.Stores, field.FullName()) || f.usedByField(field, value)
	}
	return used
}

func (f *Feature) usedByField(field protoreflect.FieldDescriptor, value protoreflect.Value) bool {
	used := false
	switch {
	case field.IsMap():
		for _, element := range value.Map().Range {
			used = used || f.usedByValue(field.MapValue(), element)
		}
	case field.IsList():
		for i := range value.List().Len() {
			used = used || f.usedByValue(field, value.List().Get(i))
		}
	default:
		used = f.usedByValue(field, value)
	}
	return used
}

func (f *Feature) usedByValue(field protoreflect.FieldDescriptor, value protoreflect.Value) bool {
	switch field.Kind() {
	case protoreflect.MessageKind:
		return f.usedBy(value.Message())
	case protoreflect.EnumKind:
		named := field.Enum().Values().ByNumber(value.Enum())
		return named != nil && slices.Contains(f.Stores, named.FullName())
	default:
		return false
	}
}
