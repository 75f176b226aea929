package etcdnode

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/url"
	"path/filepath"
	"sync"
	"time"

	"go.etcd.io/etcd/client/pkg/v3/transport"
	"go.etcd.io/etcd/server/v3/embed"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3client"
	"go.uber.org/zap"

	"muster/internal/base/diskroom"
	"muster/internal/base/durable"
	"muster/store"
)

// MaxMembers is how many nodes run etcd, apart from those that are to replace dead voters. The rest stand by.
const MaxMembers = 5

// ErrNotAdmitted says that the other members have refused one that is joining. That is
// worth a retry, because it asks any of them, and they may be a moment behind the leader.
var ErrNotAdmitted = errors.New("the other members do not admit this one")

// notAdmittedPhrases are all the ways in which a joining etcd fails because of what
// the other members say, or do not say. etcd gives these errors no type.
var notAdmittedPhrases = []string{
	"cannot fetch cluster info",
	"error validating peerURLs",
	"incompatible with current running cluster",
	"too many learner",
}

// offlinePeerURL is the address of an etcd that runs offline. The node corrects it when it first leads.
var offlinePeerURL = url.URL{Scheme: "https", Host: "127.0.0.1:1"}

// Config says how to run a member's etcd.
type Config struct {
	Name      string
	Dir       Dir
	ClusterID string
	// InitialCluster is the cluster to join, in the form of etcd's --initial-cluster.
	// If it is empty and Dir has no data, etcd founds a cluster.
	InitialCluster string
	// ListenURL is where etcd listens for peers, and PeerURL is where they reach it.
	ListenURL, PeerURL url.URL
	// These are the PEM files for TLS between peers.
	CertFile, KeyFile, CAFile string
	// Reserve is drawn on for the small files that etcd makes.
	Reserve *diskroom.Reserve
	Log     *slog.Logger
}

// Start resumes from the directory, or joins a cluster, or founds one. It does not wait for a quorum.
func Start(c Config) (*Server, error) {
	config := baseConfig(c.Name, c.Dir, c.ClusterID, c.PeerURL)
	config.ListenPeerUrls = []url.URL{c.ListenURL}
	if c.InitialCluster != "" {
		config.InitialCluster = c.InitialCluster
		config.ClusterState = embed.ClusterStateFlagExisting
	}
	config.TlsMinVersion = "TLS1.3"
	config.PeerTLSInfo = transport.TLSInfo{
		CertFile:       c.CertFile,
		KeyFile:        c.KeyFile,
		TrustedCAFile:  c.CAFile,
		ClientCertAuth: true,
		// The CA is proof enough, and behind NAT a peer's source address is not its own.
		SkipClientSANVerify: true,
	}

	// etcd syncs what it makes in this directory, and not the directories that lead to it.
	if err := durable.MkdirAll(filepath.Dir(c.Dir.walPath()), 0o700); err != nil {
		return nil, err
	}
	s, err := launch(config, c.Reserve, c.Log)
	if err != nil {
		return nil, err
	}

	mark := c.Dir.logMark()
	ctx, cancel := context.WithCancel(context.Background())
	var marking sync.WaitGroup
	marking.Go(func() { mark.follow(ctx, s.server) })
	s.stop = func() {
		cancel()
		marking.Wait()
		s.shutDown()
		// An etcd that has stopped has logged all that it applied. If this fails, the older mark is still true.
		_ = mark.raise(s.AppliedIndex())
	}
	return s, nil
}

// StartOffline runs an etcd that listens nowhere. If the directory is empty, it
// founds a cluster of one, whose ids are derived from the token.
func StartOffline(name string, dir Dir, token string, log *slog.Logger) (*Server, error) {
	s, err := launch(baseConfig(name, dir, token, offlinePeerURL), nil, log)
	if err != nil {
		return nil, err
	}
	s.room.stopWaiting() // A command fails on a full disk, and does not hang.
	return s, nil
}

// baseConfig returns the settings of an etcd that listens nowhere.
func baseConfig(name string, dir Dir, token string, peerURL url.URL) *embed.Config {
	c := embed.NewConfig()
	c.Name = name
	c.Dir = string(dir)
	c.InitialClusterToken = token
	c.ListenPeerUrls = nil
	c.AdvertisePeerUrls = []url.URL{peerURL}
	c.InitialCluster = c.InitialClusterFromName(name)

	// The node's own server answers etcdctl, and allows it only to read.
	c.ListenClientUrls = nil
	c.AdvertiseClientUrls = nil

	// The store enforces the quota itself, and compacts.
	c.QuotaBackendBytes = -1
	c.MaxTxnOps = store.MaxTxnOps
	c.MaxRequestBytes = store.MaxTxnBytes

	// Waking for these timers is most of what an idle member does. The election timeout is
	// still a second, and a write is safe once it is in the log, whenever the database takes it.
	c.TickMs = 200
	c.BackendBatchInterval = 500 * time.Millisecond

	// Entries can be large, and etcd holds these in memory for slow followers.
	c.SnapshotCatchUpEntries = 500

	// The log is kept back to the last snapshot, and in this many files beyond that. Its entries must fit on a small disk.
	c.SnapshotCount = 1000
	c.MaxWalFiles = 2

	// etcd's own check refuses any change for five seconds after a peer connects, and
	// while a voter is dead. The membership package guards the quorum instead.
	c.StrictReconfigCheck = false
	c.MaxLearners = MaxMembers - 1
	return c
}

// launch starts etcd.
func launch(config *embed.Config, reserve *diskroom.Reserve, log *slog.Logger) (*Server, error) {
	dir := Dir(config.Dir)
	room, err := newRoom(dir, reserve, log)
	if err != nil {
		return nil, err
	}
	core := logCore{log: log, dir: dir, onStep: room.onStep}
	config.ZapLoggerBuilder = embed.NewZapLoggerBuilder(zap.New(core, zap.WithPanicHook(core), zap.WithFatalHook(core)))

	var etcd *embed.Etcd
	dir.keepingLogBlocks(func() { etcd, err = startRecovering(config) })
	if err != nil {
		room.close()
		if containsAny(err.Error(), notAdmittedPhrases) {
			return nil, fmt.Errorf("%w: %w", ErrNotAdmitted, err)
		}
		return nil, dir.fatalError(err.Error())
	}
	room.attach(etcd.Server)

	s := &Server{etcd: etcd, server: etcd.Server, client: v3client.New(etcd.Server), room: room}
	s.stop = s.shutDown
	return s, nil
}

// startRecovering turns a panic, which is how etcd meets damaged data, into an error.
func startRecovering(config *embed.Config) (etcd *embed.Etcd, err error) {
	defer func() {
		if cause := recover(); cause != nil {
			err = fmt.Errorf("%v", cause)
		}
	}()
	return embed.StartEtcd(config)
}
