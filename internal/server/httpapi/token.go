package httpapi

import (
	"context"
	"net/http"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"muster/internal/auth/caller"
	"muster/internal/auth/token"
	"muster/pb"
)

// tokenKey is the context key of a request's token.
type tokenKey struct{}

// requireToken refuses a request without a well-formed token, and has the gRPC
// calls of any other carry it. Only the leader can tell whether it is valid.
func requireToken(next handler) handler {
	return func(w http.ResponseWriter, r *http.Request) error {
		text, err := readToken(r)
		if err != nil {
			return err
		}
		ctx := context.WithValue(r.Context(), tokenKey{}, text)
		return next(w, r.WithContext(withTokenMetadata(ctx)))
	}
}

// readToken returns a request's token in its canonical form. It never takes one
// from a cookie, so another site cannot make a browser send it.
func readToken(r *http.Request) (string, error) {
	text := r.Header.Get("X-Nomad-Token")
	scheme, credentials, _ := strings.Cut(r.Header.Get("Authorization"), " ")
	if strings.EqualFold(scheme, "Bearer") {
		text = credentials
	}
	if text == "" {
		return "", status.Error(codes.Unauthenticated,
			"this needs a token, in the header Authorization: Bearer TOKEN; make one with `muster token create`")
	}

	parsed, err := token.Parse(text)
	if err != nil {
		return "", status.Error(codes.Unauthenticated, err.Error())
	}
	canonical, err := token.Format(parsed)
	if err != nil {
		return "", status.Error(codes.Unauthenticated, err.Error())
	}
	return canonical, nil
}

// tokenFromContext returns the token of a request that has passed requireToken.
func tokenFromContext(ctx context.Context) string { return ctx.Value(tokenKey{}).(string) }

// withTokenMetadata replaces all outgoing gRPC metadata with the request's token.
func withTokenMetadata(ctx context.Context) context.Context {
	return metadata.NewOutgoingContext(ctx, metadata.Pairs(caller.TokenHeader, "Bearer "+tokenFromContext(ctx)))
}

// verifyToken has the leader check the token, with a cheap call that any user's token may make.
func verifyToken(ctx context.Context, control pb.ControlClient) error {
	_, err := control.ListJobs(ctx, &pb.ListJobsRequest{PageSize: 1})
	return err
}
