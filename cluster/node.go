package cluster

import (
	"cmp"
	"context"
	"crypto/tls"
	"net"
	"sync"
	"time"

	"google.golang.org/protobuf/proto"

	"muster/cluster/internal/authz"
	"muster/cluster/internal/enroll"
	"muster/cluster/internal/etcdnode"
	"muster/cluster/internal/identity"
	"muster/cluster/internal/leaderconn"
	"muster/cluster/internal/member"
	"muster/cluster/internal/rpcserver"
	"muster/cluster/internal/transport"
	"muster/internal/base/diskroom"
	"muster/internal/base/heap"
	"muster/internal/metrics"
	"muster/nodeagent"
)

// removalDelay is how long a node goes on after it learns that it has been removed. The
// command that removed it may be on this node's own socket, and waiting for its answer.
const removalDelay = time.Second

// node holds a running node's parts, so that they can be wired together. None of them knows of it.
type node struct {
	config   Config
	identity *identity.Identity
	tls      *tls.Config
	ports    ports
	socket   net.Listener
	reserve  *diskroom.Reserve

	// wire sets the fields below.
	dialer     transport.Dialer
	gate       *transport.Gate
	tracker    *leaderconn.Tracker
	localState *authz.LocalState
	rpc        *rpcserver.Server
	member     *member.Member
	renewer    *enroll.Renewer
	meter      *metrics.Leader // nil without --http
}

// wire makes the node's parts. They call onRemoved if they learn that the node has been removed from the cluster.
func (n *node) wire(onRemoved func()) {
	log := n.config.Log
	addresses := n.ports.addresses
	peerFiles := identity.NewPeerFiles(n.identity, addresses.PeerURL.Hostname(), n.config.CertLifetime)
	lockout := &leaderconn.Lockout{NodeName: n.identity.Name(), Log: log}

	n.dialer = transport.NewDialer(n.tls)
	n.gate = transport.NewGate(n.tls, n.identity.Credentials)
	n.tracker = leaderconn.NewTracker(n.dialer, n.identity)
	n.localState = &authz.LocalState{}
	if n.ports.http != nil {
		n.meter = metrics.NewLeader()
	}

	n.renewer = &enroll.Renewer{
		Identity:   n.identity,
		PeerFiles:  peerFiles,
		Lifetime:   n.config.CertLifetime,
		Address:    addresses.Advertised,
		Reserve:    n.reserve,
		LocalState: n.localState,
		HasState:   etcdnode.DirIn(n.config.DataDir).HasData,
		OnChange:   n.gate.CloseRetired,
		OnRemoved:  onRemoved,
		Log:        log,
	}
	n.rpc = rpcserver.New(rpcserver.Config{
		NodeName:   n.identity.Name(),
		Worker:     n.identity.IsWorker(),
		Tracker:    n.tracker,
		Lockout:    lockout,
		LocalState: n.localState,
		Rekey:      n.renewer.GiveKeys,
		Log:        log,
	})
	finder := &leaderconn.Finder{
		Tracker:     n.tracker,
		Lockout:     lockout,
		Identity:    n.identity,
		Dialer:      n.dialer,
		Address:     addresses.Advertised,
		OnRemoved:   onRemoved,
		OnNewerKeys: n.renewer.NoteNewerKeys,
	}
	n.member = &member.Member{
		Identity:   n.identity,
		PeerFiles:  peerFiles,
		Addresses:  addresses,
		Dialer:     n.dialer,
		Dir:        etcdnode.DirIn(n.config.DataDir),
		Reserve:    n.reserve,
		Quota:      n.config.Quota,
		Ephemeral:  n.config.Ephemeral,
		Tracker:    n.tracker,
		LocalState: n.localState,
		Finder:     finder,
		ServeEtcd:  n.rpc.ServeEtcd,
		Lead:       n.lead,
		OnKeyState: n.renewer.NoteKeyState,
		OnRemoved:  onRemoved,
		Log:        log,
	}
}

// serve runs the node's parts until ctx ends or one of them fails, and returns the cause.
func (n *node) serve(ctx context.Context) error {
	// Whatever stops the node stops the agent, and the deferred calls then stop the rest.
	agentCtx, stopAgent := context.WithCancelCause(ctx)
	defer stopAgent(nil)
	n.wire(func() {
		time.AfterFunc(removalDelay, func() { stopAgent(authz.ErrRemoved) })
	})
	defer n.tracker.Clear()

	stopRPC := n.rpc.Start(n.socket, n.ports.rpc, n.gate, stopAgent)
	defer stopRPC()

	// These parts outlast ctx, so that the agent still has a leader to say goodbye to.
	backgroundCtx, stopBackground := context.WithCancel(context.WithoutCancel(ctx))
	var background sync.WaitGroup
	defer background.Wait()
	defer stopBackground()
	background.Go(func() { heap.Trim(backgroundCtx) })
	background.Go(func() { n.reserve.Keep(backgroundCtx) })
	background.Go(func() { n.identity.SaveMembers(backgroundCtx, n.reserve) })
	background.Go(func() { n.renewer.Run(backgroundCtx) })
	background.Go(func() { n.renewer.FollowKeys(backgroundCtx) })
	background.Go(func() { stopAgent(n.member.Run(backgroundCtx)) })
	if n.ports.http != nil {
		background.Go(func() { stopAgent(n.serveHTTP(backgroundCtx)) })
	}

	err := n.runAgent(agentCtx)
	return cmp.Or(context.Cause(agentCtx), err)
}

func (n *node) runAgent(ctx context.Context) error {
	info := proto.CloneOf(n.config.Info)
	info.Address = n.ports.addresses.Advertised
	if n.ports.http != nil {
		info.HttpUrl = n.ports.http.URL()
	}
	nodeagent.Describe(info)

	return nodeagent.Run(ctx, nodeagent.Config{
		DataDir:        n.config.DataDir,
		Name:           n.identity.Name(),
		NodeID:         n.identity.NodeID(),
		ClusterID:      n.identity.ClusterID(),
		Info:           info,
		ListenIP:       n.ports.addresses.Bound,
		ListenPort:     n.ports.addresses.Port(),
		DNS:            n.config.DNS,
		Ingress:        n.config.Ingress,
		Secret:         n.identity.Key(),
		Ephemeral:      n.config.Ephemeral,
		Reserve:        n.reserve,
		Shutdown:       n.config.Shutdown,
		Leader:         n.tracker.AwaitConn,
		RenewalFailure: n.renewer.Failure,
		Log:            n.config.Log,
	})
}
