package dispatcher

import (
	"slices"

	"google.golang.org/protobuf/proto"

	"muster/pb"
	"muster/store"
)

// This file tells every node which ports are to be open on it. A node then follows their instances by queries.

// updateClusterPorts has the sessions send the list if it has changed. It is called in a view.
func (d *Dispatcher) updateClusterPorts(state *store.State, delta *store.Delta) {
	old := d.clusterPorts.Load()
	if old != nil && !bearsOnClusterPorts(state, delta, old) {
		return
	}
	if current := (&pb.ClusterPorts{Ports: state.ClusterPorts()}); !proto.Equal(old, current) {
		d.clusterPorts.Store(current)
		d.tracker.wakeSessions()
	}
}

func bearsOnClusterPorts(state *store.State, delta *store.Delta, old *pb.ClusterPorts) bool {
	for job := range delta.Jobs {
		if state.MayHaveClusterPorts(job) {
			return true
		}
	}
	return slices.ContainsFunc(old.Ports, func(p *pb.ClusterPort) bool {
		return !state.MayHaveClusterPorts(store.JobKey{Namespace: p.Namespace, Name: p.Job})
	})
}

// sendClusterPorts sends the list, unless the node has it or has no use for it.
func (s *session) sendClusterPorts() error {
	ports := s.d.clusterPorts.Load()
	if !s.hasNetwork || ports == s.sentPorts {
		return nil
	}
	s.sentPorts = ports
	return s.stream.Send(&pb.LeaderMessage{Message: &pb.LeaderMessage_ClusterPorts{ClusterPorts: ports}})
}
