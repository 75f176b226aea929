package identity

import (
	"errors"
	"os"
	"path/filepath"
	"strings"

	"muster/cluster/internal/etcdnode"
	"muster/pb"
)

// Erase deletes the keys of a node that has been removed, and every copy of the state that it has kept. It leaves
// a note in the place of the identity, so that a join token in the node's settings does not bring it back.
// It may be repeated, if it was cut short.
func Erase(dataDir string) error {
	leaveNote := func() error {
		return write(filepath.Join(dataDir, fileName), &pb.Identity{Format: format, Removed: true})
	}
	noteErr := leaveNote()
	restErr := eraseRest(dataDir)
	if noteErr != nil {
		noteErr = leaveNote() // A full disk has room now.
	}
	return errors.Join(noteErr, restErr)
}

func eraseRest(dataDir string) error {
	entries, err := os.ReadDir(dataDir)
	errs := []error{err}
	etcd := filepath.Base(string(etcdnode.DirIn(dataDir)))
	for _, entry := range entries {
		if name := entry.Name(); name == peerDir || name == etcd || strings.HasPrefix(name, etcd+".") {
			errs = append(errs, os.RemoveAll(filepath.Join(dataDir, name)))
		}
	}
	return errors.Join(errs...)
}
