package web

import (
	"context"
	"net/http"
	"strings"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"muster/pb"
)

// callTimeout ends calls that a leader has taken and does not answer.
const callTimeout = 20 * time.Second

// request is an HTTP request of someone who is signed in.
type request struct {
	*console
	session session
	// ctx carries the session's token, and ends with the session.
	ctx         context.Context
	httpRequest *http.Request
	// user is set by loadUser.
	user user
}

// user is the person who is signed in. It is empty while there is no leader to say who that is.
type user struct{ *pb.CallerInfo }

// CanSeeNodes reports whether the user's token reaches beyond one namespace.
func (u user) CanSeeNodes() bool { return u.GetNamespace() == "" }

// CanOperate reports whether the user may change jobs, and read variables.
func (u user) CanOperate() bool { return u.GetRole() >= pb.TokenRecord_operator }

// newRequest returns a request in the session s. The caller must call the function when it is done.
func (c *console) newRequest(r *http.Request, s session) (*request, context.CancelFunc) {
	ctx, cancel := context.WithDeadline(s.withToken(r.Context()), s.expires)
	unwatch := context.AfterFunc(s.live, cancel)
	return &request{console: c, session: s, ctx: ctx, httpRequest: r}, func() {
		unwatch()
		cancel()
	}
}

// withCallTimeout returns a copy of r whose calls must all end within
// callTimeout. The caller must call cancel.
func (r *request) withCallTimeout() (_ *request, cancel context.CancelFunc) {
	limited := *r
	limited.ctx, cancel = context.WithTimeout(r.ctx, callTimeout)
	return &limited, cancel
}

// loadUser asks the leader whose the token is, which also checks that it is still valid.
func (r *request) loadUser() error {
	info, err := r.views.GetCaller(r.ctx, &pb.GetCallerRequest{})
	r.user = user{CallerInfo: info}
	return err
}

// pathValue returns a segment of the path, without the space that link may have put before it.
func (r *request) pathValue(name string) string {
	return toValidUTF8(strings.TrimSpace(r.httpRequest.PathValue(name)))
}

// formValue returns a parameter of the query, or a field of the form.
func (r *request) formValue(name string) string { return toValidUTF8(r.httpRequest.FormValue(name)) }

// toValidUTF8 makes text fit for a protobuf string.
func toValidUTF8(s string) string { return strings.ToValidUTF8(s, "?") }

// scriptHandler serves a request that the console's own script makes. Such a
// request must show the session's key, and its errors are replies in JSON.
func (c *console) scriptHandler(serve func(http.ResponseWriter, *request) error) http.HandlerFunc {
	checkAndServe := func(w http.ResponseWriter, httpRequest *http.Request) error {
		s, err := c.sessionOf(httpRequest)
		if err != nil {
			return err
		}
		// The form is read even if the key is wrong. Hanging up on a client that is
		// still sending could lose it the reason.
		formErr := parseForm(httpRequest)
		if err := s.checkKey(httpRequest); err != nil {
			return err
		}
		if formErr != nil {
			return formErr
		}

		r, cancel := c.newRequest(httpRequest, s)
		defer cancel()
		return serve(w, r)
	}
	return func(w http.ResponseWriter, httpRequest *http.Request) {
		if err := checkAndServe(w, httpRequest); err != nil {
			writeErrorReply(w, err)
		}
	}
}

func parseForm(r *http.Request) error {
	if err := r.ParseForm(); err != nil {
		return status.Errorf(codes.InvalidArgument, "the form must be URL-encoded, and at most %d KiB: %v", maxFormBytes>>10, err)
	}
	return nil
}
