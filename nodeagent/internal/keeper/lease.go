package keeper

import (
	"encoding/binary"
	"errors"
	"math"
	"os"
	"path/filepath"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// The lease is the last time at which the node is known to have been in touch
// with the leader. The agent writes it to a file, so that the keeper can stop a
// task with a disconnect lease on time whether the agent is frozen, dead or merely cut off.
//
// The file holds the boot id and then an Uptime, as 8 big-endian bytes. A lease
// from before a reboot counts as none.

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

// RenewLease records that the node was in touch with the leader at the given Uptime.
// It overwrites the file in place, because that works on a full disk and replacing the file does not.
func RenewLease(dataDir string, at time.Duration) error {
	boot, err := bootID()
	if err != nil {
		return err
	}
	f, err := os.OpenFile(leasePath(dataDir), os.O_WRONLY|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	_, err = f.Write(binary.BigEndian.AppendUint64([]byte(boot), uint64(at)))
	return errors.Join(err, f.Close())
}

// LeaseAge returns how old the lease is. If there is no lease, it returns the longest possible duration.
func LeaseAge(dataDir string) time.Duration {
	boot, _ := bootID()
	lease, _ := os.ReadFile(leasePath(dataDir))
	if len(lease) != len(boot)+8 || string(lease[:len(boot)]) != boot {
		return math.MaxInt64
	}
	renewed := time.Duration(binary.BigEndian.Uint64(lease[len(boot):]))
	return Uptime() - renewed
}
