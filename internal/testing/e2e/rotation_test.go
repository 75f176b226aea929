package e2e

import (
	"bytes"
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/base64"
	"fmt"
	"io/fs"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/encoding/protojson"

	"muster/internal/auth/keyring"
	"muster/internal/auth/pki"
	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
	"muster/pb"
)

// thief has the keys that a member had, and signs certificates with them for a key of its own.
type thief struct {
	t       *testing.T
	stolen  *pb.Credentials
	key     []byte
	subject pki.Subject
}

func newThief(t *testing.T, from *rig.Node) thief {
	key, err := pki.NewKey()
	expect.NoError(t, err)
	public, err := pki.PublicKey(key)
	expect.NoError(t, err)
	return thief{t: t, stolen: identityOf(t, from).Credentials, key: key, subject: pki.Subject{Name: "thief", PublicKey: public}}
}

// config shows a certificate, and trusts any server, so that only the server can refuse.
func (th thief) config(certificate []byte, err error) *tls.Config {
	expect.NoError(th.t, err)
	private, err := x509.ParsePKCS8PrivateKey(th.key)
	expect.NoError(th.t, err)
	show := func(*tls.CertificateRequestInfo) (*tls.Certificate, error) {
		return &tls.Certificate{Certificate: [][]byte{certificate}, PrivateKey: private}, nil
	}
	return &tls.Config{InsecureSkipVerify: true, GetClientCertificate: show}
}

func (th thief) dial(n *rig.Node) *grpc.ClientConn {
	issued, err := pki.Issue(th.stolen, th.subject, time.Hour)
	conn, err := grpc.NewClient("passthrough:///"+n.Address(), pki.DirectDialOptions(th.config(issued.GetCertificate(), err))...)
	expect.NoError(th.t, err)
	th.t.Cleanup(func() { conn.Close() })
	return conn
}

func (th thief) askNode(n *rig.Node) error {
	stream, err := pb.NewDirectoryClient(th.dial(n)).WatchLeader(th.t.Context(), &pb.WatchLeaderRequest{})
	if err == nil {
		_, err = stream.Recv()
	}
	return err
}

func (th thief) askEtcd(peerURL string) error {
	transport := &http.Transport{TLSClientConfig: th.config(pki.IssuePeer(th.stolen, th.subject, "127.0.0.1", time.Hour))}
	defer transport.CloseIdleConnections()
	response, err := (&http.Client{Transport: transport, Timeout: expect.Timeout}).Get(peerURL + "/members")
	if err == nil {
		response.Body.Close()
	}
	return err
}

func clusterStatus(c *rig.Cluster) *pb.ClusterStatus {
	var s pb.ClusterStatus
	c.Read(&s, "cluster", "status")
	return &s
}

// awaitKeys waits until each of the nodes has that generation, and no other.
func awaitKeys(t *testing.T, generation uint32, nodes ...*rig.Node) {
	t.Helper()
	for _, n := range nodes {
		expect.Eventually(t, fmt.Sprintf("generation %d on %s", generation, n.Name), func() bool {
			keys := identityOf(t, n).Credentials
			return keys.Generation == generation && !keys.Rotating() && keys.OldSecretKeys == nil
		})
	}
}

// keepWritingVariables writes one new variable after another through a node. stop returns the values of those that were acknowledged.
func keepWritingVariables(t *testing.T, through *rig.Node) (stop func() map[string]string) {
	ctx, cancel := context.WithCancel(t.Context())
	control, written := through.Control(), map[string]string{}
	var writing sync.WaitGroup
	writing.Go(func() {
		for i := 0; i < 2000 && ctx.Err() == nil; i++ {
			path, value := fmt.Sprint("load/", i%300), fmt.Sprint(i)
			req := &pb.PutVariableRequest{Variable: &pb.VariableRef{Path: path}, Items: map[string]string{"n": value}}
			delete(written, path)
			if _, err := control.PutVariable(ctx, req); err == nil {
				written[path] = value
			}
			time.Sleep(10 * time.Millisecond)
		}
	})
	stop = func() map[string]string {
		cancel()
		writing.Wait()
		return written
	}
	t.Cleanup(func() { stop() })
	return stop
}

// readerAvoiding returns a job that runs on every node but one, and restarts if its variable changes.
func readerAvoiding(node string) string {
	return job{
		name:   "reader",
		script: sleep,
		job:    fmt.Sprintf("type = \"system\"\nconstraint {\nattribute = \"${node.unique.name}\"\noperator = \"!=\"\nvalue = %q\n}", node),
		task:   "template {\ndestination = \"secrets/p\"\ndata = \"{{ with nomadVar \\\"nomad/jobs/reader\\\" }}{{ .password }}{{ end }}\"\n}",
	}.String()
}

