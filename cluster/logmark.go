package cluster

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"go.etcd.io/etcd/server/v3/etcdserver"

	"muster/internal/base/loop"
)

// markInterval is how often the mark follows a log that grows.
const markInterval = time.Second

// logMark is the path of a file that names an entry which etcd's log is known to have held on disk.
// A log that ends before it is damaged, which the log alone cannot show. No crash
// makes the mark wrong, however old it is, so it needs no fsync, and may be missing.
type logMark string

func markIn(etcdDir string) logMark { return logMark(filepath.Join(etcdDir, "logged")) }

// read returns 0 if there is no mark.
func (m logMark) read() uint64 {
	text, _ := os.ReadFile(string(m))
	index, err := strconv.ParseUint(strings.TrimSpace(string(text)), 10, 64)
	if err != nil {
		return 0
	}
	return index
}

// raise writes in place, which a full disk allows too.
func (m logMark) raise(index uint64) error {
	if index <= m.read() { // a member that starts applies its log again
		return nil
	}
	file, err := os.OpenFile(string(m), os.O_WRONLY|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	_, err = fmt.Fprintf(file, "%020d\n", index)
	return errors.Join(err, file.Close())
}

// follow keeps the mark up with the log until ctx ends. An entry may be applied before it is
// logged, but raft logs one batch before it takes the next, and a later read is answered in a later batch.
func (m logMark) follow(ctx context.Context, server *etcdserver.EtcdServer) {
	for marked := uint64(0); loop.Sleep(ctx, loop.Beat(markInterval)); {
		applied := server.AppliedIndex()
		if applied > marked && server.Lead() != 0 && server.LinearizableReadNotify(ctx) == nil && m.raise(applied) == nil {
			marked = applied
		}
	}
}
