// Package redact hides a job's secrets in what others are shown of it.
//
// The secrets are the values of its sensitive variables with all that is computed from them,
// and the settings that are secret by nature, such as a registry's password.
package redact

import (
	"cmp"
	"net/url"
	"slices"
	"strconv"
	"strings"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	"muster/pb"
)

// Hidden stands in the place of a secret.
const Hidden = pb.Hidden

// MinLength is the length from which a secret is looked for within other text. A
// shorter one is hidden where it is a whole value, since it turns up by chance elsewhere.
const MinLength = 5

// Secrets hides a set of secrets. A nil *Secrets has none.
type Secrets struct {
	values   []string
	replacer *strings.Replacer
}

// Of returns the secrets of some versions of a job, or nil if they have none. A version may be nil.
func Of(versions ...*pb.Version) *Secrets {
	var values []string
	for _, v := range versions {
		values = appendSecretSettings(append(values, v.GetSource().GetSensitive()...), v.GetSpec())
	}
	return New(values)
}

// New returns the Secrets that hide those values, or nil if there are none.
func New(values []string) *Secrets {
	values = slices.DeleteFunc(slices.Clone(values), func(v string) bool { return v == "" })
	if len(values) == 0 {
		return nil
	}
	// The longest comes first, so that one which contains another is hidden whole.
	slices.SortFunc(values, func(a, b string) int { return cmp.Or(cmp.Compare(len(b), len(a)), strings.Compare(a, b)) })
	values = slices.Compact(values)

	var pairs []string
	for _, value := range values {
		pairs = append(pairs, strconv.Quote(value), strconv.Quote(Hidden))
		if len(value) >= MinLength {
			quoted := strconv.Quote(value)
			pairs = append(pairs, value, Hidden, quoted[1:len(quoted)-1], Hidden, url.QueryEscape(value), Hidden)
		}
	}
	return &Secrets{values: values, replacer: strings.NewReplacer(pairs...)}
}

func appendSecretSettings(values []string, spec *pb.JobSpec) []string {
	for _, n := range spec.GetNotify() {
		values = append(values, n.Url)
	}
	for _, g := range spec.GetGroups() {
		for _, service := range g.Services {
			for _, check := range service.Checks {
				for _, header := range check.Headers {
					if isCredentialHeader(header.Name) {
						values = append(values, header.Values...)
					}
				}
			}
		}
		for _, task := range g.Tasks {
			values = append(values, task.DriverSecret())
			for _, artifact := range task.Artifacts {
				values = append(values, artifact.Sshkey, credentialIn(artifact.Source))
				for name, value := range artifact.Headers {
					if isCredentialHeader(name) {
						values = append(values, value)
					}
				}
			}
		}
	}
	return values
}

func isCredentialHeader(name string) bool { return strings.EqualFold(name, "Authorization") }

// credentialIn returns what an address has before its @, as it is spelled there. It is
// not parsed, since it may hold a ${name}. Over SSH, a user's name alone is no secret.
func credentialIn(address string) string {
	scheme, rest, _ := strings.Cut(address, "://")
	authority, _, _ := strings.Cut(rest, "/")
	credential := authority[:max(0, strings.LastIndex(authority, "@"))]
	if !strings.HasPrefix(scheme, "http") && !strings.Contains(credential, ":") {
		return ""
	}
	return credential
}

// Text returns a text with the secrets hidden, also where they are quoted.
func (s *Secrets) Text(text string) string {
	switch {
	case s == nil || text == "":
		return text
	case slices.Contains(s.values, text):
		return Hidden
	default:
		return s.replacer.Replace(text)
	}
}

// Copy returns a message with the secrets hidden in all of its text. With no secrets, that is the message itself.
func Copy[M proto.Message](s *Secrets, message M) M {
	if s == nil {
		return message
	}
	message = proto.CloneOf(message)
	s.hideIn(message.ProtoReflect())
	return message
}

func (s *Secrets) hideIn(m protoreflect.Message) {
	for field, value := range m.Range {
		switch {
		case field.IsMap():
			hidden := m.NewField(field)
			for key, element := range value.Map().Range {
				hidden.Map().Set(s.hideValue(key.Value()).MapKey(), s.hideValue(element))
			}
			m.Set(field, hidden)
		case field.IsList():
			for i := range value.List().Len() {
				value.List().Set(i, s.hideValue(value.List().Get(i)))
			}
		default:
			m.Set(field, s.hideValue(value))
		}
	}
}

func (s *Secrets) hideValue(value protoreflect.Value) protoreflect.Value {
	switch v := value.Interface().(type) {
	case string:
		return protoreflect.ValueOfString(s.Text(v))
	case protoreflect.Message:
		s.hideIn(v)
	}
	return value
}
