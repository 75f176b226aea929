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
	for _, use := range possibleUses(message.Descriptor()) {
		if use.foundIn(message) {
			used = append(used, use.feature)
		}
	}
	return used
}

// ClearFrom takes from a record the fields and enum values that only this feature stores. It must be one of Features.
func (f *Feature) ClearFrom(record proto.Message) {
	message := record.ProtoReflect()
	for _, use := range possibleUses(message.Descriptor()) {
		if use.feature == f {
			use.clearFrom(message)
		}
	}
}

// use says where one type of record can hold what a feature stores.
type use struct {
	feature *Feature
	whole   bool // the record itself is the feature's
	places  []place
}

// place is a field that is a feature's, or that can hold something which is.
type place struct {
	field  protoreflect.FieldDescriptor
	whole  bool                      // the field is the feature's, whatever its value
	values []protoreflect.EnumNumber // these values are the feature's
	inner  []place                   // in the field's messages
}

// usesByMessage caches possibleUses, since every write asks.
var usesByMessage sync.Map

func possibleUses(message protoreflect.MessageDescriptor) []use {
	if cached, ok := usesByMessage.Load(message); ok {
		return cached.([]use)
	}
	var possible []use
	for i := range Features {
		if u := Features[i].useIn(message); u.whole || len(u.places) > 0 {
			possible = append(possible, u)
		}
	}
	usesByMessage.Store(message, possible)
	return possible
}

func (f *Feature) useIn(message protoreflect.MessageDescriptor) use {
	return use{feature: f, whole: f.stores(message), places: f.placesIn(message, nil)}
}

func (f *Feature) stores(d protoreflect.Descriptor) bool {
	return slices.Contains(f.Stores, d.FullName())
}

// placesIn returns the places in one type of message. outer lists the types that led to it, so that a recursive type ends.
func (f *Feature) placesIn(message protoreflect.MessageDescriptor, outer []protoreflect.FullName) []place {
	if slices.Contains(outer, message.FullName()) {
		return nil
	}
	var places []place
	for i := range message.Fields().Len() {
		field := message.Fields().Get(i)
		element := field
		if field.IsMap() {
			element = field.MapValue()
		}

		p := place{field: field, whole: f.stores(field)}
		if inner := element.Message(); inner != nil {
			p.whole = p.whole || f.stores(inner)
			p.inner = f.placesIn(inner, append(outer, message.FullName()))
		}
		if enum := element.Enum(); enum != nil {
			p.values = f.valuesOf(enum)
		}
		if p.whole || len(p.values) > 0 || len(p.inner) > 0 {
			places = append(places, p)
		}
	}
	return places
}

func (f *Feature) valuesOf(enum protoreflect.EnumDescriptor) []protoreflect.EnumNumber {
	var numbers []protoreflect.EnumNumber
	for i := range enum.Values().Len() {
		if value := enum.Values().Get(i); f.stores(value) {
			numbers = append(numbers, value.Number())
		}
	}
	return numbers
}

func (u use) foundIn(record protoreflect.Message) bool {
	found := u.whole
	findAll(record, u.places, func(protoreflect.Message, protoreflect.FieldDescriptor) { found = true })
	return found
}

func (u use) clearFrom(record protoreflect.Message) {
	findAll(record, u.places, protoreflect.Message.Clear)
}

// findAll calls found with each field that holds something of a feature's, and with the message that has the field.
func findAll(message protoreflect.Message, places []place, found func(protoreflect.Message, protoreflect.FieldDescriptor)) {
	for _, p := range places {
		if !message.Has(p.field) {
			continue
		}
		if p.whole {
			found(message, p.field)
			continue
		}
		for _, element := range elementsOf(p.field, message.Get(p.field)) {
			if len(p.inner) > 0 {
				findAll(element.Message(), p.inner, found)
			} else if slices.Contains(p.values, element.Enum()) {
				found(message, p.field)
			}
		}
	}
}

// elementsOf returns the values of a map or a list, or else the field's one value.
func elementsOf(field protoreflect.FieldDescriptor, value protoreflect.Value) []protoreflect.Value {
	var elements []protoreflect.Value
	switch {
	case field.IsMap():
		for _, element := range value.Map().Range {
			elements = append(elements, element)
		}
	case field.IsList():
		for i := range value.List().Len() {
			elements = append(elements, value.List().Get(i))
		}
	default:
		elements = append(elements, value)
	}
	return elements
}
