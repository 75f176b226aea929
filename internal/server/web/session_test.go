package web

import (
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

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

func TestOnlyAValidCookieGivesASession(t *testing.T) {
	sessions := newSessionCookies([]byte("secret"))
	live := session{token: "the-token", key: "key", expires: time.Now().Add(time.Hour)}

	valid := sessionCookie(t, sessions, live)
	expired := sessionCookie(t, sessions, session{token: "old", expires: time.Now().Add(-time.Minute)})
	foreign := sessionCookie(t, newSessionCookies([]byte("other")), live)
	garbage := &http.Cookie{Name: valid.Name, Value: "!"}
	if strings.Contains(valid.Value, live.token) {
		t.Errorf("the cookie %s shows its token", valid.Value)
	}

	r := httptest.NewRequest(http.MethodGet, "/", nil)
	for _, cookie := range []*http.Cookie{expired, foreign, garbage} {
		r.AddCookie(cookie)
	}
	if s, err := sessions.read(r); err == nil {
		t.Errorf("bad cookies gave the session %+v", s)
	}

	r.AddCookie(valid)
	s, err := sessions.read(r)
	expect.NoError(t, err)
	if s.token != live.token || s.key != live.key {
		t.Errorf("the session is %+v, want %+v", s, live)
	}
}
