package job

import (
	"iter"
	"strings"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
)

// Reference is a ${name} in a text.
type Reference struct {
	Name string
	// Start and End are the offsets of the dollar sign, and of what follows the closing brace.
	Start, End int
}

// References returns each ${name} in a text. A name has no dollar sign and no brace.
func References(text string) iter.Seq[Reference] {
	return func(yield func(Reference) bool) {
		for at := 0; ; {
			skipped := strings.Index(text[at:], "${")
			if skipped < 0 {
				return
			}
			start := at + skipped
			at = start + len("${")

			length := strings.IndexAny(text[at:], "${}")
			if length <= 0 || text[at+length] != '}' {
				continue
			}
			if !yield(Reference{Name: text[at : at+length], Start: start, End: at + length + 1}) {
				return
			}
		}
	}
}

// EachText calls visit with every string in a part of a spec, and its path from there. The
// keys and the values of a map both have the path of their entry.
func EachText(m proto.Message, visit func(Path, string)) { eachText(m.ProtoReflect(), "", visit) }

func eachText(m protoreflect.Message, parent Path, visit func(Path, string)) {
	visitValue := func(path Path, v protoreflect.Value) {
		switch held := v.Interface().(type) {
		case string:
			visit(path, held)
		case protoreflect.Message:
			eachText(held, path, visit)
		}
	}
	for field, v := range m.Range {
		path := parent.Field(string(field.Name()))
		switch {
		case field.IsList():
			for i := range v.List().Len() {
				visitValue(path.Index(i), v.List().Get(i))
			}
		case field.IsMap():
			for key, value := range v.Map().Range {
				visitValue(path.Field(key.String()), key.Value())
				visitValue(path.Field(key.String()), value)
			}
		default:
			visitValue(path, v)
		}
	}
}

// VariableName returns the name of the variable for a port's label or a key of meta.
// It has an underscore in place of each character that such a name cannot hold.
func VariableName(name string) string {
	const allowed = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789."
	return strings.Map(func(r rune) rune {
		if strings.ContainsRune(allowed, r) {
			return r
		}
		return '_'
	}, name)
}
