package tasklog

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"muster/internal/testing/expect"
)

// smallDisk returns a directory on a disk of its own, a function that fills that, and one that frees it again.
func smallDisk(t *testing.T) (dir string, fill, free func()) {
	dir = t.TempDir()
	err := unix.Mount("muster-test", dir, "tmpfs", 0, "size=256k,mode=700")
	expect.SkipUnless(t, err == nil, "the right to mount a tmpfs")
	t.Cleanup(func() { expect.NoError(t, unix.Unmount(dir, unix.MNT_DETACH)) })

	filler := filepath.Join(dir, "filler")
	fill = func() {
		if err := os.WriteFile(filler, make([]byte, 1<<20), 0o600); err == nil {
			t.Fatal("the disk is not full")
		}
	}
	return dir, fill, func() { expect.NoError(t, os.Remove(filler)) }
}

func TestDroppedOutputIsNotedWhileTheDiskStaysFull(t *testing.T) {
	const notice = "[muster: 10 bytes of output were dropped, because the log could not be written]\n"
	page := strings.Repeat("x", os.Getpagesize()-5) + "\n"
	for name, c := range map[string]struct{ before, during, want string }{
		"in a line":       {page, "half lost\ngone", page + "half\n" + notice},
		"between lines":   {page, "one\nlost\ngone\n", page + "one\n" + notice},
		"in an empty log": {"", "lost\ngone\n", notice},
	} {
		t.Run(name, func(t *testing.T) {
			dir, fill, free := smallDisk(t)
			w := NewWriter(dir, stdout, 2, 1<<20)
			w.Append([]byte(c.before))
			fill()
			for line := range strings.Lines(c.during) {
				w.Append([]byte(line))
			}
			expectRead(t, NewReader(dir, stdout, 0, 0), true, c.want)

			follower := NewReader(dir, stdout, 0, 0)
			seen, _ := drain(t, follower, false)
			w.Close()
			expectRead(t, follower, true, strings.TrimPrefix(c.want, seen))
			if tail := Tail(dir, 1<<20); tail != c.want {
				t.Errorf("the tail ends in %q", strings.TrimPrefix(tail, page))
			}

			// An attempt that finds the disk still full adds to the count, and one that finds room writes it down once.
			writeAttempt(dir, 2, 1<<20, "more\n")
			want := strings.Replace(c.want, "10 bytes", "15 bytes", 1)
			expectRead(t, NewReader(dir, stdout, 0, 0), true, want)
			free()
			writeAttempt(dir, 2, 1<<20, "again\n")
			expectRead(t, NewReader(dir, stdout, 0, 0), true, want+"again\n")
		})
	}
}
