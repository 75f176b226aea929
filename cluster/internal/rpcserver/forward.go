package rpcserver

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

// forward relays a call of any kind to the leader, with the caller's name and token.
func forward(leader *grpc.ClientConn, method string, in grpc.ServerStream) error {
	ctx, cancel := context.WithCancel(in.Context())
	defer cancel()
	ctx = metadata.AppendToOutgoingContext(ctx, caller.UserHeader, caller.Of(ctx).User)
	for _, token := range metadata.ValueFromIncomingContext(ctx, caller.TokenHeader) {
		ctx = metadata.AppendToOutgoingContext(ctx, caller.TokenHeader, token)
	}

	err := relay(ctx, leader, method, in)
	switch {
	case errors.Is(err, io.EOF):
		return nil
	case status.Code(err) == codes.Canceled && ctx.Err() == nil:
		// The caller is still there, so it is the Tracker that has closed the connection.
		return status.Error(codes.Unavailable, "the leader changed")
	default:
		return err
	}
}

// relay copies messages both ways. It returns io.EOF if the leader ends the call without an error.
func relay(ctx context.Context, leader *grpc.ClientConn, method string, in grpc.ServerStream) error {
	out, err := leader.NewStream(ctx, &grpc.StreamDesc{ClientStreams: true, ServerStreams: true}, method)
	if err != nil {
		return err
	}

	// This goroutine cannot be waited for. Its RecvMsg ends only once the handler has returned.
	go func() {
		if err := copyMessages(in.RecvMsg, out.SendMsg); errors.Is(err, io.EOF) {
			_ = out.CloseSend()
		}
	}()
	return copyMessages(out.RecvMsg, in.SendMsg)
}

// copyMessages copies until either side fails. An Empty keeps the fields that it
// does not know, so it carries any message unchanged.
func copyMessages(receive, send func(any) error) error {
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
