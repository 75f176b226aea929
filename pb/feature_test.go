package pb

import (
	"maps"
	"os"
	"slices"
	"testing"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protodesc"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
	"google.golang.org/protobuf/types/descriptorpb"
)

// writtenOnce is what this build stores without a feature, since no build rewrites the records that hold it.
var writtenOnce = []string{"FeatureRecord", "Version.required_features", "RequiredFeature"}

// storedNames returns the messages, fields and enum values of the files that describe
// what is stored. Those within a message or an enum that skip accepts are left out.
func storedNames(t *testing.T, files *protoregistry.Files, skip func(protoreflect.FullName) bool) map[protoreflect.FullName]bool {
	names := map[protoreflect.FullName]bool{}
	var addMessages func(protoreflect.MessageDescriptors)
	addEnums := func(enums protoreflect.EnumDescriptors) {
		for i := range enums.Len() {
			if enum := enums.Get(i); !skip(enum.FullName()) {
				names[enum.FullName()] = true
				for j := range enum.Values().Len() {
					names[enum.Values().Get(j).FullName()] = true
				}
			}
		}
	}
	addMessages = func(messages protoreflect.MessageDescriptors) {
		for i := range messages.Len() {
			message := messages.Get(i)
			if message.IsMapEntry() {
				continue
			}
			names[message.FullName()] = true
			if skip(message.FullName()) {
				continue
			}
			for j := range message.Fields().Len() {
				names[message.Fields().Get(j).FullName()] = true
			}
			addEnums(message.Enums())
			addMessages(message.Messages())
		}
	}
	for _, path := range []string{"pb/record.proto", "pb/spec.proto"} {
		file, err := files.FindFileByPath(path)
		if err != nil {
			t.Fatal(err)
		}
		addEnums(file.Enums())
		addMessages(file.Messages())
	}
	return names
}

func releasedFiles(t *testing.T) *protoregistry.Files {
	content, err := os.ReadFile("released.binpb")
	if err != nil {
		t.Fatal(err)
	}
	var set descriptorpb.FileDescriptorSet
	if err := proto.Unmarshal(content, &set); err != nil {
		t.Fatal(err)
	}
	files, err := protodesc.NewFiles(&set)
	if err != nil {
		t.Fatal(err)
	}
	return files
}

func TestAllThatIsStoredSinceTheLastReleaseHasAFeature(t *testing.T) {
	released := storedNames(t, releasedFiles(t), func(protoreflect.FullName) bool { return false })
	// A new message stands for its fields, and a new enum is covered by the field that holds it.
	current := storedNames(t, protoregistry.GlobalFiles, func(name protoreflect.FullName) bool { return !released[name] })

	covered := map[protoreflect.FullName]bool{}
	for _, f := range Features {
		for _, name := range f.Stores {
			covered[name] = true
			if _, err := protoregistry.GlobalFiles.FindDescriptorByName(name); err != nil {
				t.Errorf("the feature %s stores %s: %v", f.Name, name, err)
			}
		}
	}
	for _, short := range writtenOnce {
		name := protoreflect.FullName("muster.v1." + short)
		covered[name] = true
		if released[name] || !current[name] {
			t.Errorf("%s is not new since the last release; take it out of writtenOnce", name)
		}
	}
	for _, name := range slices.Sorted(maps.Keys(current)) {
		if !released[name] && !covered[name] {
			t.Errorf("an older leader would drop %s; add it to the Stores of a feature", name)
		}
	}
}

func TestAFeatureIsUsedByRecordsThatHoldWhatItStores(t *testing.T) {
	for _, c := range []struct {
		stores  protoreflect.FullName
		with    proto.Message
		without proto.Message
	}{
		{"muster.v1.Home", &Home{}, &Remnant{}},
		{"muster.v1.Intent.abandoned_in", &Intent{AbandonedIn: 1}, &Intent{MayRun: true}},
		{"muster.v1.JobRecord.scaled_from", &JobRecord{ScaledFrom: new(uint32(0))}, &JobRecord{Version: 1}},
		{"muster.v1.Intent.not_flapping", &Intent{Verdict: Intent_not_flapping}, &Intent{Verdict: Intent_tie}},
		{
			"muster.v1.Group.count",
			&Version{Spec: &JobSpec{Groups: []*Group{{Name: "a"}, {Count: 1}}}},
			&Version{Spec: &JobSpec{Groups: []*Group{{Name: "a"}}}},
		},
		{
			"muster.v1.HostVolume.read_only",
			&NodeInfo{HostVolumes: map[string]*HostVolume{"data": {ReadOnly: true}}},
			&NodeInfo{HostVolumes: map[string]*HostVolume{"data": {}}, Labels: map[string]string{"a": "b"}},
		},
	} {
		f := Feature{Stores: []protoreflect.FullName{c.stores}}
		use := f.useIn(c.with.ProtoReflect().Descriptor())
		if !use.foundIn(c.with.ProtoReflect()) {
			t.Errorf("%s is not found in {%v}", c.stores, c.with)
		}
		if f.useIn(c.without.ProtoReflect().Descriptor()).foundIn(c.without.ProtoReflect()) {
			t.Errorf("%s is found in {%v}", c.stores, c.without)
		}

		kept := proto.Clone(c.without)
		use.clearFrom(c.with.ProtoReflect())
		use.clearFrom(kept.ProtoReflect())
		if !use.whole && use.foundIn(c.with.ProtoReflect()) || !proto.Equal(kept, c.without) {
			t.Errorf("without %s, the records are {%v} and {%v}", c.stores, c.with, kept)
		}
	}
}

func TestOnlyServicesThatATemplateRestartsRequirePacedRestarts(t *testing.T) {
	for _, c := range []struct {
		name     string
		edit     func(*JobSpec, *Group)
		required bool
	}{
		{"several copies", func(*JobSpec, *Group) {}, true},
		{"one copy, which may yet be scaled", func(_ *JobSpec, g *Group) { g.Count = 1 }, true},
		{"a signal", func(_ *JobSpec, g *Group) { g.Tasks[0].Templates[0].ChangeMode = Template_signal }, false},
		{"rendered once", func(_ *JobSpec, g *Group) { g.Tasks[0].Templates[0].Once = true }, false},
		{"batch work", func(s *JobSpec, _ *Group) { s.Type = JobSpec_batch }, false},
	} {
		task := &Task{Templates: []*Template{{ChangeMode: Template_restart}}}
		group := &Group{Name: "app", Count: 2, Tasks: []*Task{task}}
		spec := &JobSpec{Type: JobSpec_service, Groups: []*Group{group}}
		c.edit(spec, group)
		if got := spec.RequiredFeatures(); (len(got) == 1) != c.required {
			t.Errorf("%s: the job requires %v", c.name, got)
		}
	}
}
