package jobspec

import (
	"cmp"
	"maps"
	"net"
	"path"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/distribution/reference"
	"github.com/hashicorp/hcl/v2"
	"github.com/zclconf/go-cty/cty"

	"muster/internal/base/textfmt"
	"muster/pb"
)

func (b *block) docker(g *pb.Group, t *pb.Task) {
	d := &pb.Docker{}
	t.Driver, t.KillSignal = &pb.Task_Docker{Docker: d}, ""
	b.image(d)

	b.texts("entrypoint", &d.Entrypoint)
	b.text("command", &d.Command)
	b.texts("args", &d.Args)
	b.workDir(&d.WorkDir)
	b.boolean("init", &d.Init)
	b.boolean("interactive", &d.Interactive)
	b.boolean("tty", &d.Tty)
	b.text("runtime", &d.Runtime)
	d.Labels = b.textMap("labels", nil)
	if logging := b.object("logging"); logging != nil {
		d.Logging = &pb.Logging{Type: "json-file", Config: logging.textMap("config", nil)}
		logging.text("driver", &d.Logging.Type)
		logging.text("type", &d.Logging.Type)
		logging.done()
	}
	if checks := b.object("healthchecks"); checks != nil {
		checks.boolean("disable", &d.DisableHealthchecks)
		checks.done()
	}

	b.published(g, t.Name, d)
	b.containerNetwork(g, d)
	d.Mounts = b.mounts()
	b.privileges(d)
	b.limits(t, d)
}

func (b *block) image(d *pb.Docker) {
	b.require("image")
	if b.text("image", &d.Image) {
		d.Image = strings.TrimPrefix(strings.TrimSpace(d.Image), "https://")
		if _, err := reference.ParseNormalizedNamed(d.Image); err != nil && !unresolved(d.Image) {
			b.fail(b.where("image"), `%q is not an image's name, as "redis:7" and "ghcr.io/team/app:1.4" are: %v`, d.Image, err)
		}
	}
	d.ImagePullTimeout = seconds(5 * 60)
	b.duration("image_pull_timeout", &d.ImagePullTimeout, time.Second)
	b.boolean("force_pull", &d.ForcePull)
	b.boolean("auth_soft_fail", &d.AuthSoftFail)
	if auth := b.object("auth"); auth != nil {
		d.Auth = &pb.RegistryAuth{}
		auth.text("username", &d.Auth.Username)
		auth.text("password", &d.Auth.Password)
		auth.text("server_address", &d.Auth.ServerAddress)
		auth.noEffect("email", "registries do not ask for it")
		auth.done()
	}
	if b.text("load", &d.Load) {
		if !ownDirectory.MatchString(d.Load) {
			d.Load = "local/" + d.Load
		}
		d.Load = b.filePath("load", d.Load)
	}
}

// published reads which of the group's ports lead to the container.
func (b *block) published(g *pb.Group, task string, d *pb.Docker) {
	var labels []string
	b.texts("ports", &labels)
	for _, label := range labels {
		if port := b.knownPort(g, task, label, b.where("ports")); port != nil {
			d.Ports = append(d.Ports, port.Name)
		}
	}
	b.entries("port_map", cty.String, "a port's number", func(label string, value cty.Value, at hcl.Range) {
		port := b.knownPort(g, task, label, at)
		switch to, err := strconv.ParseUint(value.AsString(), 10, 16); {
		case port == nil:
		case err != nil || to == 0:
			b.fail(at, "%s in port_map must be a whole number from 1 to 65535", label)
		case port.To != 0 && port.To != uint32(to):
			b.fail(at, "the port %q already goes to %d; remove one of the two", label, port.To)
		default:
			port.To, d.Ports = uint32(to), append(d.Ports, port.Name)
		}
	})
	for _, port := range g.Ports {
		if port.Task == task {
			d.Ports = append(d.Ports, port.Name)
		}
	}
	slices.Sort(d.Ports)
	if d.Ports = slices.Compact(d.Ports); g.Network.GetBridge() {
		d.Ports = nil
	}
}

