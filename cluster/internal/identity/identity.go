// Package identity holds who a node is: its name, its key, its certificates, and
// where it last knew the members to be. All of that is in the file node.json.
package identity

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"

	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"

	"muster/cluster/internal/etcdnode"
	"muster/internal/auth/pki"
	"muster/internal/base/diskroom"
	"muster/internal/base/loop"
	"muster/internal/base/privatefile"
	"muster/pb"
)

// These are the versions of the data directory's layout. It moves on to the second when its
// keys are first rotated, or are erased. A build that reads only the first would misread both.
const (
	firstFormat = 1
	format      = 2
)

const fileName = "node.json"

// ErrErased says that the node has been removed from its cluster, and has erased its keys.
var ErrErased = errors.New("this node's keys have been erased")

// Identity is a node's identity. It is safe for concurrent use.
type Identity struct {
	path      string
	name      string
	publicKey []byte
	log       *slog.Logger

	mu     sync.Mutex                  // held while the record is replaced, and never across I/O
	record atomic.Pointer[pb.Identity] // The message itself is never changed.

	writeMu sync.Mutex                  // held while the file is written
	saved   atomic.Pointer[pb.Identity] // what the file holds
	unsaved chan struct{}               // receives when SetMembers has left the writing to SaveMembers
}

// Load reads the identity in a data directory, or makes a new one in memory if there is none.
// An empty name stands for the name that the node already has, or else the host's.
func Load(dataDir, name string, log *slog.Logger) (*Identity, error) {
	id := &Identity{path: filepath.Join(dataDir, fileName), log: log, unsaved: make(chan struct{}, 1)}
	record, err := id.read(dataDir)
	if err != nil {
		return nil, err
	}
	if record.Removed {
		return nil, ErrErased
	}
	id.record.Store(record)
	id.saved.Store(record)

	id.publicKey, err = pki.PublicKey(record.Key)
	if err != nil {
		return nil, id.DamageError(err)
	}
	id.name, err = chooseName(dataDir, record, name)
	if err != nil {
		return nil, err
	}
	return id, nil
}

// read returns the record in the file, or a new one if the node has never run.
func (id *Identity) read(dataDir string) (*pb.Identity, error) {
	content, err := os.ReadFile(id.path)
	if errors.Is(err, fs.ErrNotExist) {
		if etcdnode.DirIn(dataDir).HasData() {
			return nil, id.DamageError(errors.New("it is missing, though etcd's data is there"))
		}
		key, err := pki.NewKey()
		return &pb.Identity{Format: firstFormat, Key: key}, err
	}
	if err != nil {
		return nil, err
	}

	record := &pb.Identity{}
	err = protojson.UnmarshalOptions{DiscardUnknown: true}.Unmarshal(content, record)
	// The format is checked first, because a newer one may be why the rest cannot be read.
	if record.Format > format {
		return nil, fmt.Errorf("the data directory %s has format %d and this muster reads format %d; install a newer muster",
			dataDir, record.Format, format)
	}
	if err != nil {
		return nil, id.DamageError(err)
	}
	return record, nil
}

// chooseName returns the name that the node has, or is to take. A node keeps its name once it belongs to a cluster.
func chooseName(dataDir string, record *pb.Identity, given string) (string, error) {
	if record.Credentials == nil {
		host, _ := os.Hostname() // If there is none, CheckName asks for --name.
		name := cmp.Or(given, host)
		return name, CheckName(name)
	}
	if given != "" && given != record.Name {
		return "", fmt.Errorf("the data directory %s belongs to node %q, not %q; leave out --name, or choose another with --data-dir",
			filepath.Clean(dataDir), record.Name, given)
	}
	return record.Name, nil
}

// Name returns the node's name.
func (id *Identity) Name() string { return id.name }

// Key returns the node's private key.
func (id *Identity) Key() []byte { return id.record.Load().Key }

// Subject returns the node's name and public key, as a member's certificate has them.
func (id *Identity) Subject() pki.Subject { return pki.Subject{Name: id.name, PublicKey: id.publicKey} }

// NodeID returns the id that tells this node from any other that has had its name.
func (id *Identity) NodeID() string { return pki.ID(id.publicKey) }

// Credentials returns the node's current credentials, or nil if it belongs to no cluster yet.
func (id *Identity) Credentials() *pb.Credentials { return id.record.Load().Credentials }

// ClusterID returns the id of the node's cluster. The node must belong to one.
func (id *Identity) ClusterID() string { return pki.ClusterID(id.Credentials()) }

// SavedCredentials returns the credentials that the node would have after a restart.
func (id *Identity) SavedCredentials() *pb.Credentials { return id.saved.Load().GetCredentials() }

