package web

import (
	"cmp"
	"context"
	"crypto/sha256"
	"crypto/subtle"
	"encoding/base64"
	"errors"
	"net"
	"net/http"
	"strconv"
	"strings"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"muster/internal/auth/caller"
	"muster/internal/auth/keyring"
)

// The console's script sends the session's key in a header, or for a download in a field of the form.
const (
	sessionKeyHeader = "Muster-Session-Key"
	sessionKeyField  = "session_key"
)

// cookieAfterlife is how long the browser keeps the cookie of a session that has expired, so that it can be told so.
const cookieAfterlife = 7 * 24 * time.Hour

var errCrossSite = status.Error(codes.PermissionDenied, "this request came from another site")

// session is one sign-in. It is in the browser's cookie, and lasts while the sessionTable lists it.
//
// A browser sends a host's cookies to each of its ports, and tasks listen on those. So
// the cookie is sealed, which keeps a task from using its token on the API, and nothing
// is read or changed without the session's key too. The browser gets the key once,
// at sign-in, and keeps it in local storage, which other ports cannot read.
type session struct {
	token        string
	ownsToken    bool // the token was made for this session
	key          string
	expires      time.Time
	tokenExpires time.Time

	// live ends when the session is signed out. It is set by console.sessionOf.
	live context.Context
}

// sessionOf returns the session of a request's cookie, or an ending. It does not check the key.
func (c *console) sessionOf(r *http.Request) (session, error) {
	why := neverSignedIn
	// Another port of the host can set a cookie of the same name, so each is tried.
	for _, cookie := range r.CookiesNamed(newCookie(r).Name) {
		s, err := c.cookies.open(cookie.Value)
		if err != nil {
			continue
		}
		s.live = c.sessions.lookUp(s)
		switch {
		case s.token != "" && time.Now().After(s.expires):
			why = sessionOver
		case s.live == nil:
			why = signedOut
		default:
			return s, nil
		}
	}
	return session{}, why
}

// whyRefused says why the leader has refused the session's token.
func (s session) whyRefused() ending {
	if time.Now().After(s.tokenExpires) {
		return tokenExpired
	}
	return tokenRevoked
}

// withToken returns a context whose gRPC calls carry the session's token.
func (s session) withToken(ctx context.Context) context.Context {
	return metadata.AppendToOutgoingContext(ctx, caller.TokenHeader, "Bearer "+s.token)
}

func (s session) checkKey(r *http.Request) error {
	given := cmp.Or(r.Header.Get(sessionKeyHeader), r.PostForm.Get(sessionKeyField))
	if subtle.ConstantTimeCompare([]byte(given), []byte(s.key)) != 1 {
		return keyLost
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
	sealed, err := c.sealKey.Seal(sealPurpose, map[string]string{
		"token":         s.token,
		"owns_token":    strconv.FormatBool(s.ownsToken),
		"key":           s.key,
		"expires":       s.expires.Format(time.RFC3339),
		"token_expires": s.tokenExpires.Format(time.RFC3339),
	})
	if err != nil {
		return err
	}

	cookie := newCookie(r)
	cookie.Value = base64.RawURLEncoding.EncodeToString(sealed)
	cookie.MaxAge = int((time.Until(s.expires) + cookieAfterlife).Seconds())
	http.SetCookie(w, cookie)
	return nil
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
	s := session{token: fields["token"], ownsToken: fields["owns_token"] == "true", key: fields["key"]}
	err = errors.Join(s.expires.UnmarshalText([]byte(fields["expires"])), s.tokenExpires.UnmarshalText([]byte(fields["token_expires"])))
	return s, err
}
