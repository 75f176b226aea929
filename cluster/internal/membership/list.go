package membership

import (
	"slices"

	"muster/cluster/internal/etcdnode"
	"muster/pb"
)

// health is how a member's etcd is, as far as the leader knows.
type health int

const (
	overdue  health = iota // It has been dead for long enough to be replaced.
	dead                   // It does not answer, or has not been heard from yet.
	starting               // It is a learner that has yet to catch up.
	alive
)

// member is one entry in etcd's member list, with what the leader knows of it.
type member struct {
	id      uint64
	name    string // empty until its etcd has started and caught up once
	peerURL string
	learner bool
	leader  bool
	damaged bool // It has reported that its copy of the state was outvoted.
	health  health
}

func (m member) isUnstarted() bool { return m.name == "" }

func (m member) isDamaged() bool { return m.damaged }

func (m member) role() pb.NodeRecord_Role {
	if m.learner {
		return pb.NodeRecord_learner
	}
	return pb.NodeRecord_voter
}

// memberList is etcd's member list at one time. Its methods never change it.
type memberList []member

func (l memberList) filter(keep func(member) bool) memberList {
	return slices.DeleteFunc(slices.Clone(l), func(m member) bool { return !keep(m) })
}

// voters returns the voters that have one of the given kinds of health.
func (l memberList) voters(healths ...health) memberList {
	return l.filter(func(m member) bool { return !m.learner && slices.Contains(healths, m.health) })
}

// learners returns the learners that have one of the given kinds of health.
func (l memberList) learners(healths ...health) memberList {
	return l.filter(func(m member) bool { return m.learner && slices.Contains(healths, m.health) })
}

func (l memberList) without(id uint64) memberList {
	return l.filter(func(m member) bool { return m.id != id })
}

// undamaged returns the members that have not reported a damaged copy.
func (l memberList) undamaged() memberList {
	return slices.DeleteFunc(slices.Clone(l), member.isDamaged)
}

// refillable returns the members whose copies are damaged, and that the quorum can spare.
func (l memberList) refillable() memberList {
	return l.filter(func(m member) bool { return m.damaged && !m.leader && l.without(m.id).hasQuorum() })
}

// find returns the first member that matches.
func (l memberList) find(match func(member) bool) (member, bool) {
	i := slices.IndexFunc(l, match)
	if i < 0 {
		return member{}, false
	}
	return l[i], true
}

func (l memberList) byID(id uint64) (member, bool) {
	return l.find(func(m member) bool { return m.id == id })
}

func (l memberList) has(id uint64) bool {
	_, found := l.byID(id)
	return found
}

func (l memberList) ids() []uint64 {
	var ids []uint64
	for _, m := range l {
		ids = append(ids, m.id)
	}
	return ids
}

// voterCount counts the voters, whatever their health.
func (l memberList) voterCount() int { return len(l.voters(overdue, dead, starting, alive)) }

// tolerance returns how many more voters can fail. It is negative if there is no quorum.
func (l memberList) tolerance() int {
	quorum := l.voterCount()/2 + 1
	return len(l.voters(alive)) - quorum
}

func (l memberList) hasQuorum() bool { return l.tolerance() >= 0 }

// vacancies returns how many members may be added, which includes a replacement for each overdue voter.
// It is negative if a voter has come back after its replacement was added.
func (l memberList) vacancies() int { return etcdnode.MaxMembers + len(l.voters(overdue)) - len(l) }
