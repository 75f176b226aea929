package e2e

import (
	"net"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"

	"muster/internal/auth/pki"
	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
	"muster/pb"
)

// identityIssuedAhead returns a node's identity with a certificate that signer made while its clock was two months ahead.
func identityIssuedAhead(t *testing.T, signer, n *rig.Node) *pb.Identity {
	t.Helper()
	id := identityOf(t, n)
	keys := identityOf(t, signer).Credentials
	public, err := pki.PublicKey(id.Key)
	expect.NoError(t, err)
	subject := pki.Subject{Name: n.Name, PublicKey: public, Worker: id.Credentials.CaKey == nil}
	ahead := time.Now().AddDate(0, 2, 0)
	// Only the fake clock of this bubble moves ahead.
	synctest.Test(t, func(t *testing.T) {
		time.Sleep(time.Until(ahead))
		id.Credentials, err = pki.Issue(keys, subject, 90*24*time.Hour)
		expect.NoError(t, err)
	})
	return id
}

// serveWithClockAhead takes the place of a stopped node, as if that ran with its clock two months ahead.
// The clock of one process cannot be set, but this is enough: no call gets past its TLS handshake.
func serveWithClockAhead(t *testing.T, n *rig.Node) (stop func()) {
	t.Helper()
	id := identityIssuedAhead(t, n, n)
	config, err := pki.NodeTLS(id.Key, func() *pb.Credentials { return id.Credentials })
	expect.NoError(t, err)
	listener, err := net.Listen("tcp", n.Address())
	expect.NoError(t, err)
	server := grpc.NewServer(grpc.Creds(credentials.NewTLS(config)))
	var serving sync.WaitGroup
	serving.Go(func() { _ = server.Serve(listener) }) // Stop ends it.
	stop = func() {
		server.Stop()
		serving.Wait()
	}
	t.Cleanup(stop)
	return stop
}

func TestTheStatusBlamesTheClockOfAMemberThatIsLockedOut(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 2)
	n := c.Nodes[1]
	n.Stop()
	stop := serveWithClockAhead(t, n)
	awaitClusterStatus(t, c, "node b is up, but its clock and the leader's disagree")
	if status := c.Run("cluster", "status").Stdout; strings.Contains(status, "can be reached") {
		t.Errorf("the status blames the network:\n%s", status)
	}
	stop()
	n.Start()
	expect.Eventually(t, "the warning to go", func() bool { return !strings.Contains(c.Run("cluster", "status").Stdout, "clock") })
}

func TestNodesThatCannotReachTheMembersBlameTheClocks(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 2)
	voter, learner := c.Nodes[0], c.Nodes[1]
	worker := c.Add("--join", tokenFor(c, "worker"))
	joiner := c.Next("--join", tokenFor(c, "worker"))
	voter.Stop()
	serveWithClockAhead(t, voter)
	joining := joiner.Launch()

	t.Log("a member that still knows who led")
	expect.Eventually(t, "a command to say why", func() bool {
		return strings.Contains(learner.Run("status").Stderr, "set the clock that is wrong")
	})

	t.Log("a node that looks for the leader")
	learner.Agent.Kill()
	expect.Eventually(t, "the worker to say why", func() bool {
		return strings.Contains(worker.Log(), "set the clock that is wrong")
	})

	t.Log("a node that joins")
	joining.Wait().Exits(1, "cannot join", "this host's clock and that member's disagree")
}
