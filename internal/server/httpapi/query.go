package httpapi

import (
	"context"
	"maps"
	"net/http"
	"net/url"
	"slices"
	"unicode/utf8"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	"muster/internal/base/textfmt"
)

// query is a request's parameters. The gateway passes over those that it has no
// use for, and a misspelt one must not change what a call does.
type query struct {
	url.Values
	withBody bool
}

type queryKey struct{}

func readQuery(r *http.Request) (query, error) {
	values, err := url.ParseQuery(r.URL.RawQuery)
	if err != nil {
		return query{}, refusef(http.StatusBadRequest, "the query: %v", err)
	}
	for name, all := range values {
		if slices.ContainsFunc(all, func(value string) bool { return !utf8.ValidString(value) }) {
			return query{}, refusef(http.StatusBadRequest, "the parameter %.40q is not UTF-8", name)
		}
	}
	return query{values, takesBody(r.Method)}, nil
}

// only refuses any other parameter.
func (q query) only(known ...string) error {
	for _, name := range slices.Sorted(maps.Keys(q.Values)) {
		if slices.Contains(known, name) {
			continue
		}
		hint := "; it takes " + textfmt.Some(known, 10)
		if q.withBody {
			hint = "; put the fields in the body, as JSON"
		} else if len(known) == 0 {
			hint = ", nor any other"
		}
		return refusef(http.StatusBadRequest, "this route has no parameter %.40q%s", name, textfmt.Suggest(name, known, hint))
	}
	return nil
}

// applyQuery checks the parameters against the message that they were for, and
// lets "namespace" stand for that of the job or the variable that it names.
func applyQuery(ctx context.Context, request any) error {
	q, m := ctx.Value(queryKey{}).(query), request.(proto.Message).ProtoReflect()
	var known []string
	if !q.withBody {
		known = parameters(m.Descriptor(), "")
	}
	path := namespacePath(m.Descriptor())
	if path != nil && !slices.Contains(known, "namespace") {
		known = append(known, "namespace")
	}
	if err := q.only(known...); err != nil || !q.Has("namespace") {
		return err
	}
	for _, field := range path[:len(path)-1] {
		m = m.Mutable(field).Message()
	}
	field, given := path[len(path)-1], q.Get("namespace")
	if other := m.Get(field).String(); other != "" && other != given {
		return refusef(http.StatusBadRequest, "the request names two namespaces, %.40q and %.40q", given, other)
	}
	m.Set(field, protoreflect.ValueOfString(given))
	return nil
}

// parameters returns the names by which a query can set a message's fields.
func parameters(message protoreflect.MessageDescriptor, prefix string) (names []string) {
	for i := range message.Fields().Len() {
		switch field := message.Fields().Get(i); {
		case field.Message() == nil:
			names = append(names, prefix+string(field.Name()))
		case field.Cardinality() != protoreflect.Repeated:
			names = append(names, parameters(field.Message(), prefix+string(field.Name())+".")...)
		}
	}
	return names
}

// namespacePath returns the fields that lead to a request's namespace, or nil if it has none.
func namespacePath(message protoreflect.MessageDescriptor) []protoreflect.FieldDescriptor {
	fields := message.Fields()
	if field := fields.ByName("namespace"); field != nil {
		return []protoreflect.FieldDescriptor{field}
	}
	for i := range fields.Len() {
		if field := fields.Get(i); field.Message() != nil && field.Cardinality() != protoreflect.Repeated {
			if rest := namespacePath(field.Message()); rest != nil {
				return slices.Insert(rest, 0, field)
			}
		}
	}
	return nil
}
