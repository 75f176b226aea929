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

// A keeper that the agent before left running may be an older build, which
// would pass over what it does not know in a request. So it becomes the agent's
// own. By exec it stays the tasks' parent, and adopts them with their exit codes.

// upgradePatience is how long the keeper waits for a quiet moment, and half of how long the agent waits for it.
const upgradePatience = 2 * time.Second

func (k *keeper) Upgrade(_ context.Context, req *pb.UpgradeRequest) (*pb.UpgradeResponse, error) {
	own, _ := os.Stat("/proc/self/exe") // nil is not the same file
	next, err := os.Stat(req.Program)
	if err != nil || os.SameFile(own, next) {
		return &pb.UpgradeResponse{}, err
	}
	for began := time.Now(); time.Since(began) < upgradePatience; time.Sleep(time.Millisecond) {
		if k.unrecorded.TryLock() {
			defer k.unrecorded.Unlock()
			break
		}
	}
	return nil, syscall.Exec(req.Program, os.Args, os.Environ())
}

func (c *Client) upgrade(ctx context.Context) error {
	if unixsock.Listener(socketPath(c.dataDir)) == 0 {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, 2*upgradePatience)
	defer cancel()
	// With no answer, it was on its way out.
	if _, err := c.Upgrade(ctx, &pb.UpgradeRequest{Program: fmt.Sprintf("/proc/%d/exe", os.Getpid())}); status.Code(err) == codes.Unknown {
		return fmt.Errorf("the keeper cannot become this build: %s; kill it, which harms no task, and start again", status.Convert(err).Message())
	}
	return nil
}
