package nodeagent

import (
	"cmp"
	"net/netip"
	"os"
	"runtime"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/types/known/durationpb"

	"muster/internal/release"
	"muster/nodeagent/internal/baseline"
	"muster/nodeagent/internal/cgroup"
	"muster/nodeagent/internal/network"
	"muster/pb"
)

// DefaultTimeout is how long a node may be silent, unless it says otherwise.
const DefaultTimeout = 5 * time.Second

// assumedMHz stands in where the kernel does not tell a core's speed, as on most Arm hosts.
const assumedMHz = 2000

// Describe completes a node's description from its host: what info leaves unset, its
// build, its cores and its attributes. It asks only the kernel and local files.
func Describe(info *pb.NodeInfo) {
	// These two calls fail only on a bad pointer.
	var system unix.Sysinfo_t
	_ = unix.Sysinfo(&system)
	var kernel unix.Utsname
	_ = unix.Uname(&kernel)

	memory := uint64(system.Totalram) * uint64(system.Unit) //nolint:unconvert // narrower on 32-bit hosts
	info.Cores = baseline.Cores()
	cores := cmp.Or(len(info.Cores), runtime.NumCPU())
	compute := cores * hostCoreMHz()

	info.Capacity = &pb.Resources{
		Cpu:    cmp.Or(info.Capacity.GetCpu(), uint32(compute)),
		Memory: cmp.Or(info.Capacity.GetMemory(), schedulableMemory(min(memory, cgroup.MemoryLimit()))),
	}
	info.Timeout = cmp.Or(info.Timeout, durationpb.New(DefaultTimeout))
	info.Version = release.Build()
	info.Features = pb.FeatureNames()
	info.Attributes = map[string]string{
		"kernel.name":               runtime.GOOS,
		"kernel.version":            unix.ByteSliceToString(kernel.Release[:]),
		"kernel.arch":               unix.ByteSliceToString(kernel.Machine[:]),
		"os.name":                   readField("/etc/os-release", "ID", "="),
		"os.version":                readField("/etc/os-release", "VERSION_ID", "="),
		"cpu.arch":                  runtime.GOARCH,
		"cpu.numcores":              strconv.Itoa(cores),
		"cpu.totalcompute":          strconv.Itoa(compute),
		"memory.totalbytes":         strconv.FormatUint(memory, 10),
		"unique.hostname":           unix.ByteSliceToString(kernel.Nodename[:]),
		"unique.network.ip-address": info.Host(),
	}
	lack := network.Lack()
	info.Attributes[pb.PrivateNetworkAttribute] = strconv.FormatBool(lack == "")
	info.Attributes[pb.NetworkLackAttribute] = string(lack)
	info.Attributes[pb.RoutesAttribute] = describeRoutes(network.Routes())
	for _, name := range info.Drivers {
		info.Attributes[driverAttribute(name)] = "1"
	}
}

func describeRoutes(prefixes []netip.Prefix) string {
	var routes []string
	for _, route := range prefixes {
		routes = append(routes, route.String())
	}
	return strings.Join(routes, ",")
}

// schedulableMemory returns the MiB of a host's memory that tasks may reserve by default. The rest is kept for
// the kernel, the host's services and the agent: 256 MiB and a sixteenth, but no more than a third of a small host.
func schedulableMemory(bytes uint64) uint32 {
	total := bytes >> 20
	return uint32(total - min(256+total/16, total/3))
}

// coreShare returns the MHz of a node's capacity that one of its cores counts as.
func coreShare(info *pb.NodeInfo) uint32 {
	return info.Capacity.GetCpu() / uint32(max(1, len(info.Cores)))
}

// hostCoreMHz prefers a core's rated speed, which unlike the current one is the same at each start.
func hostCoreMHz() int {
	rated, _ := os.ReadFile("/sys/devices/system/cpu/cpu0/cpufreq/cpuinfo_max_freq")
	if kHz, err := strconv.Atoi(strings.TrimSpace(string(rated))); err == nil {
		return kHz / 1000
	}
	current, _ := strconv.ParseFloat(readField("/proc/cpuinfo", "cpu MHz", ":"), 64)
	return cmp.Or(int(current), assumedMHz)
}

// readField returns the first value for a key in a file that has a key and a value on each line, or "".
func readField(path, key, separator string) string {
	content, _ := os.ReadFile(path)
	for line := range strings.Lines(string(content)) {
		if name, value, _ := strings.Cut(line, separator); strings.TrimSpace(name) == key {
			return strings.ToValidUTF8(strings.Trim(value, " \t\n\""), "?")
		}
	}
	return ""
}
