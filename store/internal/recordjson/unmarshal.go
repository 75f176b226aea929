package recordjson

import (
	"bytes"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"

	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"
)

// Unmarshal is the inverse of Marshal. It drops any field that this build does
// not know, which a newer leader may write during an upgrade.
func Unmarshal(text []byte, into proto.Message) error {
	r := reader{rest: text}
	r.message(into.ProtoReflect())
	if r.gaveUp || len(r.rest) > 0 {
		return UnmarshalSlow(text, into)
	}
	return nil
}

// UnmarshalSlow is Unmarshal by protojson alone.
func UnmarshalSlow(text []byte, into proto.Message) error {
	return protojson.UnmarshalOptions{DiscardUnknown: true}.Unmarshal(text, into)
}

// reader is the fast path of Unmarshal. It reads only what writer writes, and
// gives up at anything else, such as a space or an unknown field.
type reader struct {
	rest   []byte
	gaveUp bool
}

// require gives up unless ok.
func (r *reader) require(ok bool) {
	if !ok {
		r.gaveUp = true
	}
}

func (r *reader) at(c byte) bool { return len(r.rest) > 0 && r.rest[0] == c }

// expect reads one byte, and gives up unless it is c.
func (r *reader) expect(c byte) {
	r.require(r.at(c))
	if !r.gaveUp {
		r.rest = r.rest[1:]
	}
}

// each calls element at each element of an object or a list.
func (r *reader) each(open, end byte, element func()) {
	r.expect(open)
	for first := true; !r.gaveUp && !r.at(end); first = false {
		if !first {
			r.expect(',')
		}
		element()
	}
	r.expect(end)
}

func (r *reader) message(m protoreflect.Message) {
	switch known := m.Interface().(type) {
	case *timestamppb.Timestamp:
		var t time.Time
		err := t.UnmarshalText(r.string())
		r.require(err == nil)
		known.Seconds = t.Unix()
		known.Nanos = int32(t.Nanosecond())
	case *durationpb.Duration:
		seconds, hasUnit := bytes.CutSuffix(r.string(), []byte{'s'})
		r.require(hasUnit)
		known.Seconds = r.integer(seconds, 32)
	default:
		r.fields(m)
	}
}

func (r *reader) fields(m protoreflect.Message) {
	fields := m.Descriptor().Fields()
	next := 0
	r.each('{', '}', func() {
		// The fields come in the order of their declaration.
		name := r.string()
		for next < fields.Len() && string(fields.Get(next).Name()) != string(name) {
			next++
		}
		r.require(next < fields.Len())
		r.expect(':')
		if !r.gaveUp {
			r.field(m, fields.Get(next))
			next++
		}
	})
}

func (r *reader) field(m protoreflect.Message, f protoreflect.FieldDescriptor) {
	switch {
	case f.IsList():
		list := m.Mutable(f).List()
		r.each('[', ']', func() { r.value(f, list.NewElement, list.Append) })
	case f.IsMap():
		r.require(f.MapKey().Kind() == protoreflect.StringKind)
		entries := m.Mutable(f).Map()
		r.each('{', '}', func() {
			key := protoreflect.ValueOfString(string(r.string())).MapKey()
			r.expect(':')
			r.value(f.MapValue(), entries.NewValue, func(v protoreflect.Value) { entries.Set(key, v) })
		})
	default:
		r.value(f, func() protoreflect.Value { return m.NewField(f) }, func(v protoreflect.Value) { m.Set(f, v) })
	}
}

// value reads one value of a field's type, and hands it to set.
func (r *reader) value(f protoreflect.FieldDescriptor, newMessage func() protoreflect.Value, set func(protoreflect.Value)) {
	switch f.Kind() {
	case protoreflect.StringKind:
		set(protoreflect.ValueOfString(string(r.string())))
	case protoreflect.Uint32Kind:
		n := r.integer(r.word(), 33) // a signed integer needs one more bit
		r.require(n >= 0)
		set(protoreflect.ValueOfUint32(uint32(n)))
	case protoreflect.Int32Kind, protoreflect.Sint32Kind:
		set(protoreflect.ValueOfInt32(int32(r.integer(r.word(), 32))))
	case protoreflect.Int64Kind:
		set(protoreflect.ValueOfInt64(r.integer(r.string(), 64)))
	case protoreflect.BoolKind:
		word := string(r.word())
		r.require(word == "true" || word == "false")
		set(protoreflect.ValueOfBool(word == "true"))
	case protoreflect.MessageKind:
		v := newMessage()
		r.message(v.Message())
		set(v)
	case protoreflect.EnumKind:
		known := f.Enum().Values().ByName(protoreflect.Name(r.string()))
		r.require(known != nil)
		if known != nil {
			set(protoreflect.ValueOfEnum(known.Number()))
		}
	default:
		r.gaveUp = true
	}
}

func (r *reader) integer(text []byte, bits int) int64 {
	n, err := strconv.ParseInt(string(text), 10, bits)
	r.require(err == nil)
	return n
}

// word returns a value that has no quotes.
func (r *reader) word() []byte {
	end := 0
	for end < len(r.rest) && strings.IndexByte(",]}", r.rest[end]) < 0 {
		end++
	}
	return r.take(end)
}

// take returns the next n bytes, with no spare capacity, so that appending to them copies.
func (r *reader) take(n int) []byte {
	taken := r.rest[:n:n]
	r.rest = r.rest[n:]
	return taken
}

// string returns part of the text itself, unless there are escapes to undo.
func (r *reader) string() []byte {
	r.expect('"')
	s := r.unescapedRun()
	for !r.gaveUp && r.at('\\') {
		s = append(s, r.escape())
		s = append(s, r.unescapedRun()...)
	}
	r.expect('"')
	r.require(utf8.Valid(s))
	return s
}

// unescapedRun reads up to the next quote or backslash.
func (r *reader) unescapedRun() []byte {
	end := 0
	for end < len(r.rest) && r.rest[end] != '"' && r.rest[end] != '\\' {
		end++
	}
	return r.take(end)
}

// escape reads one of the three escapes that writer uses, and returns what it stands for.
func (r *reader) escape() byte {
	r.expect('\\')
	switch {
	case r.at('n'):
		r.take(1)
		return '\n'
	case r.at('"'), r.at('\\'):
		return r.take(1)[0]
	default:
		r.gaveUp = true
		return 0
	}
}
