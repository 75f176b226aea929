package e2e

import (
	"errors"
	"io"
	"net/http"
	"strings"
	"testing"

	"muster/internal/testing/expect"
)

func TestTheCookieAloneReadsNothing(t *testing.T) {
	t.Parallel()
	c, base := startConsole(t)
	c.Submit(job{name: "payroll", script: "echo wages; " + sleep}.String()).Exits(0)
	owner := signInByLink(t, signInLink(c))
	owner.get("/jobs").wantStatus(http.StatusOK, "payroll")

	// This is what a server on another port of the host is sent.
	for _, key := range []string{"", "guess"} {
		neighbour := &consoleSession{t: t, base: base, cookie: owner.cookie, key: key}
		for _, path := range []string{"/", "/jobs", "/events", "/search?q=pay", "/logs/download?target=payroll", "/do/stop?job=payroll"} {
			neighbour.get(path).wantAbsent("wages", ">payroll", "Stop payroll")
			neighbour.do(http.MethodGet, path, "", "Accept", "text/event-stream").wantAbsent("wages", ">payroll")
		}
		for _, path := range []string{"/logs?target=payroll", "/logs/download?target=payroll", "/signout"} {
			neighbour.do(http.MethodPost, path, "").wantStatus(http.StatusForbidden, "key of its session")
		}
	}
	owner.get("/jobs").wantStatus(http.StatusOK, "payroll")
}

func TestSigningOutEndsTheSessionOnTheServer(t *testing.T) {
	t.Parallel()
	c, base := startConsole(t)
	c.Submit(job{name: "web", script: sleep}.String()).Exits(0)
	whyEnded := func(s *consoleSession) string {
		t.Helper()
		page := s.get("/jobs").wantStatus(http.StatusSeeOther).header.Get("Location")
		return s.get(page).wantStatus(http.StatusOK).body
	}

	token := tokenFor(c, "viewer", "--name", "shared")
	leaver, stayer := newSession(t, base, "token="+token), newSession(t, base, "token="+token)
	linked := signInByLink(t, signInLink(c))
	for _, s := range []*consoleSession{leaver, linked} {
		page := s.open(http.MethodGet, "/jobs", "", "Accept", "text/event-stream")
		logs := s.open(http.MethodPost, "/logs?target=web", "")
		s.do(http.MethodPost, "/signout", "").wantStatus(http.StatusOK)
		_, err := io.Copy(io.Discard, io.MultiReader(page.Body, logs.Body))
		expect.NoError(t, errors.Join(err, page.Body.Close(), logs.Body.Close()))
	}
	wantAbsent(t, c.Run("token", "list").Exits(0, "shared").Stdout, "console-")

	c.Nodes[0].Stop()
	c.Nodes[0].Start()
	expect.Eventually(t, "the console", func() bool { return strings.Contains(c.Run("ui").Stdout, "/signin#") })
	stayer.get("/jobs").wantStatus(http.StatusOK, "web")
	expect.Contains(t, whyEnded(leaver), "was signed out")
	leaver.do(http.MethodPost, "/logs?target=web", "").wantStatus(http.StatusUnauthorized, "was signed out")

	c.Run("token", "revoke", "shared").Exits(0)
	expect.Contains(t, whyEnded(stayer), "its token was revoked")
	brief := newSession(t, base, "token="+tokenFor(c, "viewer", "--ttl", "3s"))
	expect.Eventually(t, "the token to expire", func() bool { return brief.get("/jobs").code == http.StatusSeeOther })
	expect.Contains(t, whyEnded(brief), "its token has expired")
}

func TestSigningOutStopsTheBrowsersOtherWindows(t *testing.T) {
	t.Parallel()
	c, base := startConsole(t)
	b, link := newBrowser(t), signInLink(c)
	b.open(link)
	b.awaitText("#link", "Live")
	other := b.newWindow()
	other.open(base + "/jobs")
	other.awaitText("#link", "Live")

	b.click("[popovertarget]")
	b.click("#sign-out")
	b.awaitText("#ended", "was signed out")
	other.awaitText("#ended", "was signed out")
	other.open(link)
	other.awaitText("#refusal", "link is spent")
}
