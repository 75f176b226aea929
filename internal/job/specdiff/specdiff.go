// Package specdiff compares job specs: which settings differ, and whether
// running tasks can take the difference or must be replaced.
package specdiff

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	"muster/internal/base/textfmt"
	"muster/internal/job/constraint"
	"muster/pb"
)

// Replaces reports whether an alloc of old must be replaced to run as next.
func Replaces(old, next *pb.Group) bool {
	return old == nil || next == nil || !proto.Equal(fixedAtStart(old), fixedAtStart(next))
}

// fixedAtStart returns the group without the settings that apply in place. A
// setting that is not cleared here restarts tasks, which is the safe default.
func fixedAtStart(g *pb.Group) *pb.Group {
	g = proto.CloneOf(g)
	g.Count, g.Reschedule, g.Update, g.Services, g.ShutdownDelay = 0, nil, nil, nil, nil
	g.Affinities, g.Spreads, g.Migrate, g.MaxRunDuration = nil, nil, nil, nil
	// Whether a node suits is seen for each alloc. Which of several is one too many is not.
	g.Constraints = slices.DeleteFunc(g.Constraints, func(c *pb.Constraint) bool { return !constraint.Counts(c) })
	// The keeper is given this limit with the task, and how to stop the task when it runs out.
	g.Disconnect = &pb.Disconnect{StopOnClientAfter: g.Disconnect.GetStopOnClientAfter()}
	for _, t := range g.Tasks {
		if t.Restart, t.ShutdownDelay = nil, nil; g.Disconnect.StopOnClientAfter == nil {
			t.KillSignal, t.KillTimeout = "", nil
		}
	}
	slices.SortFunc(g.Tasks, func(a, b *pb.Task) int { return cmp.Compare(a.Name, b.Name) })
	slices.SortFunc(g.Ports, func(a, b *pb.Port) int { return cmp.Compare(a.Name, b.Name) })
	slices.SortFunc(g.Volumes, func(a, b *pb.Volume) int { return cmp.Compare(a.Name, b.Name) })
	return g
}

// Diff lists the settings that differ, in the order of the spec. old may be nil.
func Diff(old, next *pb.JobSpec) []*pb.FieldDiff {
	before, after := flatten(old), flatten(next)
	// Only a group that both have can have allocs to replace.
	var was, is pb.JobSpec
	for _, g := range next.GetGroups() {
		if earlier := old.Group(g.Name); earlier != nil {
			was.Groups, is.Groups = append(was.Groups, fixedAtStart(earlier)), append(is.Groups, fixedAtStart(g))
		}
	}
	fixedBefore, fixedAfter := flatten(&was), flatten(&is)

	var diff []*pb.FieldDiff
	add := func(path string) {
		d := &pb.FieldDiff{Path: path, Old: before.get(path), New: after.get(path)}
		d.Replaces = !equal(fixedBefore.get(path), fixedAfter.get(path))
		if equal(d.Old, d.New) {
			return
		}
		if credential.MatchString(path) {
			d.Old, d.New = hidden(d.Old), hidden(d.New)
		}
		diff = append(diff, d)
	}
	for _, path := range after.order {
		add(path)
	}
	for _, path := range before.order {
		if after.get(path) == nil {
			add(path)
		}
	}
	return diff
}

// credential matches the paths whose values a diff does not show, since plans are passed around.
var credential = regexp.MustCompile(`(?i)\.config\.auth\.password$|\]\.sshkey$|\]\.headers\.authorization$`)

func hidden(value *string) *string {
	if value == nil {
		return nil
	}
	return new("(hidden)")
}

func equal(a, b *string) bool { return a == b || a != nil && b != nil && *a == *b }

// settings holds a spec's values by path, such as group["app"].task["web"].env.PORT.
type settings struct {
	order  []string
	values map[string]string
}

func flatten(spec *pb.JobSpec) *settings {
	s := &settings{values: map[string]string{}}
	if spec != nil {
		s.message("", spec.ProtoReflect())
	}
	return s
}

