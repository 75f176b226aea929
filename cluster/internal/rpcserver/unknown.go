package rpcserver

import (
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protopath"
	"google.golang.org/protobuf/reflect/protorange"
	"google.golang.org/protobuf/reflect/protoreflect"

	"muster/internal/release"
)

// strictStream refuses a request that has fields or enum values which this build does not know.
// A newer client may be asking for a safeguard with them, and must not get the change without it.
type strictStream struct{ grpc.ServerStream }

func (s strictStream) RecvMsg(request any) error {
	if err := s.ServerStream.RecvMsg(request); err != nil {
		return err
	}
	return protorange.Range(request.(proto.Message).ProtoReflect(), func(v protopath.Values) error {
		if !isUnknown(v) {
			return nil
		}
		return status.Errorf(codes.FailedPrecondition,
			"the request asks for something that the leader's muster, %s, does not know; "+
				"upgrade the members first (`muster node list` shows their versions)", release.Build())
	})
}

// isUnknown reports whether a path ends at unknown fields, or at a number that its enum does not have.
func isUnknown(v protopath.Values) bool {
	last := v.Index(-1)
	number, isEnum := last.Value.Interface().(protoreflect.EnumNumber)
	if !isEnum {
		return last.Step.Kind() == protopath.UnknownAccessStep
	}

	field := last.Step.FieldDescriptor()
	if field == nil { // The value is an element of a list or a map.
		field = v.Index(-2).Step.FieldDescriptor()
	}
	if field.IsMap() {
		field = field.MapValue()
	}
	return field.Enum().Values().ByNumber(number) == nil
}
