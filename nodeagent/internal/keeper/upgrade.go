package keeper

import (
	"context"
	"fmt"
	"os"
	"syscall"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"muster/internal/base/unixsock"
	"muster/pb"
)

const (
	// quiesceTimeout is how long the keeper waits for a moment at which an exec would lose nothing.
	quiesceTimeout = 2 * time.Second
	// upgradeTimeout is how long the agent waits for the keeper to come back as its own build.
	upgradeTimeout = 2 * quiesceTimeout
)

// Upgrade replaces the keeper with the given executable, unless it runs that
// one already. The exec breaks the connection, so the client repeats the call,
// and the new build answers it.
func (k *keeper) Upgrade(_ context.Context, req *pb.UpgradeRequest) (*pb.UpgradeResponse, error) {
	wanted, err := os.Stat(req.Program)
	if err != nil {
		return nil, err
	}
	if running, err := os.Stat("/proc/self/exe"); err == nil && os.SameFile(running, wanted) {
		return &pb.UpgradeResponse{}, nil
	}

	resume := k.quiesce()
	defer resume() // This runs only if the exec fails.
	return nil, syscall.Exec(req.Program, os.Args, os.Environ())
}

// quiesce waits until all exits and output that the keeper has read are on disk,
// and holds back further ones until resume is called. After quiesceTimeout it gives up and returns all the same.
func (k *keeper) quiesce() (resume func()) {
	deadline := time.Now().Add(quiesceTimeout)
	for time.Now().Before(deadline) {
		if k.unrecorded.TryLock() {
			return k.unrecorded.Unlock
		}
		time.Sleep(time.Millisecond)
	}
	return func() {}
}

// upgradeKeeper has a keeper that is already running become this process's build.
func (c *Client) upgradeKeeper(ctx context.Context) error {
	if unixsock.ListenerPID(socketPath(c.dataDir)) == 0 {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, upgradeTimeout)
	defer cancel()
	_, err := c.Upgrade(ctx, &pb.UpgradeRequest{Program: fmt.Sprintf("/proc/%d/exe", os.Getpid())})

	// An error from the keeper's own handler has the code Unknown. A keeper that
	// does not answer at all was about to exit, and attach will start a new one.
	if status.Code(err) == codes.Unknown {
		return fmt.Errorf("the keeper cannot become this build: %s; kill it, which harms no task, and start again",
			status.Convert(err).Message())
	}
	return nil
}
