package nameserver

import (
	"encoding/hex"
	"net/netip"
	"slices"
	"strings"

	"github.com/miekg/dns"

	"muster/pb"
)

// splitZone splits a name in one of the cluster's zones into its other labels, in
// lower case, and the zone. For any other name, the zone is empty.
func splitZone(name string) (labels []string, zone string) {
	labels = dns.SplitDomainName(strings.ToLower(name))
	if len(labels) == 0 {
		return nil, ""
	}
	last := len(labels) - 1
	if labels[last] != "muster" && labels[last] != "consul" {
		return nil, ""
	}
	return labels[:last], labels[last] + "."
}

// inZone reports whether a name is in one of the cluster's zones.
func inZone(name string) bool {
	_, zone := splitZone(name)
	return zone != ""
}

// serviceQuery selects instances of a service. An empty tag or datacenter matches any.
// An empty namespace is the one that has the name.
type serviceQuery struct{ name, tag, namespace, datacenter string }

// parseServiceName reads the labels [TAG.]NAME.service or _NAME._TAG.service,
// which may be followed by NAMESPACE.ns and by DATACENTER or DATACENTER.dc.
func parseServiceName(labels []string) (q serviceQuery, ok bool) {
	at := len(labels) - 1
	for at > 0 && labels[at] != "service" {
		at--
	}
	if at < 1 {
		return q, false
	}
	before, after := labels[:at], labels[at+1:]

	if len(before) == 2 && before[0][0] == '_' && before[1][0] == '_' {
		// This is the form of RFC 2782, in which a protocol in place of the tag means any tag.
		q.name = before[0][1:]
		if tag := before[1][1:]; tag != "tcp" && tag != "udp" {
			q.tag = tag
		}
	} else {
		q.name = before[len(before)-1]
		q.tag = strings.Join(before[:len(before)-1], ".") // A tag may hold dots.
	}

	if len(after) >= 2 && after[1] == "ns" {
		q.namespace = after[0]
		after = after[2:]
	}
	switch {
	case len(after) == 0:
	case len(after) == 1, len(after) == 2 && after[1] == "dc":
		q.datacenter = after[0]
	default:
		return q, false
	}
	return q, true
}

// matches reports whether an instance of the service, in the namespace, is healthy, and is one that q selects.
func (q serviceQuery) matches(instance *pb.Instance) bool {
	isTag := func(tag string) bool { return strings.EqualFold(tag, q.tag) }
	hasTag := q.tag == "" || slices.ContainsFunc(instance.Tags, isTag)
	inDatacenter := q.datacenter == "" || strings.EqualFold(q.datacenter, instance.Datacenter)
	return instance.Healthy && hasTag && inDatacenter
}

// addressName returns HEX.addr.ZONE, a name that holds its own address, so that any node can answer for it.
func addressName(ip netip.Addr, zone string) string {
	return hex.EncodeToString(ip.AsSlice()) + ".addr." + zone
}

// parseAddressName is the inverse of addressName.
func parseAddressName(labels []string) (netip.Addr, bool) {
	if len(labels) != 2 || labels[1] != "addr" {
		return netip.Addr{}, false
	}
	bytes, _ := hex.DecodeString(labels[0])
	return netip.AddrFromSlice(bytes)
}

// isAncestorName reports whether a name has no records of its own, but may have names below it.
func isAncestorName(labels []string) bool {
	return len(labels) <= 1 || slices.Contains([]string{"service", "addr", "ns", "dc"}, labels[0])
}
