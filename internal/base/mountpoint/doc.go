// Package mountpoint tells whether the file system that a path belongs on is there.
//
// The directory on which a file system is yet to be mounted looks like any other. It is
// known by an entry in /etc/fstab, by a mount unit of systemd, by an automount, or because
// a [Guard] has seen a file system there before.
package mountpoint
