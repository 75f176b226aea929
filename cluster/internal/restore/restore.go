// Package restore starts a cluster over with one member, from a backup or from a surviving member's data.
//
// Both ways copy the keys into a new etcd, beside the old one. Nothing in the data
// directory is replaced until that has worked. Both refuse to go on while the
// cluster is still up, because that would make a second one.
package restore

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"slices"
	"time"

	healthpb "google.golang.org/grpc/health/grpc_health_v1"

	"muster/cluster/internal/etcdnode"
	"muster/cluster/internal/identity"
	"muster/cluster/internal/leaderconn"
	"muster/cluster/internal/rotation"
	"muster/cluster/internal/transport"
	"muster/internal/auth/pki"
	"muster/internal/backup"
	"muster/internal/base/datadir"
	"muster/internal/base/durable"
	"muster/internal/base/loop"
	"muster/pb"
	"muster/store"
)

// Config says which node starts the cluster over.
type Config struct {
	DataDir string
	// Name defaults to the one that the node had before, or else the host's.
	Name string
	// CertLifetime is that of the node's new certificate.
	CertLifetime time.Duration
	Log          *slog.Logger
}

// Result says what a restore or a recovery has left.
type Result struct {
	// Name is the node's.
	Name string
	// SetAside is where the node's earlier etcd data has been moved to, if it had any.
	SetAside string
}

// FromBackup makes the node the one member of the cluster in a backup. Its data
// directory must be empty, or that of a member of that cluster.
func FromBackup(ctx context.Context, config Config, file io.Reader, passphrase string) (Result, error) {
	unlock, err := datadir.Lock(config.DataDir)
	if err != nil {
		return Result{}, err
	}
	defer unlock()
	r, err := newRestorer(config)
	if err != nil {
		return Result{}, err
	}

	return r.replaceEtcd(ctx, func(emit func([]*pb.Entry) error) error {
		if err := r.readBackup(ctx, file, passphrase, emit); err != nil {
			return fmt.Errorf("cannot restore the backup: %w", err)
		}
		return nil
	})
}

// FromSurvivor makes a member that has lost its quorum for good the only one.
func FromSurvivor(ctx context.Context, config Config) (Result, error) {
	dir := etcdnode.DirIn(config.DataDir)
	if !dir.HasData() {
		return Result{}, fmt.Errorf("%s holds no etcd data; recover on a node that was a voter or a learner, "+
			"or use `muster cluster restore`", config.DataDir)
	}
	unlock, err := datadir.Lock(config.DataDir)
	if err != nil {
		return Result{}, err
	}
	defer unlock()
	r, err := newRestorer(config)
	if err != nil {
		return Result{}, err
	}

	if dir.IsMarkedDamaged() {
		return Result{}, fmt.Errorf("the copy of the state in %s differed from the majority's, and so is damaged; "+
			"recover on another member, or use `muster cluster restore`, or if nothing better is left, delete %s and try again",
			dir, dir.DamageMark())
	}
	if err := r.takeOver(ctx, r.identity.Credentials(), r.identity.Members()); err != nil {
		return Result{}, fmt.Errorf("cannot recover: %w", err)
	}
	return r.replaceEtcd(ctx, func(emit func([]*pb.Entry) error) error { return r.readEtcd(ctx, emit) })
}

// A source passes all of a cluster's keys to emit, in batches.
type source func(emit func([]*pb.Entry) error) error

// restorer works on a data directory that its caller has locked.
type restorer struct {
	config   Config
	etcdDir  etcdnode.Dir
	identity *identity.Identity
	// dialer calls the nodes of the cluster that is being restored. takeOver sets it.
	dialer transport.Dialer
	// rekeying is set by takeOver too.
	rekeying store.Rekeying
}

