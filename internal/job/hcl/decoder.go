package hcl

import (
	"cmp"
	"fmt"
	"slices"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/known/durationpb"

	"muster/internal/job"
)

// decoder reads the settings of a block into a message of the spec, and records
// the origin of each field. A field changes only if its setting has a value, so
// reading several blocks into one message makes each inherit from the one before.
//
// A decoder holds each value to its job.Limit as it reads it. That gives a wrong
// type and a wrong number the same message, and also checks a value that an inner
// block goes on to override.
type decoder struct {
	*block
	message proto.Message
	path    job.Path
	origins origins
	// inherits says that an outer block has been read into the message already.
	inherits bool
}

// from returns a decoder for the same message that reads another block. It is for
// a block whose settings the spec keeps in the enclosing message.
func (d decoder) from(b *block) decoder {
	d.block = b
	return d
}

// child returns a decoder that reads b into m, which is the message in a field.
func (d decoder) child(b *block, field string, m proto.Message) decoder {
	return d.decoderAt(d.path.Field(field), b, m)
}

// element returns a decoder that reads b into a new message at the end of a list.
func (d decoder) element(b *block, field string, m proto.Message) decoder {
	list := d.message.ProtoReflect().Mutable(fieldOf(d.message, field)).List()
	path := d.path.Field(field).Index(list.Len())
	list.Append(protoreflect.ValueOfMessage(m.ProtoReflect()))
	return d.decoderAt(path, b, m)
}

func (d decoder) decoderAt(path job.Path, b *block, m proto.Message) decoder {
	d.origins[path] = origin{block: b, presence: job.Given}
	return decoder{block: b, message: m, path: path, origins: d.origins}
}

// newRootDecoder returns a decoder that reads b into m, with origins of its own
// whose paths start at m.
func newRootDecoder(b *block, m proto.Message) decoder {
	return decoder{origins: origins{}}.decoderAt("", b, m)
}

// inherited returns a decoder for each of the blocks that is not nil. The blocks
// come outermost first, and are read into the message in a field, one over the other.
func (d decoder) inherited(field string, blocks ...*block) []decoder {
	var decoders []decoder
	for i, b := range withoutNil(blocks...) {
		m := d.message.ProtoReflect().Mutable(fieldOf(d.message, field)).Message().Interface()
		child := d.child(b, field, m)
		child.inherits = i > 0
		decoders = append(decoders, child)
	}
	return decoders
}

// limited objects to the blocks that are beyond the limit of a list, and returns the others.
func (d decoder) limited(field string, blocks []*block) []*block {
	if len(blocks) == 0 {
		return nil
	}
	return d.atMost(int(job.LimitOf(fieldOf(d.message, field)).Max), blocks)
}

// hasEffect reports whether a field has an effect. If not, it warns of each of the blocks that give it.
func (d decoder) hasEffect(field string, blocks ...*block) bool {
	why := job.NoEffect(d.spec, d.message, field)
	if why != "" {
		ignoreBlocks(why, blocks...)
	}
	return why == ""
}

// read reads each field from the setting that spells it.
func (d decoder) read(fields ...string) {
	for _, name := range fields {
		d.readField(fieldOf(d.message, name))
	}
}

// readAll reads all the fields of the message, and is then done with the block.
func (d decoder) readAll() {
	fields := d.message.ProtoReflect().Descriptor().Fields()
	for i := range fields.Len() {
		d.readField(fields.Get(i))
	}
	d.done()
}

func (d decoder) readField(field protoreflect.FieldDescriptor) {
	switch {
	case field.IsMap():
		d.readMap(field)
	case isBlock(field):
		d.readObjects(field)
	default:
		d.readSetting(settingName(field), field)
	}
}

// readAs reads a field from the setting of that name, and reports whether it had a value.
func (d decoder) readAs(name, field string) bool {
	return d.readSetting(name, fieldOf(d.message, field))
}

func (d decoder) readSetting(name string, field protoreflect.FieldDescriptor) bool {
	fieldName := string(field.Name())
	if d.attribute(name) == nil {
		d.record(name, fieldName, false)
		return false
	}
	if why := job.NoEffect(d.spec, d.message, fieldName); why != "" {
		d.ignore(name, why)
		return false
	}

	value, ok := d.decode(name, field)
	if ok {
		d.message.ProtoReflect().Set(field, value)
	}
	d.record(name, fieldName, ok)
	return ok
}

