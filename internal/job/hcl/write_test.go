package hcl

import (
	"strings"
	"testing"

	"google.golang.org/protobuf/encoding/prototext"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protodesc"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
	"google.golang.org/protobuf/types/descriptorpb"
	"google.golang.org/protobuf/types/dynamicpb"

	"muster/internal/job"
	"muster/internal/testing/expect"
	"muster/pb"
)

// expectRoundTrip checks that a spec, written and read again, is the same spec.
// The transcripts and the examples all go through it too.
func expectRoundTrip(t *testing.T, spec *pb.JobSpec) {
	t.Helper()
	text := Write(job.DraftOf(spec), nil).Text
	again, err := Read("written.hcl", []byte(text), Inputs{})
	if err != nil {
		t.Fatalf("%v\n%s", err, text)
	}
	expectSpec(t, spec, again.Spec)
}

func TestWrittenFileReadsAsTheSameSpec(t *testing.T) {
	text, err := ReadFile("testdata/everything.hcl")
	expect.NoError(t, err)
	expectRoundTrip(t, mustRead(t, string(text), Inputs{}).Spec)

	for _, jobType := range []string{"service", "system", "batch", "sysbatch"} {
		for _, policy := range []string{"", "update {}", "reschedule { attempts = 0 }"} {
			text := inJob("type = \"" + jobType + "\"\n" + policy + "\ntask \"t\" {\n" + driverAndConfig + "\n}")
			expectRoundTrip(t, mustRead(t, text, Inputs{}).Spec)
		}
	}
}

func TestWrittenTextStaysText(t *testing.T) {
	for _, text := range specialTexts {
		spec := mustRead(t, inTask(""), Inputs{}).Spec
		task := spec.Groups[0].Tasks[0]
		task.Env = map[string]string{"A": text, "key " + strings.ReplaceAll(text, "=", ""): "b"}
		task.GetRawExec().Args = []string{text}
		expectRoundTrip(t, spec)
	}
}

func TestWriteLeavesDefaultsOut(t *testing.T) {
	task := &pb.Task{Name: "t", Env: map[string]string{"A": "b"}, Driver: &pb.Task_Exec{Exec: &pb.Exec{Command: "date", HostPid: true}}}
	draft := job.NewDraft(&pb.JobSpec{Name: "j", Groups: []*pb.Group{{Name: "g", Tasks: []*pb.Task{task}}}})
	draft.Settings.Give("groups[0].count")

	const want = `# Two
# lines
job "j" {
  group "g" {
    count = 0

    task "t" {
      driver = "exec"

      env {
        # Why.
        A = "b"
      }

      config {
        command  = "date"
        pid_mode = "host"
      }
    }
  }
}
`
	got := Write(draft, Comments{"": {"Two", "lines"}, "groups[0].tasks[0].env.A": {"Why."}})
	if got != (Written{Text: want}) {
		t.Errorf("got %+v", got)
	}
}

// newDriverConfig describes the config of a driver that no code knows.
const newDriverConfig = `
name: "vm.proto" package: "muster.v1" syntax: "proto3"
dependency: "google/protobuf/duration.proto"
message_type {
  name: "Vm"
  field { number: 1 name: "kernel" type: TYPE_STRING }
  field { number: 2 name: "args" type: TYPE_STRING label: LABEL_REPEATED }
  field { number: 3 name: "graceful" type: TYPE_BOOL }
  field { number: 4 name: "vcpus" type: TYPE_UINT32 }
  field { number: 5 name: "offset" type: TYPE_SINT64 }
  field { number: 6 name: "boot_timeout" type: TYPE_MESSAGE type_name: ".google.protobuf.Duration" }
  field { number: 7 name: "accelerator" type: TYPE_ENUM type_name: "Accelerator" }
  field { number: 8 name: "disk" type: TYPE_MESSAGE type_name: "Disk" label: LABEL_REPEATED }
  field { number: 9 name: "tags" type: TYPE_MESSAGE type_name: "TagsEntry" label: LABEL_REPEATED }
  enum_type { name: "Accelerator" value { name: "no_accelerator" number: 0 } value { name: "kvm" number: 1 } }
  nested_type { name: "Disk" field { number: 1 name: "size" type: TYPE_UINT64 } }
  nested_type {
    name: "TagsEntry" options { map_entry: true }
    field { number: 1 name: "key" type: TYPE_STRING }
    field { number: 2 name: "value" type: TYPE_STRING }
  }
}`

func newDriverMessage(t *testing.T) protoreflect.MessageDescriptor {
	description := &descriptorpb.FileDescriptorProto{}
	expect.NoError(t, prototext.Unmarshal([]byte(newDriverConfig), description))
	file, err := protodesc.NewFile(description, protoregistry.GlobalFiles)
	expect.NoError(t, err)
	return file.Messages().Get(0)
}

func TestConfigOfANewDriverNeedsNoCode(t *testing.T) {
	syntax, descriptor := configSyntaxOf("vm"), newDriverMessage(t)
	decode := func(text string) (proto.Message, *reader) {
		r := newReader(&pb.Source{Filename: "j.hcl", Text: text})
		parent := &block{reader: r, scope: r.ctx}
		body := r.parse("j.hcl", text)
		config := dynamicpb.NewMessage(descriptor)
		syntax.decode(newRootDecoder(parent.newChild("config", body.SrcRange, body), config), nil, nil)
		return config, r
	}

	const text = `kernel = "vmlinux"
args = ["quiet"]
graceful = true
vcpus = 2
offset = -3
boot_timeout = "1m"
accelerator = "kvm"
disk {
size = 10
}
disk {
size = 20
}
tags {
a = "b"
}
`
	config, r := decode(text)
	if len(r.errors) > 0 {
		t.Fatal(r.err())
	}
	p := &printer{}
	syntax.encode(encoder{printer: p, message: config})
	if got := p.out.String(); got != text {
		t.Errorf("got:\n%s", got)
	}

	_, r = decode("kernal = 1\nvcpus = -1\naccelerator = \"xen\"\n")
	expect.Contains(t, r.err().Error(),
		`j.hcl:1: the config block has no setting "kernal"; did you mean "kernel"?`,
		"j.hcl:2: vcpus must be a whole number from 0 to 4294967295",
		`j.hcl:3: accelerator cannot be "xen"; it is one of: kvm`)
}

// The tables name fields as text, so this is what notices a misspelt or renamed one.
func TestSpellingsAreOfFieldsThatExist(t *testing.T) {
	for _, table := range []map[string]spelling{spellings, dockerSpellings} {
		for key := range table {
			if _, err := protoregistry.GlobalFiles.FindDescriptorByName(protoreflect.FullName("muster.v1." + key)); err != nil {
				t.Errorf("%s: %v", key, err)
			}
		}
	}
}