func (s *settings) get(path string) *string {
	if value, ok := s.values[path]; ok {
		return &value
	}
	return nil
}

func (s *settings) set(path, value string) {
	s.order = append(s.order, path)
	s.values[path] = value
}

func (s *settings) message(path string, m protoreflect.Message) {
	fields := m.Descriptor().Fields()
	for i := range fields.Len() {
		field := fields.Get(i)
		// These zeros are worth showing as such, and not as settings that went away.
		if field == nameField(m) || !m.Has(field) && field.Name() != "count" && field.Name() != "replace" {
			continue
		}
		name := string(field.Name())
		if oneof := field.ContainingOneof(); oneof != nil && oneof.Name() == "driver" {
			s.set(join(path, "driver"), strconv.Quote(name))
			name = "config"
		}
		s.field(path, name, field, m.Get(field))
	}
}

func (s *settings) field(path, name string, field protoreflect.FieldDescriptor, value protoreflect.Value) {
	switch {
	case field.IsMap():
		var keys []string
		value.Map().Range(func(k protoreflect.MapKey, _ protoreflect.Value) bool {
			keys = append(keys, k.String())
			return true
		})
		slices.Sort(keys)
		for _, k := range keys {
			s.set(join(join(path, name), k), format(field.MapValue(), value.Map().Get(protoreflect.ValueOfString(k).MapKey())))
		}
	case field.IsList() && field.Message() != nil:
		s.blocks(path, name, value.List())
	case field.IsList():
		items := make([]string, value.List().Len())
		for i := range items {
			items[i] = format(field, value.List().Get(i))
		}
		s.set(join(path, name), "["+strings.Join(items, ", ")+"]")
	case field.Message() != nil && field.Message().ParentFile().Package() != "google.protobuf":
		s.message(join(path, name), value.Message())
	default:
		s.set(join(path, name), format(field, value))
	}
}

// blocks adds repeated blocks by their names or destinations, or else by position.
func (s *settings) blocks(path, plural string, list protoreflect.List) {
	seen := map[string]int{}
	for i := range list.Len() {
		m := list.Get(i).Message()
		name := ""
		if c, ok := m.Interface().(*pb.Constraint); ok { // it reads best whole, and has no name but what it says
			s.set(join(path, element(plural, strings.ReplaceAll(constraint.Describe(c), `"`, "'"))), "{}")
			continue
		}
		if field := nameField(m); field != nil {
			name = m.Get(field).String()
		}
		if seen[name]++; seen[name] > 1 || name == "" {
			name += "#" + strconv.Itoa(seen[name])
		}
		block, known := join(path, element(plural, name)), len(s.order)
		s.message(block, m)
		if len(s.order) == known {
			s.set(block, "{}")
		}
	}
}

// nameField returns the field that tells a block from others of its kind, or nil.
func nameField(m protoreflect.Message) protoreflect.FieldDescriptor {
	fields := m.Descriptor().Fields()
	return cmp.Or(fields.ByName("name"), fields.ByName("destination"), fields.ByName("target"))
}

func element(plural, name string) string {
	return fmt.Sprintf("%s[%q]", strings.Replace(strings.TrimSuffix(plural, "s"), "affinitie", "affinity", 1), name)
}

func join(path, name string) string {
	if path == "" {
		return name
	}
	return path + "." + name
}

func format(field protoreflect.FieldDescriptor, value protoreflect.Value) string {
	switch field.Kind() {
	case protoreflect.StringKind:
		return strconv.Quote(value.String())
	case protoreflect.EnumKind:
		if name := field.Enum().Values().ByNumber(value.Enum()); name != nil {
			return strconv.Quote(string(name.Name()))
		}
	case protoreflect.MessageKind:
		if d, ok := value.Message().Interface().(*durationpb.Duration); ok {
			return strconv.Quote(textfmt.Duration(d.AsDuration()))
		} else if t, ok := value.Message().Interface().(*timestamppb.Timestamp); ok {
			return strconv.Quote(t.AsTime().Format(time.RFC3339))
		}
	}
	return value.String()
}
