package cluster

import (
	"context"
	"errors"
	"io"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/emptypb"

	"muster/internal/auth/caller"
)

// forward relays a call of any kind. An Empty keeps the fields that it does not
// know, so it carries any message unchanged.
func forward(leader *grpc.ClientConn, method string, in grpc.ServerStream) error {
	ctx, cancel := context.WithCancel(in.Context())
	defer cancel()
	ctx = metadata.AppendToOutgoingContext(ctx, caller.UserHeader, caller.Of(ctx).User)
	for _, token := range metadata.ValueFromIncomingContext(ctx, caller.TokenHeader) {
		ctx = metadata.AppendToOutgoingContext(ctx, caller.TokenHeader, token)
	}
	out, err := leader.NewStream(ctx, &grpc.StreamDesc{ClientStreams: true, ServerStreams: true}, method)
	if err == nil {
		go func() { // ends with in, at our return
			if errors.Is(relay(in.RecvMsg, out.SendMsg), io.EOF) {
				_ = out.CloseSend()
			}
		}()
		err = relay(out.RecvMsg, in.SendMsg)
	}
	switch {
	case errors.Is(err, io.EOF):
		return nil
	case status.Code(err) == codes.Canceled && ctx.Err() == nil: // the route closed the connection
		return status.Error(codes.Unavailable, "the leader changed")
	}
	return err
}

func relay(receive, send func(any) error) error {
	for {
		var message emptypb.Empty
		if err := receive(&message); err != nil {
			return err
		}
		if err := send(&message); err != nil {
			return err
		}
	}
}