func newRestorer(config Config) (*restorer, error) {
	id, err := identity.Load(config.DataDir, config.Name, config.Log)
	if errors.Is(err, identity.ErrErased) {
		return nil, fmt.Errorf("%s is that of a node that was removed, and has been erased; use an empty one", config.DataDir)
	}
	if err != nil {
		return nil, err
	}
	if id.IsWorker() {
		return nil, fmt.Errorf("%s is a worker's, which holds none of the cluster's state; "+
			"use a member's, or for a restore an empty one", config.DataDir)
	}
	return &restorer{config: config, etcdDir: etcdnode.DirIn(config.DataDir), identity: id}, nil
}

// readBackup is the source for a backup. It takes over the cluster's keys when it comes to them.
func (r *restorer) readBackup(ctx context.Context, file io.Reader, passphrase string, emit func([]*pb.Entry) error) error {
	return backup.Read(file, passphrase, func(chunk *pb.BackupChunk) error {
		if chunk.Credentials == nil {
			return emit(chunk.Entries)
		}
		if own := r.identity.Credentials(); own != nil && pki.ClusterID(own) != pki.ClusterID(chunk.Credentials) {
			return fmt.Errorf("it is of another cluster than %s is; restore it into an empty directory, with --data-dir",
				r.config.DataDir)
		}
		return r.takeOver(ctx, chunk.Credentials, slices.Concat(chunk.Members, r.identity.Members()))
	})
}

// readEtcd is the source for a survivor. It reads all that this member knows to have been committed.
func (r *restorer) readEtcd(ctx context.Context, emit func([]*pb.Entry) error) error {
	raftLog, err := r.etcdDir.Inspect()
	if err != nil {
		return fmt.Errorf("the data in %s is damaged: %w; recover on another member, or use `muster cluster restore`", r.etcdDir, err)
	}
	etcd, err := etcdnode.StartOffline(r.identity.Name(), r.etcdDir, "", r.config.Log)
	if err != nil {
		return err
	}
	defer etcd.Stop()

	for max(etcd.AppliedIndex(), raftLog.Snapshot) < raftLog.Committed {
		if !loop.Sleep(ctx, 10*time.Millisecond) {
			return ctx.Err()
		}
	}
	return store.Export(ctx, etcd.Client(), emit)
}

// takeOver gives the node a cluster's keys, in memory only. It fails if one of the members at the given addresses has a leader.
//
// The state is under the given keys. If the node's own are newer, they are kept, since the other nodes have those too.
func (r *restorer) takeOver(ctx context.Context, stateKeys *pb.Credentials, members []string) error {
	keys := stateKeys
	if own := r.identity.Credentials(); own != nil && own.Generation >= keys.Generation {
		keys = own
	}
	oldest := pki.Hash(stateKeys.Ca)
	opening := slices.Concat(keys.SecretKeys(), stateKeys.SecretKeys())
	if keys.Next != nil {
		keys = keys.Next // Some nodes may have gone on to these, and the rest can follow.
	}
	keys = pki.Settled(keys)
	// The node keeps these until it runs on the new data. If it never gets there, they open the old.
	keys.OldSecretKeys = slices.DeleteFunc(opening, func(key []byte) bool { return bytes.Equal(key, keys.SecretKey) })
	r.rekeying.Reseal = rotation.Resealer(keys.SecretKeys(), r.config.Log)
	if keys.Generation > 0 {
		r.rekeying.Keys = &pb.KeyState{Generation: keys.Generation, CaHash: pki.Hash(keys.Ca)}
	}

	credentials, err := pki.Issue(keys, r.identity.Subject(), r.config.CertLifetime)
	if err != nil {
		return err
	}
	r.identity.Reset(credentials)
	r.dialer, err = r.newDialer(keys)
	if err != nil {
		return err
	}

	for _, address := range slices.Compact(slices.Sorted(slices.Values(members))) {
		// A member that does not answer is what a restore hopes for.
		view, _, err := leaderconn.Ask(ctx, r.dialer, address)
		const advice = "and this would make a second one; stop its members first, or if all is well just join this node to it"
		switch {
		case view.GetLeader() != "":
			return fmt.Errorf("the cluster is still up, with its leader at %s, %s", view.Leader, advice)
		case pki.IsUnknownAuthority(err) && knowsLeader(ctx, address, oldest):
			return fmt.Errorf("the cluster is still up, with a member at %s that has newer keys, %s", address, advice)
		}
	}
	return ctx.Err()
}

