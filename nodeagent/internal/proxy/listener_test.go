package proxy

import (
	"net/netip"
	"testing"
)

func TestConnectionsAreBoundedForEachClientAndInAll(t *testing.T) {
	l := &listener{byClient: map[netip.Addr]int{}, idle: make(chan struct{}, 1)}
	greedy, balancer := netip.MustParseAddr("192.0.2.1"), netip.MustParseAddr("192.0.2.2")
	admitted := func(client netip.Addr, isLimited bool) (n int) {
		for n <= maxConnections && l.admit(client, isLimited) {
			n++
		}
		return n
	}

	if n := admitted(greedy, true); n != maxConnectionsOfClient {
		t.Errorf("one client has got %d", n)
	}
	if n := admitted(balancer, false); n != maxConnections-maxConnectionsOfClient {
		t.Errorf("a trusted peer has got %d of the rest", n)
	}
	l.release(greedy)
	if n := admitted(greedy, true); n != 1 {
		t.Errorf("%d have taken the place of one", n)
	}
}
