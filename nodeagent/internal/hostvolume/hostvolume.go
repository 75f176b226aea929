// Package hostvolume keeps tasks off the host's directories while those are missing, or
// while the file system that they belong on is not mounted.
//
// A volume is looked at when the agent starts, and before each start of a task that needs
// it. Only one that was found absent is polled, so a node that has all of them stays idle.
package hostvolume

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"maps"
	"os"
	"path/filepath"
	"sync"
	"time"

	"golang.org/x/sync/singleflight"

	"muster/internal/base/loop"
	"muster/internal/base/mountpoint"
	"muster/pb"
)

const (
	pollInterval = time.Second
	// lookTimeout is how long a look at the volumes waits for a file system that does not answer.
	lookTimeout = time.Second
)

// Set is the host volumes of a node.
type Set struct {
	volumes map[string]*pb.HostVolume
	guard   *mountpoint.Guard
	changed func()
	log     *slog.Logger

	// checks has at most one goroutine for each path. Nothing waits for these, as the kernel may never let them go.
	checks singleflight.Group
	missed chan struct{} // receives when a volume has been found absent

	mu     sync.Mutex        // guards absent
	absent map[string]string // why, by the volume's name
}

// NewSet takes all volumes to be there until it has looked. It calls changed when the result of Absent changes.
func NewSet(volumes map[string]*pb.HostVolume, dataDir string, changed func(), log *slog.Logger) *Set {
	return &Set{
		volumes: volumes,
		guard:   mountpoint.NewGuard(filepath.Join(dataDir, "mounts")),
		changed: changed,
		log:     log,
		missed:  make(chan struct{}, 1),
		absent:  map[string]string{},
	}
}

// Absent says, by name, why each volume that is absent is so.
func (s *Set) Absent() map[string]string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return maps.Clone(s.absent)
}

// Look checks every volume, and returns within lookTimeout.
func (s *Set) Look(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, lookTimeout)
	defer cancel()
	var checks sync.WaitGroup
	for name := range s.volumes {
		checks.Go(func() { _ = s.checkVolume(ctx, name) }) // the result is in s.absent
	}
	checks.Wait()
}

// Run polls the volumes that are absent, until ctx ends.
func (s *Set) Run(ctx context.Context) {
	for {
		select {
		case <-s.missed:
		case <-ctx.Done():
			return
		}
		loop.Sleep(ctx, pollInterval)
		for name := range s.Absent() {
			checkCtx, cancel := context.WithTimeout(ctx, lookTimeout)
			if s.checkVolume(checkCtx, name) != nil {
				loop.Notify(s.missed)
			}
			cancel()
		}
	}
}

// AwaitVolume returns once one of the node's volumes is there, or ctx has ended. It tells waiting what it waits for.
func (s *Set) AwaitVolume(ctx context.Context, name string, waiting func(string)) error {
	return await(ctx, "the host volume "+name, waiting, func() error { return s.checkVolume(ctx, name) })
}

// AwaitPath is AwaitVolume for any path of the host, which need not exist.
func (s *Set) AwaitPath(ctx context.Context, path string, waiting func(string)) error {
	return await(ctx, path, waiting, func() error {
		return s.detached(ctx, path, func() error { return s.guard.Check(path) })
	})
}

func await(ctx context.Context, what string, waiting func(string), check func() error) error {
	waiting("waiting for " + what) // the check itself may hang
	for ctx.Err() == nil {
		err := check()
		if err == nil {
			return nil
		}
		waiting(fmt.Sprintf("waiting for %s: %v", what, err))
		loop.Sleep(ctx, pollInterval)
	}
	return ctx.Err()
}

func (s *Set) checkVolume(ctx context.Context, name string) error {
	return s.detached(ctx, "volume "+name, func() error {
		err := s.checkExisting(s.volumes[name].Path)
		s.record(name, err)
		return err
	})
}

// checkExisting never makes a missing directory, since that would hide a disk that has failed to mount.
func (s *Set) checkExisting(path string) error {
	if err := s.guard.Check(path); err != nil {
		return err
	}
	_, err := os.Stat(path)
	if errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("%s does not exist; mount its file system, or make it", path)
	}
	return err
}

// detached runs a check that may hang, and gives up on it when ctx ends.
func (s *Set) detached(ctx context.Context, key string, check func() error) error {
	select {
	case result := <-s.checks.DoChan(key, func() (any, error) { return nil, check() }):
		return result.Err
	case <-ctx.Done():
		return ctx.Err()
	}
}

// record notes the result of a volume's check.
func (s *Set) record(name string, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	before, wasAbsent := s.absent[name]
	switch {
	case err == nil && wasAbsent:
		delete(s.absent, name)
		s.log.Info("a host volume has come", "volume", name)
		s.changed()
	case err != nil && err.Error() != before:
		s.absent[name] = err.Error()
		s.log.Warn("a host volume is absent, and work that needs it waits", "volume", name, "cause", err)
		loop.Notify(s.missed)
		s.changed()
	}
}
