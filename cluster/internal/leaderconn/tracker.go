package leaderconn

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"

	"muster/cluster/internal/authz"
	"muster/cluster/internal/identity"
	"muster/cluster/internal/transport"
	"muster/pb"
)

// ElectionTimeout is how long a node takes the lack of a leader for an election that is
// under way. A call waits that long for one, and a member before it asks the others.
const ElectionTimeout = 2 * time.Second

// Handler serves the leader's calls on the node that leads.
type Handler interface {
	Serve(call authz.Call, stream grpc.ServerStream) error
}

// Info is what a node knows of the leader at one time.
type Info struct {
	// View is never nil. Its Leader is empty if there is none.
	View *pb.LeaderView
	// Conn goes to the leader, even if that is this node. It is nil if there is no
	// leader. It is closed when the leader changes, which ends the calls on it.
	Conn *grpc.ClientConn
	// Local is set while this node leads.
	Local Handler

	// indirect says that the view is another member's, and so must not be passed on.
	indirect bool
}

// Tracker holds a node's current Info. It is safe for concurrent use.
type Tracker struct {
	dialer   transport.Dialer
	identity *identity.Identity
	epoch    atomic.Uint32
	disputed chan struct{}

	mu      sync.Mutex // guards the fields below
	info    Info
	changed chan struct{} // closed and replaced whenever info changes
}

// NewTracker returns a Tracker that knows of no leader.
func NewTracker(dialer transport.Dialer, id *identity.Identity) *Tracker {
	return &Tracker{
		dialer:   dialer,
		identity: id,
		disputed: make(chan struct{}, 1),
		info:     Info{View: &pb.LeaderView{}},
		changed:  make(chan struct{}),
	}
}

// Disputed receives when a node says that it leads, and this node's own etcd has named another.
func (t *Tracker) Disputed() <-chan struct{} { return t.disputed }

// Get returns the current Info, and a channel that is closed when that changes.
func (t *Tracker) Get() (Info, <-chan struct{}) {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.info, t.changed
}

// Await returns the first Info that is wanted, or an error if ctx ends first.
func (t *Tracker) Await(ctx context.Context, wanted func(Info) bool) (Info, error) {
	for {
		info, changed := t.Get()
		if wanted(info) {
			return info, nil
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return Info{}, ctx.Err()
		}
	}
}

// AwaitConn waits until there is a leader, and returns the connection to it.
func (t *Tracker) AwaitConn(ctx context.Context) (*grpc.ClientConn, error) {
	info, err := t.Await(ctx, func(info Info) bool { return info.Conn != nil })
	return info.Conn, err
}

// SetLocal records that this node leads. The node calls itself at localAddress.
func (t *Tracker) SetLocal(view *pb.LeaderView, handler Handler, localAddress string) {
	t.set(Info{View: view, Local: handler}, localAddress)
}

// SetRemote records the view of this node's own etcd, in which another node leads or none does.
func (t *Tracker) SetRemote(view *pb.LeaderView) { t.set(Info{View: view}, view.Leader) }

// setIndirect records the view of another member.
func (t *Tracker) setIndirect(view *pb.LeaderView) {
	t.set(Info{View: view, indirect: true}, view.Leader)
}

// Clear records that the node knows of no leader, and closes the connection.
func (t *Tracker) Clear() { t.SetRemote(&pb.LeaderView{}) }

// set replaces the Info. If the leader has changed, it dials the new one at address.
func (t *Tracker) set(next Info, address string) {
	t.mu.Lock()
	defer t.mu.Unlock()

	old := t.info
	sameLeader := next.View.Leader == old.View.Leader && next.Local == old.Local
	if sameLeader && next.indirect == old.indirect && slices.Equal(next.View.Members, old.View.Members) {
		return
	}

	if sameLeader {
		next.Conn = old.Conn
	} else {
		if next.View.Leader != "" {
			next.Conn, _ = t.dialer.Dial(address) // Only bad options make this fail.
		}
		if old.Conn != nil {
			old.Conn.Close()
		}
	}

	t.info = next
	close(t.changed)
	t.changed = make(chan struct{})
}

// Epoch returns the latest restore epoch that another member has told of.
func (t *Tracker) Epoch() uint32 { return t.epoch.Load() }

// ObserveEpoch takes note of another member's view, which may be nil. One of a later
// epoch overrules whatever this node follows, so its members are remembered.
func (t *Tracker) ObserveEpoch(view *pb.LeaderView) {
	known := t.epoch.Load()
	if view.GetEpoch() <= known {
		return
	}
	raised := t.epoch.CompareAndSwap(known, view.Epoch)
	if raised {
		t.identity.AddMembers(view.Members)
	}
}
