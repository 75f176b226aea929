package hcl

import (
	"slices"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	"muster/internal/base/textfmt"
	"muster/internal/job"
)

// encoder prints the fields of one message of a draft as settings. It is the
// inverse of decoder, and prints only the fields that are set.
type encoder struct {
	*printer
	draft   job.Draft
	message proto.Message
	path    job.Path
}

// child returns an encoder for m, which is the message in a field.
func (e encoder) child(field string, m proto.Message) encoder {
	e.message = m
	e.path = e.path.Field(field)
	return e
}

// element returns an encoder for m, which is at an index of a list.
func (e encoder) element(field string, i int, m proto.Message) encoder {
	e.message = m
	e.path = e.path.Field(field).Index(i)
	return e
}

// isSet reports whether a field is not zero, or is a zero that the draft gives.
func (e encoder) isSet(field protoreflect.FieldDescriptor) bool {
	if e.message.ProtoReflect().Has(field) {
		return true
	}
	return field.Message() == nil && e.draft.Settings[e.path.Field(string(field.Name()))].Presence == job.Given
}

// write prints each field as the setting or the block that spells it.
func (e encoder) write(fields ...string) {
	for _, field := range fields {
		e.writeAs(settingName(fieldOf(e.message, field)), field)
	}
}

// writeAll prints all the fields of the message.
func (e encoder) writeAll() {
	fields := fieldsExcept(e.message)
	e.writeSettings(fields)
	e.writeBlocks(fields)
}

// writeSettings prints those of the fields that are not blocks, which come first in a block.
func (e encoder) writeSettings(fields []string) {
	e.write(slices.DeleteFunc(slices.Clone(fields), func(field string) bool { return isBlock(fieldOf(e.message, field)) })...)
}

// writeBlocks prints those of the fields that are blocks.
func (e encoder) writeBlocks(fields []string) {
	e.write(slices.DeleteFunc(slices.Clone(fields), func(field string) bool { return !isBlock(fieldOf(e.message, field)) })...)
}

// writeAs prints a field as the setting or the block of that name.
func (e encoder) writeAs(name, fieldName string) {
	field := fieldOf(e.message, fieldName)
	if !e.isSet(field) {
		return
	}

	value := e.message.ProtoReflect().Get(field)
	switch {
	case field.IsMap():
		e.table(name, e.path.Field(fieldName), stringMap(value.Map()))
	case field.IsList() && isBlock(field):
		for i := range value.List().Len() {
			e.block(name, e.element(fieldName, i, value.List().Get(i).Message().Interface()).writeAll)
		}
	case field.IsList():
		e.list(name, stringList(value.List()))
	case isBlock(field):
		e.block(name, e.child(fieldName, value.Message().Interface()).writeAll)
	default:
		e.writeScalar(name, field, value)
	}
}

func (e encoder) writeScalar(name string, field protoreflect.FieldDescriptor, value protoreflect.Value) {
	if words := wordsOf(field); words != nil {
		// A value with no word is the one that the setting's absence stands for.
		if i := slices.IndexFunc(words, func(w word) bool { return w.protoValue().Equal(value) }); i >= 0 {
			e.text(name, words[i].text)
		}
		return
	}

	switch field.Kind() {
	case protoreflect.StringKind:
		e.nodeValue(name, value.String())
	case protoreflect.MessageKind:
		e.text(name, formatTime(value.Message().Interface()))
	default:
		e.expression(name, value.String())
	}
}

// formatTime returns a duration or a timestamp as a job file spells it.
func formatTime(m proto.Message) string {
	if d, ok := m.(*durationpb.Duration); ok {
		return textfmt.Duration(d.AsDuration())
	}
	return m.(*timestamppb.Timestamp).AsTime().Format(time.RFC3339Nano)
}

func stringList(list protoreflect.List) []string {
	texts := make([]string, list.Len())
	for i := range texts {
		texts[i] = list.Get(i).String()
	}
	return texts
}

func stringMap(entries protoreflect.Map) map[string]string {
	texts := make(map[string]string, entries.Len())
	entries.Range(func(key protoreflect.MapKey, value protoreflect.Value) bool {
		texts[key.String()] = value.String()
		return true
	})
	return texts
}
