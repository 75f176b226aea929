package cluster

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"syscall"
	"time"

	"google.golang.org/grpc"

	"muster/cluster/internal/identity"
	"muster/internal/base/datadir"
	"muster/internal/base/loop"
	"muster/internal/base/unixsock"
	"muster/nodeagent"
)

// ShutdownSignal is the signal at which an agent's process is to close Config.Shutdown.
const ShutdownSignal = syscall.SIGUSR1

const (
	shutdownPollInterval = 100 * time.Millisecond
	// lockTimeout is how long Shutdown waits for a process that holds the data directory, and takes no calls.
	lockTimeout = 30 * time.Second
)

// Shutdown stops a node's tasks and its agent, for a shutdown of the host. An agent that runs does
// that itself. What it leaves, or all if there is none, is stopped by this process, without the cluster.
func Shutdown(ctx context.Context, config Config) error {
	dataDir, err := filepath.Abs(config.DataDir)
	if err != nil || !nodeagent.HasRun(dataDir) {
		return err
	}
	unlock, err := takeOver(ctx, dataDir)
	if err != nil {
		return err
	}
	defer unlock()
	if !isOwn(dataDir) {
		return nil // the files that this process would make there would lock the agent's user out
	}

	id, err := identity.Load(dataDir, config.Name, config.Log)
	if errors.Is(err, identity.ErrErased) {
		return nodeagent.Dismiss(dataDir)
	}
	if err != nil {
		return err
	}
	shutdown := make(chan struct{})
	close(shutdown)
	nodeagent.Describe(config.Info)
	err = nodeagent.Run(ctx, nodeagent.Config{
		DataDir:   dataDir,
		Name:      id.Name(),
		NodeID:    id.NodeID(),
		ClusterID: id.ClusterID(),
		Info:      config.Info,
		Shutdown:  shutdown,
		Leader:    noLeader,
		Log:       config.Log,
	})
	if err == nil && ctx.Err() == nil { // Otherwise some task may still run.
		return nodeagent.Dismantle(dataDir)
	}
	return err
}

// takeOver has the agent of a data directory shut down, and returns with the directory's lock.
func takeOver(ctx context.Context, dataDir string) (unlock func(), err error) {
	lastSeen := time.Now()
	for ctx.Err() == nil {
		if pid := unixsock.ListenerPID(datadir.SocketPath(dataDir)); pid != 0 {
			lastSeen = time.Now()
			if err := syscall.Kill(pid, ShutdownSignal); os.IsPermission(err) {
				return nil, fmt.Errorf("cannot signal the agent (pid %d): %w; run this as its user", pid, err)
			}
		}
		unlock, err = datadir.Lock(dataDir)
		if err == nil || time.Since(lastSeen) > lockTimeout {
			return unlock, err
		}
		loop.Sleep(ctx, shutdownPollInterval)
	}
	return nil, ctx.Err()
}

func isOwn(dir string) bool {
	var stat syscall.Stat_t
	err := syscall.Stat(filepath.Join(dir, "lock"), &stat)
	return err == nil && int(stat.Uid) == os.Geteuid()
}

func noLeader(ctx context.Context) (*grpc.ClientConn, error) {
	<-ctx.Done()
	return nil, ctx.Err()
}
