package cluster

import (
	"slices"

	"muster/pb"
)

// maxSeats is how many members run etcd, apart from those that are to replace dead voters. The rest stand by.
const maxSeats = 5

// vigour is how a member's etcd is.
type vigour int

const (
	overdue  vigour = iota // dead for long enough to lose its seat
	dead                   // or not heard from yet
	starting               // a learner that has yet to catch up
	alive
)

// member is one entry in etcd's list.
type member struct {
	id      uint64
	name    string // empty until its etcd has started and caught up once
	peerURL string
	learner bool
	leader  bool
	damaged bool // it says that its copy of the state has been outvoted
	vigour
}

func (m member) role() pb.NodeRecord_Role {
	if m.learner {
		return pb.NodeRecord_learner
	}
	return pb.NodeRecord_voter
}

type roll []member

// those returns the voters, or the learners, that are in one of the states.
func (r roll) those(learners bool, in ...vigour) roll {
	return slices.DeleteFunc(slices.Clone(r), func(m member) bool { return m.learner != learners || !slices.Contains(in, m.vigour) })
}

func (r roll) voters(in ...vigour) roll   { return r.those(false, in...) }
func (r roll) learners(in ...vigour) roll { return r.those(true, in...) }
func (r roll) allVoters() roll            { return r.voters(overdue, dead, starting, alive) }

// tolerance returns how many more voters can fail, which is negative with no quorum.
func (r roll) tolerance() int { return len(r.voters(alive)) - (len(r.allVoters())/2 + 1) }

func (r roll) seatsFree() int { return maxSeats + len(r.voters(overdue)) - len(r) }

func (r roll) without(id uint64) roll {
	return slices.DeleteFunc(slices.Clone(r), func(m member) bool { return m.id == id })
}

// refillable returns the members whose copies are damaged, and that the quorum can spare.
func (r roll) refillable() (spare roll) {
	for _, m := range r {
		if m.damaged && !m.leader && r.without(m.id).tolerance() >= 0 {
			spare = append(spare, m)
		}
	}
	return spare
}

func (r roll) ids() (ids []uint64) {
	for _, m := range r {
		ids = append(ids, m.id)
	}
	return ids
}

// move is a kind of change to the list.
type move int

const (
	stay move = iota
	promote
	unseat
	// shrink is unseat, but only once no learner has turned up for a while.
	shrink
	// refill is unseat for a member whose copy is damaged, and which comes back for a new one.
	refill
)

// nextStep returns the next change that brings the voters to rest at 1, 3 or 5
// that are alive. No step costs quorum, which etcd itself would allow.
func nextStep(r roll) (move, member) {
	voters, ready, gone := len(r.allVoters()), r.learners(alive), r.voters(overdue)
	damaged := r.refillable()
	switch idle := r.learners(overdue); {
	case r.tolerance() < 0:
	case len(damaged) > 0:
		return refill, damaged[0]
	case len(idle) > 0:
		return unseat, idle[0]
	case voters%2 == 0 && len(ready) > 0, voters < maxSeats && len(ready) >= 2 && len(gone) == 0:
		return promote, ready[0]
	case len(gone) > 0 && len(ready) > 0:
		return unseat, gone[0]
	case len(r.learners(starting)) > 0:
	case voters%2 == 0:
		// etcd cannot demote. A voter that is alive comes back as a learner.
		for _, m := range slices.Concat(gone, r.voters(dead), r.voters(alive)) {
			if !m.leader {
				return shrink, m
			}
		}
	case len(gone) >= 2: // three of three can lose one more, and three of five cannot
		return shrink, gone[0]
	case r.seatsFree() < 0: // the voter that it was to replace is back
		return unseat, r.learners(dead, alive)[0]
	}
	return stay, member{}
}
