package pki

import (
	"bytes"
	"fmt"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"

	"muster/pb"
)

// This file makes a cluster's next keys.
//
// Each authority signs its successor, and that certificate is called a link. With the links, whoever
// knows only an earlier authority can verify the present one: a token's holder, or a node that was
// off. That goes one way only. Once a rotation has ended, no node accepts what an earlier one has signed.

// MaxRetired is how many rotations a token, or a node that is off, outlasts.
const MaxRetired = 50

// NextKeys returns the keys that are to follow a member's, as they are while the rotation to them is under way.
func NextKeys(current *pb.Credentials, now time.Time) (*pb.Credentials, error) {
	generation := current.Generation + 1
	next, err := newKeys(fmt.Sprintf(", generation %d", generation))
	if err != nil {
		return nil, err
	}
	link, err := signAuthority(next.Ca, current.Ca, current.CaKey)
	if err != nil {
		return nil, err
	}
	next.PeerLink, err = signAuthority(next.PeerCa, current.PeerCa, current.PeerCaKey)
	if err != nil {
		return nil, err
	}

	retired := append(slices.Clone(current.Retired), &pb.RetiredAuthority{Ca: current.Ca, Link: link})
	next.Retired = retired[max(0, len(retired)-MaxRetired):]
	next.Generation = generation
	next.ClusterId = ClusterID(current)
	next.RotatedAt = pb.Time(now)
	next.OldSecretKeys = [][]byte{current.SecretKey}
	return next, nil
}

// Settled returns a copy of a member's credentials as they are when no rotation is under way.
func Settled(c *pb.Credentials) *pb.Credentials {
	settled := proto.CloneOf(c)
	settled.PeerLink = nil
	settled.OldSecretKeys = nil
	settled.Next = nil
	return settled
}

// ClusterID returns the id of the cluster that credentials are of. It comes from the first authority.
func ClusterID(c *pb.Credentials) string {
	if c.ClusterId != "" {
		return c.ClusterId
	}
	return ID(c.Ca)
}

// HasAuthority reports whether the CA of some credentials, which may be nil, has that hash.
func HasAuthority(c *pb.Credentials, caHash []byte) bool {
	return c != nil && bytes.Equal(Hash(c.Ca), caHash)
}

// links returns the links from the present authority back to each of some retired ones, newest first.
func links(retired []*pb.RetiredAuthority) [][]byte {
	var chain [][]byte
	for _, r := range slices.Backward(retired) {
		chain = append(chain, r.Link)
	}
	return chain
}

// stillAccepted returns the retired authority whose certificates are still good, if there is one.
func stillAccepted(c *pb.Credentials) []*pb.RetiredAuthority {
	if !c.Rotating() {
		return nil
	}
	return c.Retired[len(c.Retired)-1:]
}
