package membership

import (
	"cmp"
	"slices"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"muster/cluster/internal/etcdnode"
	"muster/pb"
	"muster/store"
)

// This file keeps the state, and the lead, with the builds that understand it. See pb.Feature.

// checkFeatures refuses a standby that lacks a feature in use. As leader it would drop what that feature stores.
func (m *Manager) checkFeatures(report *pb.MemberReport) error {
	var missing []string
	m.store.View(func(state *store.State) { missing = state.FeaturesMissingFrom(report.Features) })
	if len(missing) > 0 {
		return status.Errorf(codes.FailedPrecondition,
			"the cluster's data uses features that this node's muster lacks (%s); install a newer muster", strings.Join(missing, ", "))
	}
	return nil
}

// NewestFirst returns etcd members in the order in which to offer them the lead: those
// with the most features first. So in a rolling upgrade no older build leads after a newer one.
func NewestFirst(etcd *etcdnode.Server, mirror *store.Mirror, ids []uint64) []uint64 {
	members := etcd.Members()
	features := map[uint64]int{}
	mirror.View(func(state *store.State) {
		for _, m := range members {
			if node := state.Node(m.Name); node != nil {
				features[m.ID] = len(node.Record.Info.GetFeatures())
			}
		}
	})
	return slices.SortedStableFunc(slices.Values(ids), func(a, b uint64) int { return cmp.Compare(features[b], features[a]) })
}

// transferLeadership offers raft's leadership to each of the candidates in turn.
func (m *Manager) transferLeadership(candidates memberList) {
	m.etcd.TransferLeadership(NewestFirst(m.etcd, m.store.Mirror, candidates.ids()))
}
