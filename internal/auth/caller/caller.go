// Package caller carries who is making a call, from the code that authenticates
// it to the code that serves it.
package caller

import "context"

// UserHeader is the gRPC metadata in which a command names its user, and in
// which a member passes that on to the leader.
const UserHeader = "muster-user-bin"

// TokenHeader is the gRPC metadata that carries a token, after "Bearer ".
const TokenHeader = "authorization"

// Caller is who makes a call. The zero Caller has proved nothing.
type Caller struct {
	// Node and NodeID are from a node's certificate.
	Node, NodeID string
	// User names the person on whose behalf the call is made, as USER@NODE, or the token that it is made with.
	User string
	// Namespace, if set, is the only one whose jobs and variables the caller may touch.
	Namespace string
	// Viewer says that the caller may only look, and is shown no secret.
	Viewer bool
}

// IsConfined reports whether the caller may use only what its namespace has been allowed.
func (c Caller) IsConfined() bool { return c.Namespace != "" }

// Reaches reports whether the caller may touch a namespace.
func (c Caller) Reaches(namespace string) bool { return c.Namespace == "" || c.Namespace == namespace }

type contextKey struct{}

// With returns a context that carries c.
func With(ctx context.Context, c Caller) context.Context {
	return context.WithValue(ctx, contextKey{}, c)
}

// Of returns the caller that ctx carries, or the zero Caller.
func Of(ctx context.Context) Caller {
	c, _ := ctx.Value(contextKey{}).(Caller)
	return c
}
