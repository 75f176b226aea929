package nodeagent

import (
	"math"

	"golang.org/x/sys/unix"
)

// A disk is under pressure when less than a fiftieth of it is free, and also less than this.
const (
	minFreeBytes  = 256 << 20
	minFreeInodes = 1000
)

// diskSize returns the MiB of the file system that a directory is on.
func diskSize(dir string) uint32 {
	var disk unix.Statfs_t
	_ = unix.Statfs(dir, &disk) // if this fails the size is zero, and the node takes no job that reserves disk
	return uint32(min(disk.Blocks*uint64(disk.Bsize)>>20, math.MaxUint32))
}

// diskPressure says what the file system of a directory is short of, or returns "". One that
// was under pressure must free half as much again, so that a node at the edge does not flap.
func diskPressure(dir string, wasUnderPressure bool) string {
	var disk unix.Statfs_t
	if err := unix.Statfs(dir, &disk); err != nil {
		return ""
	}
	isShort := func(free, total, minFree uint64) bool {
		threshold := min(minFree, total/50)
		if wasUnderPressure {
			threshold += threshold / 2
		}
		return free < threshold
	}

	blockSize := uint64(disk.Bsize)
	if isShort(disk.Bavail*blockSize, disk.Blocks*blockSize, minFreeBytes) {
		return "the disk of its data directory is nearly full"
	}
	if isShort(disk.Ffree, disk.Files, minFreeInodes) {
		return "the disk of its data directory is nearly out of inodes"
	}
	return ""
}
