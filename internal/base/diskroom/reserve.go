package diskroom

import (
	"context"
	"os"
	"path/filepath"
	"strconv"
	"sync"
	"time"

	"muster/internal/base/loop"
)

const (
	// pieceSize is the size of each of a reserve's files.
	pieceSize = 1 << 20
	// maxShare is the divisor of the largest share of a disk that a reserve takes.
	maxShare = 8
	// A reserve grows only while it leaves this much free, so that it never fills the disk itself.
	leaveBytes  = 4 * pieceSize
	leaveInodes = 16
	// refillInterval is how often a reserve that has been drawn on tries to grow again.
	refillInterval = 200 * time.Millisecond
)

// Reserve is a directory of numbered files that hold nothing but blocks and inodes. It
// lasts from one process to the next, and is safe for concurrent use. A nil Reserve is empty.
type Reserve struct {
	dir   string
	drawn chan struct{} // receives when a piece has been let go

	mu     sync.Mutex // guards the fields below, and is held while a piece is made or removed
	pieces int        // the files are numbered from 0 up to this
	target int
}

// OpenReserve returns the reserve in a directory, as the last process left it. It writes nothing.
func OpenReserve(dir string) *Reserve {
	r := &Reserve{dir: dir, drawn: make(chan struct{}, 1)}
	for {
		if _, err := os.Lstat(r.path(r.pieces)); err != nil {
			return r
		}
		r.pieces++
	}
}

func (r *Reserve) path(piece int) string { return filepath.Join(r.dir, strconv.Itoa(piece)) }

// SetSize has the reserve hold that many bytes, or less of a small disk, and takes what it can at once.
func (r *Reserve) SetSize(size int64) {
	if space, err := SpaceAt(filepath.Dir(r.dir)); err == nil {
		size = min(size, space.Bytes/maxShare)
	}
	r.mu.Lock()
	r.target = int(size / pieceSize)
	r.mu.Unlock()
	r.refill()
}

// Keep makes the reserve whole again whenever it is not and the disk has room, until ctx ends.
func (r *Reserve) Keep(ctx context.Context) {
	for {
		for !r.refill() {
			if !loop.Sleep(ctx, loop.UntilNextTick(refillInterval)) {
				return
			}
		}
		select {
		case <-r.drawn:
			loop.Sleep(ctx, refillInterval) // What was let go is for whoever asked for it.
		case <-ctx.Done():
			return
		}
	}
}

// refill reports whether the reserve is whole.
func (r *Reserve) refill() bool {
	for {
		whole, grown := r.grow()
		if !grown {
			return whole
		}
	}
}

// grow adds one piece, if one is missing and the disk can spare it.
func (r *Reserve) grow() (whole, grown bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.pieces >= r.target {
		return true, false
	}

	space, err := SpaceAt(filepath.Dir(r.dir))
	shortOfInodes := space.Inodes > 0 && space.FreeInodes <= leaveInodes
	if err != nil || space.FreeBytes < leaveBytes+pieceSize || shortOfInodes {
		return false, false
	}
	if err := os.MkdirAll(r.dir, 0o700); err != nil {
		return false, false
	}
	if err := Allocate(r.path(r.pieces), pieceSize); err != nil {
		_ = os.Remove(r.path(r.pieces)) // If this fails, the next try completes the file.
		return false, false
	}
	r.pieces++
	return false, true
}

// Retry calls write, which must be safe to repeat. For as long as that fails on a
// full disk, it lets go of a piece of the reserve and calls it again at once.
func (r *Reserve) Retry(write func() error) error {
	for {
		err := write()
		if err == nil || r == nil {
			return err
		}
		// Another process's error, or one that a library has turned into text, does not say what it is.
		noRoom := IsNoRoom(err) || r.DiskIsFull()
		if !noRoom || !r.release() {
			return err
		}
	}
}

// MakeRoom lets go of enough for a small file, if the disk is full. It is for a write that cannot be repeated.
func (r *Reserve) MakeRoom() {
	if r != nil && r.DiskIsFull() {
		r.release()
	}
}

// DiskIsFull reports whether even a small file may not fit on the disk.
func (r *Reserve) DiskIsFull() bool {
	space, err := SpaceAt(r.dir)
	return err == nil && space.IsFull()
}

// release removes one piece, and reports whether there was one.
func (r *Reserve) release() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.pieces == 0 {
		return false
	}
	r.pieces--
	// XFS frees a removed file's blocks only later. If either call fails, the write does too, and the next piece is tried.
	_ = os.Truncate(r.path(r.pieces), 0)
	_ = os.Remove(r.path(r.pieces))
	loop.Notify(r.drawn)
	return true
}
