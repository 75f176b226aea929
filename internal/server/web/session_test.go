package web

import (
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc"

	"muster/internal/testing/expect"
)

func sessionCookie(t *testing.T, sessions sessionCookies, s session) *http.Cookie {
	t.Helper()
	w := httptest.NewRecorder()
	expect.NoError(t, sessions.write(w, httptest.NewRequest(http.MethodPost, "/signin", nil), s))
	cookie, err := http.ParseSetCookie(w.Header().Get("Set-Cookie"))
	expect.NoError(t, err)
	return cookie
}

func newTestConsole(t *testing.T, conn grpc.ClientConnInterface, sessionFile string) *console {
	log := slog.New(slog.NewTextHandler(t.Output(), nil))
	return newConsole(Config{Conn: conn, Secret: []byte("secret"), SessionFile: sessionFile, Log: log})
}

func TestOnlyTheCookieOfAnOpenSessionGivesOne(t *testing.T) {
	file := filepath.Join(t.TempDir(), "sessions")
	c := newTestConsole(t, nil, file)
	open := session{token: "the-token", key: "open", expires: time.Now().Add(time.Hour)}
	closed := session{token: "the-token", key: "closed", expires: open.expires}
	expired := session{token: "the-token", key: "expired", expires: time.Now().Add(-time.Minute)}
	for _, s := range []session{open, closed, expired} {
		c.sessions.add(s)
	}
	c.sessions.remove(closed)

	valid := sessionCookie(t, c.cookies, open)
	if strings.Contains(valid.Value, open.token) {
		t.Errorf("the cookie %s shows its token", valid.Value)
	}
	restarted := newTestConsole(t, nil, file)
	for cookie, want := range map[*http.Cookie]ending{
		sessionCookie(t, c.cookies, expired):                       sessionOver,
		sessionCookie(t, c.cookies, closed):                        signedOut,
		sessionCookie(t, newSessionCookies([]byte("other")), open): neverSignedIn,
		{Name: valid.Name, Value: "!"}:                             neverSignedIn,
	} {
		r := httptest.NewRequest(http.MethodGet, "/", nil)
		r.AddCookie(cookie)
		if _, err := restarted.sessionOf(r); !errors.Is(err, want) {
			t.Errorf("got %v, want %v", err, want)
		}

		r.AddCookie(valid)
		if s, err := restarted.sessionOf(r); err != nil || s.token != open.token || s.key != open.key {
			t.Errorf("beside a bad cookie, the good one gives %+v, %v", s, err)
		}
	}
}

func TestATokenWithTooManySessionsLosesOnlyItsOwnOldest(t *testing.T) {
	table := newTestConsole(t, nil, filepath.Join(t.TempDir(), "sessions")).sessions
	nth := func(token string, n int) session {
		return session{token: token, key: fmt.Sprint(token, n), expires: time.Now().Add(time.Duration(n+1) * time.Hour)}
	}
	table.add(nth("other", 0))
	for n := range maxSessionsPerToken + 1 {
		table.add(nth("busy", n))
	}
	if table.lookUp(nth("busy", 0)) != nil || table.lookUp(nth("busy", 1)) == nil || table.lookUp(nth("other", 0)) == nil {
		t.Error("the wrong session has ended")
	}
}
