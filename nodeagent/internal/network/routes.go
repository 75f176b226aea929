package network

import (
	"context"
	"errors"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"time"

	"muster/internal/base/loop"

	mdnetlink "github.com/mdlayher/netlink"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// This file finds the host's routes that the private network would hide from its tasks.

const (
	// widestRoute is the length below which a route only stands in for the default one, as a VPN's two halves do.
	widestRoute = 8
	// maxRoutes bounds those that a node reports. A host with more reports the wider networks that they lie in.
	maxRoutes = 64
	// routesPause is the least time between two looks at them.
	routesPause = time.Second
)

// Routes returns the networks that the host has routes to, or gateways in, apart from those of Muster's own nodes.
func Routes() []netip.Prefix {
	own := map[int]bool{}
	links, _ := netlink.LinkList() // What cannot be listed cannot be reported.
	for _, link := range links {
		own[link.Attrs().Index] = strings.HasPrefix(link.Attrs().Name, hostNamePrefix)
	}

	var prefixes []netip.Prefix
	routes, _ := netlink.RouteList(nil, netlink.FAMILY_V4)
	for _, route := range routes {
		for _, prefix := range []netip.Prefix{prefixOf(route.Dst.String()), single(addressOf(route.Gw.String()))} {
			if prefix.Bits() >= widestRoute && prefix.Addr().Is4() && !own[route.LinkIndex] {
				prefixes = append(prefixes, prefix)
			}
		}
	}

	for bits := 32; ; bits-- {
		for i, prefix := range prefixes {
			prefixes[i] = netip.PrefixFrom(prefix.Addr(), min(bits, prefix.Bits())).Masked()
		}
		if prefixes = outermost(prefixes); len(prefixes) <= maxRoutes {
			return prefixes
		}
	}
}

// outermost returns, in order, the prefixes that lie within no other.
func outermost(prefixes []netip.Prefix) []netip.Prefix {
	slices.SortFunc(prefixes, netip.Prefix.Compare)
	var kept []netip.Prefix
	for _, prefix := range prefixes {
		if len(kept) == 0 || !kept[len(kept)-1].Overlaps(prefix) {
			kept = append(kept, prefix)
		}
	}
	return kept
}

// routesInto returns those of the host's routes that overlap a prefix.
func routesInto(prefix netip.Prefix) []netip.Prefix {
	return overlapping(Routes(), prefix)
}

func overlapping(routes []netip.Prefix, prefix netip.Prefix) []netip.Prefix {
	return slices.DeleteFunc(slices.Clone(routes), func(route netip.Prefix) bool { return !route.Overlaps(prefix) })
}

// ReportRoutes is Routes for telling the leader.
func (m *Manager) ReportRoutes() []netip.Prefix {
	routes := Routes()
	m.reportedRoutes.Store(&routes)
	return routes
}

// watchRoutes tells the agent when the leader has the wrong idea of the host's routes into the range, until ctx ends.
func (m *Manager) watchRoutes(ctx context.Context) {
	changes, err := mdnetlink.Dial(unix.NETLINK_ROUTE, &mdnetlink.Config{Groups: unix.RTMGRP_IPV4_ROUTE | unix.RTMGRP_IPV4_IFADDR})
	if err != nil {
		return
	}
	var reader sync.WaitGroup
	defer reader.Wait()
	defer changes.Close()
	reader.Go(func() {
		for err := error(nil); err == nil || errors.Is(err, unix.ENOBUFS); {
			_, err = changes.Receive()
			loop.Notify(m.routesChanged)
		}
	})

	for ctx.Err() == nil {
		select {
		case <-m.routesChanged:
			all := prefixOf(m.settings.Load().GetRange())
			if !slices.Equal(routesInto(all), overlapping(*m.reportedRoutes.Load(), all)) {
				m.config.RoutesChanged()
			}
			loop.Sleep(ctx, routesPause)
		case <-ctx.Done():
		}
	}
}
