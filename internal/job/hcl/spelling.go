package hcl

import (
	"slices"
	"strings"

	"google.golang.org/protobuf/reflect/protoreflect"

	"muster/internal/job"
	"muster/pb"
)

// spelling says how a job file writes a field of the spec. By default the setting
// has the field's name, and an enum's values have theirs.
type spelling struct {
	name string
	// words lists the values of a setting that is one of a few words. Of several
	// words for one value, the first is the one that is written.
	words []word
}

type word struct {
	text string
	// value is a bool, a string or an enum, as the field is.
	value any
}

func (w word) protoValue() protoreflect.Value {
	if enum, ok := w.value.(protoreflect.Enum); ok {
		return protoreflect.ValueOfEnum(enum.Number())
	}
	return protoreflect.ValueOf(w.value)
}

var (
	addressModes = []word{
		{text: "host", value: pb.AddressMode_host},
		{text: "auto", value: pb.AddressMode_host},
		{text: "alloc", value: pb.AddressMode_container},
		{text: "driver", value: pb.AddressMode_container},
	}
	namespaceModes = []word{{text: "private", value: false}, {text: "host", value: true}}
)

// spellings holds each field that is not written in the default way, by its
// job.FieldKey. Those of Docker's config are in dockerSpellings.
var spellings = map[string]spelling{
	"Restart.mode":   {words: []word{{text: "fail", value: pb.Restart_fail}, {text: "delay", value: pb.Restart_wait}}},
	"Network.bridge": {name: "mode", words: []word{{text: "host", value: false}, {text: "bridge", value: true}}},
	"Port.cluster":   {name: "publish", words: []word{{text: "node", value: false}, {text: "cluster", value: true}}},
	"Artifact.mode": {words: []word{
		{text: "any", value: pb.Artifact_auto},
		{text: "file", value: pb.Artifact_file},
		{text: "dir", value: pb.Artifact_dir},
	}},
	"VolumeMount.propagation_mode": {words: []word{
		{text: "private", value: pb.Mount_no_propagation},
		{text: "host-to-task", value: pb.Mount_rslave},
		{text: "bidirectional", value: pb.Mount_rshared},
	}},

	"Service.address_mode": {words: addressModes},
	"Check.address_mode":   {words: addressModes},
	"Check.initially_passing": {name: "initial_status", words: []word{
		{text: "passing", value: true},
		{text: "critical", value: false},
		{text: "warning", value: false},
		{text: "", value: false},
	}},

	"RawExec.or_exec": {name: "fallback", words: []word{{text: "exec", value: true}}},
	"Exec.host_pid":   {name: "pid_mode", words: namespaceModes},
	"Exec.host_ipc":   {name: "ipc_mode", words: namespaceModes},
}

func spellingOf(field protoreflect.FieldDescriptor) spelling {
	key := job.FieldKey(field)
	if s, ok := spellings[key]; ok {
		return s
	}
	return dockerSpellings[key]
}

// settingName returns the name of the setting that gives a field.
func settingName(field protoreflect.FieldDescriptor) string {
	if name := spellingOf(field).name; name != "" {
		return name
	}
	return string(field.Name())
}

// wordsOf returns the words of a setting that is one of a few, or nil for any other.
func wordsOf(field protoreflect.FieldDescriptor) []word {
	words := spellingOf(field).words
	if words != nil || field.Enum() == nil {
		return words
	}

	values := field.Enum().Values()
	for i := range values.Len() {
		// An enum's zero, if it stands for "not set", has a name such as no_type.
		if name := string(values.Get(i).Name()); !strings.HasPrefix(name, "no_") {
			words = append(words, word{text: name, value: values.Get(i).Number()})
		}
	}
	return words
}

// isBlock reports whether a field is written as a block, or as a list of blocks.
func isBlock(field protoreflect.FieldDescriptor) bool {
	return field.Message() != nil && field.Message().ParentFile().Package() != "google.protobuf"
}

// fieldOf returns the field of a message that has that name.
func fieldOf(m protoreflect.ProtoMessage, name string) protoreflect.FieldDescriptor {
	return m.ProtoReflect().Descriptor().Fields().ByName(protoreflect.Name(name))
}

// fieldsExcept returns the names of a message's fields, in order and without some of them.
func fieldsExcept(m protoreflect.ProtoMessage, except ...string) []string {
	var names []string
	fields := m.ProtoReflect().Descriptor().Fields()
	for i := range fields.Len() {
		if name := string(fields.Get(i).Name()); !slices.Contains(except, name) {
			names = append(names, name)
		}
	}
	return names
}
