package job

import (
	"cmp"
	"fmt"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/known/durationpb"

	"muster/pb"
)

// completion is the state of one call of Complete.
type completion struct {
	spec   *pb.JobSpec
	doc    Document
	report Report
	// routes has the service of each host and path so far.
	routes map[string]string
}

// scope is one message of the spec that is being completed. Its methods take the
// name of one of the message's fields, or self.
type scope struct {
	*completion
	path    Path
	message proto.Message
}

// self stands for a scope's own message where the name of a field is wanted.
const self = ""

// child returns the scope of the message in a field.
func (s scope) child(field string, m proto.Message) scope {
	return scope{completion: s.completion, path: s.path.Field(field), message: m}
}

// element returns the scope of the message at an index of a list. For an element
// that is not a message m is nil, and the scope serves only to report problems.
func (s scope) element(field string, i int, m proto.Message) scope {
	return scope{completion: s.completion, path: s.path.Field(field).Index(i), message: m}
}

func (s scope) pathOf(field string) Path {
	if field == self {
		return s.path
	}
	return s.path.Field(field)
}

func (s scope) setting(field string) Setting { return s.doc.Setting(s.pathOf(field)) }

// name returns what the document calls a field.
func (s scope) name(field string) string { return cmp.Or(s.setting(field).Name, field) }

// place returns a phrase for where the document has a field, such as "line 7".
func (s scope) place(field string) string {
	if line := s.setting(field).Line; line > 0 {
		return fmt.Sprintf("line %d", line)
	}
	return s.name(field)
}

func (s scope) descriptor(field string) protoreflect.FieldDescriptor {
	return s.message.ProtoReflect().Descriptor().Fields().ByName(protoreflect.Name(field))
}

func (s scope) isZero(field string) bool { return !s.message.ProtoReflect().Has(s.descriptor(field)) }

// isSet reports whether a field has a value. Until the field is given its
// default, that is whether the document gave it one.
func (s scope) isSet(field string) bool {
	return !s.isZero(field) || s.setting(field).Presence == Given
}

// isMentioned is like isSet, and is also true of a setting with no value.
func (s scope) isMentioned(field string) bool {
	return !s.isZero(field) || s.setting(field).Presence != Absent
}

// require reports a field that has no value as missing, unless the reader has
// objected to it already. It returns whether the field has a value to check.
func (s scope) require(field string) bool {
	if s.isSet(field) {
		return true
	}
	if s.setting(field).Presence != NoValue {
		s.missing(field)
	}
	return false
}

func (s scope) missing(field string) {
	message := fmt.Sprintf("the setting %q is required", s.name(field))
	s.report.addError(Problem{Path: s.pathOf(field), Kind: Missing, Message: message})
}

func (s scope) errorf(field, format string, args ...any) {
	s.report.addError(Problem{Path: s.pathOf(field), Message: fmt.Sprintf(format, args...)})
}

// check reports err, unless it is nil.
func (s scope) check(field string, err error) {
	if err != nil {
		s.errorf(field, "%v", err)
	}
}

func (s scope) warnf(field, format string, args ...any) {
	s.report.addWarning(Problem{Path: s.pathOf(field), Message: fmt.Sprintf(format, args...)})
}

// isSound reports whether neither the reader nor Complete has found an error so
// far. It guards the rules whose failure is most often the echo of another error.
func (s scope) isSound() bool { return len(s.report.Errors) == 0 && !s.setting(self).Incomplete }

// setDefault gives a field its default, unless it is set. A field for which zero
// is never valid needs no more than cmp.Or.
func setDefault[T comparable](s scope, field string, dst *T, value T) {
	var zero T
	if *dst == zero && s.setting(field).Presence != Given {
		*dst = value
	}
}

// defaultDuration gives a duration its default, unless it is set.
func defaultDuration(dst **durationpb.Duration, value time.Duration) {
	if *dst == nil {
		*dst = durationpb.New(value)
	}
}

// ensure returns the message in a field, after putting an empty one there if it had none.
func ensure[M any](field **M) *M {
	if *field == nil {
		*field = new(M)
	}
	return *field
}
