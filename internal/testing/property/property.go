// Package property runs property tests with a fixed seed, so that a test which
// fails in CI fails because of the change, and fails the same way again.
//
// RAPID_SEED=0 in the environment, or -rapid.seed=0, chooses a new seed. A
// failure prints the seed that replays it, and writes no file.
package property

import (
	"flag"
	"os"
	"testing"

	"pgregory.net/rapid"
)

// This changes rapid's defaults before the test's flags are parsed.
func init() {
	defaults := map[string]string{"rapid.nofailfile": "true"}
	if os.Getenv("RAPID_SEED") == "" {
		defaults["rapid.seed"] = "1"
	}
	for name, value := range defaults {
		if err := flag.Set(name, value); err != nil {
			panic(err)
		}
	}
}

// Check fails the test if rapid finds a case for which holds fails.
func Check(t *testing.T, holds func(*rapid.T)) {
	t.Helper()
	rapid.Check(t, holds)
}
