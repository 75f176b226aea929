// Package datadir knows where a node's data directory is, and what commands
// need to find in it.
package datadir

import (
	"os"
	"path/filepath"
)

// System is the data directory of an agent that runs as root.
const System = "/var/lib/muster"

// Default returns this user's data directory. It is System for root, and for a
// user who has no home.
func Default() string {
	home, err := os.UserHomeDir()
	if os.Geteuid() == 0 || err != nil {
		return System
	}
	return filepath.Join(home, ".local", "state", "muster")
}

// SocketPath returns the path of the socket on which a node takes commands.
func SocketPath(dir string) string { return filepath.Join(dir, "muster.sock") }

// EtcdEndpointPath returns the path of the file that holds the node's endpoint for etcdctl.
func EtcdEndpointPath(dir string) string { return filepath.Join(dir, "etcd-endpoint") }

// DevPattern matches the directory that each `muster dev` cluster has in the
// temporary directory. Its nodes' data directories are inside.
const DevPattern = "muster-dev-*"

// DevClusters returns the directories of this user's `muster dev` clusters, running or not.
func DevClusters() []string {
	entries, _ := os.ReadDir(os.TempDir()) // What cannot be read holds no cluster of this user's.
	var dirs []string
	for _, entry := range entries {
		matches, _ := filepath.Match(DevPattern, entry.Name()) // The pattern is valid.
		if !matches || !entry.IsDir() {
			continue
		}
		if info, err := entry.Info(); err == nil && ownedByCurrentUser(info) {
			dirs = append(dirs, filepath.Join(os.TempDir(), entry.Name()))
		}
	}
	return dirs
}
