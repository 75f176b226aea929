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

// query is the parameters in a request's URL. They are checked here because the
// gateway ignores those that it does not know, and a misspelled one must not
// silently change what a call does.
type query struct {
	url.Values
	// takesBody says that the request's fields belong in its body instead.
	takesBody bool
}

// queryKey is the context key of a request's query.
type queryKey struct{}

func readQuery(r *http.Request) (query, error) {
	params, err := url.ParseQuery(r.URL.RawQuery)
	if err != nil {
		return query{}, badRequestf("the query: %v", err)
	}
	for name, values := range params {
		for _, value := range values {
			if !utf8.ValidString(value) {
				return query{}, badRequestf("the parameter %.40q is not UTF-8", name)
			}
		}
	}
	return query{Values: params, takesBody: takesBody(r.Method)}, nil
}

// allowOnly returns an error if the query has a parameter that is not known.
func (q query) allowOnly(known []string) error {
	for _, name := range slices.Sorted(maps.Keys(q.Values)) {
		if slices.Contains(known, name) {
			continue
		}

		var hint string
		switch {
		case q.takesBody:
			hint = "; put the fields in the body, as JSON"
		case len(known) == 0:
			hint = ", nor any other"
		default:
			hint = "; it takes " + textfmt.JoinFirst(known, 10)
		}
		return badRequestf("this route has no parameter %.40q%s", name, textfmt.Suggest(name, known, hint))
	}
	return nil
}

// applyQuery checks the query in ctx against the gRPC request that it was for. It
// also lets the parameter "namespace" stand for a nested field such as
// "job.namespace", so that every route takes it in the same way.
func applyQuery(ctx context.Context, request any) error {
	q := ctx.Value(queryKey{}).(query)
	message := request.(proto.Message).ProtoReflect()

	var known []string
	if !q.takesBody {
		known = parameterNames(message.Descriptor(), "")
	}
	path := namespacePath(message.Descriptor())
	if path != nil && !slices.Contains(known, "namespace") {
		known = append(known, "namespace")
	}
	if err := q.allowOnly(known); err != nil {
		return err
	}

	if !q.Has("namespace") {
		return nil
	}
	return setNamespace(message, path, q.Get("namespace"))
}

// setNamespace sets the field at the end of path, unless that names another namespace.
func setNamespace(message protoreflect.Message, path []protoreflect.FieldDescriptor, namespace string) error {
	parents, field := path[:len(path)-1], path[len(path)-1]
	for _, parent := range parents {
		message = message.Mutable(parent).Message()
	}
	if current := message.Get(field).String(); current != "" && current != namespace {
		return badRequestf("the request names two namespaces, %.40q and %.40q", namespace, current)
	}
	message.Set(field, protoreflect.ValueOfString(namespace))
	return nil
}

// parameterNames returns the names by which a query can set a message's fields, such as "job.name".
func parameterNames(message protoreflect.MessageDescriptor, prefix string) []string {
	var names []string
	fields := message.Fields()
	for i := range fields.Len() {
		field := fields.Get(i)
		name := prefix + string(field.Name())
		switch {
		case field.Message() == nil:
			names = append(names, name)
		case isSingleMessage(field):
			names = append(names, parameterNames(field.Message(), name+".")...)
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
		field := fields.Get(i)
		if !isSingleMessage(field) {
			continue
		}
		if rest := namespacePath(field.Message()); rest != nil {
			return slices.Insert(rest, 0, field)
		}
	}
	return nil
}

// isSingleMessage reports whether a field holds one message, as opposed to a scalar, a list or a map.
func isSingleMessage(field protoreflect.FieldDescriptor) bool {
	return field.Message() != nil && field.Cardinality() != protoreflect.Repeated
}
