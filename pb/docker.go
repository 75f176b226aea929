package pb

import (
	"cmp"
	"slices"
	"strings"
)

func (driver *Task_Docker) addConsents(_ *Task, needed consentList) consentList {
	config := driver.Docker
	if config == nil {
		return needed
	}

	addsCapability := slices.ContainsFunc(config.CapAdd, func(c string) bool { return !slices.Contains(DefaultCapabilities, c) })
	loosensSecurity := slices.ContainsFunc(config.SecurityOpt, func(o string) bool {
		return !strings.HasPrefix(o, "no-new-privileges")
	})
	mayJoinContainer := strings.HasPrefix(config.NetworkMode, "container:") || strings.Contains(config.NetworkMode, "${")
	sharesIPC := !slices.Contains([]string{"", "none", "private", "shareable"}, config.IpcMode)
	needed = needed.
		addIf(config.Privileged, AllowPrivileged, "privileged").
		addIf(addsCapability, AllowPrivileged, "cap_add").
		addIf(len(config.Devices) > 0, AllowPrivileged, "devices").
		addIf(loosensSecurity, AllowPrivileged, "security_opt").
		addIf(mayJoinContainer, AllowPrivileged, "network_mode").
		addIf(config.PidMode != "", AllowPrivileged, "pid_mode").
		addIf(sharesIPC, AllowPrivileged, "ipc_mode").
		addIf(config.UtsMode != "", AllowPrivileged, "uts_mode").
		addIf(config.UsernsMode != "", AllowPrivileged, "userns_mode")

	for _, m := range config.Mounts {
		// A volume's options can name any path or device.
		reachesHost := m.Type == Mount_host || len(m.DriverOptions) > 0
		needed = needed.
			addIf(reachesHost, AllowHostPaths, "the mount of "+cmp.Or(m.Source, m.Target)).
			addIf(m.Propagation >= Mount_shared, AllowPrivileged, "shared propagation")
	}
	return needed
}

// The limits that a container has by default are no looser than these on any host.
const (
	leastDefaultPidsLimit = 4096
	defaultOOMScore       = 900
)

func (driver *Task_Docker) addReach(_ *Task, reach *Reach) {
	config := driver.Docker
	if config == nil {
		return
	}

	// Any other network is the host's own, or has containers that this one could answer for.
	onOtherNetwork := !slices.Contains([]string{"", "default", "bridge", "none"}, config.NetworkMode)
	reach.needsIf(onOtherNetwork, AllowHostNetwork, "network_mode")
	reach.needsIf(config.Ipv4Address != "", AllowHostNetwork, "ipv4_address")
	reach.needsIf(config.Ipv6Address != "", AllowHostNetwork, "ipv6_address")
	reach.needsIf(config.MacAddress != "", AllowHostNetwork, "mac_address")

	// An archive may hold images of any name, which replace those that other jobs run.
	reach.needsIf(config.Load != "", AllowPrivileged, "load")
	reach.needsIf(config.Runtime != "", AllowPrivileged, "runtime")
	reach.needsIf(config.CpusetCpus != "", AllowPrivileged, "cpuset_cpus") // Those may be cores that another job has reserved.
	// Any other log driver writes to the host's own logs, or calls out with the host's address and credentials.
	logsElsewhere := !slices.Contains([]string{"", "json-file", "local", "none"}, config.Logging.GetType())
	reach.needsIf(logsElsewhere, AllowPrivileged, "logging")
	reach.needsIf(config.PidsLimit > leastDefaultPidsLimit, AllowPrivileged, "pids_limit")
	reach.needsIf(config.OomScoreAdj != 0 && config.OomScoreAdj < defaultOOMScore, AllowPrivileged, "oom_score_adj")
	for _, limit := range config.Ulimits {
		raisesPriority := limit.Name == "rtprio" || limit.Name == "nice" || strings.Contains(limit.Name, "${")
		reach.needsIf(raisesPriority, AllowPrivileged, "the ulimit "+limit.Name)
	}

	for _, m := range config.Mounts {
		if m.Type != Mount_volume {
			continue
		}
		reach.needsIf(cmp.Or(m.Driver, "local") != "local", AllowHostPaths, "the volume driver "+m.Driver)
		if m.Source != "" {
			reach.Volumes = append(reach.Volumes, m.Source)
		}
	}
}

func (driver *Task_Docker) image() string { return driver.Docker.GetImage() }

func (driver *Task_Docker) hasOwnNetwork() bool { return driver.Docker.GetNetworkMode() != "" }

func (driver *Task_Docker) secret() string { return driver.Docker.GetAuth().GetPassword() }

func (driver *Task_Docker) appendDataVolumes(names []string) []string {
	for _, m := range driver.Docker.GetMounts() {
		if !m.Readonly && m.onNode() {
			names = append(names, "the mount of "+m.Source)
		}
	}
	return names
}

// onNode reports whether what is mounted lies on the node and outlives the
// alloc: a path of the host, or a named volume of the engine's local driver.
func (m *Mount) onNode() bool {
	if m.Type == Mount_host {
		return true
	}
	return m.Type == Mount_volume && m.Source != "" && cmp.Or(m.Driver, "local") == "local" && len(m.DriverOptions) == 0
}
