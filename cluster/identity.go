package cluster

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"sync"
	"sync/atomic"
	"unicode/utf8"

	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"

	"muster/internal/auth/pki"
	"muster/internal/auth/token"
	"muster/pb"
)

// identityFormat is the number of the data directory's format.
const identityFormat = 1

// A node's name goes into certificates and etcd's member list. Its length
// is checked apart, as compiling a counted repeat would slow the start of every command.
var nodeName = regexp.MustCompile(`^[\pL\pN][\pL\pN._-]*$`)

func checkNodeName(name string) error {
	if !nodeName.MatchString(name) || utf8.RuneCountInString(name) > 63 {
		return fmt.Errorf("%q cannot be a node's name; give --name up to 63 letters, digits, dots, dashes and underscores", name)
	}
	return nil
}

// identity is the file node.json.
type identity struct {
	path      string
	publicKey []byte

	mu     sync.Mutex                  // held while the record is changed
	record atomic.Pointer[pb.Identity] // replaced, never changed
}

func (id *identity) credentials() *pb.Credentials { return id.record.Load().Credentials }
func (id *identity) members() []string            { return id.record.Load().Members }
func (id *identity) worker() bool                 { return id.credentials().CaKey == nil }
func (id *identity) nodeID() string               { return pki.ID(id.publicKey) }
func (id *identity) clusterID() string            { return pki.ID(id.credentials().Ca) }

func (id *identity) holder() pki.Holder {
	return pki.Holder{Name: id.record.Load().Name, PublicKey: id.publicKey}
}

func (id *identity) damaged(err error) error {
	return fmt.Errorf("%s is damaged: %w; restore it, or move the data directory away and join under a new name", id.path, err)
}

func loadIdentity(dir string) (*identity, error) {
	id, record := &identity{path: filepath.Join(dir, "node.json")}, &pb.Identity{}
	content, err := os.ReadFile(id.path)
	switch {
	case errors.Is(err, fs.ErrNotExist) && hasEtcdData(dir):
		return nil, id.damaged(errors.New("it is missing, though etcd's data is there"))
	case errors.Is(err, fs.ErrNotExist):
		record.Format = identityFormat
		record.Key, err = pki.NewKey()
	case err != nil:
		return nil, err
	default:
		err = protojson.UnmarshalOptions{DiscardUnknown: true}.Unmarshal(content, record)
	}
	if record.Format > identityFormat {
		return nil, fmt.Errorf("the data directory %s has format %d and this muster reads format %d; install a newer muster", dir, record.Format, identityFormat)
	}
	if err == nil {
		id.publicKey, err = pki.PublicKey(record.Key)
	}
	if err != nil {
		return nil, id.damaged(err)
	}
	id.record.Store(record)
	return id, nil
}

// update takes effect even if the disk fails, so that a full one does not cost a node its certificate.
func (id *identity) update(change func(*pb.Identity)) error {
	id.mu.Lock()
	defer id.mu.Unlock()
	record := proto.CloneOf(id.record.Load())
	change(record)
	id.record.Store(record)
	content, err := protojson.MarshalOptions{UseProtoNames: true, Multiline: true}.Marshal(record)
	if err != nil {
		return err
	}
	return writeFile(id.path, content)
}

func (id *identity) setCredentials(c *pb.Credentials) error {
	return id.update(func(r *pb.Identity) { r.Credentials = c })
}

// name returns the name that the node has, or is to take.
func (id *identity) name(given string) (string, error) {
	if record := id.record.Load(); record.Credentials != nil {
		if given != "" && given != record.Name {
			return "", fmt.Errorf("the data directory %s belongs to node %q, not %q; leave out --name, or choose another with --data-dir",
				filepath.Dir(id.path), record.Name, given)
		}
		return record.Name, nil
	}
	host, _ := os.Hostname() // with none, the check below asks for --name
	return cmp.Or(given, host), checkNodeName(cmp.Or(given, host))
}

// writeFile replaces a private file in one step, and durably.
func writeFile(path string, content []byte) error {
	f, err := os.OpenFile(path+".new", os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return err
	}
	_, err = f.Write(content)
	if err := errors.Join(err, f.Sync(), f.Close()); err != nil {
		return err
	}
	if err := os.Rename(f.Name(), path); err != nil {
		return err
	}
	dir, err := os.Open(filepath.Dir(path))
	if err != nil {
		return err
	}
	return errors.Join(dir.Sync(), dir.Close())
}

// ErrNoCluster is how a node ends that must join, and has no token.
var ErrNoCluster = errors.New("this node is not part of a cluster yet")

// establishIdentity resumes from the data directory, or joins, or founds a cluster.
func (n *node) establishIdentity(ctx context.Context) (err error) {
	if n.identity, err = loadIdentity(n.DataDir); err != nil {
		return err
	}
	id := n.identity
	if n.Name, err = id.name(n.Name); err != nil {
		return err
	}
	switch {
	case id.credentials() != nil:
		// A fresh token leads a node back to a cluster whose members have all changed.
		if t, err := token.Parse(n.Join); err == nil && bytes.Equal(t.CaHash, pki.Hash(id.credentials().Ca)) {
			n.hint(t.Addresses)
		}
		return nil
	case n.Join != "":
		return n.join(ctx)
	case n.MustJoin:
		return ErrNoCluster
	}
	credentials, err := pki.NewCluster()
	if err == nil {
		credentials, err = pki.Issue(credentials, pki.Holder{Name: n.Name, PublicKey: id.publicKey}, n.CertLifetime)
	}
	if err != nil {
		return err
	}
	n.Log.Info("founding a cluster; add nodes with `muster token create --role member`")
	return id.update(func(r *pb.Identity) { r.Name, r.Credentials, r.Founder = n.Name, credentials, true })
}
