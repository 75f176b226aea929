package web

import (
	"cmp"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"crypto/subtle"
	"encoding/base64"
	"encoding/json"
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

// A browser sends a host's cookies to each of its ports, and tasks listen on
// those. So the cookie is sealed, and is no token for the API, and a change also
// needs the session's key. That is handed over once, at sign-in, and is kept in
// the browser's storage, which other ports cannot read.
const keyHeader = "Muster-Session-Key"

var (
	errSignedOut = status.Error(codes.Unauthenticated, "you are not signed in")
	errNoKey     = status.Error(codes.PermissionDenied, "this browser has lost the key of its session; sign out, and sign in again")
	errOtherSite = status.Error(codes.PermissionDenied, "this request came from another site")
)

type session struct {
	token, key string
	expires    time.Time
}

// sessions puts a session into a cookie, and takes it out again.
type sessions struct{ seal keyring.Key }

const sealName = "console session"

func newSessions(secret []byte) sessions {
	key := sha256.Sum256(append([]byte(sealName), secret...))
	return sessions{key[:]}
}

// cookieFor has the port in its name, so that two consoles on one host do not sign each other out.
func cookieFor(r *http.Request) *http.Cookie {
	_, port, _ := net.SplitHostPort(r.Host)
	return &http.Cookie{
		Name: "muster" + port, Path: "/", HttpOnly: true, SameSite: http.SameSiteLaxMode,
		Secure: r.TLS != nil || strings.HasPrefix(r.Header.Get("Origin"), "https://"),
	}
}

func (s sessions) write(w http.ResponseWriter, r *http.Request, one session) error {
	sealed, err := s.seal.Seal(sealName, map[string]string{"token": one.token, "key": one.key, "expires": one.expires.Format(time.RFC3339)})
	if err == nil {
		cookie := cookieFor(r)
		cookie.Value, cookie.MaxAge = base64.RawURLEncoding.EncodeToString(sealed), int(time.Until(one.expires).Seconds())
		http.SetCookie(w, cookie)
	}
	return err
}

func (s sessions) read(r *http.Request) (session, error) {
	for _, cookie := range r.CookiesNamed(cookieFor(r).Name) {
		sealed, _ := base64.RawURLEncoding.DecodeString(cookie.Value)
		items, _ := s.seal.Open(sealName, sealed) // what does not open has no time left
		if expires, _ := time.Parse(time.RFC3339, items["expires"]); time.Now().Before(expires) {
			return session{items["token"], items["key"], expires}, nil
		}
	}
	return session{}, errSignedOut
}

func (s session) lend(ctx context.Context) context.Context {
	return metadata.AppendToOutgoingContext(ctx, caller.TokenHeader, "Bearer "+s.token)
}

func (s session) checkKey(r *http.Request) error {
	if subtle.ConstantTimeCompare([]byte(r.Header.Get(keyHeader)), []byte(s.key)) != 1 {
		return errNoKey
	}
	return nil
}

func (c *console) signInPage(w http.ResponseWriter, _ *http.Request) {
	c.write(w, http.StatusOK, "signin", nil)
}

// signIn takes a token, or a code from `muster ui`.
func (c *console) signIn(w http.ResponseWriter, r *http.Request) {
	s := session{key: rand.Text(), expires: time.Now().Add(token.SessionLife)}
	var err error
	if s.token, err = c.tokenFrom(r); err == nil {
		_, err = c.views.GetCaller(s.lend(r.Context()), &pb.GetCallerRequest{})
	}
	if err == nil {
		err = c.sessions.write(w, r, s)
	}
	if err != nil {
		refuse(w, err)
		return
	}
	answer(w, reply{Key: s.key})
}

func (c *console) tokenFrom(r *http.Request) (string, error) {
	if err := parseForm(r); err != nil {
		return "", err
	}
	if code := r.PostForm.Get("code"); code != "" {
		redeemed, err := c.views.RedeemSignIn(r.Context(), &pb.RedeemSignInRequest{Code: valid(code)})
		return redeemed.GetToken(), err
	}
	t, err := token.Parse(r.PostForm.Get("token"))
	if err != nil {
		return "", status.Error(codes.InvalidArgument, err.Error())
	}
	return token.Format(t) // without the spaces and quotes that it may have picked up
}

func (*console) signOut(w http.ResponseWriter, r *http.Request) {
	cookie := cookieFor(r)
	cookie.MaxAge = -1
	http.SetCookie(w, cookie)
	http.Redirect(w, r, "/signin", http.StatusSeeOther)
}

// scripted serves a request that the console's own script makes.
func (c *console) scripted(handle func(*visit, http.ResponseWriter) error) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		s, err := c.sessions.read(r)
		if err == nil {
			err = cmp.Or(s.checkKey(r), parseForm(r))
		}
		if err == nil {
			ctx, cancel := context.WithDeadline(s.lend(r.Context()), s.expires)
			defer cancel()
			err = handle(&visit{console: c, ctx: ctx, request: r}, w)
		}
		if err != nil {
			refuse(w, err)
		}
	}
}

func parseForm(r *http.Request) error {
	if err := r.ParseForm(); err != nil {
		return status.Errorf(codes.InvalidArgument, "the form must be URL-encoded, and at most %d KiB: %v", maxForm>>10, err)
	}
	return nil
}

// reply is the answer to a script's POST.
type reply struct {
	Message string `json:"message,omitempty"`
	// Location is the page that shows the result, if that is another.
	Location string `json:"location,omitempty"`
	Key      string `json:"key,omitempty"`
}

func answer(w http.ResponseWriter, r reply) {
	w.Header().Set("Content-Type", "application/json")
	_ = json.NewEncoder(w).Encode(r) // a client that has gone needs no answer
}

func refuse(w http.ResponseWriter, err error) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(httpStatus(err))
	answer(w, reply{Message: status.Convert(err).Message()})
}
