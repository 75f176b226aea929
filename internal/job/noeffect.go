package job

import (
	"fmt"

	"google.golang.org/protobuf/proto"

	"muster/pb"
)

// NoEffect returns why a field of m, which is a message in the spec, would have
// no effect. It returns "" if the field has one. Complete clears such a field with
// a warning. A reader may ask first, so as not to read what would be ignored.
//
// The answer depends on the job's type, and on the fields of m that choose among
// its others, such as the type of a check. Those must be filled in already.
func NoEffect(spec *pb.JobSpec, m proto.Message, field string) string {
	switch m := m.(type) {
	case *pb.Group:
		return noEffectInGroup(spec, field)
	case *pb.Update:
		if field == "stagger" && !spec.PerNode() {
			return "it paces system jobs, and a service is paced by min_healthy_time"
		}
	case *pb.Template:
		if field == "change_signal" && m.ChangeMode != pb.Template_signal {
			return `change_mode is not "signal"`
		}
		if field == "change_script" && m.ChangeMode != pb.Template_script {
			return `change_mode is not "script"`
		}
	case *pb.Check:
		if !checkUses(m, field) {
			return fmt.Sprintf("this %s check does not use it", m.Type)
		}
	default:
		if noEffect := driverOfConfig(m).noEffect; noEffect != nil {
			return noEffect(m, field)
		}
	}
	return ""
}

func noEffectInGroup(spec *pb.JobSpec, field string) string {
	switch field {
	case "update":
		if spec.Batch() {
			return "a run keeps its version, so there is no rollout"
		}
	case "migrate":
		if spec.Batch() || spec.PerNode() {
			return "only the allocs of a service move when a node is drained"
		}
	case "reschedule":
		if spec.Type == pb.JobSpec_sysbatch {
			return "no other node can stand in; use restart"
		}
	case "affinities", "spreads":
		if spec.PerNode() {
			return "the job runs on every node that suits it"
		}
	}
	return ""
}

// checkUses reports whether a check of its type uses a field.
func checkUses(c *pb.Check, field string) bool {
	switch field {
	case "port":
		return c.Type != pb.Check_script
	case "path", "method", "body", "headers":
		return c.Type == pb.Check_http
	case "grpc_service":
		return c.Type == pb.Check_grpc
	case "command", "args":
		return c.Type == pb.Check_script
	case "tls":
		return c.Type == pb.Check_http || c.Type == pb.Check_grpc
	case "tls_skip_verify", "tls_server_name":
		return c.Tls
	}
	return true
}

// hasEffect reports whether a field has an effect. If it has none and is set,
// hasEffect clears it with a warning.
func (s scope) hasEffect(field string) bool {
	why := NoEffect(s.spec, s.message, field)
	if why != "" && !s.isZero(field) {
		s.warnf(field, "%s has no effect: %s", s.name(field), why)
		s.message.ProtoReflect().Clear(s.descriptor(field))
	}
	return why == ""
}

// dropIneffective clears, with a warning, each of the fields that is set and has no effect.
func (s scope) dropIneffective(fields ...string) {
	for _, field := range fields {
		s.hasEffect(field)
	}
}
