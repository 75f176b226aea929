// Package privatefile replaces files that only their owner may read.
package privatefile

import (
	"path/filepath"

	"github.com/google/renameio/v2"

	"muster/internal/base/durable"
)

// Replace gives a file new content and the mode 0600, in one step. After a crash
// of the host, the file has either the old content or the new.
func Replace(path string, content []byte) error {
	// The temporary file stays beside its target, because it may hold a key.
	file, err := renameio.NewPendingFile(path, renameio.WithTempDir(filepath.Dir(path)), renameio.WithPermissions(0o600))
	if err != nil {
		return err
	}
	defer file.Cleanup() //nolint:errcheck // It has work to do only after a failure, which is the error to report.

	if _, err := file.Write(content); err != nil {
		return err
	}
	return file.CloseAtomicallyReplace()
}

// ReplaceDurably is like Replace, but returns only once the new content would survive a crash of the host.
func ReplaceDurably(path string, content []byte) error {
	if err := Replace(path, content); err != nil {
		return err
	}
	return durable.SyncDir(filepath.Dir(path))
}
