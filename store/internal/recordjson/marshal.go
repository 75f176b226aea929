// Package recordjson writes and reads the store's values, which are protojson's
// text made compact, with the fields' names as the .proto files have them.
//
// The shapes that nearly all records have are written and read here directly,
// because protojson is a large part of what a commit costs (see the store's
// BenchmarkCommit and BenchmarkLoad). At anything else the fast path gives up,
// and protojson does the whole record, so the result is always protojson's.
package recordjson

import (
	"bytes"
	"encoding/json"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"

	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"
)

// Marshal returns a record as compact JSON without empty fields.
func Marshal(m proto.Message) (string, error) {
	w := writer{text: make([]byte, 0, 256)}
	w.message(m.ProtoReflect())
	if w.gaveUp {
		return MarshalSlow(m)
	}
	return string(w.text), nil
}

// MarshalSlow is Marshal by protojson alone.
func MarshalSlow(m proto.Message) (string, error) {
	loose, err := protojson.MarshalOptions{UseProtoNames: true}.Marshal(m)
	if err != nil {
		return "", err
	}
	var compact bytes.Buffer
	err = json.Compact(&compact, loose) // protojson varies its spacing on purpose
	return compact.String(), err
}

// writer is the fast path of Marshal. Once it has given up, its text is of no use.
type writer struct {
	text   []byte
	gaveUp bool
}

// require gives up unless ok.
func (w *writer) require(ok bool) {
	if !ok {
		w.gaveUp = true
	}
}

func (w *writer) raw(s string) { w.text = append(w.text, s...) }

// end closes an object or a list, in place of the comma after its last element.
func (w *writer) end(bracket byte) {
	w.text = append(bytes.TrimSuffix(w.text, []byte{','}), bracket)
}

func (w *writer) message(m protoreflect.Message) {
	switch known := m.Interface().(type) {
	case *timestamppb.Timestamp:
		w.timestamp(known)
		return
	case *durationpb.Duration:
		w.require(known.IsValid() && known.Nanos == 0)
		w.raw(`"` + strconv.FormatInt(known.Seconds, 10) + `s"`)
		return
	}

	w.raw("{")
	fields := m.Descriptor().Fields()
	for i := range fields.Len() {
		if f := fields.Get(i); m.Has(f) {
			w.string(string(f.Name()))
			w.raw(":")
			w.field(f, m.Get(f))
			w.raw(",")
		}
	}
	w.end('}')
}

// timestamp writes a fraction of 0, 3, 6 or 9 digits, as protojson does.
func (w *writer) timestamp(t *timestamppb.Timestamp) {
	w.require(t.IsValid())
	var layout string
	switch {
	case t.Nanos == 0:
		layout = `"2006-01-02T15:04:05Z"`
	case t.Nanos%1e6 == 0:
		layout = `"2006-01-02T15:04:05.000Z"`
	case t.Nanos%1e3 == 0:
		layout = `"2006-01-02T15:04:05.000000Z"`
	default:
		layout = `"2006-01-02T15:04:05.000000000Z"`
	}
	w.text = t.AsTime().AppendFormat(w.text, layout)
}

func (w *writer) field(f protoreflect.FieldDescriptor, v protoreflect.Value) {
	switch {
	case f.IsList():
		w.list(f, v.List())
	case f.IsMap():
		w.entries(f, v.Map())
	default:
		w.value(f, v)
	}
}

func (w *writer) list(f protoreflect.FieldDescriptor, list protoreflect.List) {
	w.raw("[")
	for i := range list.Len() {
		w.value(f, list.Get(i))
		w.raw(",")
	}
	w.end(']')
}

func (w *writer) entries(f protoreflect.FieldDescriptor, entries protoreflect.Map) {
	w.require(f.MapKey().Kind() == protoreflect.StringKind)
	var keys []protoreflect.MapKey
	for key := range entries.Range {
		keys = append(keys, key)
	}
	slices.SortFunc(keys, func(a, b protoreflect.MapKey) int { return strings.Compare(a.String(), b.String()) })

	w.raw("{")
	for _, key := range keys {
		w.string(key.String())
		w.raw(":")
		w.value(f.MapValue(), entries.Get(key))
		w.raw(",")
	}
	w.end('}')
}

func (w *writer) value(f protoreflect.FieldDescriptor, v protoreflect.Value) {
	switch f.Kind() {
	case protoreflect.StringKind:
		w.string(v.String())
	case protoreflect.Uint32Kind:
		w.text = strconv.AppendUint(w.text, v.Uint(), 10)
	case protoreflect.Int32Kind, protoreflect.Sint32Kind:
		w.text = strconv.AppendInt(w.text, v.Int(), 10)
	case protoreflect.BoolKind:
		w.text = strconv.AppendBool(w.text, v.Bool())
	case protoreflect.Int64Kind:
		w.string(strconv.FormatInt(v.Int(), 10))
	case protoreflect.MessageKind:
		w.message(v.Message())
	case protoreflect.EnumKind:
		known := f.Enum().Values().ByNumber(v.Enum())
		w.require(known != nil)
		if known != nil {
			w.string(string(known.Name()))
		}
	default:
		w.gaveUp = true
	}
}

func (w *writer) string(s string) {
	w.require(utf8.ValidString(s))
	w.text = append(w.text, '"')
	for _, c := range []byte(s) {
		switch {
		case c == '"', c == '\\':
			w.text = append(w.text, '\\', c)
		case c == '\n':
			w.raw(`\n`)
		case c < ' ':
			w.gaveUp = true
		default:
			w.text = append(w.text, c)
		}
	}
	w.text = append(w.text, '"')
}
