// Package expect holds what tests in any package expect: of the machine, and
// of things that take time.
package expect

import (
	"os"
	"strings"
	"testing"
	"time"
)

// Patience bounds every wait. It is far longer than anything should take, so
// that a busy machine fails no test.
const Patience = 60 * time.Second

// Machine skips a test that this machine cannot run. In CI it fails instead.
func Machine(tb testing.TB, able bool, lacks string) {
	tb.Helper()
	switch {
	case able:
	case os.Getenv("CI") != "":
		tb.Fatalf("this test needs %s, and CI skips nothing", lacks)
	default:
		tb.Skipf("this test needs %s", lacks)
	}
}

// Eventually waits until holds is true. what completes "timed out waiting for".
// It asks less and less often, since many conditions start a process to find out.
func Eventually(tb testing.TB, what string, holds func() bool) {
	tb.Helper()
	deadline := time.Now().Add(Patience)
	for pause := time.Millisecond; !holds(); pause = min(2*pause, 200*time.Millisecond) {
		if time.Now().After(deadline) {
			tb.Fatalf("timed out waiting for %s", what)
		}
		time.Sleep(pause)
	}
}

// NoError ends the test if err is not nil.
func NoError(tb testing.TB, err error) {
	tb.Helper()
	if err != nil {
		tb.Fatal(err)
	}
}

// Contains checks that text holds each of the parts.
func Contains(tb testing.TB, text string, parts ...string) {
	tb.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			tb.Errorf("%q is missing from:\n%s", part, text)
		}
	}
}
