package job

import (
	"cmp"
	"fmt"
	"net"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/distribution/reference"
	"google.golang.org/protobuf/proto"

	"muster/internal/base/textfmt"
	"muster/pb"
)

// This file holds all of the defaults, limits and rules that are Docker's own.

var dockerLimits = map[string]Limit{
	"Docker.image_pull_timeout": atLeast(time.Second),
	"Docker.devices":            {Max: maxMounts},
	"Docker.shm_size":           byteSize,
	"Docker.pids_limit":         {Max: 1 << 22},
	"Docker.oom_score_adj":      {Max: 1000},
	"Docker.cpu_cfs_period":     {Min: 1000, Max: 1_000_000},
	"Mount.size":                byteSize,
	"Mount.mode":                {Max: 0o7777},
}

func dockerDriver() driver {
	return driver{
		ownAddress: inUserNetwork,
		ownFiles:   true,
		container:  true,
		noEffect:   noEffectInDocker,
		complete:   scope.completeDocker,
		zeroFields: []string{"logging.type"},
	}
}

func noEffectInDocker(config proto.Message, field string) string {
	if field == "cpu_cfs_period" && !config.(*pb.Docker).CpuHardLimit {
		return "cpu_hard_limit is not set"
	}
	return ""
}

func (s scope) completeDocker(g *pb.Group, t *pb.Task) {
	d := s.message.(*pb.Docker)
	s.completeImage(d)
	if d.Logging != nil {
		setDefault(s.child("logging", d.Logging), "type", &d.Logging.Type, "json-file")
	}

	s.completePublishedPorts(g, t, d)
	s.completeContainerAddresses(d)
	s.checkNetworkMode(g, d)

	for i, m := range d.Mounts {
		s.element("mounts", i, m).completeMount(m)
	}
	if len(d.Mounts) > maxMounts {
		s.errorf(self, "the task has more than %d mounts, which is the limit", maxMounts)
	}
	for i, device := range d.Devices {
		s.element("devices", i, device).completeDevice(device)
	}

	s.completeNamespaceMode("pid_mode", &d.PidMode)
	s.completeNamespaceMode("uts_mode", &d.UtsMode)
	s.completeNamespaceMode("userns_mode", &d.UsernsMode)
	s.dropIneffective("cpu_cfs_period")
	if s.isSet("cpuset_cpus") && t.Resources.Cores > 0 {
		s.errorf("cpuset_cpus", "the task is pinned by cores already; keep one of the two")
	}
	for _, u := range d.Ulimits {
		s.check("ulimits", checkUlimit(u))
	}
	slices.SortStableFunc(d.Ulimits, func(a, b *pb.Ulimit) int { return cmp.Compare(a.Name, b.Name) })
}

func (s scope) completeImage(d *pb.Docker) {
	defaultDuration(&d.ImagePullTimeout, 5*time.Minute)
	if s.require("image") {
		d.Image = strings.TrimPrefix(strings.TrimSpace(d.Image), "https://")
		if _, err := reference.ParseNormalizedNamed(d.Image); err != nil && !IsUnresolved(d.Image) {
			s.errorf("image", `%q is not an image's name, as "redis:7" and "ghcr.io/team/app:1.4" are: %v`, d.Image, err)
		}
	}
	if d.Load != "" {
		d.Load = s.filePath("load", d.Load)
	}
}

// completePublishedPorts turns the labels in ports into the names of the group's
// ports, and adds those that the task declares itself.
func (s scope) completePublishedPorts(g *pb.Group, t *pb.Task, d *pb.Docker) {
	// A container cannot publish the ports that a later task declares.
	position := slices.Index(g.Tasks, t)
	ports := slices.DeleteFunc(slices.Clone(g.Ports), func(p *pb.Port) bool {
		return p.Task != "" && slices.Index(g.Tasks, g.Task(p.Task)) > position
	})

	var names []string
	for i, label := range d.Ports {
		if port := s.element("ports", i, nil).requirePort(self, ports, t.Name, label); port != nil {
			names = append(names, port.Name)
		}
	}
	for _, port := range ports {
		if port.Task == t.Name {
			names = append(names, port.Name)
		}
	}
	slices.Sort(names)
	d.Ports = slices.Compact(names)

	// The ports of a bridge group are published from its shared network.
	if g.Network.GetBridge() {
		d.Ports = nil
	}
}

func (s scope) completeContainerAddresses(d *pb.Docker) {
	if s.isSet("ipv4_address") {
		s.checkAddress("ipv4_address", d.Ipv4Address)
	}
	if s.isSet("ipv6_address") {
		s.checkAddress("ipv6_address", d.Ipv6Address)
	}
	if s.isSet("mac_address") && !IsUnresolved(d.MacAddress) {
		if _, err := net.ParseMAC(d.MacAddress); err != nil {
			s.errorf("mac_address", `mac_address must be one such as "02:42:ac:11:00:02"`)
		}
	}
	s.completeDNS(&d.Dns)

	for _, entry := range d.ExtraHosts {
		host, address, found := strings.Cut(entry, ":")
		switch {
		case IsUnresolved(entry):
		case !found || !isOneWord(host):
			s.errorf("extra_hosts", "%q in extra_hosts must be HOST:IP", entry)
		case address != "host-gateway":
			s.checkAddress("extra_hosts", strings.Trim(address, "[]"))
		}
	}
}

