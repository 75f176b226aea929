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

	"muster/internal/base/loop"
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
	server   *etcdserver.EtcdServer
	client   *clientv3.Client
	verifier *verifier
	mirror   *store.Mirror // nil if this member's copy is damaged or unreadable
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
	verifier := newVerifier(n, e.Server)
	chores.Go(func() { verifier.run(sitting) })

	for {
		s := &seat{node: n, server: e.Server, client: client, verifier: verifier}
		err := s.hold(ctx, f)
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
		switch {
		case errors.Is(err, errDamaged):
		case errors.Is(err, store.ErrFellBehind), errors.Is(err, errCompared):
			n.Log.Info("reading the store afresh", "cause", err)
		default:
			return err
		}
	}
}

// hold loads the mirror, and does a member's work with it until that fails or ctx ends.
func (s *seat) hold(ctx context.Context, f *finder) error {
	if s.verifier.damaged.isSet() {
		return s.holdWithoutMirror(ctx, f, s.refuseLead)
	}
	trusted := s.verifier.trusted.isSet()
	mirror, err := store.Load(ctx, s.client)
	if err != nil {
		if trusted || errors.Is(err, store.ErrFellBehind) {
			return err
		}
		return s.holdUnreadable(ctx, f, err)
	}
	s.mirror = mirror
	s.seated.Store(s)
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return s.mirror.Run(ctx) })
	group.Go(func() error { return s.followRaft(ctx, f) })
	group.Go(func() error { return s.checkIn(ctx) })
	group.Go(func() error { return s.awaitDamage(ctx) })
	return group.Wait()
}

// followRaft leads while this member is raft's leader and its copy of the state
// is trusted, and otherwise keeps the route pointed at the one that leads.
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
		var trusted <-chan struct{}
		if !s.verifier.trusted.isSet() {
			trusted = s.verifier.trusted.done
		} else if leading && current == nil {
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
		case <-trusted:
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
func (s *seat) handOver(voters []uint64) (handed bool) { return transferLead(s.server, voters) }
