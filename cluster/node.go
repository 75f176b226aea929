// Package cluster is one node's life: its identity, its embedded etcd, its
// place in the membership and its terms as leader. It wires the store, the
// reconciler, the dispatcher and the node agent together.
//
//	node.go        start and stop, with address.go and heap.go
//	identity.go    the data directory, with join.go, certificate.go and clock.go
//	door.go        taking calls, with services.go and forward.go
//	access.go      who may make which, and where it is served
//	http.go        the HTTP port, and its way to the door
//	probe.go       health, reflection and metrics
//	member.go      waiting for a seat in etcd, and seat.go holding one
//	etcd.go        running etcd, with etcdlog.go and inspect.go
//	verifier.go    checking this member's copy of the state, with hash.go, compare.go and refill.go
//	route.go       the way to the leader, which finder.go asks of others' directory.go
//	term.go        being the leader
//	membership.go  the leader's care of the seats, with step.go, seating.go, unseat.go and describe.go
//	restore.go     starting over from a backup or a survivor
package cluster

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"log/slog"
	"net"
	"path/filepath"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/protobuf/proto"

	"muster/internal/auth/pki"
	"muster/internal/base/datadir"
	"muster/internal/base/unixsock"
	"muster/internal/metrics"
	"muster/nodeagent"
	"muster/pb"
)

// Config is how a node is to run.
type Config struct {
	DataDir string
	// Name defaults to the one that the node had before, or else the host's.
	Name string
	// Listen is HOST:PORT. The node uses that port and the next.
	Listen string
	// Advertise is the host at which others reach this node, if not Listen's.
	Advertise string
	// Join is a token. It is ignored once the node belongs to a cluster.
	Join string
	// MustJoin keeps a node that has no cluster and no token from founding one.
	MustJoin bool
	// DNS is the HOST:PORT at which the node answers for services, or empty.
	DNS  string
	HTTP HTTPConfig
	// Quota is the size, in bytes, past which the database refuses to grow.
	Quota int64
	// CertLifetime is that of the certificates that this node issues.
	CertLifetime time.Duration
	// Info is completed from the host where it is unset.
	Info *pb.NodeInfo
	// Ephemeral ends the node's tasks with it.
	Ephemeral bool
	Log       *slog.Logger
}

// node holds what lasts for as long as Run does.
type node struct {
	Config
	addresses   addresses
	http        *httpPort // nil without --http
	identity    *identity
	tls         *tls.Config
	route       *route
	meter       *metrics.Leader      // nil without --http
	seated      atomic.Pointer[seat] // while the node has one
	epoch       atomic.Uint32        // the latest that any member has told of
	unreachable sync.Once            // says so
	// peerCertificate is the one in etcd's file, or nil if this run has written none.
	peerCertificate atomic.Pointer[[]byte]
	// lockedOut says that the dates of certificates keep this node from the members.
	lockedOut atomic.Bool
	// halt stops the node, with a cause.
	halt context.CancelCauseFunc
}

// Run runs a node until ctx ends or the node fails. Its tasks go on after that.
func Run(ctx context.Context, config Config) error {
	n := &node{Config: config}
	var err error
	if n.DataDir, err = filepath.Abs(n.DataDir); err != nil {
		return err
	}
	unlock, err := datadir.Lock(n.DataDir)
	if err != nil {
		return err
	}
	defer unlock()
	// The ports come before the identity, so that a busy one leaves nothing behind.
	remote, err := n.listen()
	if err != nil {
		return err
	}
	defer remote.Close()
	if n.http, err = n.listenHTTP(); err != nil {
		return err
	} else if n.http != nil {
		defer n.http.Close()
		n.meter = metrics.NewLeader()
	}
	if err := n.establishIdentity(ctx); err != nil {
		return ignoreStop(ctx, err)
	}
	if n.tls, err = pki.NodeTLS(n.identity.record.Load().Key, n.identity.credentials); err != nil {
		return n.identity.damaged(err)
	}
	local, err := unixsock.Listen(datadir.Socket(n.DataDir))
	if err != nil {
		return err
	}
	n.Log.Info("node started", "name", n.Name, "address", n.addresses.advertised, "data_dir", n.DataDir)
	err = n.serve(ctx, local, remote)
	if errors.Is(err, errRemoved) {
		return errors.Join(err, nodeagent.Dismiss(n.DataDir))
	}
	return ignoreStop(ctx, err)
}

func (n *node) serve(ctx context.Context, local, remote net.Listener) error {
	n.route = newRoute(n.tls)
	defer n.route.close()
	door, closeDoor, err := n.openDoor(local, remote)
	if err != nil {
		return err
	}
	defer closeDoor()

	// The agent stops first, while there is still a leader to say goodbye to.
	agentCtx, stopAgent := context.WithCancelCause(ctx)
	n.halt = stopAgent
	memberCtx, stopMember := context.WithCancel(context.WithoutCancel(ctx))
	var member sync.WaitGroup
	defer member.Wait()
	defer stopMember()
	member.Go(func() { trimHeap(memberCtx) })
	member.Go(func() { n.keepCertificate(memberCtx) })
	member.Go(func() { stopAgent(n.beMember(memberCtx, door)) })
	member.Go(func() {
		select {
		case err := <-door.failed:
			stopAgent(err)
		case <-memberCtx.Done():
		}
	})

	info := proto.CloneOf(n.Info)
	info.Address = n.addresses.advertised
	if n.http != nil {
		info.HttpUrl = n.http.url()
		member.Go(func() { stopAgent(door.serveHTTP(memberCtx, n.http)) })
	}
	nodeagent.Describe(info)
	err = nodeagent.Run(agentCtx, nodeagent.Config{
		DataDir: n.DataDir, Name: n.Name, NodeID: n.identity.nodeID(), ClusterID: n.identity.clusterID(),
		Info: info, DNS: n.DNS, Ephemeral: n.Ephemeral, Leader: n.route.leader, Log: n.Log,
	})
	return cmp.Or(context.Cause(agentCtx), err)
}

// ignoreStop drops the error of a node that was asked to stop.
func ignoreStop(ctx context.Context, err error) error {
	if ctx.Err() != nil {
		return nil
	}
	return err
}
