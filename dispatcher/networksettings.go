package dispatcher

import (
	"slices"

	"google.golang.org/protobuf/proto"

	"muster/pb"
	"muster/store"
)

// This file tells every node the range of the private network, and which ports are to be open on it. A node follows their instances by queries.

// updateNetworkSettings has the sessions send the settings if they have changed. It is called in a view.
func (d *Dispatcher) updateNetworkSettings(state *store.State, delta *store.Delta) {
	old := d.networkSettings.Load()
	if old != nil && !delta.Settings && !bearsOnClusterPorts(state, delta, old) {
		return
	}
	current := &pb.NetworkSettings{Range: state.NetworkRange().String(), ClusterPorts: state.ClusterPorts()}
	if !proto.Equal(old, current) {
		d.networkSettings.Store(current)
		d.tracker.wakeSessions()
	}
}

func bearsOnClusterPorts(state *store.State, delta *store.Delta, old *pb.NetworkSettings) bool {
	for job := range delta.Jobs {
		if state.MayHaveClusterPorts(job) {
			return true
		}
	}
	return slices.ContainsFunc(old.ClusterPorts, func(p *pb.ClusterPort) bool {
		return !state.MayHaveClusterPorts(store.JobKey{Namespace: p.Namespace, Name: p.Job})
	})
}

// sendNetworkSettings sends the settings, unless the node has them or has no use for them.
func (s *session) sendNetworkSettings() error {
	settings := s.d.networkSettings.Load()
	if !s.hasNetwork || settings == s.sentNetwork {
		return nil
	}
	s.sentNetwork = settings
	return s.stream.Send(&pb.LeaderMessage{Message: &pb.LeaderMessage_Network{Network: settings}})
}
