package cluster

import (
	"fmt"
	"maps"
	"slices"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"muster/internal/auth/pki"
	"muster/internal/base/textfmt"
	"muster/pb"
)

// This file tells people of clocks that disagree. A node whose clock is far off
// fails every handshake, and would otherwise look like one that is down or cut off.

// clockAdvice is the cure for a certificate that is refused for its dates.
const clockAdvice = "set the clock that is wrong; certificates then renew themselves, with no restart"

// maxClockSkew is the difference between two clocks that is worth a warning.
// It is well short of the day at which new certificates begin to be refused.
const maxClockSkew = time.Hour

// noteLockout records whether the dates of certificates keep this node from every member that is up.
func (n *node) noteLockout(lockedOut bool) {
	if was := n.lockedOut.Swap(lockedOut); lockedOut && !was {
		n.Log.Warn(n.lockoutMessage())
	}
}

// lockoutError is for a command on this node, which would take Unavailable for a lost quorum, and advise a recovery.
func (n *node) lockoutError() error {
	return status.Error(codes.FailedPrecondition, n.lockoutMessage())
}

func (n *node) lockoutMessage() string {
	return fmt.Sprintf("node %s cannot talk to the members, because a certificate has expired or is not yet valid by its clock or by theirs. "+
		"Its own clock says %s. Tasks keep running. To cure it, %s", n.Name, time.Now().UTC().Format(time.RFC3339), clockAdvice)
}

// noteHandshake records whether the leader's last call to a node failed for the dates of a certificate.
func (m *membership) noteHandshake(node string, err error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if pki.IsDateError(err) {
		m.lockedOut[node] = true
	} else {
		delete(m.lockedOut, node)
	}
}

// clockWarnings is called with m.mu held.
func (m *membership) clockWarnings(r roll) (all []*pb.Warning) {
	for _, node := range slices.Sorted(maps.Keys(m.lockedOut)) {
		all = append(all, &pb.Warning{
			Problem: fmt.Sprintf("node %s is up, but its clock and the leader's disagree on whether a certificate is valid", node),
			Cure:    clockAdvice,
		})
	}
	for _, one := range r {
		skew := m.hearing(one.id).clockSkew
		if one.vigour != alive || skew.Abs() <= maxClockSkew {
			continue
		}
		direction := "ahead of"
		if skew < 0 {
			direction = "behind"
		}
		all = append(all, &pb.Warning{
			Problem: fmt.Sprintf("the clock of node %s is %s %s the leader's", one.name, textfmt.Roughly(skew.Abs()), direction),
			Cure:    clockAdvice,
		})
	}
	return all
}
