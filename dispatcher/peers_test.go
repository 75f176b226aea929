package dispatcher

import (
	"net/netip"
	"testing"

	"muster/pb"
	"muster/store"
)

func TestAPeerIsSentAgainWhenItIsCalledAgain(t *testing.T) {
	var hub peerHub
	s := newPeerStream(netip.MustParsePrefix("10.68.0.0/24"))
	hub.open(s, s.own.String())
	other := []string{"10.68.1.0/24"}

	// A node forgets a peer that it has not called for a while, and may not have said so yet.
	for i, step := range []struct {
		interest *pb.PeerInterest
		sent     int
	}{
		{interest: &pb.PeerInterest{Called: other}, sent: 1},
		{interest: &pb.PeerInterest{Called: other, Held: other}, sent: 0},
		{interest: &pb.PeerInterest{Held: other}, sent: 0},
		{interest: &pb.PeerInterest{Called: other}, sent: 1},
	} {
		hub.setInterest(s, step.interest)
		if peers := hub.takeChanged(&store.State{}, s); len(peers) != step.sent {
			t.Errorf("at step %d, the node is sent %v", i, peers)
		}
	}
}
