package e2e

import (
	"crypto/rand"
	"fmt"
	"slices"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
	"muster/pb"
)

// submitLargeJob submits a job of about 100 kB that starts nothing.
func submitLargeJob(t *testing.T, api pb.ControlClient, name string) error {
	text := batch{
		name:   name,
		script: "true",
		job:    "parameterized {}",
		task:   fmt.Sprintf("env { A = %q }", rand.Text()+strings.Repeat("x", 50_000)),
	}
	_, err := api.SubmitJob(t.Context(), &pb.SubmitJobRequest{Source: &pb.Source{Filename: "job.hcl", Text: text.String()}})
	return err
}

func largestDatabase(c *rig.Cluster) (mib float64) {
	var s pb.ClusterStatus
	c.Read(&s, "cluster", "status")
	for _, m := range s.Members {
		mib = max(mib, m.SizeMib)
	}
	return mib
}

func TestChurnStaysWithinASmallQuota(t *testing.T) {
	t.Parallel()
	const quota = 4 // MiB
	c := rig.Start(t, 3, "--quota", fmt.Sprint(quota, "MiB"))
	c.Run("cluster", "set", "keep_versions=2").Exits(0)
	pids := runOnEveryNode(c, 3)
	api := c.Nodes[0].Control()
	for i := range 5 * quota * 10 { // This writes five times the quota.
		// Leadership moves when the leader is to be defragmented.
		if err := submitLargeJob(t, api, "churn"); err != nil && status.Code(err) != codes.Unavailable {
			t.Fatalf("submit %d: %v", i, err)
		}
	}
	if size := largestDatabase(c); size > 3*quota {
		t.Errorf("a database has grown to %.0f MiB", size)
	}
	expect.Eventually(t, "every member to be defragmented", func() bool {
		var s pb.ClusterStatus
		c.Read(&s, "cluster", "status")
		// A new leader keeps the last revisions for another minute, and until then they are in use.
		return !slices.ContainsFunc(s.Members, func(m *pb.Member) bool { return m.SizeMib >= quota/2 && m.SizeMib > 2*m.InUseMib })
	})
	samePids(t, pids, rig.Pids(c.AwaitRunning("everywhere", 3)))
	if events := c.Run("events").Exits(0).Stdout; strings.Contains(events, "disconnected") {
		t.Errorf("a node timed out:\n%s", events)
	}
}

func TestAFullStoreRestartsServesAndFreesSpace(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 1, "--quota", "2MiB")
	n := c.Nodes[0]
	api := c.Nodes[0].Control()
	c.Submit(job{name: "web", script: sleep}.String()).Exits(0)
	jobs := 0
	expect.Eventually(t, "the store to be full", func() bool {
		err := submitLargeJob(t, api, fmt.Sprint("bulk-", jobs))
		if err == nil {
			jobs++
		}
		return status.Code(err) == codes.ResourceExhausted
	})
	n.Stop()
	n.Start()
	c.Run("status").Exits(0, "bulk-0")
	c.Run("cluster", "status").Exits(0, "past which it takes no new work", "--quota")
	c.Run("scale", "web", "2").Exits(1, "has reached its quota", "stop --purge")
	c.Run("stop", "web").Exits(0)
	for i := range jobs {
		c.Run("stop", "--purge", "--detach", fmt.Sprint("bulk-", i)).Exits(0)
	}
	expect.Eventually(t, "room", func() bool { return submitLargeJob(t, api, "again") == nil })
}
