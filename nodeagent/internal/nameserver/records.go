package nameserver

import (
	"context"
	"math"
	"math/rand/v2"
	"net"
	"net/netip"
	"slices"
	"strings"

	"github.com/miekg/dns"

	"muster/pb"
)

// maxInstances bounds an answer. For a larger service, each answer is a random sample.
const maxInstances = 500

// answer fills in the reply to a query in one of the cluster's zones. It leaves the
// reply a failure if this node has never heard of the service and has no leader to ask.
func (s *Server) answer(ctx context.Context, reply *dns.Msg, labels []string, zone string) {
	found, err := s.resolve(ctx, labels)
	if err != nil {
		return
	}

	question := reply.Question[0]
	if question.Qtype == dns.TypeSRV {
		reply.Answer, reply.Extra = serviceRecords(question.Name, zone, found)
	} else {
		reply.Answer = addressRecords(ctx, question, found)
	}
	if len(reply.Answer) == 0 {
		reply.Ns = []dns.RR{&dns.SOA{Hdr: header(zone, dns.TypeSOA), Ns: "ns." + zone, Mbox: "hostmaster." + zone, Serial: 1}}
	}

	reply.Authoritative = true
	reply.Rcode = dns.RcodeSuccess
	// NXDOMAIN denies all names below this one too, and some resolvers ask for a name's ancestors first.
	if len(found) == 0 && !isAncestorName(labels) {
		reply.Rcode = dns.RcodeNameError
	}
}

// resolve returns the instances that a name stands for, in random order.
func (s *Server) resolve(ctx context.Context, labels []string) ([]*pb.Instance, error) {
	if ip, ok := parseAddressName(labels); ok {
		return []*pb.Instance{{Address: ip.String()}}, nil
	}
	q, ok := parseServiceName(labels)
	if !ok {
		return nil, nil
	}
	service, err := s.Service(ctx, q.name)
	if err != nil {
		return nil, err
	}

	users := service.Users()
	chosen := slices.IndexFunc(users, func(namespace string) bool { return q.namespace == "" || strings.EqualFold(namespace, q.namespace) })
	if chosen < 0 {
		return nil, nil
	}
	found := slices.DeleteFunc(service.InstancesIn(users[chosen]), func(instance *pb.Instance) bool { return !q.matches(instance) })
	rand.Shuffle(len(found), func(a, b int) { found[a], found[b] = found[b], found[a] })
	return found[:min(len(found), maxInstances)], nil
}

// header leaves a record's TTL zero, so that no cache offers an instance that has left.
func header(name string, recordType uint16) dns.RR_Header {
	return dns.RR_Header{Name: name, Rrtype: recordType, Class: dns.ClassINET}
}

func addressRecord(name string, ip netip.Addr) dns.RR {
	if ip.Is4() {
		return &dns.A{Hdr: header(name, dns.TypeA), A: ip.AsSlice()}
	}
	return &dns.AAAA{Hdr: header(name, dns.TypeAAAA), AAAA: ip.AsSlice()}
}

// addressRecords returns the instances' distinct addresses, as records of the type that the question asks for.
func addressRecords(ctx context.Context, question dns.Question, instances []*pb.Instance) (records []dns.RR) {
	seen := map[string]bool{}
	for _, instance := range instances {
		// An address may be a host's name. Looking up one in the cluster's zones could lead back here without end.
		if _, zone := splitZone(instance.Address); zone != "" || seen[instance.Address] {
			continue
		}
		seen[instance.Address] = true

		ips, _ := net.DefaultResolver.LookupNetIP(ctx, "ip", instance.Address)
		for _, ip := range ips {
			record := addressRecord(question.Name, ip.Unmap())
			if question.Qtype == record.Header().Rrtype || question.Qtype == dns.TypeANY {
				records = append(records, record)
			}
		}
	}
	return records
}

// serviceRecords returns an SRV record for each instance, and the address records of their targets.
func serviceRecords(name, zone string, instances []*pb.Instance) (records, addresses []dns.RR) {
	seen := map[netip.Addr]bool{}
	for _, instance := range instances {
		target := dns.Fqdn(instance.Address)
		if ip, err := netip.ParseAddr(instance.Address); err == nil {
			target = addressName(ip, zone)
			if !seen[ip] {
				seen[ip] = true
				addresses = append(addresses, addressRecord(target, ip))
			}
		} else if _, valid := dns.IsDomainName(target); !valid {
			continue
		}

		records = append(records, &dns.SRV{
			Hdr:      header(name, dns.TypeSRV),
			Priority: 1,
			Weight:   uint16(min(instance.Weight, math.MaxUint16)),
			Port:     uint16(instance.Port),
			Target:   target,
		})
	}
	return records, addresses
}
