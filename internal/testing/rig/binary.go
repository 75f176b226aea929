package rig

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"testing"

	"muster/internal/testing/expect"
)

// LastRelease is the commit that every build must be able to upgrade from.
const LastRelease = "be3fa65"

// Binary returns the path of the binary, which it builds on the first call.
func Binary(tb testing.TB) string {
	tb.Helper()
	path, err := buildCurrent()
	expect.NoError(tb, err)
	return path
}

var buildCurrent = sync.OnceValues(func() (string, error) {
	path := filepath.Join(scratch, "muster")
	cmd := goBuild(path)
	if os.Getenv("MUSTER_TEST_RACE") != "" {
		cmd.Env = append(cmd.Env, "CGO_ENABLED=1", "GOFLAGS=-race")
	}
	return path, run(cmd)
})

// ReleasedBinary returns the path of the binary of LastRelease, which it builds
// from the git history on the first call.
func ReleasedBinary(tb testing.TB) string {
	tb.Helper()
	err := exec.Command("git", "cat-file", "-e", LastRelease+"^{commit}").Run()
	expect.SkipUnless(tb, err == nil, "git, and a clone whose history reaches back to "+LastRelease)
	path, err := buildReleased()
	expect.NoError(tb, err)
	return path
}

var buildReleased = sync.OnceValues(func() (string, error) {
	dir := filepath.Join(scratch, "released")
	// Git archives only the directory that it runs in, so it runs at the top.
	const script = `mkdir "$1" && git -C "$(git rev-parse --show-toplevel)" archive "$2" | tar -x -C "$1"`
	if err := run(exec.Command("sh", "-c", script, "sh", dir, LastRelease)); err != nil {
		return "", err
	}
	path := filepath.Join(dir, "muster")
	cmd := goBuild(path)
	cmd.Dir = dir
	return path, run(cmd)
})

func goBuild(output string) *exec.Cmd {
	cmd := exec.Command("go", "build", "-ldflags=-w", "-o", output, "muster")
	cmd.Env = append(os.Environ(), "CGO_ENABLED=0")
	return cmd
}

// run runs a command to its end. If that fails, the error has its output.
func run(cmd *exec.Cmd) error {
	if out, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("%s: %w\n%s", cmd, err, out)
	}
	return nil
}
