package cluster

import (
	"context"
	"crypto/tls"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"sync"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/types/known/durationpb"

	"muster/cluster/internal/identity"
	"muster/cluster/internal/transport"
	"muster/internal/auth/pki"
	"muster/internal/auth/token"
	"muster/internal/base/datadir"
	"muster/internal/base/freeport"
	"muster/internal/base/unixsock"
	"muster/internal/testing/expect"
	"muster/nodeagent"
	"muster/pb"
)

// TestMain lets the test binary stand in for `muster keeper`, which each node starts.
func TestMain(m *testing.M) {
	if len(os.Args) == 5 && os.Args[1] == "keeper" {
		if err := nodeagent.RunKeeper(os.Args[3], os.Args[4] == "--ephemeral=true", slog.Default()); err != nil {
			fmt.Fprintln(os.Stderr, err)
			os.Exit(1)
		}
		return
	}

	os.Setenv("GORACE", "atexit_sleep_ms=0") // Without this, each keeper lingers for a second.
	m.Run()
}

// testNode is a whole node that runs in the test's process.
type testNode struct {
	Config
	socket  *grpc.ClientConn
	control pb.ControlClient // on the socket
	stop    func()
}

// startFounder runs a cluster of one, and returns when that has a leader.
func startFounder(t *testing.T) *testNode { return startNode(t, "a", "") }

// addMember returns when the new node runs etcd.
func (n *testNode) addMember(t *testing.T, name string) *testNode {
	return startNode(t, name, n.createToken(t, &pb.CreateTokenRequest{Role: pb.TokenRecord_member}))
}

func startNode(t *testing.T, name, joinToken string) *testNode {
	address, err := freeport.Pair()
	expect.NoError(t, err)
	n := &testNode{Config: Config{
		DataDir:      t.TempDir(),
		Name:         name,
		Join:         joinToken,
		Listen:       address,
		Quota:        DefaultQuota,
		CertLifetime: DefaultCertLifetime,
		Ephemeral:    true,
		Info:         &pb.NodeInfo{Timeout: durationpb.New(expect.Timeout)},
		Log:          slog.New(slog.NewTextHandler(t.Output(), &slog.HandlerOptions{Level: slog.LevelWarn})),
	}}
	n.socket, err = unixsock.NewClient(datadir.SocketPath(n.DataDir))
	expect.NoError(t, err)
	n.control = pb.NewControlClient(n.socket)

	ctx, cancel := context.WithCancel(t.Context())
	var running sync.WaitGroup
	running.Go(func() {
		if err := Run(ctx, n.Config); err != nil {
			t.Error(err)
		}
	})
	n.stop = sync.OnceFunc(func() {
		n.socket.Close()
		cancel()
		running.Wait()
		expect.NoError(t, nodeagent.Sweep(n.DataDir, ""))
	})
	t.Cleanup(n.stop)

	expect.Eventually(t, "the node to have a session and to run etcd", func() bool {
		n.socket.ResetConnectBackoff()
		response, _ := n.control.GetNode(ctx, &pb.GetNodeRequest{Name: name})
		isUp := response.GetNode().GetConnected() && response.Node.Role != pb.NodeRecord_standby
		return isUp || t.Failed()
	})
	return n
}

func (n *testNode) createToken(t *testing.T, req *pb.CreateTokenRequest) string {
	created, err := n.control.CreateToken(t.Context(), req)
	expect.NoError(t, err)
	return created.Token
}

func (n *testNode) removeNode(t *testing.T, name string) {
	_, err := n.control.RemoveNode(t.Context(), &pb.RemoveNodeRequest{Name: name})
	expect.NoError(t, err)
}

// dial returns a connection to the node's port.
func (n *testNode) dial(t *testing.T, config *tls.Config) *grpc.ClientConn {
	conn, err := transport.NewDialer(config).Dial(n.Listen)
	expect.NoError(t, err)
	t.Cleanup(func() { conn.Close() })
	return conn
}

// joinIdleNode has a node join that never runs, and returns its TLS settings.
func (n *testNode) joinIdleNode(t *testing.T, name string, role pb.TokenRecord_Role) *tls.Config {
	joinToken, err := token.Parse(n.createToken(t, &pb.CreateTokenRequest{Role: role}))
	expect.NoError(t, err)
	key, err := pki.NewKey()
	expect.NoError(t, err)
	publicKey, err := pki.PublicKey(key)
	expect.NoError(t, err)

	client := pb.NewMembershipClient(n.dial(t, pki.PinnedTLS(joinToken.CaHash)))
	request := &pb.JoinRequest{TokenId: joinToken.Id, Secret: joinToken.Secret, Name: name, PublicKey: publicKey}
	joined, err := client.Join(t.Context(), request)
	expect.NoError(t, err)
	credentials := joined.Credentials
	hasKeys := len(credentials.CaKey)+len(credentials.PeerCa)+len(credentials.PeerCaKey)+len(credentials.SecretKey) > 0
	if role == pb.TokenRecord_worker && hasKeys {
		t.Error("a worker was given the cluster's keys")
	}

	config, err := pki.NodeTLS(key, func() *pb.Credentials { return credentials })
	expect.NoError(t, err)
	return config
}

// clientTLS holds the settings of clients that show different certificates.
type clientTLS struct {
	member       *tls.Config // the node's own
	anonymous    *tls.Config // none
	otherCluster *tls.Config // a member's of another cluster
	etcdPeer     *tls.Config // that of the node's etcd
}

func (n *testNode) clientTLS(t *testing.T) clientTLS {
	id, err := identity.Load(n.DataDir, "", n.Log)
	expect.NoError(t, err)
	withCredentials := func(credentials *pb.Credentials) *tls.Config {
		config, err := pki.NodeTLS(id.Key(), func() *pb.Credentials { return credentials })
		expect.NoError(t, err)
		certificate, err := config.GetClientCertificate(nil)
		expect.NoError(t, err)
		return alwaysShowing(*certificate)
	}

	otherKeys, err := pki.NewCluster()
	expect.NoError(t, err)
	otherCredentials, err := pki.Issue(otherKeys, id.Subject(), time.Hour)
	expect.NoError(t, err)
	peerDir := filepath.Join(n.DataDir, "peer")
	peerCertificate, err := tls.LoadX509KeyPair(filepath.Join(peerDir, "cert.pem"), filepath.Join(peerDir, "key.pem"))
	expect.NoError(t, err)

	return clientTLS{
		member:       withCredentials(id.Credentials()),
		anonymous:    alwaysShowing(tls.Certificate{}),
		otherCluster: withCredentials(otherCredentials),
		etcdPeer:     alwaysShowing(peerCertificate),
	}
}

// alwaysShowing forces a certificate on the server. A client that is left to choose shows none that the server would refuse.
func alwaysShowing(certificate tls.Certificate) *tls.Config {
	return &tls.Config{
		InsecureSkipVerify:   true,
		GetClientCertificate: func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return &certificate, nil },
	}
}
