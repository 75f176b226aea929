package job

import (
	"fmt"
	"math"
	"strings"
	"time"

	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	"muster/internal/base/textfmt"
	"muster/pb"
)

// The limits of a job that other packages state or enforce too.
const (
	// MaxSize bounds a spec, and also all the text that it is read from.
	MaxSize = 1 << 20
	// MaxCount bounds a group's count.
	MaxCount = 1_000_000
	// MaxAttempts bounds the attempts of a reschedule policy.
	MaxAttempts = 100
	// MaxPayload bounds what a trigger gives a run: its payload, and also its meta.
	MaxPayload = 16 << 10
	// MaxResource bounds the CPU and the memory of a task, so that a group's sum fits its type.
	MaxResource = 1 << 26
	// MaxPorts bounds the ports of a group.
	MaxPorts = 32
	// MaxServices bounds the services that a group declares, and those that each task does.
	MaxServices = 100
	// MaxRules bounds each of a group's constraints, affinities and spreads.
	MaxRules = 100
)

const (
	maxName   = 128
	maxChecks = 32 // in a group
	maxCrons  = 100
	maxAfter  = 100
	maxNotify = 10
	maxMounts = 100
	maxBytes  = 1 << 50
	// maxDuration bounds every duration, far from where sums of them overflow.
	maxDuration = 10 * 365 * 24 * time.Hour
)

// Limit is the range of a field: of its value if it is a number, of its
// nanoseconds if it is a duration, and of its length if it is a list or a map.
type Limit struct {
	Min, Max int64
	nonZero  bool
	bytes    bool // the number is a size, whose maximum is too large to be worth stating
}

var byteSize = Limit{Max: maxBytes, bytes: true}

func atLeast(d time.Duration) Limit { return Limit{Min: int64(d), Max: int64(maxDuration)} }

// limits holds each field whose range is narrower than that of its type, by its
// FieldKey. Those of Docker's config are in dockerLimits.
var limits = map[string]Limit{
	"JobSpec.priority":    {Min: 1, Max: 100},
	"JobSpec.groups":      {Max: 100},
	"Periodic.late_limit": atLeast(time.Second),

	"Group.count":                {Max: MaxCount},
	"Group.tasks":                {Max: 32},
	"Group.volumes":              {Max: maxMounts},
	"Group.max_run_duration":     atLeast(time.Millisecond),
	"EphemeralDisk.size":         {Max: 1 << 31},
	"Port.static":                {Max: 65535},
	"Ingress.canary_percent":     {Max: 100},
	"Ingress.drain_timeout":      {Max: int64(pb.MaxDrainTimeout)},
	"Connect.local_service_port": {Max: 65535},
	"Upstream.local_bind_port":   {Min: 1, Max: 65535},
	"Port.to":                    {Max: 65535},
	"Affinity.weight":            {Min: -100, Max: 100, nonZero: true},
	"Spread.weight":              {Min: 1, Max: 100},
	"Spread.targets":             {Max: MaxRules},

	"Update.max_parallel":      {Max: MaxCount},
	"Update.canary":            {Max: MaxCount},
	"Update.healthy_deadline":  atLeast(time.Millisecond),
	"Migrate.max_parallel":     {Min: 1, Max: MaxCount},
	"Migrate.healthy_deadline": atLeast(time.Millisecond),
	"Restart.attempts":         {Max: 1 << 30},
	"Restart.interval":         atLeast(time.Millisecond),
	"Reschedule.attempts":      {Max: MaxAttempts},
	// This floor bounds the rate at which a crash loop can write to the store.
	"Reschedule.delay":                atLeast(time.Second),
	"Disconnect.stop_on_client_after": atLeast(time.Second),

	"Task.artifacts":       {Max: 100},
	"Task.templates":       {Max: 100},
	"Task.volume_mounts":   {Max: maxMounts},
	"Resources.cpu":        {Min: 1, Max: MaxResource},
	"Resources.memory":     {Min: 1, Max: MaxResource},
	"Resources.memory_max": {Max: MaxResource},
	"Resources.cores":      {Max: 4096},
	"Logs.max_files":       {Min: 1, Max: 1000},
	"Logs.max_file_size":   {Min: 1, Max: 2048},
	"Artifact.depth":       {Max: math.MaxInt32},
	"Template.uid":         {Max: math.MaxUint32 - 1},
	"Template.gid":         {Max: math.MaxUint32 - 1},
	"ChangeScript.timeout": atLeast(time.Millisecond),

	"Service.weight":                 {Min: 1, Max: 65535},
	"Check.interval":                 atLeast(10 * time.Millisecond),
	"Check.timeout":                  atLeast(10 * time.Millisecond),
	"Check.success_before_passing":   {Max: 1000},
	"Check.failures_before_critical": {Max: 1000},
	"CheckRestart.limit":             {Max: 1000},
}

