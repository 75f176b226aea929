package membership

import (
	"context"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"muster/cluster/internal/etcdnode"
	"muster/cluster/internal/transport"
	"muster/internal/base/loop"
	"muster/pb"
	"muster/store"
)

const (
	// CheckInInterval is how often a member that runs etcd checks in.
	CheckInInterval = time.Second
	// CheckInTimeout is how long a check-in vouches for a member's etcd.
	CheckInTimeout = 3 * CheckInInterval

	// startTimeout is how long a node that has been added has to start its etcd.
	startTimeout = 30 * time.Second
)

// Config is what a Manager needs from the node that leads.
type Config struct {
	Store  *store.Store
	Etcd   *etcdnode.Server
	Dialer transport.Dialer
	// NodeName, Address and PeerURL are the leader's own.
	NodeName, Address, PeerURL string
	// OwnReport returns what the leader's own next check-in would say.
	OwnReport func() *pb.MemberReport
	// CheckOwnCopy returns an error if the leader's copy of the state must not be used to fill a new member.
	CheckOwnCopy func(context.Context) error
	Log          *slog.Logger
}

// Manager looks after etcd's member list for one period of leadership. It implements
// control.Members, and has the method CheckIn of pb.MembershipServer.
type Manager struct {
	config Config
	store  *store.Store
	etcd   *etcdnode.Server
	client clientv3.Cluster
	// wake makes Run look at the list at once, because a member has turned up, moved or gone.
	wake chan struct{}

	changeMu    sync.Mutex    // held for each change to the list, and guards listChanged
	listChanged chan struct{} // closed and replaced when Run sees a change

	mu      sync.Mutex               // guards the fields below
	records map[uint64]*memberRecord // by etcd id
	// These are by node name.
	reached   map[string]endpoint // where the leader has reached each member
	unreached map[string]string   // the address at which it could not
	lockedOut map[string]bool     // the nodes that it could not call, for the dates of a certificate
	refilling map[string]uint64   // the etcd id that a damaged copy had, until the node has a new copy
	// defragmenting is the etcd id of the member that was ordered to defragment, until it checks in again.
	defragmenting uint64
	// defragmentedAt is when the last such member checked in again.
	defragmentedAt time.Time
	restart        restartOrder
}

// memberRecord is what the leader has learned from one etcd member's check-ins.
type memberRecord struct {
	// report is the last one, or nil if this leader has had none.
	report *pb.MemberReport
	// followedAt is when its etcd was last known to follow this leader, or else when it was first seen in the list.
	followedAt time.Time
	// committed is the leader's commit index at the time of the last report.
	committed uint64
	// lag is how many entries it lacked, of those that were committed at the time of the report before.
	lag uint64
	// clockSkew is how far its clock was ahead of the leader's.
	clockSkew time.Duration
	// mustCompare says that another member's copy differs from its own, and that it has yet to be told.
	mustCompare bool
}

// NewManager returns a Manager that has heard from no member yet.
func NewManager(config Config) *Manager {
	return &Manager{
		config:      config,
		store:       config.Store,
		etcd:        config.Etcd,
		client:      config.Etcd.Client(),
		wake:        make(chan struct{}, 1),
		listChanged: make(chan struct{}),
		records:     map[uint64]*memberRecord{},
		reached:     map[string]endpoint{},
		unreached:   map[string]string{},
		lockedOut:   map[string]bool{},
		refilling:   map[string]uint64{},
	}
}

// Addresses returns where the nodes that run etcd take calls, in order.
func Addresses(etcd *etcdnode.Server, mirror *store.Mirror) []string {
	members := etcd.Members()
	var addresses []string
	mirror.View(func(state *store.State) {
		for _, m := range members {
			if node := state.Node(m.Name); node != nil {
				addresses = append(addresses, node.Record.Info.GetAddress())
			}
		}
	})
	slices.Sort(addresses)
	return addresses
}

// Addresses returns where the nodes that run etcd take calls, in order.
func (m *Manager) Addresses() []string { return Addresses(m.etcd, m.store.Mirror) }

// recordLocked returns a member's record, and makes one if there is none. m.mu must be held.
func (m *Manager) recordLocked(id uint64) *memberRecord {
	if m.records[id] == nil {
		m.records[id] = &memberRecord{followedAt: time.Now()}
	}
	return m.records[id]
}

// list returns etcd's member list with each member's health. It also drops what is known of those that have gone.
func (m *Manager) list() memberList {
	entries := m.etcd.Members()
	list := make(memberList, 0, len(entries))
	m.store.View(func(state *store.State) {
		m.mu.Lock()
		defer m.mu.Unlock()
		for _, entry := range entries {
			record := m.recordLocked(entry.ID)
			list = append(list, member{
				id:      entry.ID,
				name:    entry.Name,
				peerURL: entry.PeerURL,
				learner: entry.Learner,
				leader:  entry.ID == m.etcd.ID(),
				damaged: record.report.GetDamaged(),
				health:  healthOf(entry, record, m.etcd.ID(), state),
			})
		}
		m.pruneLocked(state, list)
	})
	return list
}

func healthOf(entry etcdnode.Member, record *memberRecord, leaderID uint64, state *store.State) health {
	node := state.Node(entry.Name)
	silence := time.Since(record.followedAt)

	isFollowing := silence < CheckInTimeout && record.report.GetLeaderId() == leaderID
	hasSession := node != nil && node.Online
	unstarted := entry.Name == ""
	switch {
	case entry.ID == leaderID:
		return alive
	case isFollowing && hasSession:
		return alive
	case unstarted && silence < startTimeout:
		return starting
	case entry.Learner && silence < CheckInTimeout:
		return starting
	case unstarted || node == nil:
		return overdue
	case silence > max(CheckInTimeout, state.ReplaceMemberAfter()):
		return overdue
	default:
		return dead
	}
}

// pruneLocked forgets the nodes and the etcd members that have gone, and the lockouts that are over. m.mu must be held.
func (m *Manager) pruneLocked(state *store.State, list memberList) {
	maps.DeleteFunc(m.records, func(id uint64, _ *memberRecord) bool { return !list.has(id) })
	maps.DeleteFunc(m.reached, func(name string, _ endpoint) bool { return state.Node(name) == nil })
	maps.DeleteFunc(m.unreached, func(name, _ string) bool { return state.Node(name) == nil })
	maps.DeleteFunc(m.lockedOut, func(name string, _ bool) bool {
		node := state.Node(name)
		if node == nil {
			return true
		}
		return node.Online && m.unreached[name] == ""
	})
}

func (m *Manager) wakeRun() { loop.Notify(m.wake) }

// logEvent records an event of the cluster. Nothing depends on it, so a failure is ignored.
func (m *Manager) logEvent(format string, args ...any) {
	_ = m.store.Log(store.Attribution{Time: time.Now()}, format, args...)
}
