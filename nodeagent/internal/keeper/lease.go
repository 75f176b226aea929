package keeper

import (
	"context"
	"encoding/binary"
	"errors"
	"log/slog"
	"math"
	"os"
	"path/filepath"
	"sync"
	"time"

	"golang.org/x/sys/unix"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/types/known/durationpb"

	"muster/internal/base/loop"
	"muster/pb"
)

// The lease is the last time at which the node is known to have been in touch with the
// leader. The agent tells the keeper of each renewal, so that the keeper can stop a task
// with a disconnect lease on time whether the agent is frozen, dead or merely cut off.
//
// Both go by their memory, so a stalled disk stops no task. The agent also writes the lease
// to a file, for the next agent or keeper to begin with. The file holds the boot id and then
// an Uptime, as 8 big-endian bytes. A lease from before a reboot counts as none.

func leasePath(dataDir string) string { return filepath.Join(dataDir, "lease") }

// bootID returns the first 8 characters of the random id that the kernel draws at each boot.
var bootID = sync.OnceValues(func() (string, error) {
	id, err := os.ReadFile("/proc/sys/kernel/random/boot_id")
	return string(id[:min(len(id), 8)]), err
})

// Uptime returns the time since boot. Nobody can set this clock, and it runs on while the machine is suspended.
func Uptime() time.Duration {
	var now unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_BOOTTIME, &now) // Every supported kernel has this clock.
	return time.Duration(now.Nano())
}

// lease is one process's knowledge of the lease. It is safe for concurrent use.
type lease struct {
	mu      sync.Mutex
	renewed time.Duration // an Uptime, or zero if there is no lease
}

// loadLease returns the lease that is in a data directory's file.
func loadLease(dataDir string) *lease {
	boot, _ := bootID()
	content, _ := os.ReadFile(leasePath(dataDir))
	if len(content) != len(boot)+8 || string(content[:len(boot)]) != boot {
		return &lease{}
	}
	return &lease{renewed: time.Duration(binary.BigEndian.Uint64(content[len(boot):]))}
}

// save overwrites the file in place, because that works on a full disk and replacing the file does not.
func (l *lease) save(dataDir string) error {
	boot, err := bootID()
	if err != nil {
		return err
	}
	f, err := os.OpenFile(leasePath(dataDir), os.O_WRONLY|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	_, err = f.Write(binary.BigEndian.AppendUint64([]byte(boot), uint64(l.renewedAt())))
	return errors.Join(err, f.Close())
}

func (l *lease) renew(at time.Duration) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.renewed = max(l.renewed, at)
}

func (l *lease) renewedAt() time.Duration {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.renewed
}

// age returns the longest possible duration if there is no lease.
func (l *lease) age() time.Duration {
	renewed := l.renewedAt()
	if renewed == 0 {
		return math.MaxInt64
	}
	return Uptime() - renewed
}

// RenewLease takes a renewal from the agent.
func (k *keeper) RenewLease(_ context.Context, req *pb.RenewLeaseRequest) (*pb.RenewLeaseResponse, error) {
	k.lease.renew(req.Uptime.AsDuration())
	return &pb.RenewLeaseResponse{}, nil
}

// LeaseAge returns how old the lease is. If there is none, it returns the longest possible duration.
func (c *Client) LeaseAge() time.Duration { return c.lease.age() }

// Renew notes that the node was in touch with the leader at the given Uptime. It waits for neither the keeper nor the disk.
func (c *Client) Renew(at time.Duration) {
	c.lease.renew(at)
	loop.Notify(c.leaseUnsent)
	loop.Notify(c.leaseUnsaved)
}

// Start starts an attempt. If that needs the lease, the keeper is first given the latest renewal.
func (c *Client) Start(ctx context.Context, req *pb.StartRequest, opts ...grpc.CallOption) (*pb.Process, error) {
	if req.Tether != nil {
		if err := c.sendLease(ctx); err != nil {
			return nil, err
		}
	}
	return c.KeeperClient.Start(ctx, req, opts...)
}

func (c *Client) sendLease(ctx context.Context) error {
	_, err := c.RenewLease(ctx, &pb.RenewLeaseRequest{Uptime: durationpb.New(c.lease.renewedAt())})
	return err
}

// sendRenewals tells the keeper of each renewal, until ctx ends.
func (c *Client) sendRenewals(ctx context.Context, log *slog.Logger) {
	for {
		select {
		case <-c.leaseUnsent:
		case <-ctx.Done():
			return
		}
		if err := c.sendLease(ctx); err != nil && ctx.Err() == nil {
			log.Error("cannot give the keeper the lease, so tasks with stop_on_client_after will stop", "error", err)
		}
	}
}

// saveRenewals writes each renewal to the file, until ctx ends.
func (c *Client) saveRenewals(ctx context.Context, log *slog.Logger) {
	failing := false
	for {
		select {
		case <-c.leaseUnsaved:
		case <-ctx.Done():
			return
		}
		err := c.lease.save(c.dataDir)
		if err != nil && !failing {
			log.Warn("cannot record the lease, so tasks with stop_on_client_after will stop if the agent restarts", "error", err)
		}
		failing = err != nil
	}
}
