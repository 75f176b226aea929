package cli

import (
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"unicode/utf8"

	"muster/nodeagent"
	"muster/pb"
)

// usableDrivers returns the drivers that this process can run tasks with, given any service that they depend on.
func usableDrivers() []string {
	var names []string
	for _, driver := range nodeagent.Drivers() {
		if driver.Unsupported == nil {
			names = append(names, driver.Name)
		}
	}
	return names
}

// readOffer fills in what the node's flags offer to jobs.
func (in *invocation) readOffer(info *pb.NodeInfo) error {
	if err := in.readDrivers(info); err != nil {
		return err
	}
	if err := in.readHostVolumes(info); err != nil {
		return err
	}
	return in.readHostNetworks(info)
}

// readDrivers reads --allow and --disable-driver.
func (in *invocation) readDrivers(info *pb.NodeInfo) error {
	drivers := nodeagent.Drivers()
	var names, unconfined []string
	for _, driver := range drivers {
		names = append(names, driver.Name)
		if driver.Unconfined {
			unconfined = append(unconfined, driver.Name)
		}
	}

	allowed := splitList(in.StringSlice("allow"), "")
	allowable := slices.Concat(unconfined, []string{pb.AllowPrivileged, pb.AllowHostPaths})
	for _, value := range allowed {
		if !slices.Contains(allowable, value) {
			return flagErrorf("allow", "takes %s, not %q", listChoices(allowable, "and"), value)
		}
	}
	disabled := splitList(in.StringSlice("disable-driver"), "")
	for _, value := range disabled {
		if !slices.Contains(names, value) {
			return flagErrorf("disable-driver", "takes %s, not %q", listChoices(names, "or"), value)
		}
	}

	root := os.Geteuid() == 0
	for _, driver := range drivers {
		needsAllow := root && driver.Unconfined && !slices.Contains(allowed, driver.Name)
		if needsAllow || slices.Contains(disabled, driver.Name) {
			continue
		}
		if driver.Unsupported == nil {
			info.Drivers = append(info.Drivers, driver.Name)
		} else if root { // any other user expects to lack some
			info.Warnings = append(info.Warnings, "the "+driver.Name+" driver is missing: "+driver.Unsupported.Error())
		}
	}

	// An allowed driver shows in the list of drivers, and not again here.
	consents := slices.DeleteFunc(allowed, func(value string) bool { return slices.Contains(unconfined, value) })
	slices.Sort(consents)
	info.Consents = slices.Compact(consents)
	return nil
}

// listChoices joins two or more words, as in "a, b or c".
func listChoices(choices []string, conjunction string) string {
	last := len(choices) - 1
	return strings.Join(choices[:last], ", ") + " " + conjunction + " " + choices[last]
}

// readHostVolumes reads --host-volume.
func (in *invocation) readHostVolumes(info *pb.NodeInfo) error {
	info.HostVolumes = map[string]*pb.HostVolume{}
	for _, text := range splitList(in.StringSlice("host-volume"), "=") {
		name, path, _ := strings.Cut(text, "=")
		path, readOnly := strings.CutSuffix(strings.TrimSuffix(path, ":rw"), ":ro")
		if name == "" || !filepath.IsAbs(path) || !utf8.ValidString(text) {
			return flagErrorf("host-volume", "must be NAME=PATH or NAME=PATH:ro, with an absolute path, not %q", text)
		}
		if info.HostVolumes[name] != nil {
			return flagErrorf("host-volume", "names %q twice", name)
		}
		info.HostVolumes[name] = &pb.HostVolume{Path: filepath.Clean(path), ReadOnly: readOnly}
	}
	return nil
}

// readHostNetworks reads --host-network. Each name gets the first of the host's addresses that is in its range.
func (in *invocation) readHostNetworks(info *pb.NodeInfo) error {
	info.HostNetworks = map[string]string{}
	addresses, _ := net.InterfaceAddrs() // with none, each network gets its warning
	for _, text := range splitList(in.StringSlice("host-network"), "=") {
		name, cidr, _ := strings.Cut(text, "=")
		network, err := netip.ParsePrefix(cidr)
		if name == "" || err != nil || !utf8.ValidString(name) {
			return flagErrorf("host-network", "must be NAME=CIDR, as in private=10.0.0.0/8, not %q", text)
		}
		if info.HostNetworks[name] != "" {
			continue
		}

		if address, ok := firstAddressIn(network, addresses); ok {
			info.HostNetworks[name] = address.String()
		} else {
			info.Warnings = append(info.Warnings, "the host network "+name+" is not offered: this node has no address in "+cidr)
		}
	}
	return nil
}

func firstAddressIn(network netip.Prefix, addresses []net.Addr) (netip.Addr, bool) {
	for _, address := range addresses {
		if prefix, err := netip.ParsePrefix(address.String()); err == nil && network.Contains(prefix.Addr()) {
			return prefix.Addr(), true
		}
	}
	return netip.Addr{}, false
}
