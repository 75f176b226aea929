package member

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"

	"muster/cluster/internal/authz"
	"muster/cluster/internal/etcdnode"
	"muster/cluster/internal/identity"
	"muster/cluster/internal/leaderconn"
	"muster/cluster/internal/membership"
	"muster/cluster/internal/transport"
	"muster/cluster/internal/verify"
	"muster/internal/base/diskroom"
	"muster/internal/base/loop"
	"muster/pb"
	"muster/store"
)

// admissionTimeout is how long the other members may refuse this node's etcd before the node logs that.
const admissionTimeout = 5 * time.Second

// errLeftEtcd says that this node is no longer in etcd's member list, although it is still a node of the cluster.
var errLeftEtcd = errors.New("this member has been removed from etcd")

// errRestartEtcd says that etcd has been stopped only to be started again.
var errRestartEtcd = errors.New("a restart is needed")

var (
	errRoomAgain = fmt.Errorf("%w, as the disk has room again", errRestartEtcd)
	errNewKeys   = fmt.Errorf("%w, to trust the new keys", errRestartEtcd)
)

// Member is a node's part in the cluster's etcd. Its exported fields must be set before Run, and not changed.
type Member struct {
	Identity  *identity.Identity
	PeerFiles *identity.PeerFiles
	Addresses transport.Addresses
	Dialer    transport.Dialer
	Dir       etcdnode.Dir
	// Reserve is the node's, for when its disk is full.
	Reserve *diskroom.Reserve
	// Quota is the size, in bytes, past which the database refuses to grow.
	Quota int64
	// Ephemeral says that the cluster ends with this node, so that it need not hand over when it stops.
	Ephemeral bool

	// The Member keeps Tracker and LocalState current, and starts and stops Finder.
	Tracker    *leaderconn.Tracker
	LocalState *authz.LocalState
	Finder     *leaderconn.Finder

	// ServeEtcd serves the API that register adds, until stop is called.
	ServeEtcd func(register func(grpc.ServiceRegistrar)) (stop func())
	// Lead begins a period of leadership. If it returns nil, it is called again.
	Lead func(context.Context, *Replica) Leadership
	// OnKeyState is given what the mirror says of the keys, again and again.
	OnKeyState func(*pb.KeyState)
	// OnRemoved is called if the leader says that this node has been removed from the cluster.
	OnRemoved func()
	Log       *slog.Logger

	// replica is nil while the node has no mirror.
	replica atomic.Pointer[Replica]
	// etcdKeyGeneration is that of the authority which the running etcd trusts.
	etcdKeyGeneration atomic.Uint32
	// warnCannotVote logs that the leader cannot reach this node, which is worth saying only once.
	warnCannotVote sync.Once
}

// Run runs etcd, or stands by until it may, until ctx ends or etcd fails.
func (m *Member) Run(ctx context.Context) error {
	defer m.Finder.Stop()

	var addedAt time.Time // when the leader first added this node to etcd, or zero
	for ctx.Err() == nil {
		var initialCluster string
		if !m.Dir.HasData() && !m.Identity.IsFounder() {
			var err error
			initialCluster, err = m.standBy(ctx)
			if err != nil {
				return err
			}
			if initialCluster == "" {
				continue
			}
			if addedAt.IsZero() {
				addedAt = time.Now()
			}
		}

		err := m.runEtcd(ctx, initialCluster)
		if errors.Is(err, errRestartEtcd) {
			m.Log.Info("restarting etcd", "cause", err)
			continue
		}
		if errors.Is(err, errLeftEtcd) {
			m.Log.Info("the cluster has given this member's seat in etcd up; standing by")
			addedAt = time.Time{}
			if err := m.Dir.SetAside(); err != nil {
				return err
			}
			continue
		}

		// Only an etcd that has failed to join, and so has no data, is worth another try.
		failedToJoin := initialCluster != "" && !m.Dir.HasData()
		if !failedToJoin || ctx.Err() != nil {
			return err
		}
		if errors.Is(err, etcdnode.ErrNotAdmitted) && time.Since(addedAt) < admissionTimeout {
			loop.Sleep(ctx, 100*time.Millisecond)
			continue
		}
		m.Log.Warn("cannot take a seat in etcd yet; tasks run meanwhile", "error", err)
		loop.Sleep(ctx, time.Second)
	}
	return nil
}