func (b *block) containerNetwork(g *pb.Group, d *pb.Docker) {
	b.text("network_mode", &d.NetworkMode)
	b.text("hostname", &d.Hostname)
	b.texts("network_aliases", &d.NetworkAliases)
	if b.text("ipv4_address", &d.Ipv4Address) {
		b.address("ipv4_address", d.Ipv4Address)
	}
	if b.text("ipv6_address", &d.Ipv6Address) {
		b.address("ipv6_address", d.Ipv6Address)
	}
	if b.text("mac_address", &d.MacAddress) {
		if _, err := net.ParseMAC(d.MacAddress); err != nil && !unresolved(d.MacAddress) {
			b.fail(b.where("mac_address"), `mac_address must be one such as "02:42:ac:11:00:02"`)
		}
	}
	d.Dns = b.dns("dns_servers", "dns_search_domains", "dns_options")
	b.texts("extra_hosts", &d.ExtraHosts)
	for _, entry := range d.ExtraHosts {
		switch host, address, ok := strings.Cut(entry, ":"); {
		case unresolved(entry):
		case !ok || len(strings.Fields(host)) != 1:
			b.fail(b.where("extra_hosts"), "%q in extra_hosts must be HOST:IP", entry)
		case address != "host-gateway":
			b.address("extra_hosts", strings.Trim(address, "[]"))
		}
	}
	if mode, _, _ := strings.Cut(d.NetworkMode, ":"); mode == "host" || mode == "none" || mode == "container" {
		for _, name := range []string{"network_aliases", "ipv4_address", "ipv6_address", "mac_address"} {
			if b.has(name) {
				b.warn(b.where(name), "%s has no effect with a network_mode of %s", name, mode)
			}
		}
		for _, port := range g.Ports {
			if slices.Contains(d.Ports, port.Name) && port.To != 0 && port.To != port.Static {
				b.warn(b.where("network_mode"), "nothing is published with a network_mode of %s, so port %q does not lead to %d; make it static", mode, port.Name, port.To)
			}
		}
	}
	if !g.Network.GetBridge() || d.NetworkMode != "" {
		return
	}
	for _, name := range []string{"hostname", "network_aliases", "ipv4_address", "ipv6_address", "mac_address"} {
		if b.has(name) {
			b.fail(b.where(name), "the tasks of a bridge group share one network, so a container cannot have its own %s; the group's network block takes a hostname", name)
		}
	}
}

var devicePermissions = regexp.MustCompile(`^[rwm]{1,3}$`)

func (b *block) privileges(d *pb.Docker) {
	b.boolean("privileged", &d.Privileged)
	b.boolean("readonly_rootfs", &d.ReadonlyRootfs)
	d.CapAdd, d.CapDrop = b.capabilities("cap_add"), b.capabilities("cap_drop")
	b.texts("security_opt", &d.SecurityOpt)
	b.texts("group_add", &d.GroupAdd)
	b.text("ipc_mode", &d.IpcMode)
	for name, dst := range map[string]*string{"pid_mode": &d.PidMode, "uts_mode": &d.UtsMode, "userns_mode": &d.UsernsMode} {
		choice(b, name, dst, map[string]string{"": "", "private": "", "host": "host"})
	}
	d.Sysctl = b.textMap("sysctl", nil)
	for _, child := range b.atMost(maxMounts, b.objects("devices")) {
		device := &pb.Device{CgroupPermissions: "rwm"}
		child.require("host_path")
		if child.text("host_path", &device.HostPath) && !path.IsAbs(device.HostPath) && !unresolved(device.HostPath) {
			b.fail(child.where("host_path"), "host_path must be an absolute path")
		}
		child.text("container_path", &device.ContainerPath)
		device.ContainerPath = cmp.Or(device.ContainerPath, device.HostPath)
		if child.text("cgroup_permissions", &device.CgroupPermissions); !devicePermissions.MatchString(device.CgroupPermissions) {
			b.fail(child.where("cgroup_permissions"), "cgroup_permissions is made of the letters r, w and m")
		}
		child.done()
		d.Devices = append(d.Devices, device)
	}
}

var ulimits = strings.Fields("core cpu data fsize locks memlock msgqueue nice nofile nproc rss rtprio rttime sigpending stack")

func (b *block) limits(t *pb.Task, d *pb.Docker) {
	b.bytes("shm_size", &d.ShmSize)
	b.number("pids_limit", &d.PidsLimit, 0, 1<<22)
	b.number("oom_score_adj", &d.OomScoreAdj, 0, 1000)
	b.boolean("cpu_hard_limit", &d.CpuHardLimit)
	if d.CpuHardLimit {
		b.number("cpu_cfs_period", &d.CpuCfsPeriod, 1000, 1_000_000)
	} else {
		b.noEffect("cpu_cfs_period", "cpu_hard_limit is not set")
	}
	if b.text("cpuset_cpus", &d.CpusetCpus) && t.Resources.Cores > 0 {
		b.fail(b.where("cpuset_cpus"), "the task is pinned by cores already; keep one of the two")
	}
	b.memoryMax("memory_hard_limit", t.Resources)
	d.StorageOpt = b.textMap("storage_opt", nil)

	limits := b.textMap("ulimit", nil)
	for _, name := range slices.Sorted(maps.Keys(limits)) {
		softText, hardText, _ := strings.Cut(limits[name], ":")
		soft, softErr := strconv.ParseInt(softText, 10, 64)
		hard, hardErr := strconv.ParseInt(cmp.Or(hardText, softText), 10, 64)
		if !slices.Contains(ulimits, name) {
			b.fail(b.where("ulimit"), "there is no ulimit %q%s", name, textfmt.Suggest(name, ulimits, ""))
		} else if softErr != nil || hardErr != nil || min(soft, hard) < -1 || uint64(soft) > uint64(hard) {
			b.fail(b.where("ulimit"), `the ulimit %s must be a number, or "SOFT:HARD" with the first no greater; -1 is no limit`, name)
		}
		d.Ulimits = append(d.Ulimits, &pb.Ulimit{Name: name, Soft: soft, Hard: hard})
	}
}
