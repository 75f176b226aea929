package web

import (
	"context"
	"crypto/rand"
	"crypto/sha256"
	"crypto/subtle"
	"encoding/base64"
	"net"
	"net/http"
	"strings"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"muster/internal/auth/caller"
	"muster/internal/auth/keyring"
	"muster/internal/auth/token"
	"muster/pb"
)

// sessionKeyHeader is where the console's script sends the session's key.
const sessionKeyHeader = "Muster-Session-Key"

var (
	errSignedOut = status.Error(codes.Unauthenticated, "you are not signed in")
	errWrongKey  = status.Error(codes.PermissionDenied, "this browser has lost the key of its session; sign out, and sign in again")
	errCrossSite = status.Error(codes.PermissionDenied, "this request came from another site")
)

// session is one sign-in. All of it is in the browser's cookie.
//
// A browser sends a host's cookies to each of its ports, and tasks listen on
// those. So the cookie is sealed, which keeps a task from using its token on the
// API, and a change also needs the session's key. The browser gets the key once,
// at sign-in, and keeps it in local storage, which other ports cannot read.
type session struct {
	token   string
	key     string
	expires time.Time
}

// withToken returns a context whose gRPC calls carry the session's token.
func (s session) withToken(ctx context.Context) context.Context {
	return metadata.AppendToOutgoingContext(ctx, caller.TokenHeader, "Bearer "+s.token)
}

func (s session) checkKey(r *http.Request) error {
	if subtle.ConstantTimeCompare([]byte(r.Header.Get(sessionKeyHeader)), []byte(s.key)) != 1 {
		return errWrongKey
	}
	return nil
}

// sessionCookies seals a session into a cookie, and opens it again.
type sessionCookies struct{ sealKey keyring.Key }

// sealPurpose keeps the key and the sealed text from being good for anything else.
const sealPurpose = "console session"

func newSessionCookies(secret []byte) sessionCookies {
	key := sha256.Sum256(append([]byte(sealPurpose), secret...))
	return sessionCookies{sealKey: key[:]}
}

// newCookie returns the session's cookie without a value. Its name has the port
// in it, so that two consoles on one host do not sign each other out.
func newCookie(r *http.Request) *http.Cookie {
	_, port, _ := net.SplitHostPort(r.Host)
	return &http.Cookie{
		Name:     "muster" + port,
		Path:     "/",
		HttpOnly: true,
		SameSite: http.SameSiteLaxMode,
		// The origin tells of a proxy that serves HTTPS in front of a plain console.
		Secure: r.TLS != nil || strings.HasPrefix(r.Header.Get("Origin"), "https://"),
	}
}

func (c sessionCookies) write(w http.ResponseWriter, r *http.Request, s session) error {
	fields := map[string]string{"token": s.token, "key": s.key, "expires": s.expires.Format(time.RFC3339)}
	sealed, err := c.sealKey.Seal(sealPurpose, fields)
	if err != nil {
		return err
	}

	cookie := newCookie(r)
	cookie.Value = base64.RawURLEncoding.EncodeToString(sealed)
	cookie.MaxAge = int(time.Until(s.expires).Seconds())
	http.SetCookie(w, cookie)
	return nil
}

// read returns the request's session, or errSignedOut. It tries every cookie of
// the right name, as another port of the host can set one too.
func (c sessionCookies) read(r *http.Request) (session, error) {
	for _, cookie := range r.CookiesNamed(newCookie(r).Name) {
		if s, err := c.open(cookie.Value); err == nil && time.Now().Before(s.expires) {
			return s, nil
		}
	}
	return session{}, errSignedOut
}

func (c sessionCookies) open(value string) (session, error) {
	sealed, err := base64.RawURLEncoding.DecodeString(value)
	if err != nil {
		return session{}, err
	}
	fields, err := c.sealKey.Open(sealPurpose, sealed)
	if err != nil {
		return session{}, err
	}
	expires, err := time.Parse(time.RFC3339, fields["expires"])
	if err != nil {
		return session{}, err
	}
	return session{token: fields["token"], key: fields["key"], expires: expires}, nil
}

func (c *console) serveSignInPage(w http.ResponseWriter, _ *http.Request) {
	c.writeHTML(w, http.StatusOK, "signin", nil)
}

// serveSignIn sets the cookie of a new session, and replies with its key.
func (c *console) serveSignIn(w http.ResponseWriter, r *http.Request) {
	s, err := c.newSession(r)
	if err != nil {
		writeErrorReply(w, err)
		return
	}
	if err := c.sessions.write(w, r, s); err != nil {
		writeErrorReply(w, err)
		return
	}
	writeReply(w, http.StatusOK, reply{Key: s.key})
}

// newSession returns a session for the token of the sign-in form, if the leader accepts it.
func (c *console) newSession(r *http.Request) (session, error) {
	text, err := c.readSignInToken(r)
	if err != nil {
		return session{}, err
	}
	s := session{token: text, key: rand.Text(), expires: time.Now().Add(token.SessionLife)}
	if _, err := c.views.GetCaller(s.withToken(r.Context()), &pb.GetCallerRequest{}); err != nil {
		return session{}, err
	}
	return s, nil
}

// readSignInToken returns the token that the form has, or the one that its code
// from `muster ui` stands for.
func (c *console) readSignInToken(r *http.Request) (string, error) {
	if err := parseForm(r); err != nil {
		return "", err
	}
	if code := r.PostForm.Get("code"); code != "" {
		redeemed, err := c.views.RedeemSignIn(r.Context(), &pb.RedeemSignInRequest{Code: toValidUTF8(code)})
		return redeemed.GetToken(), err
	}

	parsed, err := token.Parse(r.PostForm.Get("token"))
	if err != nil {
		return "", status.Error(codes.InvalidArgument, err.Error())
	}
	// Formatting it again drops the spaces and quotes that it may have picked up.
	return token.Format(parsed)
}

func serveSignOut(w http.ResponseWriter, r *http.Request) {
	cookie := newCookie(r)
	cookie.MaxAge = -1
	http.SetCookie(w, cookie)
	http.Redirect(w, r, "/signin", http.StatusSeeOther)
}
