package etcdnode

import (
	"context"
	"errors"
	"io"
	"os"
	"time"

	"go.etcd.io/etcd/client/pkg/v3/fileutil"
	"go.etcd.io/etcd/server/v3/storage/wal"
	"go.etcd.io/etcd/server/v3/storage/wal/walpb"

	"muster/internal/base/diskroom"
	"muster/internal/base/loop"
)

// As etcd opens its log, it cuts the last file back to its records, and then asks for the blocks of the
// rest again. If a task has taken them in between, that ends the process. So on a disk with little
// room the file is cut back beforehand. etcd then asks for nothing, and the asking that follows can wait.

const (
	// tightDisk is the free space below which that is done.
	tightDisk = 256 << 20
	// reopenTimeout is how long a start waits for all of its room. The agent stops a task that fills the disk in less.
	reopenTimeout = 5 * time.Second
	// leastRoom is what the log must have ahead of it for a start and a stop.
	leastRoom = 1 << 20
)

// trimLog cuts the unused end off the last file of the log, and returns the length that is left. It
// returns zero if it has left the file alone, as it does one that ends in a torn write. etcd must not be running.
func (d Dir) trimLog() int64 {
	path := d.lastSegment()
	if path == "" || d.checkFree(tightDisk) == nil {
		return 0
	}
	file, err := os.OpenFile(path, os.O_RDWR, 0)
	if err != nil {
		return 0
	}
	defer file.Close()

	decoder := wal.NewDecoder(fileutil.NewFileReader(file))
	var record walpb.Record
	for err == nil {
		err = decoder.Decode(&record)
		if err == nil && record.GetType() == wal.CrcType {
			decoder.UpdateCRC(record.GetCrc())
		}
	}
	end := decoder.LastOffset()
	if !errors.Is(err, io.EOF) || end == 0 || file.Truncate(end) != nil {
		return 0
	}
	return end
}

// regainLog gives a file that trimLog has cut its room again. etcd has opened it, and has yet to write.
func (r *room) regainLog() {
	if r.trimmedTo == 0 {
		return
	}
	ctx, cancel := context.WithTimeout(r.ctx, reopenTimeout)
	defer cancel()

	path := r.dir.lastSegment()
	size := max(segmentRoom, r.trimmedTo+leastRoom)
	for diskroom.IsNoRoom(diskroom.Allocate(path, size)) {
		if !loop.Sleep(ctx, roomPollInterval) {
			_ = r.reserve.Retry(func() error { return diskroom.Allocate(path, r.trimmedTo+leastRoom) }) // etcd tries its luck.
			return
		}
	}
	if r.trimmedTo < segmentSize {
		_ = os.Truncate(path, segmentSize) // A file that must grow with each write is only slower to sync.
	}
}
