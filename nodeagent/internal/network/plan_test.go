package network

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"google.golang.org/protobuf/encoding/prototext"

	"muster/internal/testing/expect"
	"muster/pb"
)

func stateOf(t *testing.T, text string) *pb.NetworkState {
	state := &pb.NetworkState{}
	expect.NoError(t, prototext.Unmarshal([]byte(`subnet { range: "10.64.0.0/10" prefix: "10.68.0.0/24" }`+text), state))
	return state
}

func TestAPlanLeadsToHealthyInstancesAndOpensOnlyWhatIsOpen(t *testing.T) {
	p := planOf(stateOf(t, `
		attachments { key: "a" value { resident { address: "10.68.0.2" namespace: "shop" } } }
		attachments { key: "b" value { resident { address: "10.68.0.3" namespace: "partners" } } }
		attachments { key: "c" value { resident { address: "10.68.0.4" namespace: "strangers" } } }
		services { key: "shop/db" value {
			service { address: "10.64.0.1" }
			instances { namespace: "shop" private_address: "10.68.1.2" private_port: 5432 open_to: "partners" healthy: true }
			instances { namespace: "shop" private_address: "10.68.2.2" private_port: 5432 }
		} }`), maxTunnelMTU)

	var routes []string
	for _, r := range p.rules.routes {
		routes = append(routes, fmt.Sprint(r.class, ">", r.to))
	}
	for what, c := range map[string]struct{ got, want string }{
		"the routes":    {got: fmt.Sprint(routes), want: "[1>10.68.0.2:0 1>10.68.1.2:0 1>10.68.2.2:0 2>10.68.0.3:0 2>10.68.1.2:5432 3>10.68.0.4:0]"},
		"the instances": {got: fmt.Sprint(p.rules.services[0].to), want: "[10.68.1.2:0]"},
		"the peers":     {got: fmt.Sprint(p.called), want: "[10.68.1.0/24 10.68.2.0/24]"},
	} {
		if c.got != c.want {
			t.Errorf("%s are %s, and should be %s", what, c.got, c.want)
		}
	}
}

func TestEachAddressOfASubnetIsGivenOnceBeforeAnyIsReused(t *testing.T) {
	state := stateOf(t, "")
	state.Attachments = map[string]*pb.Attachment{}
	take := func() netip.Addr {
		address := freeAddress(state)
		if address.IsValid() {
			state.LastAddress = address.String()
			state.Attachments[address.String()] = &pb.Attachment{Resident: &pb.Resident{Address: address.String()}}
		}
		return address
	}

	first := take()
	delete(state.Attachments, first.String())
	for range pb.MaxPrivateAllocs - 1 {
		if address := take(); address == first || !address.IsValid() {
			t.Fatalf("with %d taken, the next is %s", len(state.Attachments), address)
		}
	}
	if last, beyond := take(), take(); last != first || beyond.IsValid() || len(state.Attachments) != pb.MaxPrivateAllocs {
		t.Errorf("the last is %s, then comes %s, and %d are taken", last, beyond, len(state.Attachments))
	}
}

func TestAClusterPortCallsFewNodesAndLeadsToItsOwnInstance(t *testing.T) {
	var instances strings.Builder
	for i := 1; i < 100; i++ {
		fmt.Fprintf(&instances, `instances { private_address: "10.68.%d.2" healthy: true cluster_ports { key: 80 value: 8000 } }`, i)
	}
	const own = `instances { private_address: "10.68.0.2" healthy: true cluster_ports { key: 80 value: 8000 } }`

	p := planOf(stateOf(t, `cluster_ports { port { number: 80 } `+instances.String()+`}`), maxTunnelMTU)
	if len(p.called) != maxRemoteInstances || len(p.rules.ports[0].to) != maxRemoteInstances {
		t.Errorf("with no instance of its own, it calls %v and leads to %v", p.called, p.rules.ports[0].to)
	}
	p = planOf(stateOf(t, `cluster_ports { port { number: 80 } `+instances.String()+own+`}`), maxTunnelMTU)
	if len(p.called) != standbyInstances || fmt.Sprint(p.rules.ports[0].to) != "[10.68.0.2:8000]" {
		t.Errorf("with one, it calls %v and leads to %v", p.called, p.rules.ports[0].to)
	}
}
