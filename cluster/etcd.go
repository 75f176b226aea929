package cluster

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/url"
	"path/filepath"
	"time"

	"go.etcd.io/etcd/client/pkg/v3/transport"
	"go.etcd.io/etcd/server/v3/embed"
	"go.etcd.io/etcd/server/v3/etcdserver"
	"go.etcd.io/etcd/server/v3/etcdserver/version"
	"go.etcd.io/etcd/server/v3/storage/wal"
	"go.etcd.io/raft/v3/raftpb"
	"go.uber.org/zap"

	"muster/internal/base/loop"
	"muster/store"
)

// DefaultQuota is the size past which the database refuses to grow.
const DefaultQuota = 8 << 30

// A joiner asks any member, which may be a moment behind the leader.
var errNotAdmitted = errors.New("the other members do not admit this one")

func etcdDir(dataDir string) string { return filepath.Join(dataDir, "etcd") }

// hasEtcdData reports whether there is a log, or should be one. A joiner that was turned away leaves only a database.
func hasEtcdData(dataDir string) bool {
	dir := etcdDir(dataDir)
	return wal.Exist(filepath.Join(dir, "member", "wal")) || markIn(dir).read() > 0
}

// startEtcd resumes from the data directory, or enters initialCluster, or with
// neither founds a cluster. It does not wait for a quorum.
func (n *node) startEtcd(initialCluster string) (*embed.Etcd, error) {
	c := etcdConfig(n.Name, etcdDir(n.DataDir), n.identity.clusterID(), n.addresses.peerURL)
	if c.ListenPeerUrls = []url.URL{n.addresses.peerListen}; initialCluster != "" {
		c.InitialCluster, c.ClusterState = initialCluster, embed.ClusterStateFlagExisting
	}
	if hasEtcdData(n.DataDir) {
		if _, err := inspectEtcd(c.Dir); err != nil {
			return nil, etcdLog{dir: c.Dir}.breakdown(err.Error())
		}
	}
	if err := n.writePeerCertificate(); err != nil {
		return nil, err
	}
	c.TlsMinVersion = "TLS1.3"
	c.PeerTLSInfo = transport.TLSInfo{
		CertFile: n.peerFile("cert"), KeyFile: n.peerFile("key"), TrustedCAFile: n.peerFile("ca"), ClientCertAuth: true,
		// The CA is proof enough, and behind NAT a peer's source address is not its own.
		SkipClientSANVerify: true,
	}
	return launchEtcd(c, n.Log)
}

// etcdConfig is for a member that listens nowhere.
func etcdConfig(name, dir, token string, peerURL url.URL) *embed.Config {
	c := embed.NewConfig()
	c.Name, c.Dir, c.InitialClusterToken = name, dir, token
	c.ListenPeerUrls, c.AdvertisePeerUrls = nil, []url.URL{peerURL}
	c.ListenClientUrls, c.AdvertiseClientUrls = nil, nil // the door serves etcdctl, and only reads
	c.InitialCluster = c.InitialClusterFromName(name)
	c.QuotaBackendBytes = -1 // the store keeps to the quota, and compacts
	c.MaxTxnOps, c.MaxRequestBytes = store.MaxTxnOps, store.MaxTxnBytes
	// Waking for these timers is most of what an idle member does. The election timeout is
	// still a second, and a write is safe once it is in the log, whenever the database takes it.
	c.TickMs, c.BackendBatchInterval = 200, 500*time.Millisecond
	// Entries can be large, and etcd holds these in memory for slow followers.
	c.SnapshotCatchUpEntries = 500
	// etcd's own check refuses any change for five seconds after a peer connects,
	// and while a voter is dead. nextStep guards the quorum instead.
	c.StrictReconfigCheck, c.MaxLearners = false, maxSeats-1
	return c
}

func launchEtcd(c *embed.Config, to *slog.Logger) (e *embed.Etcd, err error) {
	log := etcdLog{log: to, dir: c.Dir}
	c.ZapLoggerBuilder = embed.NewZapLoggerBuilder(zap.New(log, zap.WithPanicHook(log), zap.WithFatalHook(log)))
	defer func() {
		if damage := recover(); damage != nil {
			err = log.breakdown(fmt.Sprint(damage))
		}
	}()
	if e, err = embed.StartEtcd(c); err != nil && mentions(err.Error(), refusals) {
		return nil, fmt.Errorf("%w: %w", errNotAdmitted, err)
	} else if err != nil {
		return nil, log.breakdown(err.Error())
	}
	return e, nil
}

func stopEtcd(e *embed.Etcd) {
	e.Server.HardStop() // else Close waits for a quorum
	e.Close()
}

// hasten makes a lone voter elect itself now, and not when its timer runs out.
// Raft ignores the nudge until the log has been applied, hence the repeats.
func hasten(ctx context.Context, server *etcdserver.EtcdServer) {
	self := uint64(server.MemberID())
	for range 200 {
		voters := votersOf(server)
		if server.Lead() != 0 || len(voters) > 1 {
			return
		}
		if len(voters) == 1 && voters[0] == self {
			_ = server.Process(ctx, &raftpb.Message{Type: raftpb.MsgTimeoutNow.Enum(), From: &self, To: &self})
		}
		if !loop.Sleep(ctx, 5*time.Millisecond) {
			return
		}
	}
}

// declareVersion has the leader of a new cluster record the cluster's version, without which no member can join.
// etcd does that when it is elected, but can miss an election right at its start, and then waits four seconds.
func declareVersion(server *etcdserver.EtcdServer) {
	if server.ClusterVersion() == nil {
		_ = version.NewMonitor(server.Logger(), etcdserver.NewServerVersionAdapter(server)).UpdateClusterVersionIfNeeded() // only a downgrade can fail
	}
}

func isRaftLeader(server *etcdserver.EtcdServer) bool {
	return server.Lead() == uint64(server.MemberID())
}

// transferLead offers raft's lead to each candidate in turn, and reports whether this member is rid of it.
func transferLead(server *etcdserver.EtcdServer, candidates []uint64) bool {
	self := uint64(server.MemberID())
	for _, candidate := range candidates {
		if candidate != self && isRaftLeader(server) {
			ctx, cancel := context.WithTimeout(context.Background(), handoverPatience)
			_ = server.MoveLeader(ctx, self, candidate) // if it fails, the next is tried
			cancel()
		}
	}
	return !isRaftLeader(server)
}

func votersOf(server *etcdserver.EtcdServer) (ids []uint64) {
	for _, m := range server.Cluster().Members() {
		if !m.IsLearner {
			ids = append(ids, uint64(m.ID))
		}
	}
	return ids
}
