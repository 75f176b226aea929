package cluster

import (
	"bytes"
	"context"
	"crypto/tls"
	"fmt"
	"io"
	"log/slog"
	"net/url"
	"os"
	"slices"
	"time"

	"go.etcd.io/etcd/server/v3/etcdserver/api/v3client"

	"muster/internal/auth/pki"
	"muster/internal/backup"
	"muster/internal/base/datadir"
	"muster/internal/base/loop"
	"muster/pb"
	"muster/store"
)

// Both ways to start over copy the keys into a new etcd of one member, beside
// the old one. Nothing in the data directory is replaced until that has worked.

// nowhere is the address of an etcd that runs offline. Its first term as leader corrects that.
var nowhere = url.URL{Scheme: "https", Host: "127.0.0.1:1"}

// Revival says what a restore or a recovery has left.
type Revival struct {
	// Name is the node's.
	Name string
	// SetAside is where the etcd data that it had before is now, if it had any.
	SetAside string
}

type source func(take func([]*pb.Entry) error) error

// offline locks a data directory, and calls work with the node whose it is, or is to be.
func offline(dir, name string, log *slog.Logger, work func(*node) (Revival, error)) (Revival, error) {
	unlock, err := datadir.Lock(dir)
	if err != nil {
		return Revival{}, err
	}
	defer unlock()
	n := &node{Config: Config{DataDir: dir, Log: log}}
	if n.identity, err = loadIdentity(dir); err != nil {
		return Revival{}, err
	}
	if n.Name, err = n.identity.name(name); err != nil {
		return Revival{}, err
	}
	if n.identity.credentials() != nil && n.identity.worker() {
		return Revival{}, fmt.Errorf("%s is a worker's, which holds none of the cluster's state; use a member's, or for a restore an empty one", dir)
	}
	return work(n)
}

// Restore makes a data directory that of the one member of the cluster in a
// backup. It must be empty, or a member's of that cluster.
func Restore(ctx context.Context, dir, name string, file io.Reader, passphrase string, log *slog.Logger) (Revival, error) {
	return offline(dir, name, log, func(n *node) (Revival, error) {
		return n.revive(ctx, func(take func([]*pb.Entry) error) error {
			err := backup.Read(file, passphrase, func(chunk *pb.BackupChunk) error {
				if chunk.Credentials == nil {
					return take(chunk.Entries)
				}
				if own := n.identity.credentials(); own != nil && !bytes.Equal(own.Ca, chunk.Credentials.Ca) {
					return fmt.Errorf("it is of another cluster than %s is; restore it into an empty directory, with --data-dir", dir)
				}
				return n.succeed(ctx, chunk.Credentials, slices.Concat(chunk.Members, n.identity.members()))
			})
			if err != nil {
				return fmt.Errorf("cannot restore the backup: %w", err)
			}
			return nil
		})
	})
}

// Recover makes a member that has lost its quorum for good the only one.
func Recover(ctx context.Context, dir string, log *slog.Logger) (Revival, error) {
	if !hasEtcdData(dir) {
		return Revival{}, fmt.Errorf("%s holds no etcd data; recover on a node that was a voter or a learner, or use `muster cluster restore`", dir)
	}
	return offline(dir, "", log, func(n *node) (Revival, error) {
		if markedDamaged(etcdDir(dir)) {
			return Revival{}, fmt.Errorf("the copy of the state in %s differed from the majority's, and so is damaged; recover on another member, "+
				"or use `muster cluster restore`, or if nothing better is left, delete %s and try again", etcdDir(dir), damageMark(etcdDir(dir)))
		}
		if err := n.succeed(ctx, n.identity.credentials(), n.identity.members()); err != nil {
			return Revival{}, fmt.Errorf("cannot recover: %w", err)
		}
		return n.revive(ctx, func(take func([]*pb.Entry) error) error { return n.exportOffline(ctx, take) })
	})
}

