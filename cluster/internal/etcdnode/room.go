package etcdnode

import (
	"context"
	"errors"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"go.etcd.io/etcd/server/v3/etcdserver"
	"go.etcd.io/etcd/server/v3/storage/wal"

	"muster/internal/base/diskroom"
	"muster/internal/base/loop"
	"muster/store"
)

// A write that fails ends etcd's process, and a task can fill the disk at any moment. So etcd
// writes only to blocks that are already allocated: those of the log's last file, of the two
// files that come next, and past the end of the database. Each time that it begins a log
// file, room for another is allocated before it goes on. If there is none, it waits.

const (
	// segmentSize is the size past which etcd begins another file of its log.
	segmentSize = 8 << 20
	// segmentRoom is what a file of the log is given. etcd looks at the size only after a write.
	segmentRoom = segmentSize + store.MaxTxnBytes
	// databaseRoom is what is allocated past the end of the database. It holds what a file of the log can bring.
	databaseRoom = 24 << 20

	// roomPollInterval is how often an etcd that waits for room tries again.
	roomPollInterval = 50 * time.Millisecond
	// lowReserveTimeout is how long writes wait for a low reserve to be refilled, before they are refused.
	lowReserveTimeout = 3 * time.Second
)

// etcd has no other way to set this. With its own 64 MB, three files would take most of a small disk.
func init() { wal.SegmentSizeBytes = segmentSize }

// nextSegments are the files that etcd takes in turn for its log. It uses them as they are if they exist.
var nextSegments = []string{"0.tmp", "1.tmp"}

// These are the messages that etcd logs at the steps which bear on its room. Its log is its only way to tell of them.
const (
	stepNewSegment       = "created a new WAL segment"
	stepDefragmented     = "finished defragmenting directory"
	stepSnapshotReceived = "saved database snapshot to disk"
	stepSnapshotOpened   = "restored lease store"
	stepSnapshotBegins   = "triggering snapshot"
	stepSnapshotSaved    = "saved snapshot to disk"
)

// room keeps disk allocated for one etcd.
type room struct {
	dir     Dir
	reserve *diskroom.Reserve
	sink    *snapSink
	log     *slog.Logger
	server  atomic.Pointer[etcdserver.EtcdServer] // nil until etcd has started

	ctx         context.Context // ends when etcd is to stop, and so must not wait for room
	stopWaiting context.CancelFunc
}

func newRoom(dir Dir, reserve *diskroom.Reserve, log *slog.Logger) (*room, error) {
	sink, err := newSnapSink(dir)
	if err != nil {
		return nil, err
	}
	r := &room{dir: dir, reserve: reserve, sink: sink, log: log}
	r.ctx, r.stopWaiting = context.WithCancel(context.Background())
	return r, nil
}

// prepare allocates what it can, without waiting. An etcd with too little room may still take the stop that frees some.
func (r *room) prepare() {
	if err := errors.Join(r.allocate(), r.reserve.Retry(r.sink.link)); err != nil {
		r.log.Warn("cannot allocate disk ahead for etcd", "error", err)
	}
}

// close takes back for the next start what etcd has freed as it stopped.
func (r *room) close() {
	r.stopWaiting()
	r.sink.close()
	_ = r.dir.allocate() // The next start tries again.
}

// onStep is called on etcd's own goroutines, with each message that it logs.
func (r *room) onStep(message string) {
	switch message {
	case stepNewSegment, stepDefragmented, stepSnapshotOpened:
		r.await(r.ctx)
	case stepSnapshotReceived:
		r.reserve.MakeRoom() // for the small file that follows the leader's database
	case stepSnapshotBegins:
		server := r.server.Load()
		if server == nil || !r.sink.divert(server.Term(), server.AppliedIndex()) {
			r.reserve.MakeRoom()
		}
	case stepSnapshotSaved:
		r.sink.restore()
	}
}

// allocate gives etcd's files all that they are to have, from the reserve if it must.
func (r *room) allocate() error { return r.reserve.Retry(r.dir.allocate) }

// await is allocate, repeated for as long as the disk has no room, or until ctx ends.
func (r *room) await(ctx context.Context) {
	err := r.allocate()
	if diskroom.IsNoRoom(err) {
		r.log.Warn("the disk is full, so this member stores nothing until it has room; tasks keep running", "error", err)
	}
	for diskroom.IsNoRoom(err) && loop.Sleep(ctx, roomPollInterval) {
		err = r.allocate()
	}
	if err != nil && ctx.Err() == nil {
		r.log.Warn("cannot allocate disk ahead for etcd", "error", err)
	}
}

// allocate sees to the files in the order in which etcd will need them. It does nothing before etcd has a log.
func (d Dir) allocate() error {
	entries, _ := os.ReadDir(d.walPath()) // etcd says what is wrong with a log that cannot be read.
	entries = slices.DeleteFunc(entries, func(entry fs.DirEntry) bool { return !strings.HasSuffix(entry.Name(), ".wal") })
	if len(entries) == 0 {
		return nil
	}
	if err := diskroom.Allocate(filepath.Join(d.walPath(), entries[len(entries)-1].Name()), segmentRoom); err != nil {
		return err
	}

	database, err := os.Stat(d.databasePath())
	if err != nil {
		return err
	}
	if err := diskroom.Allocate(d.databasePath(), database.Size()+databaseRoom); err != nil {
		return err
	}

	for _, name := range nextSegments {
		if err := diskroom.Allocate(filepath.Join(d.walPath(), name), segmentRoom); err != nil {
			return err
		}
	}
	return nil
}

// TrimSpares gives back the disk of unused log files that are larger than they need be. etcd must not be running.
func (d Dir) TrimSpares() {
	for _, name := range nextSegments {
		path := filepath.Join(d.walPath(), name)
		if info, err := os.Stat(path); err == nil && info.Size() > segmentRoom {
			_ = os.Truncate(path, segmentRoom) // If this fails, the file serves as it is.
		}
	}
}

// HasRoom reports false if the disk that is left should be kept for stops and statuses.
// A task that has filled the disk is soon stopped, so it waits a moment for that.
func (s *Server) HasRoom() bool {
	for {
		since := s.room.reserve.LowSince()
		if since.IsZero() {
			return true
		}
		if time.Since(since) > lowReserveTimeout {
			return false
		}
		time.Sleep(roomPollInterval)
	}
}
