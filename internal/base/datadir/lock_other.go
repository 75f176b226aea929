//go:build !linux

package datadir

import "io/fs"

// ownedByCurrentUser is always false here. Nodes run on Linux only, so no
// directory is a node's.
func ownedByCurrentUser(fs.FileInfo) bool { return false }