// PercentLimit is the range of the share of one target of a spread.
var PercentLimit = Limit{Max: 100}

// FieldKey returns a field's name with that of its message, as in "Group.count".
func FieldKey(field protoreflect.FieldDescriptor) string {
	return string(field.FullName()[len(field.ParentFile().Package())+1:])
}

// LimitOf returns the range of a field that is a number, a duration, a list or a map.
func LimitOf(field protoreflect.FieldDescriptor) Limit {
	key := FieldKey(field)
	if limit, ok := limits[key]; ok {
		return limit
	}
	if limit, ok := dockerLimits[key]; ok {
		return limit
	}

	if field.Cardinality() == protoreflect.Repeated {
		return Limit{Max: math.MaxInt32}
	}
	switch field.Kind() {
	case protoreflect.MessageKind:
		return atLeast(0)
	case protoreflect.Uint32Kind:
		return Limit{Max: math.MaxUint32}
	case protoreflect.Int32Kind, protoreflect.Sint32Kind:
		return Limit{Min: math.MinInt32, Max: math.MaxInt32}
	case protoreflect.Uint64Kind:
		return Limit{Max: math.MaxInt64}
	}
	return Limit{Min: math.MinInt64, Max: math.MaxInt64}
}

// Allows reports whether n is in the range.
func (l Limit) Allows(n int64) bool {
	if n == 0 && l.nonZero {
		return false
	}
	return l.Min <= n && n <= l.Max
}

// String describes the range of a number, to follow the words "must be".
func (l Limit) String() string {
	switch {
	case l.bytes:
		return "a whole number of bytes"
	case l.nonZero:
		return fmt.Sprintf("a whole number from %d to %d, and not 0", l.Min, l.Max)
	}
	return fmt.Sprintf("a whole number from %d to %d", l.Min, l.Max)
}

// CheckDuration says whether the setting of that name may be d.
func (l Limit) CheckDuration(name string, d time.Duration) error {
	if !l.Allows(int64(d)) {
		most := "ten years"
		if longest := time.Duration(l.Max); longest < 365*24*time.Hour {
			most = textfmt.Duration(longest)
		}
		return fmt.Errorf("%s must be from %s to %s", name, textfmt.Duration(time.Duration(l.Min)), most)
	}
	return nil
}

// checkLimits holds each field of the message, at any depth, to what its type and
// its Limit allow. It works by reflection, so a new field needs no code here.
func (s scope) checkLimits() {
	m := s.message.ProtoReflect()
	fields := m.Descriptor().Fields()
	for i := range fields.Len() {
		field := fields.Get(i)
		switch {
		case !m.Has(field):
			s.checkZero(field)
		case field.IsMap():
			s.checkMap(field, m.Get(field).Map())
		case field.IsList():
			s.checkList(field, m.Get(field).List())
		default:
			s.checkValue(field, m.Get(field))
		}
	}
}

// checkZero refuses a zero that was given for a number that cannot be zero.
func (s scope) checkZero(field protoreflect.FieldDescriptor) {
	if !isInteger(field) {
		return
	}
	name := string(field.Name())
	if limit := LimitOf(field); !limit.Allows(0) && s.setting(name).Presence == Given {
		s.errorf(name, "%s must be %s", s.name(name), limit)
	}
}

