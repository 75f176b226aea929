package etcdnode

import (
	"context"
	"errors"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"go.etcd.io/etcd/server/v3/etcdserver"

	"muster/internal/base/diskroom"
	"muster/internal/base/loop"
)

// A write that fails ends etcd's process, and a task can fill the disk at any moment. So etcd
// writes only to blocks that are already allocated: enough for the file of its log that it is
// writing and for one more, and for what those can add to the database.
//
// Each time that etcd begins a file, that room is renewed before it goes on. If the disk has none,
// the member is short: it takes only writes such as stops, for which it has a whole file left.
// If it is still short at the end of that file, it waits.

const (
	// roomPollInterval is how often a member that is short tries again.
	roomPollInterval = 100 * time.Millisecond
	// shortTimeout is how long writes wait for a member that has become short, before they are refused.
	shortTimeout = 5 * time.Second
)

// These are the messages that etcd logs at the steps which bear on its room. Its log is its only way to tell of them.
const (
	stepDatabaseOpened   = "opened backend db"
	stepLogCreated       = "starting local member"
	stepLogOpened        = "restarting local member"
	stepNewSegment       = "created a new WAL segment"
	stepNoNextSegment    = "failed to preallocate space when creating a new WAL"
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

	restoreSegmentSize func() // is called before etcd writes to its log

	ctx         context.Context // ends when etcd is to stop, and so must not wait for room
	stopWaiting context.CancelFunc
	renewing    sync.WaitGroup
	becameShort chan struct{}

	// etcd tries only once to get its next file, and fails when it needs that. Only a new start makes it try again.
	lacksNextSegment atomic.Bool
	mustRestart      chan struct{} // closed when it lacks that file, and the disk has room again

	mu         sync.Mutex                // held while files are allocated
	shortSince atomic.Pointer[time.Time] // nil while all is allocated
	onLastFile atomic.Bool               // the member has been short since etcd began to write to its current file
}

func newRoom(dir Dir, reserve *diskroom.Reserve, log *slog.Logger) (*room, error) {
	sink, err := newSnapSink(dir)
	if err != nil {
		return nil, err
	}
	dir.recoverSegments()
	for _, subdir := range dir.subdirs() {
		diskroom.WriteInPlace(subdir)
	}

	r := &room{dir: dir, reserve: reserve, sink: sink, log: log, becameShort: make(chan struct{}, 1), mustRestart: make(chan struct{})}
	r.ctx, r.stopWaiting = context.WithCancel(context.Background())
	_ = r.renew()                     // A member that is short may still take the stop that frees its disk.
	_ = reserve.Retry(dir.makeProbes) // etcd says so if it cannot write.
	r.restoreSegmentSize = sync.OnceFunc(dir.holdBackSegmentSize())
	return r, nil
}

// attach is called once etcd has started. A new member has no files before that,
// and etcd may have cut the last file of its log back as it opened it.
func (r *room) attach(server *etcdserver.EtcdServer) {
	r.server.Store(server)
	r.dir.removeProbes()
	err := errors.Join(r.renew(), r.reserve.Retry(r.sink.link))
	r.onLastFile.Store(r.shortSince.Load() != nil)
	if err != nil {
		r.log.Warn("cannot allocate disk ahead for etcd", "error", err)
	}
	r.renewing.Go(r.recoverFromShortages)
}

func (r *room) recoverFromShortages() {
	for {
		select {
		case <-r.becameShort:
		case <-r.ctx.Done():
			return
		}
		r.await()
		if r.lacksNextSegment.Load() && r.shortSince.Load() == nil {
			close(r.mustRestart)
			return
		}
	}
}

// detach is called before etcd is stopped.
func (r *room) detach() {
	r.stopWaiting()
	r.renewing.Wait()
	r.dir.holdSegments()
}

// close is called once etcd has stopped, or has failed to start.
func (r *room) close() {
	r.restoreSegmentSize()
	r.stopWaiting()
	r.sink.close()
	r.dir.recoverSegments()
}

// onStep is called on etcd's own goroutines, with each message that it logs.
func (r *room) onStep(message string) {
	switch message {
	case stepDatabaseOpened:
		if r.server.Load() == nil {
			_ = r.dir.makeProbes() // etcd has used some up, and is about to try again. It says so if it cannot write.
		}
	case stepLogCreated, stepLogOpened:
		r.restoreSegmentSize()
	case stepNewSegment:
		r.renewOrWait(r.onLastFile.Load())
		r.onLastFile.Store(r.shortSince.Load() != nil)
	case stepNoNextSegment:
		r.lacksNextSegment.Store(true)
		_ = r.renew() // It keeps shortSince.
		loop.Notify(r.becameShort)
	case stepDefragmented, stepSnapshotOpened:
		r.renewOrWait(true) // The database is a new file, with no room past its end.
	case stepSnapshotReceived:
		r.reserve.MakeRoom() // A small file follows the leader's database.
	case stepSnapshotBegins:
		server := r.server.Load()
		if server == nil || !r.sink.divert(server.Term(), server.AppliedIndex()) {
			r.reserve.MakeRoom()
		}
	case stepSnapshotSaved:
		r.sink.restore()
	}
}

// renewOrWait renews the room. If the disk has none and etcd cannot do without, it returns only once there is some.
func (r *room) renewOrWait(needed bool) {
	err := r.renew()
	switch {
	case err == nil:
	case needed && diskroom.IsNoRoom(err):
		r.log.Warn("the disk is full, so this member stores nothing until it has room; tasks keep running", "error", err)
		r.await()
	default:
		r.log.Warn("cannot allocate disk ahead for etcd", "error", err)
	}
}

// await renews the room again and again, until the member is no longer short or is to stop.
func (r *room) await() {
	for r.shortSince.Load() != nil && loop.Sleep(r.ctx, roomPollInterval) {
		_ = r.renew() // It keeps shortSince.
	}
}

// renew gives etcd's files all that they are to have, and notes whether the member is short.
func (r *room) renew() error {
	r.mu.Lock()
	defer r.mu.Unlock()

	err := r.dir.allocate()
	if err == nil && r.lacksNextSegment.Load() {
		err = r.dir.checkFree(2 * segmentSize)
	}
	if !diskroom.IsNoRoom(err) {
		r.shortSince.Store(nil)
		r.onLastFile.Store(false)
	} else if r.shortSince.CompareAndSwap(nil, new(time.Now())) {
		loop.Notify(r.becameShort)
	}
	return err
}

// MustRestart is closed when etcd must be stopped and started again, or it will fail for a disk that was full.
func (s *Server) MustRestart() <-chan struct{} { return s.room.mustRestart }

// HasRoom reports false if the room that is left should be kept for stops and statuses.
// A task that has filled the disk is soon stopped, so it waits a moment for that.
func (s *Server) HasRoom() bool {
	for {
		since := s.room.shortSince.Load()
		if since == nil {
			return true
		}
		if time.Since(*since) > shortTimeout {
			return false
		}
		time.Sleep(roomPollInterval)
	}
}
