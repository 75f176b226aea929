package keeper

import (
	"context"
	"crypto/sha256"
	"fmt"
	"time"

	"muster/pb"
)

// This file hands the cgroups of a systemd service back and forth, so that systemd can always start the agent again.

// releaseTimeout is how long an agent that is exiting waits for its keeper to release the cgroups.
const releaseTimeout = 5 * time.Second

// cgroupRootName returns the name of the node's cgroup.Root. Nodes may share a host.
func cgroupRootName(dataDir string) string {
	return fmt.Sprintf("muster-%.6x", sha256.Sum256([]byte(dataDir)))
}

// ReleaseCgroups is called by an agent that is about to exit. systemd may start
// the next one at once, which would be too soon for releaseIfUnattached.
func (k *keeper) ReleaseCgroups(context.Context, *pb.ReleaseCgroupsRequest) (*pb.ReleaseCgroupsResponse, error) {
	k.handover.Lock()
	defer k.handover.Unlock()
	return &pb.ReleaseCgroupsResponse{}, k.cgroups.Release()
}

// releaseIfUnattached releases the cgroups after an agent has gone, or has never come.
func (k *keeper) releaseIfUnattached() {
	k.handover.Lock()
	defer k.handover.Unlock()
	k.mu.Lock()
	agentGone := k.mayExit && k.attached == 0
	k.mu.Unlock()
	if !agentGone {
		return
	}
	if err := k.cgroups.Release(); err != nil {
		k.log.Error("cannot release the service's cgroups", "error", err)
	}
}

// reclaimCgroups puts the tasks' limits back. The caller has counted its agent as attached.
func (k *keeper) reclaimCgroups() {
	k.handover.Lock()
	defer k.handover.Unlock()
	if err := k.cgroups.Reclaim(); err != nil {
		k.log.Error("cannot restore the tasks' limits", "error", err)
	}
}

// releaseCgroups has the keeper release its cgroups, if they are inside the agent's service.
func (c *Client) releaseCgroups() {
	if !c.inService {
		return
	}
	ctx, cancel := context.WithTimeout(context.Background(), releaseTimeout)
	defer cancel()
	_, _ = c.ReleaseCgroups(ctx, &pb.ReleaseCgroupsRequest{}) // The keeper tries again when the agent is gone.
}
