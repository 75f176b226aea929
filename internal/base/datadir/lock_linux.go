package datadir

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"syscall"

	"muster/internal/base/durable"
)

// Lock creates dir if need be, and takes it for this process alone. The kernel
// lets go of the lock however the process ends.
func Lock(dir string) (unlock func(), err error) {
	f, err := openLockFile(dir)
	if err != nil {
		// The message names the directory, so the error's own path is left out.
		return nil, fmt.Errorf("cannot use the data directory %s: %w; choose another with --data-dir", dir, errors.Unwrap(err))
	}

	err = syscall.Flock(int(f.Fd()), syscall.LOCK_EX|syscall.LOCK_NB)
	if errors.Is(err, syscall.EWOULDBLOCK) {
		f.Close()
		pid, _ := os.ReadFile(f.Name())
		return nil, fmt.Errorf("the data directory %s is in use by another agent (pid %s); "+
			"stop that one, or choose another with --data-dir", dir, pid)
	}
	if err != nil {
		f.Close()
		return nil, fmt.Errorf("cannot lock the data directory %s: %w", dir, err)
	}

	// The pid is only for the message above, so errors do not matter. It is
	// written in place, because the lock belongs to this very file.
	_ = f.Truncate(0)
	_, _ = f.WriteString(strconv.Itoa(os.Getpid()))
	return func() { f.Close() }, nil
}

func openLockFile(dir string) (*os.File, error) {
	if err := durable.MkdirAll(dir, 0o700); err != nil {
		return nil, err
	}
	return os.OpenFile(filepath.Join(dir, "lock"), os.O_RDWR|os.O_CREATE, 0o600)
}

func ownedByCurrentUser(info fs.FileInfo) bool {
	stat, ok := info.Sys().(*syscall.Stat_t)
	return ok && int(stat.Uid) == os.Geteuid()
}
