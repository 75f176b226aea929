package release

import (
	"os"
	"testing"

	"golang.org/x/tools/go/packages"

	"muster/internal/testing/expect"
)

// It checks types from source, since to compile every dependency again takes minutes.
func TestTheClientBuildsWithoutLinux(t *testing.T) {
	loaded, err := packages.Load(&packages.Config{
		Mode: packages.LoadAllSyntax,
		Env:  append(os.Environ(), "GOOS=windows", "GOARCH=amd64", "CGO_ENABLED=0"),
	}, "muster")
	expect.NoError(t, err)
	if len(loaded) != 1 {
		t.Fatalf("loaded %v, want the main package", loaded)
	}
	for p := range packages.Postorder(loaded) {
		for _, problem := range p.Errors {
			t.Error(problem)
		}
	}
}