// standBy follows the leader until that adds this node to etcd, which for a worker is never.
// It returns the cluster to join, or "" if ctx has ended.
func (m *Member) standBy(ctx context.Context) (initialCluster string, err error) {
	if len(m.Identity.OtherMembers(m.Addresses.Advertised)) == 0 {
		return "", fmt.Errorf("%s has no data, and this node knows of no other member; put that directory back, "+
			"or use `muster cluster restore`, or if the cluster is up give --join a token of it", m.Dir)
	}

	m.Finder.Start()
	if m.Identity.IsWorker() {
		<-ctx.Done()
		return "", nil
	}
	return m.awaitVacancy(ctx), nil
}

// runEtcd runs etcd until ctx ends or it fails. It returns errLeftEtcd if the member is removed from etcd.
func (m *Member) runEtcd(ctx context.Context, initialCluster string) error {
	etcd, err := m.startEtcd(initialCluster)
	if err != nil {
		return err
	}
	defer etcd.Stop()
	stopServing := m.ServeEtcd(etcd.RegisterAPI)
	defer stopServing()
	defer m.publish(nil)

	ctx, stop := context.WithCancelCause(ctx)
	var background sync.WaitGroup
	defer background.Wait()
	defer stop(nil)
	background.Go(func() {
		select {
		case <-etcd.MustRestart():
			stop(errRoomAgain)
		case <-ctx.Done():
		}
	})
	background.Go(func() {
		for loop.Sleep(ctx, loop.UntilNextTick(membership.CheckInInterval)) {
			if m.etcdIsCutOff() {
				stop(errNewKeys)
			}
		}
	})

	// The cluster may have been restored elsewhere. Asking at once keeps the old voters from electing a leader of their own.
	for _, address := range m.Identity.Members() {
		background.Go(func() {
			view, _, _ := leaderconn.Ask(ctx, m.Dialer, address)
			m.Tracker.ObserveEpoch(view)
		})
	}
	etcd.CampaignIfAlone(ctx)
	verifier := verify.New(etcd, m.Dir, m.Dialer, m.Log)
	background.Go(func() { verifier.Run(ctx) })

	for {
		err := m.runReplica(ctx, etcd, verifier)
		select {
		case <-etcd.Stopping():
			return errLeftEtcd
		case <-ctx.Done():
			if !m.Ephemeral {
				m.handOver(etcd)
			}
			if errors.Is(context.Cause(ctx), errRestartEtcd) {
				return context.Cause(ctx)
			}
			return nil
		default:
		}

		switch {
		case errors.Is(err, errRestartEtcd):
			m.handOver(etcd)
			return err
		case errors.Is(err, verify.ErrDamaged):
			// The next replica has no mirror.
		case errors.Is(err, store.ErrFellBehind), errors.Is(err, errCompared):
			m.Log.Info("reading the store afresh", "cause", err)
		default:
			return err
		}
	}
}

// etcdIsCutOff reports whether etcd trusts an authority that the other members no longer have a link
// from, as when this one has missed a rotation. During one, the leader says when to restart.
func (m *Member) etcdIsCutOff() bool {
	keys, trusted := m.Identity.Credentials(), m.etcdKeyGeneration.Load()
	hasLink := keys.Rotating() && keys.Generation == trusted+1
	return keys.Generation != trusted && !hasLink
}

// handOver offers raft's leadership to the other voters, as the node stops.
func (m *Member) handOver(etcd *etcdnode.Server) {
	candidates := etcd.Voters()
	if r := m.Replica(); r != nil {
		candidates = membership.NewestFirst(etcd, r.Mirror, candidates)
	}
	etcd.TransferLeadership(candidates)
}

func (m *Member) startEtcd(initialCluster string) (*etcdnode.Server, error) {
	if err := m.Dir.Check(); err != nil {
		return nil, err
	}
	m.Dir.TrimSpares()
	m.etcdKeyGeneration.Store(m.Identity.Credentials().Generation)
	// The node's address may have changed since the last certificate was issued.
	if err := m.Reserve.Retry(m.PeerFiles.Issue); err != nil {
		return nil, err
	}

	return etcdnode.Start(etcdnode.Config{
		Name:           m.Identity.Name(),
		Dir:            m.Dir,
		ClusterID:      m.Identity.ClusterID(),
		InitialCluster: initialCluster,
		ListenURL:      m.Addresses.PeerListenURL,
		PeerURL:        m.Addresses.PeerURL,
		CertFile:       m.PeerFiles.CertFile(),
		KeyFile:        m.PeerFiles.KeyFile(),
		CAFile:         m.PeerFiles.CAFile(),
		Reserve:        m.Reserve,
		Log:            m.Log,
	})
}
