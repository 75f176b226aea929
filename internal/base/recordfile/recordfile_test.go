package recordfile

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	bolt "go.etcd.io/bbolt"
	bolterrors "go.etcd.io/bbolt/errors"
	"google.golang.org/protobuf/testing/protocmp"

	"muster/internal/testing/expect"
	"muster/pb"
)

func open(t *testing.T, path string) *File {
	f, err := Open(path, expect.Timeout)
	expect.NoError(t, err)
	t.Cleanup(func() { f.Close() })
	return f
}

func expectRecords(t *testing.T, f *File, prefix string, want map[string]*pb.Port) {
	t.Helper()
	got, err := Load[pb.Port](f, prefix)
	expect.NoError(t, err)
	if diff := cmp.Diff(want, got, protocmp.Transform()); diff != "" {
		t.Error(diff)
	}
}

func TestRecordsOutliveTheirWriter(t *testing.T) {
	path := filepath.Join(t.TempDir(), "db")
	port := &pb.Port{Static: 1}
	f := open(t, path)
	expect.NoError(t, f.Write(Put("a/before", port), Put("b/kept", port), Put("b/deleted", port), Put("c/after", port)))

	// A write holds the record as it was when Put was called.
	port.Static = 2
	replace := Put("b/kept", port)
	port.Static = 3
	expect.NoError(t, f.Write(replace, Delete("b/deleted"), Delete("b/never"), Put("b/empty", &pb.Port{})))
	expect.NoError(t, f.Close())
	expectRecords(t, open(t, path), "b/", map[string]*pb.Port{"kept": {Static: 2}, "empty": {}})
}

func TestWriteIsAllOrNothing(t *testing.T) {
	f := open(t, filepath.Join(t.TempDir(), "db"))
	for want, bad := range map[string]Write{
		"encoding bad": Put("bad", &pb.Port{Name: "\xff"}),
		"key required": Put("", &pb.Port{}),
	} {
		expect.Contains(t, fmt.Sprint(f.Write(Put("good", &pb.Port{}), bad)), want)
	}
	expectRecords(t, f, "", map[string]*pb.Port{})
}

func TestDamagedRecordIsNamed(t *testing.T) {
	path := filepath.Join(t.TempDir(), "db")
	f := open(t, path)
	expect.NoError(t, f.Write(Write{key: "torn", value: []byte{0xff}}))
	_, err := Load[pb.Port](f, "")
	expect.Contains(t, fmt.Sprint(err), "torn", path)
}

func TestFileCanBeOpenOnlyOnce(t *testing.T) {
	path := filepath.Join(t.TempDir(), "db")
	open(t, path)
	if _, err := Open(path, time.Millisecond); !errors.Is(err, bolterrors.ErrTimeout) {
		t.Errorf("got %v, want a timeout", err)
	}
}

func TestNewerFormatIsRefusedAndLeftAlone(t *testing.T) {
	path := filepath.Join(t.TempDir(), "db")
	f := open(t, path)
	expect.NoError(t, f.db.Update(func(tx *bolt.Tx) error {
		_, err := tx.CreateBucket([]byte("format 2"))
		return err
	}))
	expect.NoError(t, f.Close())
	before, err := os.ReadFile(path)
	expect.NoError(t, err)

	for range 2 { // The first refusal must close the file.
		_, err = Open(path, time.Millisecond)
		expect.Contains(t, fmt.Sprint(err), path, "format 2", "install a newer muster")
	}
	if after, _ := os.ReadFile(path); !bytes.Equal(before, after) {
		t.Error("the file was changed")
	}
}
