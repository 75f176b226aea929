// Package expect holds the few assertions that tests in every package share.
package expect

import (
	"os"
	"strings"
	"testing"
	"time"
)

// Timeout bounds every wait. It is far longer than anything should take, so
// that a busy machine fails no test.
const Timeout = 60 * time.Second

// SkipUnless skips the test unless this machine is able to run it. In CI it fails
// the test instead. needs completes the sentence "this test needs".
func SkipUnless(tb testing.TB, able bool, needs string) {
	tb.Helper()
	switch {
	case able:
	case os.Getenv("CI") != "":
		tb.Fatalf("this test needs %s, and CI skips nothing", needs)
	default:
		tb.Skipf("this test needs %s", needs)
	}
}

// Eventually waits until holds returns true. what completes the sentence "timed out waiting for".
// It polls less and less often, since many conditions start a process to find out.
func Eventually(tb testing.TB, what string, holds func() bool) {
	tb.Helper()
	deadline := time.Now().Add(Timeout)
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