func TestRemovingAMemberReplacesTheKeysThroughTheLossOfTheLeader(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 4)
	workerToken, operator := tokenFor(c, "worker"), tokenFor(c, "operator", "--name", "ci")
	worker, absent := c.Add("--join", workerToken), c.Add("--join", workerToken)
	c.Run("var", "put", "nomad/jobs/reader", "password=first").Exits(0)
	c.Run("var", "put", "nomad/jobs/reader", "password=second").Exits(0)

	leader := c.Leader()
	others := slices.DeleteFunc(slices.Clone(c.Nodes[:4]), func(n *rig.Node) bool { return n == leader })
	removed, steady := others[2], others[0]
	c.Submit(readerAvoiding(removed.Name)).Exits(0)
	before := rig.Pids(c.AwaitRunning("reader", 5))
	th := newThief(t, removed)
	for _, m := range clusterStatus(c).Members {
		expect.NoError(t, th.askEtcd(m.PeerUrl))
	}
	expect.NoError(t, th.askNode(worker))
	held, err := etcdserverpb.NewWatchClient(th.dial(steady)).Watch(t.Context())
	expect.NoError(t, err)

	absent.Stop()
	stopWriting := keepWritingVariables(t, steady)
	steady.Run("node", "remove", removed.Name, "--detach").Exits(0, "could have read", "nomad/jobs/reader", "muster token revoke")
	c.AwaitVoters(3)
	expect.Eventually(t, "the leader to use the new keys", func() bool { return identityOf(t, leader).Credentials.Generation == 1 })
	leader.Agent.Kill()
	awaitKeys(t, 1, others[0], others[1], worker)
	written := stopWriting()

	leader.Start()
	absent.Start()
	awaitKeys(t, 1, leader, absent)
	c.AwaitConnected(leader, absent)
	c.AwaitVoters(3)
	samePids(t, before, rig.Pids(c.AwaitRunning("reader", 5)))

	// Every variable reads, and a token from before works.
	control := steady.Control()
	for path, value := range written {
		v, err := control.GetVariable(t.Context(), &pb.VariableRef{Path: path})
		if v.GetItems()["n"] != value {
			t.Errorf("%s holds %v, not %s: %v", path, v.GetItems(), value, err)
		}
	}
	runWithToken(t, operator, steady.Address(), "var", "get", "nomad/jobs/reader", "--version", "0").Exits(0, "first")
	c.Run("cluster", "status").Exits(0, "generation 1", "trust a retired authority", "  ci  ")
	c.Add("--join", workerToken)

	// The old keys open nothing.
	if _, err := held.Recv(); err == nil {
		t.Error("a stream that was opened with the old keys goes on")
	}
	for _, n := range []*rig.Node{leader, others[0], others[1], worker, absent} {
		if err := th.askNode(n); err == nil || !strings.Contains(err.Error(), "Unavailable") {
			t.Errorf("node %s answers a forged certificate with %v", n.Name, err)
		}
	}
	for _, m := range clusterStatus(c).Members {
		if err := th.askEtcd(m.PeerUrl); err == nil || !strings.Contains(err.Error(), "tls: ") {
			t.Errorf("etcd on %s answers a forged certificate with %v", m.Name, err)
		}
	}
	wantNoVariableOpens(t, steady, th.stolen.SecretKey)

	removed.Agent.Wait().Exits(1, "has been removed")
	wantErased(t, removed, th.stolen)
	removed.Launch().Wait().Exits(1, "has been removed")
}

func wantNoVariableOpens(t *testing.T, n *rig.Node, key keyring.Key) {
	t.Helper()
	stream, err := n.Control().Backup(t.Context(), &pb.BackupRequest{})
	expect.NoError(t, err)
	tried := 0
	for chunk, err := stream.Recv(); err == nil; chunk, err = stream.Recv() {
		for _, entry := range chunk.Entries {
			parts := strings.Split(entry.Key, "/")
			if parts[2] != "vars" && parts[2] != "var-versions" {
				continue
			}
			var record pb.VariableRecord
			expect.NoError(t, protojson.Unmarshal(entry.Value, &record))
			tried++
			if _, err := key.Open(parts[3]+"/"+strings.ReplaceAll(parts[4], "%2F", "/"), record.Sealed); err == nil {
				t.Errorf("the old key opens %s", entry.Key)
			}
		}
	}
	if tried == 0 {
		t.Error("there is no variable")
	}
}

func wantErased(t *testing.T, n *rig.Node, had *pb.Credentials) {
	t.Helper()
	key := base64.StdEncoding.EncodeToString(had.SecretKey)
	expect.NoError(t, filepath.WalkDir(n.Dir, func(path string, entry fs.DirEntry, err error) error {
		if err != nil || !entry.Type().IsRegular() {
			return err
		}
		content, err := os.ReadFile(path)
		for _, part := range []string{key, "PRIVATE KEY", "/muster/vars/"} {
			if bytes.Contains(content, []byte(part)) {
				t.Errorf("%s still holds %.20s", path, part)
			}
		}
		return err
	}))
}

