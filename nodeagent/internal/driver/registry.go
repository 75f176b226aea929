package driver

import (
	"errors"
	"log/slog"
	"net/netip"
	"slices"
	"strings"
	"time"

	"muster/pb"
)

// Plugin describes a driver's package to the agent.
type Plugin struct {
	// Kinds are the drivers, as users know them, that the package implements.
	Kinds []Kind
	// Open returns the driver of one node, which has adopted the tasks of earlier agents.
	Open func(Config) (Driver, error)
	// MayHaveTasks reports whether an earlier agent may have left tasks with the driver.
	// It is then opened even if the node no longer offers it, so that they can be stopped.
	// It is nil for a driver whose tasks do not outlive the agent.
	MayHaveTasks func(dataDir string) bool
	// Sweep removes what the driver has left on the host for a node that is gone for
	// good. endpoint, unless empty, says where the service that runs its tasks is.
	// Sweep is nil if ending the node's keeper is enough.
	Sweep func(dataDir, endpoint string) error
}

// Kind is one name that a job file can give as a task's driver.
type Kind struct {
	// Name is that of the driver's field in pb.Task.
	Name         string
	Capabilities Capabilities
	// Unconfined is set if tasks have all the rights of the agent. A node that runs as
	// root then offers the driver only with --allow NAME.
	Unconfined bool
	// Supported returns why the driver cannot work in this process, if it cannot.
	// It is nil for a driver that works on every host.
	Supported func() error
}

// Config is what a driver is given when it is opened.
type Config struct {
	DataDir  string
	NodeName string
	// Host is the name or address at which others reach the node, and ListenIP is where it listens for them.
	Host     string
	ListenIP netip.Addr
	// Ephemeral has Close end the tasks.
	Ephemeral bool
	// AllowPrivileged is set if the node was started with --allow privileged.
	AllowPrivileged bool
	// CoreMHz is what one whole core counts as.
	CoreMHz uint32
	// Keeper can be parent to a task, and can stop one when the node's lease runs out.
	Keeper pb.KeeperClient
	// LeaseAge returns how long ago the node is last known to have been in touch with the leader.
	LeaseAge func() time.Duration
	// IsLive reports whether an alloc, or a pull ahead of one, has yet to end on this node.
	IsLive func(allocID string) bool
	// ImageTasks returns the ImageSpec of each task of the live allocs, whether or not it has started.
	ImageTasks func() []*pb.Task
	// Nameservers returns the DNS servers for tasks that reach this host at the gateway
	// address. It is nil if the node serves no DNS.
	Nameservers func(gateway netip.Addr) []netip.Addr
	Log         *slog.Logger
}

// Registry is the list of drivers that a build has.
type Registry []Plugin

// Kinds returns the kinds of all the plugins, sorted by name.
func (r Registry) Kinds() []Kind {
	var kinds []Kind
	for _, plugin := range r {
		kinds = append(kinds, plugin.Kinds...)
	}
	slices.SortFunc(kinds, func(a, b Kind) int { return strings.Compare(a.Name, b.Name) })
	return kinds
}

// Open opens each driver that the node offers under any name, or that may have tasks on it.
func (r Registry) Open(config Config, offered []string) (*Set, error) {
	isOffered := func(k Kind) bool { return slices.Contains(offered, k.Name) }
	set := &Set{byName: map[string]Handle{}}
	for _, plugin := range r {
		mayHaveTasks := plugin.MayHaveTasks != nil && plugin.MayHaveTasks(config.DataDir)
		if !mayHaveTasks && !slices.ContainsFunc(plugin.Kinds, isOffered) {
			continue
		}
		d, err := plugin.Open(config)
		if err != nil {
			set.Close()
			return nil, err
		}
		set.drivers = append(set.drivers, d)
		for _, kind := range plugin.Kinds {
			set.byName[kind.Name] = Handle{Driver: d, Capabilities: kind.Capabilities}
		}
	}
	return set, nil
}

// Sweep calls the Sweep of every plugin that has one.
func (r Registry) Sweep(dataDir, endpoint string) error {
	var errs []error
	for _, plugin := range r {
		if plugin.Sweep != nil {
			errs = append(errs, plugin.Sweep(dataDir, endpoint))
		}
	}
	return errors.Join(errs...)
}
