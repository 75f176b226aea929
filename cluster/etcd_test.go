package cluster

import (
	"context"
	"errors"
	"log/slog"
	"net/url"
	"strings"
	"testing"
	"time"

	"go.etcd.io/etcd/server/v3/embed"
	"go.uber.org/zap"

	"muster/internal/base/freeport"
	"muster/internal/testing/expect"
)

// etcd does not document that a member obeys a MsgTimeoutNow from itself. If an
// upgrade ends that, nothing breaks, but each start takes an election timeout longer.
func TestLoneVoterLeadsWithoutAnElectionTimeout(t *testing.T) {
	const electionTimeout = 50 * time.Second // the most that etcd allows
	address, err := freeport.Pair()
	expect.NoError(t, err)
	c := embed.NewConfig()
	c.Dir, c.ZapLoggerBuilder = t.TempDir(), embed.NewZapLoggerBuilder(zap.NewNop())
	c.ListenPeerUrls = []url.URL{{Scheme: "http", Host: address}}
	c.AdvertisePeerUrls, c.ListenClientUrls, c.AdvertiseClientUrls = c.ListenPeerUrls, nil, nil
	c.InitialCluster = c.InitialClusterFromName(c.Name)
	c.ElectionMs, c.InitialElectionTickAdvance = uint(electionTimeout.Milliseconds()), false

	for _, start := range []string{"founding", "resuming"} {
		t.Run(start, func(t *testing.T) {
			ctx, cancel := context.WithTimeout(t.Context(), electionTimeout-time.Second)
			defer cancel()
			e, err := embed.StartEtcd(c)
			expect.NoError(t, err)
			defer e.Close()
			defer e.Server.HardStop()
			for e.Server.Lead() == 0 {
				if hasten(ctx, e.Server); ctx.Err() != nil {
					t.Fatal("raft did not obey the nudge")
				}
			}
		})
	}
}

func TestAJoinerThatIsAheadOfAMemberRaisesNoAlarm(t *testing.T) {
	config := func(name string) *embed.Config {
		address, err := freeport.Pair()
		expect.NoError(t, err)
		c := etcdConfig(name, t.TempDir(), "cluster", url.URL{Scheme: "http", Host: address})
		c.ListenPeerUrls = c.AdvertisePeerUrls
		return c
	}
	for _, behind := range []string{"is not up yet", "has not heard of the seat", "does not know the cluster's version"} {
		t.Run("the member "+behind, func(t *testing.T) {
			member, joiner := config("a"), config("b")
			joiner.InitialCluster, joiner.ClusterState = member.InitialCluster+","+joiner.InitialCluster, embed.ClusterStateFlagExisting
			if strings.Contains(behind, "version") {
				member.InitialCluster = joiner.InitialCluster // which leaves it without a quorum
			}
			if behind != "is not up yet" {
				e, err := launchEtcd(member, slog.New(slog.DiscardHandler))
				expect.NoError(t, err)
				defer stopEtcd(e)
				expect.Eventually(t, "the member to know itself", func() bool { return len(votersOf(e.Server)) > 0 })
			}
			var said strings.Builder
			if _, err := launchEtcd(joiner, slog.New(slog.NewTextHandler(&said, nil))); !errors.Is(err, errNotAdmitted) || said.Len() > 0 {
				t.Errorf("the joiner fails with %v, and says %q", err, said.String())
			}
		})
	}
}