func TestAVoterThatMissedRotationsComesBackWhenItIsNeededForAQuorum(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 3)
	c.Run("var", "put", "db", "password=hunter2").Exits(0)
	absent := c.Nodes[2]
	absent.Stop()
	c.Run("cluster", "rotate-keys").Exits(0, "replaced, and at generation 1")
	c.Run("cluster", "rotate-keys").Exits(0, "replaced, and at generation 2")
	awaitKeys(t, 2, c.Nodes[0], c.Nodes[1])

	c.Nodes[1].Agent.Kill()
	absent.Start()
	awaitKeys(t, 2, absent)
	expect.Eventually(t, "a quorum", func() bool { return absent.Run("var", "get", "db", "password").Stdout == "hunter2" })
}

func TestAMemberThatWasRemovedWhileOffGetsNoKeys(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 2)
	c.Run("var", "put", "db", "password=hunter2").Exits(0)
	removed := followers(c)[0]
	had := identityOf(t, removed).Credentials
	removed.Stop()
	c.Run("node", "remove", removed.Name).Exits(0, "the variables default/db", "replaced, and at generation 1")
	removed.Launch().Wait().Exits(1, "has been removed")
	wantErased(t, removed, had)
}

func TestABackupFromBeforeARotationRestores(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 1)
	member := c.Nodes[0]
	worker := c.Add("--join", tokenFor(c, "worker"))
	c.Run("var", "put", "nomad/jobs/reader", "password=hunter2").Exits(0)
	c.Submit(readerAvoiding(member.Name)).Exits(0)
	before := rig.Pids(c.AwaitRunning("reader", 1))
	stolen := identityOf(t, member).Credentials
	restore := backUp(t, c)
	c.Run("cluster", "rotate-keys").Exits(0)
	awaitKeys(t, 1, member, worker)

	elsewhere := c.Next()
	elsewhere.Run(restore...).Exits(1, "the cluster is still up")

	// On a member, the newer keys stay, and the nodes come back by themselves.
	member.Stop()
	member.Run(restore...).Exits(0)
	member.Start()
	c.AwaitConnected(worker)
	c.Run("var", "get", "nomad/jobs/reader").Exits(0, "hunter2")
	wantNoVariableOpens(t, member, stolen.SecretKey)
	samePids(t, before, rig.Pids(c.AwaitRunning("reader", 1)))

	// On a new machine there are only the backup's keys, so a node needs a token to trust them.
	member.Crash()
	worker.Stop()
	elsewhere.Run(append(restore, "--name", elsewhere.Name)...).Exits(0)
	elsewhere.Start()
	elsewhere.Run("var", "get", "nomad/jobs/reader").Exits(0, "hunter2")
	worker.Flags = []string{"--join", tokenFor(c, "worker")}
	worker.Start()
	c.Nodes = []*rig.Node{elsewhere, worker}
	c.AwaitConnected(worker)
	samePids(t, before, rig.Pids(slices.DeleteFunc(c.AwaitRunning("reader", 2), func(a *pb.Alloc) bool { return a.NodeName != worker.Name })))
}

func TestAClusterOfTheLastReleaseUpgradesAndRotates(t *testing.T) {
	t.Parallel()
	c := rig.StartReleased(t, 3)
	workerToken, operator := tokenFor(c, "worker"), tokenFor(c, "operator")
	worker := c.Add("--join", workerToken)
	c.Run("var", "put", "nomad/jobs/reader", "password=hunter2").Exits(0)
	c.Submit(readerAvoiding("none")).Exits(0)
	before := rig.Pids(c.AwaitRunning("reader", 4))
	restore := backUp(t, c)
	id := clusterStatus(c).Id

	for _, n := range c.Nodes[:3] {
		n.Upgrade()
		c.AwaitConnected(n)
		c.AwaitVoters(3)
	}
	c.Run("cluster", "rotate-keys").Exits(1, "upgrade "+worker.Name+" first")
	worker.Upgrade()
	c.AwaitConnected(worker)
	c.Run("cluster", "rotate-keys").Exits(0, "at generation 1")
	awaitKeys(t, 1, c.Nodes...)

	c.AwaitConnected(c.Nodes...)
	samePids(t, before, rig.Pids(c.AwaitRunning("reader", 4)))
	runWithToken(t, operator, "", "var", "get", "nomad/jobs/reader").Exits(0, "hunter2")
	if now := clusterStatus(c).Id; now != id {
		t.Errorf("the cluster %s has become %s", id, now)
	}

	for _, n := range c.Nodes[:3] {
		n.Stop()
	}
	c.Nodes[0].Run(restore...).Exits(0)
	c.Nodes[0].Start()
	c.AwaitConnected(worker)
	c.Run("var", "get", "nomad/jobs/reader").Exits(0, "hunter2")
}
