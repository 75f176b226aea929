package e2e

import (
	"strings"
	"testing"

	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
	"muster/pb"
)

func TestAStalledDiskIsCalledThat(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 1)
	leader := c.Nodes[0]
	n := addWithDisk(c, (*rig.Node).OwnExt4Disk, "--join", c.Token("--role", "worker"), "--node-timeout", "4s")
	there := constraint("node.unique.name", n.Name)
	leader.Run("run", rig.File(t, "old.hcl", job{name: "old", script: sleep, job: there}.String())).Exits(0)

	// The node cannot acknowledge new work, and so goes offline.
	resume := n.StallDisk()
	leader.Run("run", "--detach", rig.File(t, "new.hcl", job{name: "new", script: sleep, job: there}.String())).Exits(0)
	awaitOutput := func(want string, args ...string) {
		t.Helper()
		expect.Eventually(t, strings.Join(args, " ")+" to say "+want, func() bool {
			result := leader.Run(args...)
			return strings.Contains(result.Stdout+result.Stderr, want)
		})
	}
	awaitOutput("did not acknowledge", "events")
	awaitOutput("node "+n.Name+" with a disk that does not answer", "why", "new")
	awaitOutput("whose disk does not answer", "exec", "old", "--", "true")
	awaitOutput(pb.DiskStalled, "node", "list")
	awaitOutput(pb.DiskStalled, "node", "status", n.Name)

	resume()
	awaitOutput("its disk answers again", "events")
	awaitAllocsOn(c, "new", n.Name)
}
