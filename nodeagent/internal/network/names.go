package network

import (
	"cmp"
	"context"
	"net"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/miekg/dns"

	"muster/nodeagent/internal/nameserver"
	"muster/pb"
)

// This file is the agent's part in DNS. It answers for the private network's names:
//
//	NAME, NAME[.NAMESPACE].svc.muster        the service's address
//	[INDEX.]NAME[.NAMESPACE].all.muster      its instances' own addresses, healthy or not

// SearchDomain makes a service's short name resolve.
const SearchDomain = "svc.muster"

// privateName is one of those names. Its namespace is empty for the asker's own.
type privateName struct {
	service, namespace string
	instances          bool
	index              *uint32
}

func parsePrivateName(name string) (parsed privateName, ok bool) {
	labels := dns.SplitDomainName(strings.ToLower(name))
	if len(labels) == 1 {
		return privateName{service: labels[0]}, labels[0] != "muster" && labels[0] != "consul"
	}
	if len(labels) < 3 {
		return parsed, false
	}
	zone := strings.Join(labels[len(labels)-2:], ".")
	labels = labels[:len(labels)-2]
	parsed.instances = zone == "all.muster"
	if index, err := strconv.ParseUint(labels[0], 10, 32); err == nil && parsed.instances && len(labels) > 1 {
		parsed.index = new(uint32(index))
		labels = labels[1:]
	}
	parsed.service = labels[0]
	parsed.namespace = strings.Join(labels[1:], ".")
	return parsed, parsed.instances || zone == SearchDomain
}

func isPrivateName(name string) bool {
	_, ok := parsePrivateName(name)
	return ok
}

// serveNames answers the helper until ctx ends.
func (m *Manager) serveNames(ctx context.Context, listener net.Listener) {
	public := nameserver.New(nameserver.Config{Service: m.config.Watch.ServiceLookUp()})
	nameserver.ServeRelayed(ctx, listener, func(ctx context.Context, query *dns.Msg, client netip.Addr) *dns.Msg {
		if name, ok := parsePrivateName(query.Question[0].Name); ok {
			addresses, err := m.resolve(ctx, client, name)
			if err != nil {
				return new(dns.Msg).SetRcode(query, dns.RcodeServerFailure)
			}
			return replyWith(query, addresses)
		}
		return public.Answer(ctx, query)
	})
}

func replyWith(query *dns.Msg, addresses []string) *dns.Msg {
	reply := new(dns.Msg).SetReply(query)
	switch question := query.Question[0]; {
	case len(addresses) == 0:
		reply.Rcode = dns.RcodeNameError
	case question.Qtype == dns.TypeA:
		for _, address := range addresses {
			header := dns.RR_Header{Name: question.Name, Rrtype: dns.TypeA, Class: dns.ClassINET}
			reply.Answer = append(reply.Answer, &dns.A{Hdr: header, A: addressOf(address).AsSlice()})
		}
	}
	return reply
}

// resolve returns a name's addresses once the rules lead to them.
func (m *Manager) resolve(ctx context.Context, client netip.Addr, name privateName) ([]string, error) {
	asker, ok := m.askerAt(client)
	if !ok || name.isImpossible() {
		return nil, nil
	}
	service, err := m.follow(ctx, asker, cmp.Or(name.namespace, asker.Namespace), name.service)
	if service == nil {
		return nil, err
	}
	return name.addressesOf(service, asker.Resident), nil
}

// isImpossible reports whether no namespace can have the name. A resolver makes such ones of an outside name and its search domain.
func (name privateName) isImpossible() bool { return strings.Contains(name.namespace, ".") }

func (name privateName) addressesOf(service *pb.FollowedService, asker *pb.Resident) []string {
	if !name.instances {
		return []string{service.Service.Address}
	}

	var addresses []string
	for _, instance := range service.Instances {
		selected := name.index == nil || *name.index == instance.Index
		address := cmp.Or(instance.PrivateAddress, instance.Address)
		if selected && instance.Resident().Admits(asker) && addressOf(address).Is4() && !slices.Contains(addresses, address) {
			addresses = append(addresses, address)
		}
	}
	return addresses
}

// savedNames answers in the helper, from the state that an agent which is down has left. The rules are as that says.
type savedNames struct {
	layout layout

	mu      sync.Mutex // guards the fields below
	state   *pb.NetworkState
	savedAt time.Time
}

// answer returns nil if only the agent could tell.
func (s *savedNames) answer(query *dns.Msg, client netip.Addr) *dns.Msg {
	name, ok := parsePrivateName(query.Question[0].Name)
	if !ok {
		return nil
	}
	if name.isImpossible() {
		return replyWith(query, nil)
	}
	state := s.load()
	for _, a := range state.GetAttachments() {
		key := serviceKey(&pb.ServiceAddress{Namespace: cmp.Or(name.namespace, a.Resident.Namespace), Name: name.service})
		if service := state.Services[key]; service != nil && addressOf(a.Resident.Address) == client && admits(service, a.Resident) {
			return replyWith(query, name.addressesOf(service, a.Resident))
		}
	}
	return nil
}

func (s *savedNames) load() *pb.NetworkState {
	s.mu.Lock()
	defer s.mu.Unlock()
	if file, err := os.Stat(s.layout.stateFile()); err == nil && !file.ModTime().Equal(s.savedAt) {
		s.savedAt = file.ModTime()
		s.state, _ = s.layout.loadState() // A damaged one knows no name.
	}
	return s.state
}
