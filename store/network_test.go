package store

import (
	"fmt"
	"net/netip"
	"strings"
	"sync"
	"testing"
	"time"

	"muster/internal/testing/expect"
	"muster/pb"
)

// leadWithNodes returns a store with the nodes n0, n1 and so on, and the narrowest range: one with 15 subnets.
func leadWithNodes(t *testing.T, count int) *Store {
	st := lead(t, startEtcd(t), "n0")
	edits := map[string]NodeEdit{}
	for i := range count {
		edits[fmt.Sprint("n", i)] = func(r *pb.NodeRecord) (string, error) {
			r.Id = fmt.Sprint("id-", i)
			r.Info = &pb.NodeInfo{Features: pb.FeatureNames()}
			return "joined", nil
		}
	}
	expect.NoError(t, st.EditNodes(time.Now(), edits))
	expect.NoError(t, st.UpdateSettings(t.Context(), Attribution{Time: time.Now()}, &pb.Settings{NetworkRange: "10.9.0.0/20"}))
	return st
}

func TestNoAddressIsGivenTwice(t *testing.T) {
	t.Parallel()
	const nodes = 15
	st := leadWithNodes(t, nodes)
	var holders sync.Map
	note := func(address, holder string, err error) {
		if other, _ := holders.LoadOrStore(address, holder); err != nil || other != holder {
			t.Errorf("%s was given %s, which %s has (%v)", holder, address, other, err)
		}
	}

	var askers sync.WaitGroup
	for i := range 2 * nodes {
		name := fmt.Sprint("n", i%nodes)
		askers.Go(func() {
			grant, err := st.GrantSubnet(t.Context(), name, &pb.Subnet{Prefix: "10.9.3.0/24"})
			note(grant.GetPrefix(), name, err)
			address, err := st.GrantServiceAddress(t.Context(), ServiceKey{Namespace: "default", Name: name}, netip.MustParseAddr("10.9.0.7"))
			note(address.String(), name, err)
		})
	}
	askers.Wait()

	given := 0
	for range holders.Range {
		given++
	}
	if given != 2*nodes {
		t.Errorf("%d addresses have been given to %d nodes and as many services", given, nodes)
	}
}

func TestASubnetIsFreeAgainWhenItsNodeIsRemoved(t *testing.T) {
	t.Parallel()
	st := leadWithNodes(t, 16)
	for i := range 15 {
		_, err := st.GrantSubnet(t.Context(), fmt.Sprint("n", i), &pb.Subnet{})
		expect.NoError(t, err)
	}
	if _, err := st.GrantSubnet(t.Context(), "n15", &pb.Subnet{}); !strings.Contains(fmt.Sprint(err), "every subnet") {
		t.Errorf("with no subnet left, the error is %v", err)
	}

	expect.NoError(t, st.RemoveNode(t.Context(), "n4", Attribution{Time: time.Now()}, RemovalOptions{Force: true}, "", &pb.RemoveNodeResponse{}))
	grant, err := st.GrantSubnet(t.Context(), "n15", &pb.Subnet{})
	if err != nil || grant.Prefix != "10.9.5.0/24" {
		t.Errorf("the next node has got %v (%v)", grant, err)
	}
}
