package cluster

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/server/v3/etcdserver"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3client"
	"golang.org/x/sync/errgroup"

	"muster/internal/loop"
	"muster/pb"
	"muster/store"
)

const (
	// These say how often raft is asked who leads, while someone does and while no one
	// does. etcd announces a new leader, but not that a partition has taken leadership away.
	ledLook, unledLook = 500 * time.Millisecond, 100 * time.Millisecond
	// handoverPatience bounds the wait for each possible successor at shutdown.
	handoverPatience = 500 * time.Millisecond
)

// errUnseated says that the cluster has given this member's seat up.
var errUnseated = errors.New("this member has lost its seat in etcd")

// seat is a node while its etcd runs.
type seat struct {
	*node
	server *etcdserver.EtcdServer
	client *clientv3.Client
	mirror *store.Mirror
}

// sit runs etcd until ctx ends or the seat is lost. For as long as that etcd knows no leader, f looks for one.
func (n *node) sit(ctx context.Context, d *door, f *finder, initialCluster string) error {
	e, err := n.startEtcd(initialCluster)
	if err != nil {
		return err
	}
	mark := markIn(etcdDir(n.DataDir))
	defer func() {
		stopEtcd(e)                             // which logs whatever has been applied
		_ = mark.raise(e.Server.AppliedIndex()) // an older mark is still true
	}()
	client := v3client.New(e.Server)
	defer client.Close()
	defer d.openEtcd(e.Server)()
	defer n.seated.Store(nil)
	sitting, stop := context.WithCancel(ctx)
	var chores sync.WaitGroup
	defer chores.Wait()
	defer stop()
	chores.Go(func() { mark.follow(sitting, e.Server) })
	for _, address := range n.identity.members() { // in time to keep old voters from electing a leader of their own
		chores.Go(func() {
			view, _, _ := n.ask(sitting, address, false)
			n.learn(view)
		})
	}
	hasten(ctx, e.Server)

	for {
		s := &seat{node: n, server: e.Server, client: client}
		if s.mirror, err = store.Load(ctx, client); err == nil {
			n.seated.Store(s)
			group, groupCtx := errgroup.WithContext(ctx)
			group.Go(func() error { return s.mirror.Run(groupCtx) })
			group.Go(func() error { return s.followRaft(groupCtx, f) })
			group.Go(func() error { return s.checkIn(groupCtx) })
			err = group.Wait()
		}
		select {
		case <-e.Server.StoppingNotify(): // which it does by itself only when it has been removed
			return errUnseated
		case <-ctx.Done():
			if !n.Ephemeral {
				s.handOver(votersOf(e.Server))
			}
			return nil
		default:
		}
		if !errors.Is(err, store.ErrFellBehind) {
			return err
		}
		n.Log.Info("reading the store afresh", "cause", err)
	}
}

// followRaft leads while this member is raft's leader, and otherwise keeps the
// route pointed at the one that is.
func (s *seat) followRaft(ctx context.Context, f *finder) error {
	var current *term
	stepDown := func() {
		if current != nil {
			s.route.close()
			current.end()
			current = nil
		}
	}
	defer stepDown()
	for led := time.Now(); ; {
		elected := s.server.LeaderChangedNotify()
		lead, leading := s.server.Lead(), s.server.Lead() == uint64(s.server.MemberID())
		if current != nil && (!leading || current.over()) {
			stepDown()
		}
		if leading && current == nil {
			declareVersion(s.server)
			current = s.beginTerm(ctx)
		}

		var record *pb.LeaderRecord
		var cluster *pb.ClusterRecord
		changed := s.mirror.View(func(state *store.State) { record, cluster = state.Leader, state.Cluster })
		if cluster != nil && cluster.Epoch < s.epoch.Load() { // the cluster has been restored elsewhere
			return errUnseated
		}
		view, address := &pb.LeaderView{Members: s.memberAddresses(), Epoch: cluster.GetEpoch()}, record.GetAddress()
		var ended <-chan struct{}
		if current != nil {
			view.Leader, address, ended = s.addresses.advertised, s.addresses.own, current.store.Term().Done()
		} else if !leading && lead != 0 && record.GetEtcdId() == lead {
			view.Leader = address
		}
		look := unledLook
		switch {
		case view.Leader != "":
			f.stop()
			s.route.set(heading{view: view, term: current}, address)
			s.remember(view.Members)
			led, look, changed = time.Now(), ledLook, nil // the next look is soon enough for the members' addresses
		case time.Since(led) > leaderPatience:
			f.start()
		case !f.running():
			s.route.set(heading{view: view}, "")
		}

		select {
		case <-changed:
		case <-elected:
		case <-ended:
		case <-time.After(loop.Beat(look)):
		case <-s.server.StoppingNotify():
			return errUnseated
		case <-ctx.Done():
			return nil
		}
	}
}

// memberAddresses returns where the nodes that have seats take calls.
func (s *seat) memberAddresses() (addresses []string) {
	members := s.server.Cluster().Members()
	s.mirror.View(func(state *store.State) {
		for _, m := range members {
			if n := state.Node(m.Name); n != nil {
				addresses = append(addresses, n.Record.Info.GetAddress())
			}
		}
	})
	slices.Sort(addresses)
	return addresses
}

// handOver has the first of the voters that will take over the lead, if this member has it.
func (s *seat) handOver(voters []uint64) (handed bool) {
	self := uint64(s.server.MemberID())
	for _, voter := range voters {
		if voter != self && s.server.Lead() == self {
			ctx, cancel := context.WithTimeout(context.Background(), handoverPatience)
			_ = s.server.MoveLeader(ctx, self, voter) // if it fails, the next is tried
			cancel()
		}
	}
	return s.server.Lead() != self
}
