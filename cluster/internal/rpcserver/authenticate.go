package rpcserver

import (
	"cmp"
	"context"
	"strings"

	"google.golang.org/grpc/metadata"

	"muster/cluster/internal/authz"
	"muster/cluster/internal/transport"
	"muster/internal/auth/caller"
	"muster/internal/base/textfmt"
)

// maxUserLength bounds the name that a caller gives for itself.
const maxUserLength = 200

// An authenticator returns what a caller has shown, in its headers and by the way that it came.
type authenticator func(context.Context) authz.Credentials

// authenticateHeaders is for a caller that has proved nothing by the way that it came.
func authenticateHeaders(ctx context.Context) authz.Credentials {
	var shown authz.Credentials
	if values := metadata.ValueFromIncomingContext(ctx, caller.UserHeader); len(values) > 0 {
		shown.User = textfmt.Truncate(values[0], maxUserLength)
	}
	if values := metadata.ValueFromIncomingContext(ctx, caller.TokenHeader); len(values) > 0 {
		shown.Token = new(strings.TrimPrefix(values[0], "Bearer "))
	}
	return shown
}

// authenticateTLS is for a caller on the node's port, with a certificate or without.
func authenticateTLS(ctx context.Context) authz.Credentials {
	shown := authenticateHeaders(ctx)
	shown.Node = transport.Peer(ctx)
	return shown
}

// authenticateSocket is for a caller on the node's socket, which only the node's own user and root can open.
func (s *Server) authenticateSocket(ctx context.Context) authz.Credentials {
	shown := authenticateHeaders(ctx)
	shown.OnSocket = true
	shown.Node.Worker = s.config.Worker
	shown.User = cmp.Or(shown.User, "someone") + "@" + s.config.NodeName
	return shown
}
