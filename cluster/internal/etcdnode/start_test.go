package etcdnode

import (
	"context"
	"errors"
	"log/slog"
	"net/url"
	"strings"
	"sync"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/server/v3/embed"

	"muster/internal/base/freeport"
	"muster/internal/testing/expect"
)

var discard = slog.New(slog.DiscardHandler)

// plainConfig returns the settings of an etcd that listens on loopback, without TLS.
func plainConfig(t *testing.T, name string) *embed.Config {
	address, err := freeport.Pair()
	expect.NoError(t, err)
	config := baseConfig(name, Dir(t.TempDir()), "cluster", url.URL{Scheme: "http", Host: address})
	config.ListenPeerUrls = config.AdvertisePeerUrls
	return config
}

// etcd does not document that a member obeys a MsgTimeoutNow from itself. If an
// upgrade ends that, nothing breaks, but each start takes an election timeout longer.
func TestLoneVoterLeadsWithoutAnElectionTimeout(t *testing.T) {
	const electionTimeout = 50 * time.Second // the most that etcd allows
	config := plainConfig(t, "a")
	config.ElectionMs = uint(electionTimeout.Milliseconds())
	config.InitialElectionTickAdvance = false

	for _, start := range []string{"founding", "resuming"} {
		t.Run(start, func(t *testing.T) {
			ctx, cancel := context.WithTimeout(t.Context(), electionTimeout-time.Second)
			defer cancel()
			etcd, err := launch(config, nil, discard)
			expect.NoError(t, err)
			defer etcd.Stop()

			for etcd.Leader() == 0 {
				etcd.CampaignIfAlone(ctx)
				if ctx.Err() != nil {
					t.Fatal("raft did not obey the message")
				}
			}
		})
	}
}

// etcd compacts its log in memory once it has replayed 100 entries, and a campaign at that moment would end the process.
func TestLoneVoterCampaignsSafelyWhileItReplaysItsLog(t *testing.T) {
	const entries, starts, campaigners = 150, 10, 4
	config := plainConfig(t, "a")
	config.UnsafeNoFsync = true
	for start := range starts {
		etcd, err := launch(config, nil, discard)
		expect.NoError(t, err)

		var campaigns sync.WaitGroup
		for range campaigners {
			campaigns.Go(func() {
				// The short timeout cuts the pause between attempts.
				for etcd.Leader() == 0 {
					ctx, cancel := context.WithTimeout(t.Context(), 50*time.Microsecond)
					etcd.CampaignIfAlone(ctx)
					cancel()
				}
			})
		}
		campaigns.Wait()

		if start == 0 {
			for range entries {
				_, err := etcd.server.Put(t.Context(), &etcdserverpb.PutRequest{Key: []byte("key")})
				expect.NoError(t, err)
			}
		}
		etcd.Stop()
	}
}

func TestAJoinerThatIsAheadOfAMemberLogsNoError(t *testing.T) {
	for name, c := range map[string]struct{ up, lacksQuorum bool }{
		"is not up yet":                       {},
		"has not heard of the joiner":         {up: true},
		"does not know the cluster's version": {up: true, lacksQuorum: true},
	} {
		t.Run("the member "+name, func(t *testing.T) {
			member := plainConfig(t, "a")
			joiner := plainConfig(t, "b")
			joiner.InitialCluster = member.InitialCluster + "," + joiner.InitialCluster
			joiner.ClusterState = embed.ClusterStateFlagExisting
			if c.lacksQuorum {
				member.InitialCluster = joiner.InitialCluster
			}
			if c.up {
				etcd, err := launch(member, nil, discard)
				expect.NoError(t, err)
				defer etcd.Stop()
				expect.Eventually(t, "the member to know itself", func() bool { return len(etcd.Voters()) > 0 })
			}

			var logged strings.Builder
			_, err := launch(joiner, nil, slog.New(slog.NewTextHandler(&logged, nil)))
			if !errors.Is(err, ErrNotAdmitted) || logged.Len() > 0 {
				t.Errorf("the joiner fails with %v, and logs %q", err, logged.String())
			}
		})
	}
}
