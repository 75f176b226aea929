package etcdnode

import (
	"os"
	"path/filepath"

	"go.etcd.io/etcd/server/v3/storage/wal"

	"muster/internal/base/durable"
	"muster/internal/base/privatefile"
)

// SetAside gives a directory one of these suffixes. Damaged data has its own, so
// that an ordinary change of members does not replace it.
const (
	RetiredSuffix = ".retired"
	DamagedSuffix = ".damaged"
)

// Dir is the path of etcd's data directory.
type Dir string

// DirIn returns the directory of etcd within a node's data directory.
func DirIn(dataDir string) Dir { return Dir(filepath.Join(dataDir, "etcd")) }

func (d Dir) walPath() string      { return filepath.Join(string(d), "member", "wal") }
func (d Dir) databasePath() string { return filepath.Join(string(d), "member", "snap", "db") }
func (d Dir) logMark() logMark     { return logMark(filepath.Join(string(d), "logged")) }

// HasData reports whether there is a raft log, or should be one. A database alone
// does not count, because an etcd that was not admitted leaves one.
func (d Dir) HasData() bool { return wal.Exist(d.walPath()) || d.logMark().read() > 0 }

// Check returns an error if the directory has data that etcd must not be started on.
func (d Dir) Check() error {
	if !d.HasData() {
		return nil
	}
	if _, err := d.Inspect(); err != nil {
		return d.fatalError(err.Error())
	}
	return nil
}

// DamageMark returns the path of an empty file which says that the data beside it
// was outvoted. It keeps a restart from clearing the verdict, and is set aside with the data.
func (d Dir) DamageMark() string { return filepath.Join(string(d), "damaged") }

// MarkDamaged creates the DamageMark.
func (d Dir) MarkDamaged() error { return privatefile.ReplaceDurably(d.DamageMark(), nil) }

// IsMarkedDamaged reports whether the DamageMark exists.
func (d Dir) IsMarkedDamaged() bool {
	_, err := os.Stat(d.DamageMark())
	return err == nil
}

// SetAside renames the directory of a member that has left etcd. It replaces the
// last directory that was set aside with the same suffix.
func (d Dir) SetAside() error {
	aside := string(d) + RetiredSuffix
	if d.IsMarkedDamaged() {
		aside = string(d) + DamagedSuffix
	}
	if err := os.RemoveAll(aside); err != nil {
		return err
	}
	return durable.Rename(string(d), aside)
}
