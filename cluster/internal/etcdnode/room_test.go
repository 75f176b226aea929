package etcdnode

import (
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"golang.org/x/sys/unix"

	"muster/internal/testing/expect"
)

// smallDisk mounts a file system of the test's own.
func smallDisk(t *testing.T) string {
	dir := t.TempDir()
	err := unix.Mount("muster-test", dir, "tmpfs", 0, "size=200m,nr_inodes=200,mode=700")
	expect.SkipUnless(t, !errors.Is(err, os.ErrPermission), "root, to mount a tmpfs")
	expect.NoError(t, err)
	t.Cleanup(func() { expect.NoError(t, unix.Unmount(dir, unix.MNT_DETACH)) })
	return dir
}

// hoard takes every block and inode of a disk.
func hoard(disk string) {
	for err := error(nil); err == nil; {
		var file *os.File
		file, err = os.CreateTemp(disk, "hoard")
		file.Close()
	}
	paths, _ := filepath.Glob(filepath.Join(disk, "hoard*"))
	file, _ := os.OpenFile(paths[0], os.O_WRONLY|os.O_APPEND, 0)
	defer file.Close()
	for err := error(nil); err == nil; {
		_, err = file.Write(make([]byte, 64<<10))
	}
}

// warnings is a log whose records can be waited for.
type warnings chan string

func (w warnings) Write(record []byte) (int, error) {
	select {
	case w <- string(record):
	default:
	}
	return len(record), nil
}

func startOn(t *testing.T, disk string, log *slog.Logger) *Server {
	config := plainConfig(t, "a")
	config.Dir = string(DirIn(disk))
	config.SnapshotCount = 20
	etcd, err := launch(config, nil, log)
	expect.NoError(t, err)
	t.Cleanup(etcd.Stop)
	etcd.CampaignIfAlone(t.Context())
	<-etcd.Ready()
	return etcd
}

// Any write of etcd's that failed would end the test's process. These tests also hold etcd to the messages that onStep goes by.
func TestEtcdTakesSnapshotsOnADiskWithNothingFree(t *testing.T) {
	disk := smallDisk(t)
	etcd := startOn(t, disk, discard)
	hoard(disk)
	for i := range 100 {
		_, err := etcd.Client().Put(t.Context(), fmt.Sprint(i), strings.Repeat("x", 10<<10))
		expect.NoError(t, err)
	}

	log, err := inspectLog(DirIn(disk).walPath())
	expect.NoError(t, err)
	if log.Snapshot == 0 {
		t.Error("etcd has taken no snapshot")
	}
}

func TestEtcdWaitsForRoomInPlaceOfFailing(t *testing.T) {
	disk := smallDisk(t)
	warned := make(warnings, 100)
	etcd := startOn(t, disk, slog.New(slog.NewTextHandler(warned, nil)))
	expect.NoError(t, etcd.Defragment())
	hoard(disk)

	var writing sync.WaitGroup
	defer writing.Wait()
	writing.Go(func() {
		for i := range 5 * segmentSize / 2 >> 20 {
			if _, err := etcd.Client().Put(t.Context(), fmt.Sprint(i), strings.Repeat("x", 1<<20)); err != nil {
				t.Error(err)
			}
		}
	})
	for !strings.Contains(<-warned, "stores nothing until it has room") {
		hoard(disk)
	}

	paths, _ := filepath.Glob(filepath.Join(disk, "hoard*"))
	for _, path := range paths {
		expect.NoError(t, os.Remove(path))
	}
}
