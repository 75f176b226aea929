package hcl

import (
	"testing"

	"google.golang.org/protobuf/reflect/protoreflect"

	"muster/pb"
)

// A driver with no syntax of its own has its config read by reflection, which knows only some types.
func TestEveryFieldOfAPlainDriversConfigCanBeRead(t *testing.T) {
	var check func(protoreflect.MessageDescriptor)
	check = func(message protoreflect.MessageDescriptor) {
		for i := range message.Fields().Len() {
			field := message.Fields().Get(i)
			if !field.IsMap() && isBlock(field) {
				check(field.Message())
			} else if !isReadableSetting(field) {
				t.Errorf("no setting can give %s; change its type, or give its driver a case in configSyntaxOf", field.FullName())
			}
		}
	}

	drivers := pb.DriverFields().Fields()
	for i := range drivers.Len() {
		if driver := drivers.Get(i); driver.Name() != "docker" {
			check(driver.Message())
		}
	}
}

func isReadableSetting(field protoreflect.FieldDescriptor) bool {
	switch {
	case field.IsMap():
		return field.MapKey().Kind() == protoreflect.StringKind && field.MapValue().Kind() == protoreflect.StringKind
	case field.IsList():
		return field.Kind() == protoreflect.StringKind
	}

	switch field.Kind() {
	case protoreflect.MessageKind:
		return field.Message().FullName() == "google.protobuf.Duration"
	case protoreflect.EnumKind:
		return wordsOf(field) != nil
	case protoreflect.StringKind, protoreflect.BoolKind, protoreflect.Uint32Kind, protoreflect.Uint64Kind,
		protoreflect.Int32Kind, protoreflect.Int64Kind, protoreflect.Sint32Kind, protoreflect.Sint64Kind:
		return true
	}
	return false
}
