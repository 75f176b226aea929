package etcdnode

import (
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"go.etcd.io/etcd/client/pkg/v3/fileutil"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/server/v3/storage/wal"

	"golang.org/x/sys/unix"

	"muster/internal/testing/expect"
)

// The disk is small enough for each start to keep the log's blocks, and the first file is longer than any that etcd now makes.
func TestALogLosesNothingAsItIsOpenedAndItsFilesGo(t *testing.T) {
	dir := DirIn(smallDisk(t))
	config := plainConfig(t, "a")
	config.Dir = string(dir)
	config.SnapshotCount = 20
	written := 0
	runOnce := func(puts int) {
		etcd, err := launch(config, nil, discard)
		expect.NoError(t, err)
		defer etcd.Stop()
		etcd.CampaignIfAlone(t.Context())
		<-etcd.Ready()

		found, err := etcd.Client().Get(t.Context(), "key", clientv3.WithPrefix(), clientv3.WithCountOnly())
		expect.NoError(t, err)
		if found.Count != int64(written) {
			t.Fatalf("%d of %d keys are left", found.Count, written)
		}
		for range puts {
			_, err := etcd.Client().Put(t.Context(), fmt.Sprint("key", written), strings.Repeat("x", 256<<10))
			expect.NoError(t, err)
			written++
		}
	}

	wal.SegmentSizeBytes = 4 * segmentSize
	t.Cleanup(func() { wal.SegmentSizeBytes = segmentSize })
	runOnce(50)
	wal.SegmentSizeBytes = segmentSize

	first, _ := filepath.Glob(dir.segmentPath("*.wal"))
	for _, puts := range []int{0, 45, 45, 1, 0} {
		_, err := dir.Inspect()
		expect.NoError(t, err)
		dir.TrimSpares()
		runOnce(puts)
	}
	if left, _ := filepath.Glob(first[0]); len(left) > 0 {
		t.Errorf("%s has not been removed", first[0])
	}
}

func TestALogKeepsItsBlocksAsItIsOpenedUnlessItsEndIsTorn(t *testing.T) {
	dir := DirIn(smallDisk(t))
	config := plainConfig(t, "a")
	config.Dir = string(dir)
	etcd, err := launch(config, nil, discard)
	expect.NoError(t, err)
	etcd.Stop()

	path := dir.lastSegment()
	end, length, ok := markCleanEnd(path)
	if !ok {
		t.Fatal("a log that was closed has no clean end")
	}
	// These are the calls that etcd makes.
	blocksAfterOpening := func() int64 {
		file, err := os.OpenFile(path, os.O_RDWR, 0)
		expect.NoError(t, err)
		defer file.Close()
		_, err = file.Seek(end, io.SeekStart)
		expect.NoError(t, err)
		dir.keepingLogBlocks(func() { err = fileutil.ZeroToEnd(file) })
		expect.NoError(t, err)
		var stat unix.Stat_t
		expect.NoError(t, unix.Fstat(int(file.Fd()), &stat))
		return stat.Blocks * 512
	}
	if kept := blocksAfterOpening(); kept < segmentRoom {
		t.Errorf("the log has kept %d of its %d bytes", kept, segmentRoom)
	}

	content, err := os.ReadFile(path)
	expect.NoError(t, err)
	content[length/2] = 1
	expect.NoError(t, os.WriteFile(path, content, 0o600))
	blocksAfterOpening()
	if content, _ = os.ReadFile(path); content[length/2] != 0 {
		t.Error("what a torn write had left is still there")
	}
}
