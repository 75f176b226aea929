package e2e

import (
	"os"
	"path/filepath"
	"testing"
	"time"

	"google.golang.org/protobuf/encoding/protojson"

	"muster/internal/auth/pki"
	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
)

func TestCertificatesRenewThemselvesEvenAfterTheyHaveExpired(t *testing.T) {
	t.Parallel()
	short := []string{"--cert-lifetime", "4s"}
	c := rig.Start(t, 3, short...)
	c.Add("--join", tokenFor(c, "worker"))
	pids := runOnEveryNode(c, 4)
	expiry := func(n *rig.Node) time.Time {
		_, expires := pki.Validity(identityOf(t, n).Credentials.Certificate)
		return expires
	}
	for _, n := range c.Nodes {
		first := expiry(n)
		expect.Eventually(t, "a renewal on "+n.Name, func() bool { return expiry(n).After(first) })
	}

	for _, n := range c.Nodes {
		n.Agent.Kill()
	}
	for _, n := range c.Nodes {
		expect.Eventually(t, "the certificates of "+n.Name+" to expire", func() bool { return time.Since(expiry(n)) > time.Second })
	}
	for _, n := range c.Nodes {
		n.Start()
	}
	c.AwaitConnected(c.Nodes...)
	c.AwaitVoters(3)
	for slot, pid := range pids {
		if !rig.Alive(pid) {
			t.Errorf("%s did not outlive its node's certificate", slot)
		}
	}
}

func TestCertificatesThatAreNotYetValidAreRenewed(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 3)
	worker := c.Add("--join", tokenFor(c, "worker"))
	pids := runOnEveryNode(c, 4)
	member := followers(c)[0]
	for _, n := range []*rig.Node{member, worker} {
		n.Stop()
		content, err := protojson.Marshal(identityIssuedAhead(t, member, n))
		expect.NoError(t, err)
		expect.NoError(t, os.WriteFile(filepath.Join(n.Dir, "node.json"), content, 0o600))
		n.Start()
		c.AwaitConnected(n)
	}
	c.AwaitVoters(3)
	samePids(t, pids, rig.Pids(c.AwaitRunning("everywhere", 4)))
}
