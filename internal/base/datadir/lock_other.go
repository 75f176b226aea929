//go:build !linux

package datadir

import "io/fs"

// Nodes run on Linux only, so elsewhere no directory is a node's.
func ownedByMe(fs.FileInfo) bool { return false }
