package membership

import (
	"slices"

	"muster/cluster/internal/etcdnode"
)

// action is a kind of change to etcd's member list.
type action int

const (
	none action = iota
	promote
	remove
	// shrink is remove, but it is taken only once no learner has turned up for a while.
	shrink
	// refill is remove for a member whose copy is damaged, and which comes back for a new one.
	refill
)

// step is one change to etcd's member list. The zero step changes nothing.
type step struct {
	action action
	member member
}

// nextStep returns the next change that brings the voters to rest at 1, 3 or 5
// that are alive. No step costs quorum, although etcd itself would allow that.
func nextStep(list memberList) step {
	if !list.hasQuorum() {
		return step{}
	}
	if damaged := list.refillable(); len(damaged) > 0 {
		return step{action: refill, member: damaged[0]}
	}
	if lost := list.learners(overdue); len(lost) > 0 {
		return step{action: remove, member: lost[0]}
	}

	voters := list.voterCount()
	isEven := voters%2 == 0
	ready := list.learners(alive)
	gone := list.voters(overdue)

	canMakeOdd := isEven && len(ready) > 0
	canAddTwo := voters < etcdnode.MaxMembers && len(ready) >= 2 && len(gone) == 0
	switch {
	case canMakeOdd || canAddTwo:
		return step{action: promote, member: ready[0]}
	case len(gone) > 0 && len(ready) > 0:
		// This leaves an even number, so the next step promotes the learner.
		return step{action: remove, member: gone[0]}
	case len(list.learners(starting)) > 0:
		// That learner may soon make the steps below unnecessary.
		return step{}
	case isEven:
		return shrinkByOne(list)
	case len(gone) >= 2:
		// Three voters of three can lose one more, and three of five cannot.
		return step{action: shrink, member: gone[0]}
	case list.vacancies() < 0:
		// The voter that this learner was to replace is back.
		return step{action: remove, member: list.learners(dead, alive)[0]}
	default:
		return step{}
	}
}

// shrinkByOne removes the least healthy voter other than the leader. etcd cannot
// demote a voter, so one that is alive is removed too, and comes back as a learner.
func shrinkByOne(list memberList) step {
	for _, m := range slices.Concat(list.voters(overdue), list.voters(dead), list.voters(alive)) {
		if !m.leader {
			return step{action: shrink, member: m}
		}
	}
	return step{}
}
