//go:build !windows

package cli

import (
	"path/filepath"

	"github.com/google/renameio/v2"
)

// createAtomically starts a file that only its owner can read, and that appears
// at path when CloseAtomicallyReplace succeeds. The caller must defer Cleanup.
func createAtomically(path string) (*renameio.PendingFile, error) {
	// A file that is made in its own directory takes that directory's group and ACLs.
	return renameio.NewPendingFile(path, renameio.WithTempDir(filepath.Dir(path)), renameio.WithPermissions(0o600))
}
