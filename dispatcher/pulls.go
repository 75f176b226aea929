package dispatcher

import (
	"maps"
	"slices"

	"muster/pb"
	"muster/store"
)

// sentPulls holds the pulls that a session has asked its node for, by id.
type sentPulls map[string]*store.NodePull

// advance brings the pulls up to state, and returns the messages that do the same for the node.
func (s sentPulls) advance(state *store.State, node string) []*pb.LeaderMessage {
	wanted := state.PullsOn(node)
	if len(wanted) == 0 && len(s) == 0 {
		return nil
	}

	// New pulls go first, so that the node never lets go of an image that an old and a new one share.
	var messages []*pb.LeaderMessage
	for _, id := range slices.Sorted(maps.Keys(wanted)) {
		// A pull that has been ended and wanted again since has lost its status, so the node must be asked again.
		if part := wanted[id]; s[id] != part {
			s[id] = part
			pull := &pb.Pull{Id: id, Spec: part.Version.Spec, Group: part.Group}
			messages = append(messages, &pb.LeaderMessage{Message: &pb.LeaderMessage_Pull{Pull: pull}})
		}
	}
	for _, id := range slices.Sorted(maps.Keys(s)) {
		if wanted[id] == nil {
			delete(s, id)
			messages = append(messages, &pb.LeaderMessage{Message: &pb.LeaderMessage_EndPull{EndPull: id}})
		}
	}
	return messages
}