// succeed takes on a cluster's keys, in memory, unless that cluster is still up.
func (n *node) succeed(ctx context.Context, keys *pb.Credentials, members []string) error {
	credentials, err := pki.Issue(keys, pki.Holder{Name: n.Name, PublicKey: n.identity.publicKey}, DefaultCertLifetime)
	if err != nil {
		return err
	}
	key := n.identity.record.Load().Key
	n.identity.record.Store(&pb.Identity{Format: identityFormat, Name: n.Name, Key: key, Credentials: credentials})
	if n.tls, err = passerBy(keys, n.Name); err != nil {
		return err
	}
	for _, address := range slices.Compact(slices.Sorted(slices.Values(members))) {
		if view, _, _ := n.ask(ctx, address, false); view.GetLeader() != "" { // no answer is the good answer
			return fmt.Errorf("the cluster is still up, with its leader at %s, and this would make a second one; "+
				"stop its members first, or if all is well just join this node to it", view.Leader)
		}
	}
	return ctx.Err()
}

// passerBy returns settings with a key that the cluster has never seen. It does not
// answer the key of a node that it has removed, which would take it for gone.
func passerBy(keys *pb.Credentials, name string) (*tls.Config, error) {
	key, err := pki.NewKey()
	if err != nil {
		return nil, err
	}
	public, _ := pki.PublicKey(key) // it has just been made
	issued, err := pki.Issue(keys, pki.Holder{Name: name, PublicKey: public}, DefaultCertLifetime)
	if err != nil {
		return nil, err
	}
	return pki.NodeTLS(key, func() *pb.Credentials { return issued })
}

// checkName lets this node take the name of another only if that one is gone.
func (n *node) checkName(ctx context.Context, namesake *pb.NodeRecord) error {
	if namesake == nil || namesake.Id == n.identity.nodeID() {
		return nil
	}
	if _, id, _ := n.ask(ctx, namesake.Info.GetAddress(), namesake.Role == pb.NodeRecord_worker); id == namesake.Id {
		return fmt.Errorf("the cluster's node %q is up, at %s; give this one another name with --name", n.Name, namesake.Info.Address)
	}
	return nil
}

// exportOffline reads all that this member knows to have been committed.
func (n *node) exportOffline(ctx context.Context, take func([]*pb.Entry) error) error {
	dir := etcdDir(n.DataDir)
	log, err := inspectEtcd(dir)
	if err != nil {
		return fmt.Errorf("the data in %s is damaged: %w; recover on another member, or use `muster cluster restore`", dir, err)
	}
	e, err := launchEtcd(etcdConfig(n.Name, dir, "", nowhere), n.Log)
	if err != nil {
		return err
	}
	defer stopEtcd(e)
	for max(e.Server.AppliedIndex(), log.snapshot) < log.committed {
		if !loop.Sleep(ctx, 10*time.Millisecond) {
			return ctx.Err()
		}
	}
	client := v3client.New(e.Server)
	defer client.Close()
	return store.Export(ctx, client, take)
}

func (n *node) revive(ctx context.Context, from source) (r Revival, err error) {
	now, dir := time.Now(), etcdDir(n.DataDir)
	staged, err := os.MkdirTemp(n.DataDir, "etcd.staged-")
	if err != nil {
		return r, err
	}
	defer os.RemoveAll(staged)
	if err := n.stage(ctx, staged, now, from); err != nil {
		return r, err
	}
	if err := n.identity.update(func(*pb.Identity) {}); err != nil {
		return r, err
	}
	if _, err := os.Stat(dir); err == nil {
		r.SetAside = dir + ".before-" + now.UTC().Format("20060102T150405.000Z")
		if err := os.Rename(dir, r.SetAside); err != nil {
			return r, err
		}
	}
	r.Name = n.Name
	return r, os.Rename(staged, dir)
}

func (n *node) stage(ctx context.Context, dir string, now time.Time, from source) error {
	// The token gives it an id of its own, so that it takes no message from the members of before.
	e, err := launchEtcd(etcdConfig(n.Name, dir, now.String(), nowhere), n.Log)
	if err != nil {
		return err
	}
	defer stopEtcd(e)
	hasten(ctx, e.Server)
	select {
	case <-e.Server.ReadyNotify():
	case <-ctx.Done():
		return ctx.Err()
	}
	client := v3client.New(e.Server)
	defer client.Close()
	nodes, err := store.Import(ctx, client, now, from)
	if err != nil {
		return err
	}
	return n.checkName(ctx, nodes[n.Name])
}
