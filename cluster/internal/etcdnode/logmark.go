package etcdnode

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
	"time"

	"go.etcd.io/etcd/server/v3/etcdserver"

	"muster/internal/base/loop"
)

// markInterval is how often the mark is raised while the log grows.
const markInterval = time.Second

// logMark is the path of a file that holds the index of an entry which etcd's log is
// known to have had on disk. A log that ends before that entry is damaged, which the
// log alone cannot show. No crash makes a mark wrong, however old it is, so the file
// needs no fsync, and may be missing.
type logMark string

// read returns 0 if there is no mark.
func (m logMark) read() uint64 {
	text, _ := os.ReadFile(string(m))
	index, err := strconv.ParseUint(strings.TrimSpace(string(text)), 10, 64)
	if err != nil {
		return 0
	}
	return index
}

// raise moves the mark up to index. It writes in place, because that works on a full disk too.
func (m logMark) raise(index uint64) error {
	// A member that starts applies its log again, so its index may be below the mark.
	if index <= m.read() {
		return nil
	}

	file, err := os.OpenFile(string(m), os.O_WRONLY|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	_, err = fmt.Fprintf(file, "%020d\n", index)
	return errors.Join(err, file.Close())
}

// follow raises the mark as the log grows, until ctx ends.
func (m logMark) follow(ctx context.Context, server *etcdserver.EtcdServer) {
	var marked uint64
	for loop.Sleep(ctx, loop.UntilNextTick(markInterval)) {
		applied := server.AppliedIndex()
		if applied <= marked || server.Lead() == 0 {
			continue
		}

		// An entry may be applied before it is logged. But raft logs one batch before it takes the
		// next, and this read is answered in a later batch, so once it returns the entry is on disk.
		if err := server.LinearizableReadNotify(ctx); err != nil {
			continue
		}
		if err := m.raise(applied); err == nil {
			marked = applied
		}
	}
}
