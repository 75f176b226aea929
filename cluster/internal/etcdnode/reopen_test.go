package etcdnode

import (
	"fmt"
	"path/filepath"
	"strings"
	"testing"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/server/v3/storage/wal"

	"muster/internal/testing/expect"
)

// The disk is small enough for each start to cut the log back, and the first file is longer than any that etcd now makes.
func TestALogLosesNothingAsItIsCutBackAndItsFilesGo(t *testing.T) {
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