func isInteger(field protoreflect.FieldDescriptor) bool {
	switch field.Kind() {
	case protoreflect.Uint32Kind, protoreflect.Uint64Kind, protoreflect.Int32Kind, protoreflect.Int64Kind,
		protoreflect.Sint32Kind, protoreflect.Sint64Kind:
		return field.Cardinality() != protoreflect.Repeated
	}
	return false
}

func (s scope) checkLength(field protoreflect.FieldDescriptor, length int) bool {
	name, limit := string(field.Name()), LimitOf(field)
	if !limit.Allows(int64(length)) {
		s.errorf(name, "there are more than %d %s, which is the limit", limit.Max, s.name(name))
		return false
	}
	return true
}

func (s scope) checkMap(field protoreflect.FieldDescriptor, entries protoreflect.Map) {
	if !s.checkLength(field, entries.Len()) || field.MapValue().Kind() != protoreflect.StringKind {
		return
	}
	name := string(field.Name())
	settingName := s.name(name)
	entries.Range(func(key protoreflect.MapKey, value protoreflect.Value) bool {
		s.check(name, CheckKey(settingName, key.String()))
		s.checkText(name, value.String())
		return true
	})
}

func (s scope) checkList(field protoreflect.FieldDescriptor, list protoreflect.List) {
	if !s.checkLength(field, list.Len()) {
		return
	}
	name := string(field.Name())
	for i := range list.Len() {
		switch field.Kind() {
		case protoreflect.MessageKind:
			s.element(name, i, list.Get(i).Message().Interface()).checkLimits()
		case protoreflect.StringKind:
			s.checkText(name, list.Get(i).String())
		}
	}
}

func (s scope) checkValue(field protoreflect.FieldDescriptor, value protoreflect.Value) {
	name := string(field.Name())
	switch field.Kind() {
	case protoreflect.StringKind:
		if !isName(field) {
			s.checkText(name, value.String())
		}
	case protoreflect.EnumKind:
		if field.Enum().Values().ByNumber(value.Enum()) == nil {
			s.errorf(name, "%s cannot be %d", s.name(name), value.Enum())
		}
	case protoreflect.Uint32Kind, protoreflect.Uint64Kind:
		// A value beyond int64 turns negative, which no unsigned field allows.
		s.checkNumber(field, int64(value.Uint()))
	case protoreflect.Int32Kind, protoreflect.Int64Kind, protoreflect.Sint32Kind, protoreflect.Sint64Kind:
		s.checkNumber(field, value.Int())
	case protoreflect.MessageKind:
		switch m := value.Message().Interface().(type) {
		case *durationpb.Duration:
			if limit := LimitOf(field); !limit.Allows(int64(m.AsDuration())) {
				s.check(name, limit.CheckDuration(s.name(name), m.AsDuration()))
			}
		case *timestamppb.Timestamp:
			if !m.IsValid() {
				s.errorf(name, "%s is not a valid time", s.name(name))
			}
		default:
			s.child(name, m).checkLimits()
		}
	}
}

func (s scope) checkNumber(field protoreflect.FieldDescriptor, n int64) {
	if limit := LimitOf(field); !limit.Allows(n) {
		name := string(field.Name())
		s.errorf(name, "%s must be %s", s.name(name), limit)
	}
}

// checkText refuses a NUL character, which no process can be given.
func (s scope) checkText(field, text string) {
	if strings.ContainsRune(text, 0) {
		s.errorf(field, "%s cannot hold a NUL character", s.name(field))
	}
}

// isName reports whether a field has, or refers to, a name that CheckName checks more strictly.
func isName(field protoreflect.FieldDescriptor) bool {
	switch FieldKey(field) {
	case "JobSpec.name", "Group.name", "Task.name", "Volume.name", "Port.name", "Port.label", "Port.task", "Service.task":
		return true
	}
	return false
}
