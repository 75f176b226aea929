package cluster

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"muster/internal/base/loop"
	"muster/pb"
	"muster/store"
)

const (
	// aliveFor is how long a check-in vouches for a member's etcd.
	aliveFor = 3 * checkInInterval
	// seatPatience is how long a node that was given a seat has to start its etcd.
	seatPatience = 30 * time.Second
	// shrinkPatience is how long standbys get to turn up before a voter goes for want of one.
	shrinkPatience = 3 * time.Second
	// settleTick is how often etcd's members are looked at while they are changing.
	settleTick = 20 * time.Millisecond
)

// membership is the leader's care of etcd's member list.
type membership struct {
	pb.UnimplementedMembershipServer
	seat  *seat
	store *store.Store
	news  chan struct{} // receives when a member has turned up or moved

	changing sync.Mutex // held for each change to the list, and guards vacancy
	vacancy  chan struct{}

	mu            sync.Mutex // guards the fields below
	heard         map[uint64]*hearing
	reached       map[string]reach  // by node
	unreached     map[string]string // the address that could not be, by node
	lockedOut     map[string]bool   // the nodes that could not be called for the dates of a certificate
	refilling     map[string]uint64 // the etcd id that a damaged copy had, by node, until the node has a new copy
	defragmenting uint64            // the member that was told to, until it is heard from again
	defragmented  time.Time         // when the last one was
}

// hearing is the last word of a member.
type hearing struct {
	report *pb.MemberReport // nil if there has been none in this term
	// well is when its etcd was last known to follow this leader, or else first seen in the list.
	well time.Time
	// lag is how many entries it lacked, of those that were committed when it reported before.
	lag, committed uint64
	// clockSkew is how far its clock was ahead of the leader's.
	clockSkew time.Duration
	// mustCompare says that another member differs from it, and that it has yet to be told.
	mustCompare bool
}

func newMembership(s *seat, st *store.Store) *membership {
	return &membership{
		seat: s, store: st, news: make(chan struct{}, 1), vacancy: make(chan struct{}),
		heard: map[uint64]*hearing{}, reached: map[string]reach{}, unreached: map[string]string{},
		lockedOut: map[string]bool{}, refilling: map[string]uint64{},
	}
}

// Addresses implements api.Members, as do Unseat and Describe.
func (m *membership) Addresses() []string { return m.seat.memberAddresses() }

// hearing is called with m.mu held.
func (m *membership) hearing(id uint64) *hearing {
	if m.heard[id] == nil {
		m.heard[id] = &hearing{well: time.Now()}
	}
	return m.heard[id]
}

func (m *membership) roll() (r roll) {
	self, known := uint64(m.seat.server.MemberID()), m.seat.server.Cluster().Members()
	m.store.View(func(state *store.State) {
		m.mu.Lock()
		defer m.mu.Unlock()
		for _, e := range known {
			one := member{id: uint64(e.ID), name: e.Name, peerURL: e.PeerURLs[0], learner: e.IsLearner, leader: uint64(e.ID) == self}
			h, n := m.hearing(one.id), state.Node(e.Name)
			one.damaged = h.report.GetDamaged()
			switch silent := time.Since(h.well); {
			case one.leader, silent < aliveFor && h.report.GetLeaderId() == self && n != nil && n.Online:
				one.vigour = alive
			case one.name == "" && silent < seatPatience, one.learner && silent < aliveFor:
				one.vigour = starting
			case one.name == "" || n == nil || silent > max(aliveFor, state.ReplaceMemberAfter()):
				one.vigour = overdue
			default:
				one.vigour = dead
			}
			r = append(r, one)
		}
		maps.DeleteFunc(m.reached, func(node string, _ reach) bool { return state.Node(node) == nil })
		maps.DeleteFunc(m.unreached, func(node, _ string) bool { return state.Node(node) == nil })
		maps.DeleteFunc(m.lockedOut, func(node string, _ bool) bool {
			n := state.Node(node)
			inTouch := n != nil && n.Online && m.unreached[node] == ""
			return n == nil || inTouch
		})
		maps.DeleteFunc(m.heard, func(id uint64, _ *hearing) bool { return !slices.Contains(r.ids(), id) })
	})
	return r
}

// run takes one step after another, and keeps the nodes' records in step with their roles.
func (m *membership) run() error {
	ctx := m.store.Term()
	var last roll
	for since := time.Now(); ; {
		pause := checkInInterval
		m.changing.Lock()
		r := m.roll()
		if !slices.Equal(r, last) {
			last, since = r, time.Now()
			close(m.vacancy) // lets the nodes that wait for a seat look again
			m.vacancy = make(chan struct{})
			if m.recordRoles(r) != nil {
				last = nil
			}
		}
		m.finishRefills(r)
		if move, who := nextStep(r); move != stay && (move != shrink || time.Since(since) > shrinkPatience) {
			m.take(ctx, r, move, who)
			pause = settleTick
		} else if len(r.learners(starting)) > 0 {
			pause = settleTick
		}
		m.readdress(ctx, r)
		m.changing.Unlock()

		select {
		case <-time.After(loop.Beat(pause)):
		case <-m.news:
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

// take leaves a step that fails to the next round. etcd refuses, for one, to promote a learner that lags.
func (m *membership) take(ctx context.Context, r roll, move move, who member) {
	if m.store.Confirm(ctx) != nil { // etcd would pass a deposed leader's step on to the next
		return
	}
	if move == promote {
		_, _ = m.seat.client.MemberPromote(ctx, who.id)
		return
	}
	if move == refill {
		m.beginRefill(ctx, r, who)
		return
	}
	if _, err := m.seat.client.MemberRemove(ctx, who.id); err != nil || who.vigour == alive {
		return
	}
	if who.name == "" {
		m.seat.Log.Warn("a node did not start its etcd in time; check that it is reachable", "peer", who.peerURL)
		return
	}
	m.seat.Log.Warn("a dead member has lost its seat in etcd", "name", who.name)
	m.logEvent("node %s is dead, and has lost its seat in etcd", who.name)
}

// logEvent records an event of the cluster. Nothing depends on it, so a failure is ignored.
func (m *membership) logEvent(format string, args ...any) {
	_ = m.store.Log(store.Act{Time: time.Now()}, format, args...)
}

// readdress has the list say where the members say that they are.
func (m *membership) readdress(ctx context.Context, r roll) {
	for _, one := range r {
		m.mu.Lock()
		url := m.hearing(one.id).report.GetPeerUrl()
		m.mu.Unlock()
		if one.leader {
			url = m.seat.addresses.peerURL.String()
		}
		if url != "" && url != one.peerURL {
			if _, err := m.seat.client.MemberUpdate(ctx, one.id, []string{url}); err == nil {
				loop.Poke(m.news)
			}
		}
	}
}

func (m *membership) recordRoles(r roll) error {
	roles := map[string]pb.NodeRecord_Role{}
	for _, one := range r {
		roles[one.name] = one.role()
	}
	edits := map[string]store.NodeEdit{}
	m.store.View(func(state *store.State) {
		for _, n := range state.Nodes() {
			role, seated := roles[n.Name]
			if !seated {
				role = max(n.Record.Role, pb.NodeRecord_standby) // or worker
			}
			if role != n.Record.Role {
				edits[n.Name] = func(record *pb.NodeRecord) (string, error) {
					if record.Id != "" { // else it has just been removed
						record.Role = role
					}
					return "became a " + role.String(), nil
				}
			}
		}
	})
	return m.store.EditNodes(time.Now(), edits)
}
