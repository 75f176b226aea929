package cgroup

import (
	"context"
	"errors"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	systemd "github.com/coreos/go-systemd/v22/dbus"
	"github.com/godbus/dbus/v5"
)

const (
	// systemdTimeout bounds each exchange with systemd.
	systemdTimeout = 10 * time.Second
	// scopeRetryDelay is the pause while the scope of an earlier keeper is going away.
	scopeRetryDelay = 20 * time.Millisecond
)

// Only these versions of systemd start a service directly in its DelegateSubgroup.
// Earlier ones lack the setting, and later ones start it in the top group and move it afterwards.
const (
	firstSubgroupVersion = 254
	lastSubgroupVersion  = 257
)

// manager is an instance of systemd that takes orders from this user.
type manager struct {
	socket string
	top    Group // the part of the tree that it manages
}

// findManager returns the system's instance to root, and a user's own to a process that runs under it.
func (h hierarchy) findManager() (manager, bool) {
	uid := os.Geteuid()
	if uid == 0 {
		// A container may see its host's /run, but does not see its host's systemd in that place.
		return manager{socket: "/run/systemd/private", top: h.top}, h.groupOf("1") == h.top.child("init.scope")
	}
	top := h.delegated()
	m := manager{socket: fmt.Sprintf("/run/user/%d/systemd/private", uid), top: top}
	return m, filepath.Base(string(top)) == fmt.Sprintf("user@%d.service", uid)
}

// call runs f with a connection to the manager. It uses systemd's own socket, so the host need have no message bus.
func (m manager) call(f func(context.Context, *systemd.Conn) error) error {
	ctx, cancel := context.WithTimeout(context.Background(), systemdTimeout)
	defer cancel()
	conn, err := systemd.NewConnection(func() (*dbus.Conn, error) {
		bus, err := dbus.Dial("unix:path="+m.socket, dbus.WithContext(ctx))
		if err != nil {
			return nil, err
		}
		return bus, bus.Auth([]dbus.Auth{dbus.AuthExternal(strconv.Itoa(os.Geteuid()))})
	})
	if err != nil {
		return err
	}
	defer conn.Close()
	return f(ctx, conn)
}

// scope is a unit with a delegated subtree. It lasts for as long as it has a process.
type scope struct {
	manager manager
	unit    string

	memoryLow atomic.Uint64 // the bytes that systemd is to protect
	updating  sync.WaitGroup
	turn      sync.Mutex // is held while systemd is told, and guards told
	told      uint64
}

func (s *scope) group() Group { return s.manager.top.child(s.unit) }

// enter moves this process into the scope, which it starts unless it still holds an earlier keeper's tasks.
func (s *scope) enter(h hierarchy) error {
	if s.group().contains(h.own) {
		return nil
	}
	return s.manager.call(func(ctx context.Context, conn *systemd.Conn) error {
		self := []uint32{uint32(os.Getpid())}
		for {
			_, err := conn.StartTransientUnitContext(ctx, s.unit, "fail", scopeProperties(self), nil)
			if err == nil {
				return s.awaitEntry(ctx, h)
			}
			if refusal, ok := errors.AsType[dbus.Error](err); !ok || refusal.Name != "org.freedesktop.systemd1.UnitExists" {
				return err
			}

			_ = mkdir(string(s.group().child(supervisorLeaf))) // If the scope has just ended, so that this fails, the next round starts it.
			if err := conn.AttachProcessesToUnit(ctx, s.unit, "/"+supervisorLeaf, self); err == nil {
				return nil
			}
			time.Sleep(scopeRetryDelay)
		}
	})
}

// awaitEntry waits until the job that starts the scope has moved this process there.
func (s *scope) awaitEntry(ctx context.Context, h hierarchy) error {
	for !s.group().contains(h.groupOf("self")) {
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(time.Millisecond):
		}
	}
	return nil
}

func scopeProperties(pids []uint32) []systemd.Property {
	return []systemd.Property{
		systemd.PropDescription("Muster's process tasks"),
		systemd.PropPids(pids...),
		// Here all tasks together weigh as much as all of the host's services, and no slice cancels their memory.low.
		systemd.PropSlice("-.slice"),
		property("Delegate", true),
		property("TasksMax", uint64(math.MaxUint64)),
		// At shutdown it is for Muster to stop the tasks, each in its own way.
		property("DefaultDependencies", false),
		property("CollectMode", "inactive-or-failed"),
	}
}

func property(name string, value any) systemd.Property {
	return systemd.Property{Name: name, Value: dbus.MakeVariant(value)}
}

// protect sets the scope's memory.low through systemd, to which the settings of
// that group belong. It does so in the background, so that no start waits for systemd.
func (s *scope) protect(bytes uint64) {
	s.memoryLow.Store(bytes)
	s.updating.Go(func() {
		s.turn.Lock()
		defer s.turn.Unlock()
		latest := s.memoryLow.Load()
		if latest == s.told {
			return
		}
		err := s.manager.call(func(ctx context.Context, conn *systemd.Conn) error {
			const untilReboot = true
			return conn.SetUnitPropertiesContext(ctx, s.unit, untilReboot, property("MemoryLow", latest))
		})
		if err == nil { // Otherwise the next change tries again.
			s.told = latest
		}
	})
}

// startsInSubgroup reports whether systemd is known to start a service below the top of its subtree.
func startsInSubgroup(service string) bool {
	ctx, cancel := context.WithTimeout(context.Background(), systemdTimeout)
	defer cancel()
	conn, err := systemd.NewSystemConnectionContext(ctx)
	if err != nil {
		return false
	}
	defer conn.Close()

	subgroup, err := conn.GetServicePropertyContext(ctx, service, "DelegateSubgroup")
	if err != nil || subgroup.Value.Value() == "" {
		return false
	}
	quoted, _ := conn.GetManagerProperty("Version")
	var version int
	_, _ = fmt.Sscanf(quoted, `"%d`, &version) // A version that cannot be read stays zero.
	return version >= firstSubgroupVersion && version <= lastSubgroupVersion
}
