package diskroom

import (
	"math"
	"testing"

	"golang.org/x/sys/unix"
)

func TestWhatAFileSystemSaysOfItselfIsReadInItsOwnTerms(t *testing.T) {
	for name, c := range map[string]struct {
		said unix.Statfs_t
		want Space
	}{
		"ext4": {
			said: unix.Statfs_t{Bsize: 4096, Frsize: 4096, Blocks: 100, Bfree: 20, Bavail: 15, Files: 50, Ffree: 7},
			want: Space{Bytes: 100 << 12, UnusedBytes: 20 << 12, FreeBytes: 15 << 12, Inodes: 50, FreeInodes: 7},
		},
		"writes that are larger than blocks": {
			said: unix.Statfs_t{Bsize: 1 << 20, Frsize: 4096, Blocks: 100, Bfree: 20, Bavail: 20},
			want: Space{Bytes: 100 << 12, UnusedBytes: 20 << 12, FreeBytes: 20 << 12},
		},
		"no limit on inodes": {
			said: unix.Statfs_t{Bsize: 4096, Frsize: 4096, Files: 50, Ffree: math.MaxUint64},
		},
	} {
		if got := spaceOf(&c.said); got != c.want {
			t.Errorf("%s: got %+v, want %+v", name, got, c.want)
		}
	}
}
