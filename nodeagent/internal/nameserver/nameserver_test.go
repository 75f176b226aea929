package nameserver

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/miekg/dns"

	"muster/internal/base/freeport"
	"muster/internal/testing/expect"
	"muster/pb"
)

func fakeService(_ context.Context, name string) (*pb.Answer, error) {
	instances, err := fakeInstances(name)
	return &pb.Answer{Instances: instances, Namespaces: map[string][]string{"web": {"default", "other"}, "db": {"prod", "other"}}[name]}, err
}

func fakeInstances(name string) (list []*pb.Instance, err error) {
	switch name {
	case "web":
		return []*pb.Instance{
			{Address: "10.0.0.1", Port: 81, Weight: 1, Healthy: true, Namespace: "default", Datacenter: "dc1", Tags: []string{"v1.0"}},
			{Address: "10.0.0.1", Port: 82, Weight: 5, Healthy: true, Namespace: "default", Datacenter: "dc1", Tags: []string{"Blue"}},
			{Address: "fd00::2", Port: 83, Weight: 1, Healthy: true, Namespace: "default", Datacenter: "dc2"},
			{Address: "10.0.0.3", Port: 83, Weight: 1, Healthy: true, Namespace: "other", Datacenter: "dc1"},
			{Address: "10.0.0.4", Port: 84},
		}, nil
	case "db":
		return []*pb.Instance{{Address: "10.0.0.3", Healthy: true, Namespace: "other"}}, nil
	case "big":
		for i := range 200 {
			list = append(list, &pb.Instance{Address: fmt.Sprintf("10.1.0.%d", i), Healthy: true})
		}
	case "unheard":
		err = errors.New("no leader")
	}
	return list, err
}

func listen(t *testing.T, upstreams func(netip.Addr) []netip.AddrPort) netip.AddrPort {
	address, err := freeport.Pair()
	expect.NoError(t, err)
	s := New(Config{Service: fakeService, Upstreams: upstreams})
	expect.NoError(t, s.Listen(address))
	t.Cleanup(s.Close)
	return netip.MustParseAddrPort(address)
}

func ask(t *testing.T, network string, server netip.AddrPort, name string, kind uint16) *dns.Msg {
	client := dns.Client{Net: network, Timeout: expect.Timeout}
	reply, _, err := client.Exchange(new(dns.Msg).SetQuestion(name+".", kind), server.String())
	expect.NoError(t, err)
	return reply
}

// describe returns a reply's code and the data of its records, sorted.
func describe(reply *dns.Msg) string {
	var records []string
	for _, r := range append(reply.Answer, reply.Extra...) {
		records = append(records, strings.TrimPrefix(r.String(), r.Header().String()))
	}
	slices.Sort(records)
	return strings.Join(append([]string{dns.RcodeToString[reply.Rcode]}, records...), ", ")
}

func TestAnswersForTheClustersNames(t *testing.T) {
	server := listen(t, nil)
	for question, want := range map[string]string{
		"A web.service.muster":             "NOERROR, 10.0.0.1",
		"A WEB.Service.Consul":             "NOERROR, 10.0.0.1",
		"AAAA web.service.consul":          "NOERROR, fd00::2",
		"A web.service.dc2.consul":         "NOERROR",
		"AAAA web.service.dc1.dc.consul":   "NOERROR",
		"A web.service.other.ns.muster":    "NOERROR, 10.0.0.3",
		"A db.service.muster":              "NXDOMAIN",
		"A v1.0.web.service.muster":        "NOERROR, 10.0.0.1",
		"SRV blue.web.service.consul":      "NOERROR, 1 5 82 0a000001.addr.consul., 10.0.0.1",
		"SRV _web._tcp.service.dc1.muster": "NOERROR, 1 1 81 0a000001.addr.muster., 1 5 82 0a000001.addr.muster., 10.0.0.1",
		"A 0a000001.addr.muster":           "NOERROR, 10.0.0.1",
		"TXT web.service.muster":           "NOERROR",
		"A service.muster":                 "NOERROR",
		"A red.web.service.muster":         "NXDOMAIN",
		"A none.service.muster":            "NXDOMAIN",
		"A web.service.a.b.c.muster":       "NXDOMAIN",
		"A unheard.service.muster":         "SERVFAIL",
	} {
		kind, name, _ := strings.Cut(question, " ")
		if got := describe(ask(t, "udp", server, name, dns.StringToType[kind])); got != want {
			t.Errorf("%s: got %q, want %q", question, got, want)
		}
	}
	if reply := ask(t, "udp", server, "big.service.muster", dns.TypeA); !reply.Truncated || len(reply.Answer) == 0 {
		t.Errorf("over UDP, got %d records, and truncated is %t", len(reply.Answer), reply.Truncated)
	}
	if n := len(ask(t, "tcp", server, "big.service.muster", dns.TypeA).Answer); n != 200 {
		t.Errorf("over TCP, got %d records", n)
	}
}

func TestOtherNamesAreForwardedButNeverToItself(t *testing.T) {
	address, err := freeport.Pair()
	expect.NoError(t, err)
	started := make(chan struct{})
	handler := dns.HandlerFunc(func(w dns.ResponseWriter, query *dns.Msg) {
		reply := new(dns.Msg).SetReply(query)
		reply.Answer = []dns.RR{addressRecord(query.Question[0].Name, netip.MustParseAddr("192.0.2.7"))}
		_ = w.WriteMsg(reply)
	})
	upstream := &dns.Server{Addr: address, Net: "udp", NotifyStartedFunc: func() { close(started) }, Handler: handler}
	go func() { _ = upstream.ListenAndServe() }()
	<-started
	defer func() { _ = upstream.Shutdown() }()

	self := make(chan netip.AddrPort, 1)
	asked := 0
	server := listen(t, func(netip.Addr) []netip.AddrPort {
		asked++
		if asked > 1 {
			t.Error("the server asked itself")
			return nil
		}
		return []netip.AddrPort{<-self, netip.MustParseAddrPort(address)}
	})
	self <- server
	expect.Contains(t, describe(ask(t, "udp", server, "example.test", dns.TypeA)), "NOERROR, 192.0.2.7")
}
