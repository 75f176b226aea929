package specdiff

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	"muster/internal/base/textfmt"
	"muster/internal/job/constraint"
	"muster/pb"
)

// emptyBlock is the value of a block that has no settings of its own to show.
const emptyBlock = "{}"

// settings holds a spec's values by path, such as group["app"].task["web"].env.PORT.
// Paths and values are spelled as in a job file.
type settings struct {
	paths  []string // in the order of the spec
	values map[string]string
}

// flatten returns the settings of a spec, which may be nil.
func flatten(spec *pb.JobSpec) *settings {
	s := &settings{values: map[string]string{}}
	if spec != nil {
		s.addMessage("", spec.ProtoReflect())
	}
	return s
}

// get returns nil if there is no such setting.
func (s *settings) get(path string) *string {
	if value, ok := s.values[path]; ok {
		return &value
	}
	return nil
}

func (s *settings) add(path, value string) {
	s.paths = append(s.paths, path)
	s.values[path] = value
}

func (s *settings) addMessage(path string, m protoreflect.Message) {
	label := labelField(m)
	fields := m.Descriptor().Fields()
	for i := range fields.Len() {
		field := fields.Get(i)
		name := string(field.Name())
		// The zeros of these two are shown as values, and not as settings that went away.
		shown := m.Has(field) || name == "count" || name == "replace"
		if !shown || field == label {
			continue
		}
		// A job file has the driver's name in one setting, and its options in a config block.
		if oneof := field.ContainingOneof(); oneof != nil && oneof.Name() == "driver" {
			s.add(joinPath(path, "driver"), strconv.Quote(name))
			name = "config"
		}
		s.addField(path, name, field, m.Get(field))
	}
}

func (s *settings) addField(parent, name string, field protoreflect.FieldDescriptor, value protoreflect.Value) {
	path := joinPath(parent, name)
	switch {
	case field.IsMap():
		s.addMap(path, field.MapValue(), value.Map())
	case field.IsList() && field.Message() != nil:
		s.addBlocks(parent, singular(name), value.List())
	case field.IsList():
		items := make([]string, value.List().Len())
		for i := range items {
			items[i] = formatValue(field, value.List().Get(i))
		}
		s.add(path, "["+strings.Join(items, ", ")+"]")
	case field.Message() != nil && field.Message().ParentFile().Package() != "google.protobuf":
		s.addMessage(path, value.Message())
	default: // It is a scalar, a duration or a time.
		s.add(path, formatValue(field, value))
	}
}

// addMap adds the entries of a map with string keys, in the order of those.
func (s *settings) addMap(path string, valueField protoreflect.FieldDescriptor, m protoreflect.Map) {
	var keys []string
	for key := range m.Range {
		keys = append(keys, key.String())
	}
	slices.Sort(keys)
	for _, key := range keys {
		value := m.Get(protoreflect.ValueOfString(key).MapKey())
		s.add(joinPath(path, key), formatValue(valueField, value))
	}
}

// addBlocks adds repeated blocks by their labels. Those that have none, or one
// that an earlier block has, are numbered.
func (s *settings) addBlocks(parent, kind string, list protoreflect.List) {
	pathOf := func(label string) string { return joinPath(parent, fmt.Sprintf("%s[%q]", kind, label)) }
	seen := map[string]int{}
	for i := range list.Len() {
		block := list.Get(i).Message()
		if c, ok := block.Interface().(*pb.Constraint); ok {
			// A constraint has no name and reads best whole, so all of it is the label.
			s.add(pathOf(strings.ReplaceAll(constraint.Describe(c), `"`, "'")), emptyBlock)
			continue
		}

		label := ""
		if field := labelField(block); field != nil {
			label = block.Get(field).String()
		}
		seen[label]++
		if label == "" || seen[label] > 1 {
			label += "#" + strconv.Itoa(seen[label])
		}

		path := pathOf(label)
		before := len(s.paths)
		s.addMessage(path, block)
		if len(s.paths) == before {
			s.add(path, emptyBlock)
		}
	}
}

// labelField returns the field that tells a block from others of its kind, or nil.
func labelField(m protoreflect.Message) protoreflect.FieldDescriptor {
	fields := m.Descriptor().Fields()
	return cmp.Or(fields.ByName("name"), fields.ByName("destination"), fields.ByName("target"))
}

// singular turns the name of a repeated field into that of one block.
func singular(plural string) string {
	if plural == "affinities" {
		return "affinity"
	}
	if plural == "ingress" {
		return plural
	}
	return strings.TrimSuffix(plural, "s")
}

func joinPath(parent, name string) string {
	if parent == "" {
		return name
	}
	return parent + "." + name
}

func formatValue(field protoreflect.FieldDescriptor, value protoreflect.Value) string {
	switch field.Kind() {
	case protoreflect.StringKind:
		return strconv.Quote(value.String())
	case protoreflect.EnumKind:
		if known := field.Enum().Values().ByNumber(value.Enum()); known != nil {
			return strconv.Quote(string(known.Name()))
		}
	case protoreflect.MessageKind:
		switch m := value.Message().Interface().(type) {
		case *durationpb.Duration:
			return strconv.Quote(textfmt.Duration(m.AsDuration()))
		case *timestamppb.Timestamp:
			return strconv.Quote(m.AsTime().Format(time.RFC3339))
		}
	}
	return value.String()
}
