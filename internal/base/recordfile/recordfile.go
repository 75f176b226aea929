// Package recordfile keeps protobuf records by key in one local file. A write
// is on disk when it returns, and concurrent writes share an fsync.
//
// The file is a bbolt database, and not a file for each record that is replaced
// by a rename. A task's start waits for its record, and with a file for each, a
// thousand starts at once would wait for a thousand fsyncs. Several records can
// also change together, all or none.
//
// The file keeps room allocated past its end, so that it can still be written when the disk is full.
package recordfile

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"syscall"
	"time"

	bolt "go.etcd.io/bbolt"
	"google.golang.org/protobuf/proto"

	"muster/internal/base/diskroom"
	"muster/internal/base/durable"
	"muster/internal/base/groupcommit"
)

// bucket holds every record. Its name states the file's format.
var bucket = []byte("format 1")

// headroom is the least that is kept allocated past the pages in use. The file takes twice that at a time.
const headroom = 1 << 20

// File is an open record file. Only one process can hold it.
type File struct {
	db        *bolt.DB
	writes    groupcommit.Batcher[Write]
	allocated int64 // how many bytes of the file are known to have their blocks; only transactions use this
}

// Write puts or deletes one record.
type Write struct {
	key   string
	value []byte // nil deletes
	err   error  // from encoding the record; File.Write returns it
}

// Put returns the write that stores record as it is now.
func Put(key string, record proto.Message) Write {
	// An empty record must not encode as nil, which would delete it.
	value, err := proto.MarshalOptions{}.MarshalAppend([]byte{}, record)
	return Write{key: key, value: value, err: err}
}

// Delete returns the write that removes a record.
func Delete(key string) Write { return Write{key: key} }

// Open opens or creates a file. It waits up to timeout for another process to close it.
func Open(path string, timeout time.Duration) (*File, error) {
	db, err := bolt.Open(path, 0o600, &bolt.Options{
		Timeout:        timeout,
		NoFreelistSync: true,
		FreelistType:   bolt.FreelistMapType,
		OpenFile:       openInPlace,
	})
	if errors.Is(err, syscall.ENOMEM) {
		return nil, fmt.Errorf("cannot map %s into memory: %w; lift any limit on address space (`ulimit -v`, or LimitAS)", path, err)
	}
	if err != nil {
		return nil, fmt.Errorf("opening %s: %w", path, err)
	}
	// bbolt does not sync the directory in which it has made its file.
	if err := errors.Join(db.Update(ensureBucket), durable.SyncDir(filepath.Dir(path))); err != nil {
		return nil, errors.Join(fmt.Errorf("opening %s: %w", path, err), db.Close())
	}

	f := &File{db: db}
	f.writes.Flush = f.flush
	if info, err := os.Stat(path); err == nil {
		f.allocateAhead(info.Size())
	}
	return f, nil
}

func openInPlace(path string, flag int, mode os.FileMode) (*os.File, error) {
	file, err := os.OpenFile(path, flag, mode)
	diskroom.WriteInPlace(path)
	return file, err
}

// allocateAhead renews the headroom. On a full disk that is left to a later write, and this one uses what there is.
func (f *File) allocateAhead(used int64) {
	if used+headroom <= f.allocated {
		return
	}
	if err := diskroom.Allocate(f.db.Path(), used+2*headroom); err == nil {
		f.allocated = used + 2*headroom
	}
}

// ensureBucket makes the bucket in a new file, and refuses a file of a later format.
func ensureBucket(tx *bolt.Tx) error {
	newest, _ := tx.Cursor().Last()
	if newest != nil && !bytes.Equal(newest, bucket) {
		return fmt.Errorf("it has %s and this muster reads %s; install a newer muster", newest, bucket)
	}
	_, err := tx.CreateBucketIfNotExists(bucket)
	return err
}

// Close releases the file.
func (f *File) Close() error { return f.db.Close() }

// Write applies all of the writes or none.
func (f *File) Write(writes ...Write) error {
	for _, w := range writes {
		if w.err != nil {
			return fmt.Errorf("encoding %s: %w", w.key, w.err)
		}
	}
	if len(writes) == 0 {
		return nil
	}
	return f.writes.Do(writes...)
}

// flush commits the writes of all the callers that share an fsync.
func (f *File) flush(writes []Write) error {
	err := f.db.Update(func(tx *bolt.Tx) (err error) {
		f.allocateAhead(tx.Size())
		b := tx.Bucket(bucket)
		for _, w := range writes {
			if w.value == nil {
				err = errors.Join(err, b.Delete([]byte(w.key)))
			} else {
				err = errors.Join(err, b.Put([]byte(w.key), w.value))
			}
		}
		return err
	})
	if err != nil {
		return fmt.Errorf("writing %s: %w", f.db.Path(), err)
	}
	return nil
}

// Load returns the records whose keys have the prefix, by the rest of the key.
func Load[T any, M interface {
	*T
	proto.Message
}](f *File, prefix string) (map[string]M, error) {
	records := map[string]M{}
	err := f.db.View(func(tx *bolt.Tx) error {
		c := tx.Bucket(bucket).Cursor()
		for key, value := c.Seek([]byte(prefix)); key != nil && bytes.HasPrefix(key, []byte(prefix)); key, value = c.Next() {
			record := M(new(T))
			if err := proto.Unmarshal(value, record); err != nil {
				return fmt.Errorf("reading %s in %s: %w", key, f.db.Path(), err)
			}
			records[string(key[len(prefix):])] = record
		}
		return nil
	})
	return records, err
}
