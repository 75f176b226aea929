package network

import (
	"net/netip"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// This file drops what the calling thread's namespace tracks of connections. What fails here times out by itself.
// A filter's setters fail only for a field that is set twice.

// forgetFlows drops all of an address's, so that its next holder inherits none.
func forgetFlows(address netip.Addr) {
	var from, to netlink.ConntrackFilter
	_ = from.AddIP(netlink.ConntrackOrigSrcIP, address.AsSlice())
	_ = to.AddIP(netlink.ConntrackReplySrcIP, address.AsSlice())
	deleteFlows([]netlink.CustomConntrackFilter{&from, &to})
}

// forgetUDPFlowsFrom has the datagrams that were led to some instances be led afresh. A flow that is in use never times out.
func forgetUDPFlowsFrom(instances []netip.Addr) {
	var filters []netlink.CustomConntrackFilter
	for _, instance := range instances {
		filter := udpFilter()
		_ = filter.AddIP(netlink.ConntrackReplySrcIP, instance.AsSlice())
		filters = append(filters, filter)
	}
	deleteFlows(filters)
}

// forgetUDPFlowsTo does the same for those that were sent to some ports of the host.
func forgetUDPFlowsTo(ports []netip.AddrPort) {
	var filters []netlink.CustomConntrackFilter
	for _, port := range ports {
		filter := udpFilter()
		_ = filter.AddPort(netlink.ConntrackOrigDstPort, port.Port())
		if port.Addr().IsValid() {
			_ = filter.AddIP(netlink.ConntrackOrigDstIP, port.Addr().AsSlice())
		}
		filters = append(filters, filter)
	}
	deleteFlows(filters)
}

func udpFilter() *netlink.ConntrackFilter {
	filter := &netlink.ConntrackFilter{}
	_ = filter.AddProtocol(unix.IPPROTO_UDP)
	return filter
}

func deleteFlows(filters []netlink.CustomConntrackFilter) {
	if len(filters) > 0 {
		_, _ = netlink.ConntrackDeleteFilters(netlink.ConntrackTable, unix.AF_INET, filters...)
	}
}
