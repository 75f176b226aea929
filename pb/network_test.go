package pb

import (
	"slices"
	"testing"
)

func TestTheDefaultRangeHasRoomForTheLargestCluster(t *testing.T) {
	all, err := ParseNetworkRange(DefaultNetworkRange)
	if err != nil {
		t.Fatal(err)
	}
	subnets := slices.Collect(all.Subnets)
	if len(subnets) != 15_360 || subnets[0].Overlaps(all.Services()) || !all.HasSubnet(subnets[len(subnets)-1]) {
		t.Errorf("it has %d subnets from %s on, and the services have %s", len(subnets), subnets[0], all.Services())
	}
}

func TestARangeThatCannotWorkIsRefused(t *testing.T) {
	for _, text := range []string{"", "10.0.0.0", "10.0.0.1/16", "10.0.0.0/21", "10.0.0.0/7", "127.0.0.0/8", "8.0.0.0/8", "172.0.0.0/8", "224.0.0.0/8", "fd00::/16"} {
		if _, err := ParseNetworkRange(text); err == nil {
			t.Errorf("%q is taken", text)
		}
	}
}
