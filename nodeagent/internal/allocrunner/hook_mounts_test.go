package allocrunner

import (
	"os"
	"path/filepath"
	"testing"
	"time"

	"muster/internal/testing/expect"
	"muster/nodeagent/internal/hostvolume"
	"muster/pb"
)

// offerVolume gives the node the host volume "store".
func (n *node) offerVolume(volume *pb.HostVolume) {
	volumes := map[string]*pb.HostVolume{"store": volume}
	n.config.Node.Info.HostVolumes = volumes
	n.config.HostVolumes = hostvolume.NewSet(volumes, n.config.DataDir, func() {}, n.config.Log)
}

func TestTheWaitForAVolumeCountsAgainstNoDeadlineOrPolicy(t *testing.T) {
	test(t, func(n *node) {
		path := filepath.Join(n.t.TempDir(), "late")
		n.offerVolume(&pb.HostVolume{Path: path})
		r := n.start(n.alloc("service",
			block(`volume "v"`, `type = "host"`, `source = "store"`),
			block("restart", "attempts = 0", `mode = "fail"`),
			block("update", `min_healthy_time = "5s"`, `healthy_deadline = "20s"`),
			task("main"),
		))
		n.advance(time.Minute)
		r.wantState(pb.Status_pending, "waiting for the host volume store", path+" does not exist")

		expect.NoError(n.t, os.Mkdir(path, 0o755))
		time.Sleep(time.Second) // the bubble's clock, by which volumes are polled
		n.advance(0)
		n.wantCalls("start", "main#1")
		r.wantHealth(pb.Status_undecided)
		n.advance(5 * time.Second)
		r.wantHealth(pb.Status_healthy)
	})
}
