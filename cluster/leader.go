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
	"muster/cluster/internal/rpcserver"
	"muster/dispatcher"
	"muster/internal/base/loop"
	"muster/internal/server/control"
	"muster/pb"
	"muster/reconciler"
	"muster/store"
)

// leaderKeyTimeout is short, because a write that an election overtakes hangs for seconds.
const leaderKeyTimeout = 2 * time.Second

// lead begins a period of leadership, with all that runs on a leader. It returns nil if it cannot take the leader key.
func (n *node) lead(ctx context.Context, replica *member.Replica) member.Leadership {
	var predecessor string
	replica.Mirror.View(func(state *store.State) { predecessor = state.Leader.GetNode() })
	st := n.takeLeaderKey(ctx, replica)
	if st == nil {
		return nil
	}
	log := n.config.Log
	log.Info("leading the cluster")

	keys := n.identity.Credentials()
	dispatch := dispatcher.New(st, n.identity.Name(), keys.SecretKey, n.meter, log)
	members := membership.NewManager(membership.Config{
		Store:        st,
		Etcd:         replica.Etcd,
		Dialer:       n.dialer,
		NodeName:     n.identity.Name(),
		Address:      n.ports.addresses.Advertised,
		PeerURL:      n.ports.addresses.PeerURL.String(),
		CA:           keys.Ca,
		OwnReport:    func() *pb.MemberReport { return n.member.Report(replica) },
		CheckOwnCopy: replica.Verifier.CheckNow,
		Log:          log,
	})
	beckoner := &leaderconn.Beckoner{
		Store:           st,
		Dialer:          n.dialer,
		Address:         n.ports.addresses.Advertised,
		MemberAddresses: members.Addresses,
		OnResult:        members.RecordCall,
	}
	issuer := &enroll.Issuer{Store: st, Keys: keys, Lifetime: n.config.CertLifetime, MemberAddresses: members.Addresses}
	api := &control.Server{Store: st, Dispatcher: dispatch, Members: members, Credentials: keys}

	services := rpcserver.Services{}
	pb.RegisterDispatcherServer(services, dispatch)
	pb.RegisterMembershipServer(services, membershipServer{Issuer: issuer, Manager: members})
	pb.RegisterControlServer(services, api)
	pb.RegisterConsoleServer(services, control.NewConsole(api))

	controllers := []controller{
		{name: "leader key", run: st.AwaitSuccessor},
		{name: "compaction", run: st.RunCompactor},
		{name: "membership", run: members.Run},
		{name: "beckoner", run: beckoner.Run},
		{name: "webhooks", run: func() error { return notify.Run(st, log) }},
		{name: "monitor", run: func() error {
			return monitor.Run(monitor.Config{Store: st, ClusterStatus: api.MemberStatus, Log: log})
		}},
		{name: "dispatcher", run: func() error { return dispatch.Run(predecessor) }},
		{name: "reconciler", run: func() error { return reconciler.Run(st, n.meter, log) }},
	}

	l := newLeadership(st, n.identity.Name(), services, api.ClusterStats)
	for _, c := range controllers {
		l.start(ctx, c, log)
	}
	return l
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
	return enroll.Register(st, n.identity.Subject(), n.ports.addresses.Advertised)
}
