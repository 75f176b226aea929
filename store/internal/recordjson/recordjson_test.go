package recordjson

import (
	"testing"
	"time"

	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"
	"pgregory.net/rapid"

	"muster/internal/testing/property"
	"muster/pb"
)

// fill sets some of a message's fields at random.
func fill(t *rapid.T, m protoreflect.Message) {
	nanos := rapid.SampledFrom([]int32{0, 0, 0, 1, 10, 1000, 120_000, 500_000_000, 123_456_789})
	switch known := m.Interface().(type) {
	case *timestamppb.Timestamp:
		known.Seconds = rapid.Int64Range(-1e9, 1e10).Draw(t, "seconds")
		known.Nanos = nanos.Draw(t, "nanos")
		return
	case *durationpb.Duration:
		known.Seconds = rapid.Int64Range(0, 1e10).Draw(t, "seconds")
		known.Nanos = nanos.Draw(t, "nanos")
		return
	}
	fields := m.Descriptor().Fields()
	for i := range fields.Len() {
		f := fields.Get(i)
		values := rapid.IntRange(-2, 2).Draw(t, "values") // so most fields stay empty
		for range values {
			switch {
			case f.IsList():
				m.Mutable(f).List().Append(randomValue(t, f, m.Mutable(f).List().NewElement()))
			case f.IsMap():
				entries := m.Mutable(f).Map()
				key := randomValue(t, f.MapKey(), protoreflect.Value{}).MapKey()
				entries.Set(key, randomValue(t, f.MapValue(), entries.NewValue()))
			default:
				m.Set(f, randomValue(t, f, m.NewField(f)))
			}
		}
	}
}

// randomValue returns a value of a field's type. For a message, it fills empty.
func randomValue(t *rapid.T, f protoreflect.FieldDescriptor, empty protoreflect.Value) protoreflect.Value {
	switch f.Kind() {
	case protoreflect.StringKind:
		text := rapid.OneOf(rapid.StringMatching(`[a-z"\\\n,}é<]{0,6}`), rapid.Just("web"), rapid.StringN(0, 2, -1))
		return protoreflect.ValueOf(text.Draw(t, "string"))
	case protoreflect.BytesKind:
		return protoreflect.ValueOf([]byte{1, 2})
	case protoreflect.BoolKind:
		return protoreflect.ValueOf(rapid.Bool().Draw(t, "bool"))
	case protoreflect.Uint32Kind:
		return protoreflect.ValueOf(rapid.Uint32().Draw(t, "uint32"))
	case protoreflect.Int32Kind, protoreflect.Sint32Kind:
		return protoreflect.ValueOf(rapid.Int32().Draw(t, "int32"))
	case protoreflect.Int64Kind:
		return protoreflect.ValueOf(rapid.Int64().Draw(t, "int64"))
	case protoreflect.EnumKind:
		return protoreflect.ValueOfEnum(protoreflect.EnumNumber(rapid.IntRange(0, f.Enum().Values().Len()).Draw(t, "enum")))
	case protoreflect.MessageKind:
		fill(t, empty.Message())
	}
	return empty
}

func TestRecordsAreWrittenAndReadAsProtojsonWould(t *testing.T) {
	kinds := []proto.Message{
		&pb.Placed{}, &pb.Intent{}, &pb.Status{}, &pb.Run{}, &pb.NodeRecord{},
		&pb.JobRecord{}, &pb.ScheduleRecord{}, &pb.Version{}, &pb.LeaderRecord{},
	}
	property.Check(t, func(t *rapid.T) {
		for _, kind := range kinds {
			record, read := kind.ProtoReflect().New().Interface(), kind.ProtoReflect().New().Interface()
			fill(t, record.ProtoReflect())
			want, _ := MarshalSlow(record)
			if got, err := Marshal(record); got != want || err != nil {
				t.Fatalf("wrote %s (%v), want %s", got, err, want)
			}
			if err := Unmarshal([]byte(want), read); err != nil || !proto.Equal(read, record) {
				t.Fatalf("read %s as %v (%v)", want, read, err)
			}
			cut := want[:rapid.IntRange(0, len(want)-1).Draw(t, "cut")]
			if Unmarshal([]byte(cut), read) == nil {
				t.Fatalf("read %s", cut)
			}
		}
	})
}

func TestUsualRecordsTakeTheFastPath(t *testing.T) {
	now := pb.Time(time.Now())
	for _, record := range []proto.Message{
		&pb.Placed{JobId: "1", Group: "app", Ports: map[string]uint32{"http": 80}, Time: now, Score: -3, Claim: true},
		&pb.Status{
			State:  pb.Status_failed,
			Output: "said \"no\"\n",
			Tasks:  []*pb.TaskStatus{{Name: "main", Since: now, ExitCode: new(int32(0))}},
		},
	} {
		var w writer
		w.message(record.ProtoReflect())
		r := reader{rest: w.text}
		r.message(record.ProtoReflect().New())
		if w.gaveUp || r.gaveUp {
			t.Errorf("%s takes the slow path", protojson.Format(record))
		}
	}
}

func TestFieldsOfANewerBuildArePassedOver(t *testing.T) {
	var read pb.Placed
	err := Unmarshal([]byte(`{"group":"app","novel":[{"a":1}],"index":2}`), &read)
	if err != nil || read.Group != "app" || read.Index != 2 {
		t.Errorf("read %v (%v)", &read, err)
	}
}
