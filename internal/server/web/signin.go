package web

import (
	"context"
	"crypto/rand"
	"net/http"
	"net/url"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"muster/internal/auth/token"
	"muster/pb"
)

// This file begins and ends sessions.

// ending is why a browser has no session, as the address of the sign-in page gives it.
type ending string

const (
	neverSignedIn ending = ""
	signedOut     ending = "signed-out"
	sessionOver   ending = "expired"
	tokenExpired  ending = "token-expired"
	tokenRevoked  ending = "token-revoked"
	keyLost       ending = "key-lost"
)

var endingTexts = map[ending]string{
	signedOut:    "the session was signed out",
	sessionOver:  "the session has expired, as each does after 24 hours",
	tokenExpired: "the session has ended, because its token has expired",
	tokenRevoked: "the session has ended, because its token was revoked",
	keyLost:      "this browser has lost the key of its session",
}

func (e ending) Error() string {
	if e == neverSignedIn {
		return "you are not signed in"
	}
	return endingTexts[e] + "; sign in again"
}

// GRPCStatus lets an ending be answered like the error of a call.
func (e ending) GRPCStatus() *status.Status {
	if e == keyLost {
		return status.New(codes.PermissionDenied, e.Error())
	}
	return status.New(codes.Unauthenticated, e.Error())
}

// redirectToSignIn sends the browser to the sign-in page, which then leads back to the page that it asked for.
func redirectToSignIn(w http.ResponseWriter, r *http.Request, why ending) {
	http.Redirect(w, r, signInAddress(r.URL.RequestURI(), why), http.StatusSeeOther)
}

func signInAddress(next string, why ending) string {
	query := url.Values{}
	if next != "/" {
		query.Set("next", next)
	}
	if why != neverSignedIn {
		query.Set("ended", string(why))
	}
	return (&url.URL{Path: "/signin", RawQuery: query.Encode()}).String()
}

func (c *console) serveSignInPage(w http.ResponseWriter, r *http.Request) {
	c.writeHTML(w, http.StatusOK, "signin", endingTexts[ending(r.FormValue("ended"))])
}

// serveSignIn sets the cookie of a new session, and replies with its key.
func (c *console) serveSignIn(w http.ResponseWriter, r *http.Request) {
	s, err := c.newSession(r)
	if err == nil {
		err = c.cookies.write(w, r, s)
	}
	if err != nil {
		writeErrorReply(w, err)
		return
	}
	c.sessions.add(s)
	writeReply(w, http.StatusOK, reply{Key: s.key})
}

// newSession returns a session for the token of the sign-in form, if the leader accepts it.
func (c *console) newSession(r *http.Request) (session, error) {
	given, err := c.readSignInToken(r)
	if err != nil {
		return session{}, err
	}
	s := session{token: given.Token, ownsToken: given.MadeForSession, key: rand.Text(), expires: time.Now().Add(token.SessionLife)}
	who, err := c.views.GetCaller(s.withToken(r.Context()), &pb.GetCallerRequest{})
	if err != nil {
		return session{}, err
	}
	s.tokenExpires = s.expires
	if who.Expires != nil {
		s.tokenExpires = who.Expires.AsTime()
	}
	return s, nil
}

// readSignInToken returns the token that the form has, or the one that its code
// from `muster ui` stands for.
func (c *console) readSignInToken(r *http.Request) (*pb.RedeemSignInResponse, error) {
	if err := parseForm(r); err != nil {
		return nil, err
	}
	if code := r.PostForm.Get("code"); code != "" {
		return c.views.RedeemSignIn(r.Context(), &pb.RedeemSignInRequest{Code: toValidUTF8(code)})
	}

	parsed, err := token.Parse(r.PostForm.Get("token"))
	if err != nil {
		return nil, status.Error(codes.InvalidArgument, err.Error())
	}
	// Formatting it again drops the spaces and quotes that it may have picked up.
	text, err := token.Format(parsed)
	return &pb.RedeemSignInResponse{Token: text}, err
}

// serveSignOut ends the session on this node, whether or not there is a leader.
func serveSignOut(w http.ResponseWriter, r *request) error {
	s := r.session
	r.sessions.remove(s)
	if s.ownsToken {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(r.ctx), callTimeout)
		defer cancel()
		if _, err := r.control.RevokeToken(ctx, &pb.RevokeTokenRequest{Token: s.token}); err != nil {
			r.log.Warn("the token of a session that was signed out is not revoked; no one has it, and it expires by itself", "error", err)
		}
	}

	// The browser keeps a cookie with nothing in it, by which its other windows learn why they were stopped.
	if err := r.cookies.write(w, r.httpRequest, session{expires: s.expires}); err != nil {
		return err
	}
	writeReply(w, http.StatusOK, reply{Location: signInAddress("/", signedOut)})
	return nil
}