// checkNetworkMode objects to the settings that need a network of the container's own, if it has none.
func (s scope) checkNetworkMode(g *pb.Group, d *pb.Docker) {
	addressFields := []string{"network_aliases", "ipv4_address", "ipv6_address", "mac_address"}

	if g.Network.GetBridge() && d.NetworkMode == "" {
		for _, field := range append(addressFields, "hostname") {
			if s.isMentioned(field) {
				s.errorf(field, "the tasks of a bridge group share one network, so a container cannot have its own %s; "+
					"the group's network block takes a hostname", field)
			}
		}
	}

	mode, _, _ := strings.Cut(d.NetworkMode, ":")
	if mode != "host" && mode != "none" && mode != "container" {
		return
	}
	for _, field := range addressFields {
		if s.isMentioned(field) {
			s.warnf(field, "%s has no effect with a network_mode of %s", field, mode)
		}
	}
	for _, port := range g.Ports {
		if slices.Contains(d.Ports, port.Name) && port.To != 0 && port.To != port.Static {
			s.warnf("network_mode", "nothing is published with a network_mode of %s, so port %q does not lead to %d; make it static",
				mode, port.Name, port.To)
		}
	}
}

// completeMount checks a container's mount. A reader may give any bind mount the
// type host, since its source decides whether it is in the task's directory.
func (s scope) completeMount(m *pb.Mount) {
	m.Type = cmp.Or(m.Type, pb.Mount_volume)
	switch m.Type {
	case pb.Mount_host, pb.Mount_task:
		s.completeBindSource(m)
	case pb.Mount_volume:
		if strings.Contains(m.Source, "/") {
			s.errorf("source", `%q cannot be a volume's name; for a path, add type = "bind"`, m.Source)
		}
	case pb.Mount_tmpfs:
		if m.Source != "" {
			s.errorf("source", "a tmpfs has no source; remove this")
		}
	}

	mountable := isAbsolute(m.Target) && path.Clean(m.Target) != "/"
	if s.require("target") && !mountable {
		s.errorf("target", `%q cannot be mounted on; give an absolute path in the container, such as "/data"`, m.Target)
	}
}

func (s scope) completeBindSource(m *pb.Mount) {
	onHost := m.Type == pb.Mount_host && isAbsolute(m.Source) && !StartsInTaskDir(m.Source)
	switch {
	case m.Source == "":
		s.errorf("source", "a bind mount needs a source")
	case !onHost:
		m.Type = pb.Mount_task
		m.Source = s.taskPath("source", m.Source)
	}
}

func (s scope) completeDevice(d *pb.Device) {
	if s.require("host_path") && !path.IsAbs(d.HostPath) && !IsUnresolved(d.HostPath) {
		s.errorf("host_path", "host_path must be an absolute path")
	}
	d.ContainerPath = cmp.Or(d.ContainerPath, d.HostPath)

	setDefault(s, "cgroup_permissions", &d.CgroupPermissions, "rwm")
	if letters := d.CgroupPermissions; letters == "" || len(letters) > 3 || strings.Trim(letters, "rwm") != "" {
		s.errorf("cgroup_permissions", "cgroup_permissions is made of the letters r, w and m")
	}
}

// completeNamespaceMode stores a namespace of the container's own, which is the default, as "".
func (s scope) completeNamespaceMode(field string, mode *string) {
	switch *mode {
	case "", "host":
	case "private":
		*mode = ""
	default:
		s.errorf(field, "%s cannot be %q; it is one of: host, private", s.name(field), *mode)
	}
}

var ulimitNames = []string{
	"core", "cpu", "data", "fsize", "locks", "memlock", "msgqueue", "nice",
	"nofile", "nproc", "rss", "rtprio", "rttime", "sigpending", "stack",
}

// checkUlimit says whether a container may have that ulimit.
func checkUlimit(u *pb.Ulimit) error {
	if !slices.Contains(ulimitNames, u.Name) {
		return fmt.Errorf("there is no ulimit %q%s", u.Name, textfmt.Suggest(u.Name, ulimitNames, ""))
	}
	// As an unsigned number, -1 is greater than any other limit.
	if min(u.Soft, u.Hard) < -1 || uint64(u.Soft) > uint64(u.Hard) {
		return fmt.Errorf(`the ulimit %s must be a number, or "SOFT:HARD" with the first no greater; -1 is no limit`, u.Name)
	}
	return nil
}

// inUserNetwork reports whether a container joins a network that is none of the engine's own, nor another container's.
func inUserNetwork(config proto.Message) bool {
	network := config.(*pb.Docker).GetNetworkMode()
	return !slices.Contains([]string{"", "default", "bridge", "host", "none"}, network) && !strings.HasPrefix(network, "container:")
}
