package nodeagent

import (
	"slices"

	"muster/nodeagent/internal/driver"
	"muster/nodeagent/internal/driver/docker"
	"muster/nodeagent/internal/driver/process"
	"muster/pb"
)

// registry lists the drivers of this build. It is the only place that names their packages.
var registry = driver.Registry{
	process.Plugin,
	docker.Plugin,
}

// DriverInfo describes a driver that this build has.
type DriverInfo struct {
	Name string
	// Unconfined is set if its tasks have all the rights of the agent. A node that runs
	// as root should offer it only if told to.
	Unconfined bool
	// Unsupported says why this process cannot run tasks with it, and is nil if it can.
	// A supported driver may still wait for a service, such as a Docker engine.
	Unsupported error
}

// Drivers returns the drivers of this build, sorted by name.
func Drivers() []DriverInfo { return describeDrivers(registry) }

func describeDrivers(registry driver.Registry) []DriverInfo {
	var drivers []DriverInfo
	for _, kind := range registry.Kinds() {
		info := DriverInfo{Name: kind.Name, Unconfined: kind.Unconfined}
		if kind.Supported != nil {
			info.Unsupported = kind.Supported()
		}
		drivers = append(drivers, info)
	}
	return drivers
}

// driverAttribute returns the name of the attribute by which a constraint asks for a driver.
func driverAttribute(name string) string { return "driver." + name }

func (a *agent) driverConfig(keeper pb.KeeperClient, dns *dnsServer) driver.Config {
	config := driver.Config{
		DataDir:         a.DataDir,
		NodeName:        a.Name,
		Host:            a.Info.Host(),
		ListenIP:        a.ListenIP,
		Ephemeral:       a.Ephemeral,
		AllowPrivileged: slices.Contains(a.Info.Consents, pb.AllowPrivileged),
		CoreMHz:         coreShare(a.Info),
		Keeper:          keeper,
		LeaseAge:        a.lease.age,
		IsLive:          func(id string) bool { return a.allocs.isLive(id) || a.pulls.has(id) },
		ImageTasks:      a.allocs.imageTasks,
		Log:             a.Log,
	}
	if dns != nil {
		config.Nameservers = dns.serveAtGateway
	}
	return config
}