// knowsLeader asks a member that would refuse this node's certificate, as the holder of an old token could.
func knowsLeader(ctx context.Context, address string, caHash []byte) bool {
	conn, err := transport.NewDialer(pki.PinnedTLS(caHash)).Dial(address)
	if err != nil {
		return false
	}
	defer conn.Close()

	ctx, cancel := context.WithTimeout(ctx, leaderconn.ElectionTimeout)
	defer cancel()
	health, _ := healthpb.NewHealthClient(conn).Check(ctx, &healthpb.HealthCheckRequest{})
	return health.GetStatus() == healthpb.HealthCheckResponse_SERVING
}

// newDialer returns a dialer with a key that the cluster has never seen. If this node
// has been removed, the members would refuse its own key, and so would seem to be gone.
func (r *restorer) newDialer(keys *pb.Credentials) (transport.Dialer, error) {
	key, err := pki.NewKey()
	if err != nil {
		return transport.Dialer{}, err
	}
	publicKey, err := pki.PublicKey(key)
	if err != nil {
		return transport.Dialer{}, err
	}
	issued, err := pki.Issue(keys, pki.Subject{Name: r.identity.Name(), PublicKey: publicKey}, r.config.CertLifetime)
	if err != nil {
		return transport.Dialer{}, err
	}

	config, err := pki.LenientTLS(key, func() *pb.Credentials { return issued })
	return transport.NewDialer(config), err
}

// replaceEtcd fills a new etcd from a source, and then puts it in the place of the node's own.
func (r *restorer) replaceEtcd(ctx context.Context, from source) (Result, error) {
	now := time.Now()
	staged, err := os.MkdirTemp(r.config.DataDir, "etcd.staged-")
	if err != nil {
		return Result{}, err
	}
	defer os.RemoveAll(staged)

	if err := r.fill(ctx, etcdnode.Dir(staged), now, from); err != nil {
		return Result{}, err
	}
	if err := r.identity.Save(); err != nil {
		return Result{}, err
	}

	result := Result{Name: r.identity.Name()}
	dir := string(r.etcdDir)
	if _, err := os.Stat(dir); err == nil {
		result.SetAside = dir + ".before-" + now.UTC().Format("20060102T150405.000Z")
		if err := os.Rename(dir, result.SetAside); err != nil {
			return Result{}, err
		}
	}
	return result, durable.Rename(staged, dir)
}

// fill founds an etcd of one member in dir, and copies a source into it.
func (r *restorer) fill(ctx context.Context, dir etcdnode.Dir, now time.Time, from source) error {
	// A token of its own gives this etcd a new id, so that it takes no message from the earlier members.
	etcd, err := etcdnode.StartOffline(r.identity.Name(), dir, now.String(), r.config.Log)
	if err != nil {
		return err
	}
	defer etcd.Stop()

	etcd.CampaignIfAlone(ctx)
	select {
	case <-etcd.Ready():
	case <-ctx.Done():
		return ctx.Err()
	}

	nodes, err := store.Import(ctx, etcd.Client(), now, &r.rekeying, from)
	if err != nil {
		return err
	}
	return r.checkNameIsFree(ctx, nodes[r.identity.Name()])
}

// checkNameIsFree lets this node take the name of another only if that one is gone.
// record is the restored node that has the name, or nil.
func (r *restorer) checkNameIsFree(ctx context.Context, record *pb.NodeRecord) error {
	if record == nil || record.Id == r.identity.NodeID() {
		return nil
	}
	_, nodeID, _ := leaderconn.Ask(ctx, r.dialer.ForRole(record.Role), record.Info.GetAddress())
	if nodeID == record.Id {
		return fmt.Errorf("the cluster's node %q is up, at %s; give this one another name with --name",
			r.identity.Name(), record.Info.Address)
	}
	return nil
}
