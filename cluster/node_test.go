package cluster

import (
	"context"
	"crypto/tls"
	"fmt"
	"log/slog"
	"net/http"
	"net/netip"
	"os"
	"path/filepath"
	"sync"
	"testing"
	"time"

	"go.uber.org/goleak"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/types/known/durationpb"

	"muster/internal/auth/pki"
	"muster/internal/base/datadir"
	"muster/internal/base/freeport"
	"muster/internal/base/unixsock"
	"muster/internal/testing/expect"
	"muster/nodeagent"
	"muster/pb"
)

func TestMain(m *testing.M) {
	if len(os.Args) == 5 && os.Args[1] == "keeper" {
		if err := nodeagent.RunKeeper(os.Args[3], os.Args[4] == "--ephemeral=true", slog.Default()); err != nil {
			fmt.Fprintln(os.Stderr, err)
			os.Exit(1)
		}
		return
	}
	os.Setenv("GORACE", "atexit_sleep_ms=0") // or each keeper lingers for a second
	m.Run()
}

type testNode struct {
	Config
	socket *grpc.ClientConn
	stop   func()
}

// found runs a cluster of one, and returns when it has a leader.
func found(t *testing.T) *testNode { return start(t, "a", "") }

// addMember returns when the new node has a seat.
func (n *testNode) addMember(t *testing.T, name string) *testNode {
	return start(t, name, n.token(t, &pb.CreateTokenRequest{Role: pb.TokenRecord_member}))
}

func start(t *testing.T, name, join string) *testNode {
	address, err := freeport.Pair()
	expect.NoError(t, err)
	n := &testNode{Config: Config{
		DataDir: t.TempDir(), Name: name, Join: join, Listen: address, Quota: DefaultQuota, CertLifetime: DefaultCertLifetime, Ephemeral: true,
		Info: &pb.NodeInfo{Timeout: durationpb.New(expect.Patience)},
		Log:  slog.New(slog.NewTextHandler(t.Output(), &slog.HandlerOptions{Level: slog.LevelWarn})),
	}}
	n.socket, err = unixsock.NewClient(datadir.Socket(n.DataDir))
	expect.NoError(t, err)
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
	expect.Eventually(t, "the node to have a session and a seat", func() bool {
		n.socket.ResetConnectBackoff()
		s, _ := pb.NewControlClient(n.socket).GetNode(ctx, &pb.GetNodeRequest{Name: name})
		return t.Failed() || s.GetNode().GetConnected() && s.Node.Role != pb.NodeRecord_standby
	})
	return n
}

func (n *testNode) remove(t *testing.T, name string) {
	_, err := pb.NewControlClient(n.socket).RemoveNode(t.Context(), &pb.RemoveNodeRequest{Name: name})
	expect.NoError(t, err)
}

// callers returns the settings of a member, and of those who are not.
func (n *testNode) callers(t *testing.T) (member, anonymous, stranger, peer *tls.Config) {
	id, err := loadIdentity(n.DataDir)
	expect.NoError(t, err)
	// A client that is left to choose shows no certificate that the server would refuse.
	showing := func(certificate tls.Certificate) *tls.Config {
		return &tls.Config{
			InsecureSkipVerify:   true,
			GetClientCertificate: func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return &certificate, nil },
		}
	}
	of := func(c *pb.Credentials) *tls.Config {
		config, err := pki.NodeTLS(id.record.Load().Key, func() *pb.Credentials { return c })
		expect.NoError(t, err)
		certificate, _ := config.GetCertificate(nil)
		return showing(*certificate)
	}
	other, err := pki.NewCluster()
	expect.NoError(t, err)
	other, err = pki.Issue(other, id.holder(), time.Hour)
	expect.NoError(t, err)
	pair, err := tls.LoadX509KeyPair(filepath.Join(n.DataDir, "peer", "cert.pem"), filepath.Join(n.DataDir, "peer", "key.pem"))
	expect.NoError(t, err)
	return of(id.credentials()), showing(tls.Certificate{}), of(other), showing(pair)
}

func TestPeerPortTakesOnlyAPeersCertificate(t *testing.T) {
	n := found(t)
	member, anonymous, stranger, peer := n.callers(t)
	first := netip.MustParseAddrPort(n.Listen)
	url := fmt.Sprintf("https://%s:%d/members", first.Addr(), first.Port()+1)
	for name, config := range map[string]*tls.Config{"a peer's": peer, "a node's": member, "another cluster's": stranger, "no": anonymous} {
		client := http.Client{Transport: &http.Transport{TLSClientConfig: config, DisableKeepAlives: true}, Timeout: expect.Patience}
		response, err := client.Get(url)
		if err == nil {
			response.Body.Close()
		}
		if (err == nil) != (config == peer) {
			t.Errorf("with %s certificate: %v", name, err)
		}
	}
}

func TestRunLeavesNoGoroutine(t *testing.T) {
	before := goleak.IgnoreCurrent()
	found(t).stop()
	var leak error
	defer func() { expect.NoError(t, leak) }() // names them, if the wait fails
	expect.Eventually(t, "the node's goroutines to end", func() bool {
		leak = goleak.Find(before)
		return leak == nil
	})
}
