package keeper

import (
	"errors"
	"log/slog"
	"os"
	"syscall"
	"time"

	"muster/internal/base/unixsock"
	"muster/nodeagent/internal/cgroup"
)

// KillLeftovers kills the tasks that a node has left behind, and removes their cgroups.
// It first waits for the node's keeper to exit, which must be ephemeral or dead.
func KillLeftovers(dataDir string) error { return adoptAndStop(dataDir, 0) }

// Shutdown ends the keeper of a node that has left its cluster, and all of its tasks.
func Shutdown(dataDir string) error {
	if pid := unixsock.ListenerPID(socketPath(dataDir)); pid > 0 {
		_ = syscall.Kill(pid, syscall.SIGTERM) // It may have exited by itself.
	}
	return adoptAndStop(dataDir, shutdownGrace)
}

// adoptAndStop acts as the node's keeper for just long enough to stop its tasks.
func adoptAndStop(dataDir string, grace time.Duration) error {
	if _, err := os.Stat(recordsPath(dataDir)); errors.Is(err, os.ErrNotExist) {
		return nil
	}
	k, err := open(dataDir, cgroup.Find, slog.New(slog.DiscardHandler))
	if err != nil {
		return err
	}
	defer k.close()
	k.stopAll(grace)
	return nil
}
