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