// IsWorker reports whether the node belongs to a cluster, and has none of its keys.
func (id *Identity) IsWorker() bool {
	credentials := id.Credentials()
	return credentials != nil && credentials.CaKey == nil
}

// IsFounder reports whether the node is founding its cluster, and so may start etcd with no other member.
func (id *Identity) IsFounder() bool { return id.record.Load().Founder }

// Members returns the addresses at which members were last known to be. The caller must not change them.
func (id *Identity) Members() []string { return id.record.Load().Members }

// OtherMembers returns a copy of Members, without the given address of this node.
func (id *Identity) OtherMembers(ownAddress string) []string {
	return slices.DeleteFunc(slices.Clone(id.Members()), func(address string) bool { return address == ownAddress })
}

// DamageError tells a person that the file cannot be used, and what to do.
func (id *Identity) DamageError(cause error) error {
	return fmt.Errorf("%s is damaged: %w; restore it, or move the data directory away and join under a new name", id.path, cause)
}

// KeepBesideState copies the file to where the copies of the state that it opens are set aside, if the node has one.
func (id *Identity) KeepBesideState() error {
	dir := etcdnode.DirIn(filepath.Dir(id.path))
	if !dir.HasData() {
		return nil
	}
	return write(fmt.Sprintf("%s.keys-%d.json", dir, id.Credentials().Generation), id.record.Load())
}

// Save writes the file.
func (id *Identity) Save() error { return id.update(func(*pb.Identity) {}) }

// SetFounded records that the node has founded a cluster.
func (id *Identity) SetFounded(credentials *pb.Credentials) error {
	return id.update(func(record *pb.Identity) {
		record.Credentials = credentials
		record.Founder = true
	})
}

// SetJoined records that the node has joined a cluster.
func (id *Identity) SetJoined(credentials *pb.Credentials, members []string) error {
	return id.update(func(record *pb.Identity) {
		record.Credentials = credentials
		record.Members = members
	})
}

// SetCredentials records renewed credentials.
func (id *Identity) SetCredentials(credentials *pb.Credentials) error {
	return id.update(func(record *pb.Identity) { record.Credentials = credentials })
}

// Reset drops all but the node's name and key, and gives it new credentials. It leaves the writing to Save.
func (id *Identity) Reset(credentials *pb.Credentials) {
	id.mu.Lock()
	defer id.mu.Unlock()
	id.record.Store(&pb.Identity{Name: id.name, Key: id.Key(), Credentials: credentials})
}

// SetMembers notes where the members are, and ignores an empty list. It is called on the
// way to a leader, so it does not wait for the disk: SaveMembers writes the list for the next start.
func (id *Identity) SetMembers(addresses []string) {
	if len(addresses) == 0 || slices.Equal(addresses, id.Members()) {
		return
	}
	id.change(func(record *pb.Identity) {
		record.Members = addresses
		record.Founder = false // A cluster that has members exists, and must never be founded again.
	})
	loop.Notify(id.unsaved)
}

// SaveMembers writes the file after each SetMembers, until ctx ends and all are written.
func (id *Identity) SaveMembers(ctx context.Context, reserve *diskroom.Reserve) {
	for ctx.Err() == nil || len(id.unsaved) > 0 {
		select {
		case <-id.unsaved:
			if err := reserve.Retry(id.Save); err != nil {
				id.log.Warn("cannot record the members' addresses", "error", err)
			}
		case <-ctx.Done():
		}
	}
}

// AddMembers adds addresses at which members may be. They are kept until a member says where the members are.
func (id *Identity) AddMembers(addresses []string) {
	all := slices.Concat(id.Members(), addresses)
	slices.Sort(all)
	id.SetMembers(slices.Compact(all))
}

// update changes the record and writes it. The change takes effect even if the
// write fails, so that a full disk does not cost a node its certificate.
func (id *Identity) update(change func(*pb.Identity)) error {
	id.change(change)

	id.writeMu.Lock()
	defer id.writeMu.Unlock()
	record := id.record.Load()
	if err := write(id.path, record); err != nil {
		return err
	}
	id.saved.Store(record)
	return nil
}

func write(path string, record *pb.Identity) error {
	content, err := protojson.MarshalOptions{UseProtoNames: true, Multiline: true}.Marshal(record)
	if err != nil {
		return err
	}
	return privatefile.ReplaceDurably(path, content)
}

// change changes the record in memory.
func (id *Identity) change(change func(*pb.Identity)) {
	id.mu.Lock()
	defer id.mu.Unlock()

	record := proto.CloneOf(id.record.Load())
	record.Name = id.name
	change(record)
	record.Format = firstFormat
	if record.Credentials.GetGeneration() > 0 {
		record.Format = format
	}
	id.record.Store(record)
}
