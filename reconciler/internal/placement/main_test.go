package placement

import (
	"flag"
	"log"
	"testing"
)

// TestMain fixes the seed of the random tests, so that a failure points at the
// change that caused it. With -rapid.seed=0 they choose a new one.
//
// A failure prints the seed that replays it, and leaves no file in testdata.
func TestMain(m *testing.M) {
	for name, value := range map[string]string{"rapid.seed": "1", "rapid.nofailfile": "true"} {
		if err := flag.Set(name, value); err != nil {
			log.Fatal(err)
		}
	}
	m.Run()
}
