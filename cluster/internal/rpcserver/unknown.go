package rpcserver

import (
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protopath"
	"google.golang.org/protobuf/reflect/protorange"

	"muster/internal/release"
)

// strictStream refuses a request that has fields which this build does not know. A newer
// client may be asking for a safeguard with them, and must not get the change without it.
type strictStream struct{ grpc.ServerStream }

func (s strictStream) RecvMsg(request any) error {
	if err := s.ServerStream.RecvMsg(request); err != nil {
		return err
	}
	return protorange.Range(request.(proto.Message).ProtoReflect(), func(v protopath.Values) error {
		if v.Index(-1).Step.Kind() != protopath.UnknownAccessStep {
			return nil
		}
		return status.Errorf(codes.FailedPrecondition,
			"the request asks for something that the leader's muster, %s, does not know; "+
				"upgrade the members first (`muster node list` shows their versions)", release.Build())
	})
}
