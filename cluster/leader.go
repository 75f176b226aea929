package cluster

import (
	"context"
	"errors"
	"time"

	"muster/cluster/internal/enroll"
	"muster/cluster/internal/leaderconn"
	"muster/cluster/internal/member"
	"muster/cluster/internal/membership"
	"muster/cluster/internal/monitor"
	"muster/cluster/internal/notify"
	"muster/cluster/internal/rotation"
	"muster/cluster/internal/rpcserver"
	"muster/cluster/internal/transport"
	"muster/dispatcher"
	"muster/internal/auth/keyring"
	"muster/internal/auth/pki"
	"muster/internal/base/loop"
	"muster/internal/server/control"
	"muster/internal/server/ingress"
	"muster/pb"
	"muster/reconciler"
	"muster/store"
)

// leaderKeyTimeout is short, because a write that an election overtakes hangs for seconds.
const leaderKeyTimeout = 2 * time.Second

// keyFetchPause is how long a node that is to lead waits for the keys before it looks again.
const keyFetchPause = 100 * time.Millisecond

// lead begins a period of leadership, with all that runs on a leader. It returns nil if it cannot take the leader key.
func (n *node) lead(ctx context.Context, replica *member.Replica) member.Leadership {
	lenientTLS, err := pki.LenientTLS(n.identity.Key(), n.identity.Credentials)
	if err != nil || !n.holdsKeys(ctx, replica.Mirror) {
		return nil
	}
	var predecessor string
	replica.Mirror.View(func(state *store.State) { predecessor = state.Leader.GetNode() })
	st := n.takeLeaderKey(ctx, replica)
	if st == nil {
		return nil
	}
	if !n.holdsKeys(ctx, replica.Mirror) { // Only now is the mirror sure to be current.
		st.Resign()
		return nil
	}
	log := n.config.Log
	log.Info("leading the cluster")

	keys := n.identity.Credentials
	dispatch := dispatcher.New(st, n.identity.Name(), func() keyring.Ring { return keys().SecretKeys() }, n.meter, log)
	members := membership.NewManager(membership.Config{
		Store:        st,
		Etcd:         replica.Etcd,
		Dialer:       n.dialer,
		NodeName:     n.identity.Name(),
		Address:      n.ports.addresses.Advertised,
		PeerURL:      n.ports.addresses.PeerURL.String(),
		OwnReport:    func() *pb.MemberReport { return n.member.Report(replica) },
		CheckOwnCopy: replica.Verifier.CheckNow,
		Log:          log,
	})
	beckoner := &leaderconn.Beckoner{
		Store:           st,
		Dialer:          transport.NewDialer(lenientTLS),
		Address:         n.ports.addresses.Advertised,
		MemberAddresses: members.Addresses,
		OnResult:        members.RecordCall,
	}
	issuer := &enroll.Issuer{Store: st, Keys: keys, Lifetime: n.config.CertLifetime, MemberAddresses: members.Addresses}
	rotator := &rotation.Rotator{Store: st, Keys: n.renewer, Issuer: issuer, Members: members, Log: log}
	routes := ingress.New(ingress.Config{Store: st, Credentials: keys, NewWatcher: dispatch.NewWatcher, Log: log})
	api := &control.Server{Store: st, Dispatcher: dispatch, Ingress: routes, Members: members, Credentials: keys, RotationProgress: rotator.Progress}

	services := rpcserver.Services{}
	pb.RegisterDispatcherServer(services, dispatch)
	pb.RegisterMembershipServer(services, membershipServer{Issuer: issuer, Manager: members})
	pb.RegisterIngressFeedServer(services, routes)
	pb.RegisterControlServer(services, api)
	pb.RegisterConsoleServer(services, control.NewConsole(api))

	controllers := []controller{
		{name: "leader key", run: st.AwaitSuccessor},
		{name: "compaction", run: st.RunCompactor},
		{name: "membership", run: members.Run},
		{name: "beckoner", run: beckoner.Run},
		{name: "key rotation", run: rotator.Run},
		{name: "webhooks", run: func() error { return notify.Run(st, log) }},
		{name: "monitor", run: func() error {
			return monitor.Run(monitor.Config{Store: st, ClusterStatus: api.MemberStatus, Log: log})
		}},
		{name: "ingress", run: routes.Run},
		{name: "dispatcher", run: func() error { return dispatch.Run(predecessor) }},
		{name: "reconciler", run: func() error { return reconciler.Run(st, n.meter, log) }},
	}

	l := newLeadership(st, n.identity.Name(), services, api.ClusterStats)
	for _, c := range controllers {
		l.start(ctx, c, log)
	}
	return l
}

// holdsKeys reports whether this node has the keys that the state is under. One that was down
// while they were handed out can be elected before it has fetched them. It then pauses for that.
func (n *node) holdsKeys(ctx context.Context, mirror *store.Mirror) bool {
	var keys *pb.KeyState
	mirror.View(func(state *store.State) { keys = state.Rotation.Keys })
	_ = n.renewer.Adopt(keys) // Keys that cannot be saved are still in use.
	if keys == nil || keys.Generation <= n.identity.Credentials().Generation {
		return true
	}
	n.renewer.NoteKeyState(keys)
	loop.Sleep(ctx, keyFetchPause)
	return false
}

// membershipServer implements pb.MembershipServer with the Issuer's Join and Renew, and the Manager's CheckIn.
type membershipServer struct {
	pb.UnsafeMembershipServer
	*enroll.Issuer
	*membership.Manager
}

// takeLeaderKey takes the leader key, and returns a store that is ready for the leader's writes, or nil if that fails.
func (n *node) takeLeaderKey(ctx context.Context, replica *member.Replica) *store.Store {
	etcd := replica.Etcd
	record := &pb.LeaderRecord{Node: n.identity.Name(), Address: n.ports.addresses.Advertised, EtcdId: etcd.ID()}
	st, err := store.Lead(ctx, replica.Mirror, record, n.identity.ClusterID(), leaderKeyTimeout)
	if err != nil {
		return nil
	}
	st.OnCommit = n.meter.ObserveCommit
	st.SetQuota(n.config.Quota, etcd.SizeInUse, etcd.Flush)
	st.HasDiskRoom = etcd.HasRoom

	err = n.writeFirstRecords(st)
	if err == nil {
		return st
	}
	st.Resign()
	if errors.Is(err, store.ErrDeposed) {
		return nil
	}

	// The fault may be this node's alone, so another gets to try.
	transferred := etcd.TransferLeadership(etcd.Voters())
	if !transferred {
		n.config.Log.Error("cannot lead", "error", err)
		loop.Sleep(ctx, time.Second)
	}
	return nil
}

// writeFirstRecords makes the writes that must come before any controller's.
func (n *node) writeFirstRecords(st *store.Store) error {
	if err := st.FinishRestore(n.identity.Name(), n.identity.NodeID(), time.Now()); err != nil {
		return err
	}
	// A founder never joined, so this is where it gets its record.
	return enroll.Register(st, n.identity.Subject(), n.ports.addresses.Advertised, "")
}
