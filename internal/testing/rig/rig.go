// Package rig runs clusters of the built binary for tests and benchmarks, and
// leaves no process, cgroup or file behind. Each node has a loopback address of
// its own, so clusters that run side by side never share a port.
//
// A package that uses the rig calls [Main] from its TestMain. [Start] then gives
// a test a plain cluster, [StartNetwork] one that can be partitioned, and
// [StartWithEngine] one with a Docker engine of its own.
package rig

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"

	"muster/internal/testing/expect"
)

// scratch holds the binaries and every temporary directory. Any user can read it.
var scratch string

// Main is the TestMain of a package that uses the rig.
func Main(m *testing.M) {
	if len(os.Args) > 1 && os.Args[1] == ServeArgument {
		os.Exit(serve())
	}
	if len(os.Args) > 1 && os.Args[1] == siteArgument {
		os.Exit(serveSite())
	}
	var err error
	scratch, err = os.MkdirTemp("", "muster-rig-")
	if err == nil {
		err = os.Chmod(scratch, 0o755)
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
	os.Setenv("DOCKER_HOST", noEngine())
	// As on a host with systemd, what a node mounts shows in an engine's namespace too. Without root there is neither.
	if unix.Mount(scratch, scratch, "", unix.MS_BIND, "") == nil {
		_ = unix.Mount("", scratch, "", unix.MS_SHARED, "")
	}
	code := m.Run()
	_ = unix.Unmount(scratch, unix.MNT_DETACH)
	_ = os.RemoveAll(scratch)
	os.Exit(code)
}

// noEngine keeps every test away from the machine's own Docker engine.
func noEngine() string { return "unix://" + filepath.Join(scratch, "no-engine.sock") }

// TempDir is like tb.TempDir, with a short path that any user can enter. The tasks of
// a node that was started earlier may write there after its cleanup; Main removes that.
func TempDir(tb testing.TB) string {
	tb.Helper()
	dir, err := os.MkdirTemp(scratch, "")
	expect.NoError(tb, errors.Join(err, os.Chmod(dir, 0o755)))
	tb.Cleanup(func() { _ = os.RemoveAll(dir) })
	return dir
}

// strictTempDir is TempDir for a node or an engine. The test fails if the
// directory cannot be removed, which means that a writer or a mount was left there.
func strictTempDir(tb testing.TB) string {
	tb.Helper()
	dir := TempDir(tb)
	tb.Cleanup(func() { expect.NoError(tb, os.RemoveAll(dir)) })
	return dir
}

// File writes a file that lasts as long as the test, and returns its path.
func File(tb testing.TB, name, content string) string {
	tb.Helper()
	path := filepath.Join(TempDir(tb), name)
	expect.NoError(tb, os.WriteFile(path, []byte(content), 0o644))
	return path
}
