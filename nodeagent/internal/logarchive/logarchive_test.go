package logarchive

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"muster/internal/testing/expect"
	"muster/nodeagent/internal/tasklog"
	"muster/pb"
)

// writeLog returns an alloc that has ended at that second, and the directory of what it has written.
func writeLog(t *testing.T, dataDir, job, alloc string, second int64, text string) (*pb.AllocLog, string) {
	dir := filepath.Join(dataDir, "allocs", alloc)
	expect.NoError(t, os.MkdirAll(dir, 0o700))
	w := tasklog.NewWriter(dir, tasklog.Stream{Task: "main", Kind: pb.LogCursor_stdout}, 1, 1<<20)
	w.Append([]byte(text))
	w.Close()
	return &pb.AllocLog{Alloc: alloc, Namespace: "shop", Job: job, Placed: &pb.Placed{JobId: job}, Ended: pb.Time(time.Unix(second, 0))}, dir
}

func expectAllocs(t *testing.T, a *Archive, want ...string) {
	t.Helper()
	var got []string
	for _, log := range a.List() {
		got = append(got, log.Alloc)
	}
	if slices.Sort(got); !slices.Equal(got, want) {
		t.Errorf("the archive has %q, want %q", got, want)
	}
}

func TestALogKeepsItsPathAndNothingElseComesAlong(t *testing.T) {
	dataDir := t.TempDir()
	a := New(dataDir)
	log, dir := writeLog(t, dataDir, "../web", "a1", 1, "hello\n")
	expect.NoError(t, os.WriteFile(filepath.Join(dir, "core"), nil, 0o600))
	expect.NoError(t, os.Symlink("core", filepath.Join(dir, ".main.stdout.dropped")))
	filed := filepath.Join(dataDir, "logs", "shop", "%2E.%2Fweb", "a1")

	for _, step := range []func(*pb.AllocLog, string) error{a.Link, a.Link, a.Keep, a.Keep} {
		expect.NoError(t, step(log, dir))
		if text, err := os.ReadFile(filepath.Join(filed, "main.stdout.0")); string(text) != "hello\n" {
			t.Fatalf("the log has %q: %v", text, err)
		}
	}
	if entries, _ := os.ReadDir(filed); len(entries) != 3 {
		t.Errorf("want the log, its times and its record, got %v", entries)
	}

	reopened := New(dataDir)
	expectAllocs(t, reopened, "a1")
	reopened.RemoveFunc(func(*pb.AllocLog) bool { return true })
	if left, _ := os.ReadDir(filepath.Join(dataDir, "logs")); len(left) > 0 {
		t.Errorf("%v is left", left)
	}
}

func TestASilentAllocLeavesNothing(t *testing.T) {
	dataDir := t.TempDir()
	a := New(dataDir)
	log, dir := writeLog(t, dataDir, "web", "a1", 1, "")
	expect.NoError(t, a.Link(log, dir))
	expect.NoError(t, a.Keep(log, dir))
	expectAllocs(t, a)
	if left, _ := os.ReadDir(filepath.Join(dataDir, "logs")); len(left) > 0 {
		t.Errorf("%v is left", left)
	}
}

func TestANoisyJobLosesItsOldestLogsFirst(t *testing.T) {
	dataDir := t.TempDir()
	a := New(dataDir)
	expect.NoError(t, a.Keep(writeLog(t, dataDir, "quiet", "a0", 1, "a traceback\n")))
	for i, alloc := range []string{"b1", "b2", "b3"} {
		expect.NoError(t, a.Keep(writeLog(t, dataDir, "noisy", alloc, int64(2+i), strings.Repeat("noise\n", 50_000))))
	}
	a.ShedWhile(Bytes, func(total int64) bool { return total > 500<<10 })
	expectAllocs(t, a, "a0", "b3")

	// By their number, it is the job with many small logs that has the most.
	expect.NoError(t, a.Keep(writeLog(t, dataDir, "quiet", "a1", 9, "fine\n")))
	a.ShedWhile(Allocs, func(total int64) bool { return total > 2 })
	expectAllocs(t, a, "a1", "b3")
	a.ShedWhile(Inodes, func(int64) bool { return true })
	expectAllocs(t, a)
}