// decode evaluates a setting to the type of a field.
func (d decoder) decode(name string, field protoreflect.FieldDescriptor) (protoreflect.Value, bool) {
	if words := wordsOf(field); words != nil {
		return d.decodeWord(name, words)
	}

	switch kind := field.Kind(); {
	case field.IsList() && kind == protoreflect.StringKind:
		texts, ok := d.texts(name)
		list := d.message.ProtoReflect().NewField(field)
		for _, text := range texts {
			list.List().Append(protoreflect.ValueOfString(text))
		}
		return list, ok
	case kind == protoreflect.StringKind:
		text, ok := d.text(name)
		return protoreflect.ValueOfString(text), ok
	case kind == protoreflect.BoolKind:
		on, ok := d.boolean(name)
		return protoreflect.ValueOfBool(on), ok
	case kind == protoreflect.MessageKind:
		duration, ok := d.duration(name, job.LimitOf(field))
		return protoreflect.ValueOfMessage(durationpb.New(duration).ProtoReflect()), ok
	default:
		n, ok := d.number(name, job.LimitOf(field))
		return integerValue(field, n), ok
	}
}

func integerValue(field protoreflect.FieldDescriptor, n int64) protoreflect.Value {
	switch field.Kind() {
	case protoreflect.Uint32Kind:
		return protoreflect.ValueOfUint32(uint32(n))
	case protoreflect.Uint64Kind:
		return protoreflect.ValueOfUint64(uint64(n))
	case protoreflect.Int32Kind, protoreflect.Sint32Kind:
		return protoreflect.ValueOfInt32(int32(n))
	case protoreflect.Int64Kind, protoreflect.Sint64Kind:
		return protoreflect.ValueOfInt64(n)
	}
	panic(fmt.Sprintf("hcl: no setting can give %s, which is a %s", field.FullName(), field.Kind()))
}

func (d decoder) decodeWord(name string, words []word) (protoreflect.Value, bool) {
	texts := make([]string, len(words))
	for i, w := range words {
		texts[i] = w.text
	}
	text, ok := d.oneOf(name, texts...)
	if !ok {
		return protoreflect.Value{}, false
	}
	return words[slices.Index(texts, text)].protoValue(), true
}

// readMap reads a map of strings.
func (d decoder) readMap(field protoreflect.FieldDescriptor) {
	for key, value := range d.textMap(settingName(field), nil) {
		entries := d.message.ProtoReflect().Mutable(field).Map()
		entries.Set(protoreflect.ValueOfString(key).MapKey(), protoreflect.ValueOfString(value))
	}
}

// readObjects reads a message, or a list of them, from blocks that may also be written as objects.
func (d decoder) readObjects(field protoreflect.FieldDescriptor) {
	m, name := d.message.ProtoReflect(), string(field.Name())
	if !field.IsList() {
		if b := d.object(settingName(field)); b != nil {
			d.child(b, name, m.Mutable(field).Message().Interface()).readAll()
		}
		return
	}
	for _, b := range d.limited(name, d.objects(settingName(field))) {
		d.element(b, name, m.Mutable(field).List().NewElement().Message().Interface()).readAll()
	}
}

// record notes that a field comes from the setting of that name, which the block
// need not have. hasValue says that the setting gave the field a value.
func (d decoder) record(name, field string, hasValue bool) {
	present := d.has(name)
	if !present && !d.inherits {
		return
	}

	path := d.path.Field(field)
	o, known := d.origins[path]
	switch {
	case present && hasValue:
		o = origin{block: d.block, name: name, presence: job.Given}
	case present:
		presence := job.NoValue
		if slices.Contains(d.nulls, name) {
			presence = job.Null
		}
		// A value from an outer block, or from another spelling, still stands.
		o = origin{block: d.block, name: name, presence: cmp.Or(o.presence, presence)}
	case !known:
		return
	default:
		// A problem with an inherited value is shown at the innermost block, which can override it.
		o.block = d.block
		o.inherited = true
	}
	d.origins[path] = o
}

// derive notes that a field is worked out from the setting or the inner block of that name.
func (d decoder) derive(name, field string, presence job.Presence) {
	d.origins[d.path.Field(field)] = origin{block: d.block, name: name, presence: presence}
}

// presence returns how the blocks that have been read so far give a field.
func (d decoder) presence(field string) job.Presence { return d.origins[d.path.Field(field)].presence }

// markIncomplete tells package job that the value at a path may lack a part, because of an error.
func (d decoder) markIncomplete(path job.Path) {
	o := d.origins[path]
	o.incomplete = true
	d.origins[path] = o
}

// doneOrIncomplete is done, and then marks the message as incomplete if the file has
// any error so far. It is for a block with a rule that would most often echo that error.
func (d decoder) doneOrIncomplete() {
	d.done()
	if len(d.errors) > 0 {
		d.markIncomplete(d.path)
	}
}
