package e2e

import (
	"crypto/rand"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
	"muster/pb"
)

// smallDisk is the MiB of each node's disk in these tests.
const smallDisk = 256

// addWithDisk adds a node that has a small disk of its own.
func addWithDisk(c *rig.Cluster, giveDisk func(*rig.Node, int), flags ...string) *rig.Node {
	n := c.Next(flags...)
	giveDisk(n, smallDisk)
	n.Start()
	c.AwaitConnected(n)
	return n
}

// putLarge writes about that many MiB to etcd's log, in values that replace each other. It returns the first refusal.
func putLarge(t *testing.T, n *rig.Node, mebibytes int) error {
	control := n.Control()
	for i := range 20 * mebibytes {
		_, err := control.PutVariable(t.Context(), &pb.PutVariableRequest{
			Variable: &pb.VariableRef{Path: fmt.Sprint("large/", i%4)},
			Items:    map[string]string{"value": strings.Repeat(rand.Text(), 1500)},
		})
		if err != nil {
			return err
		}
	}
	return nil
}

func awaitPressure(c *rig.Cluster, n *rig.Node, pressed bool) {
	c.AwaitNodes(fmt.Sprint("disk pressure to be ", pressed), func(nodes []*pb.Node) bool {
		return slices.ContainsFunc(nodes, func(listed *pb.Node) bool { return listed.Name == n.Name && (listed.DiskPressure != "") == pressed })
	})
}

// awaitFile waits until one of a node's tasks has made a file in its local directory, and returns the path.
func awaitFile(t *testing.T, n *rig.Node, name string) string {
	t.Helper()
	var paths []string
	expect.Eventually(t, "the file "+name, func() bool {
		paths, _ = filepath.Glob(filepath.Join(n.Dir, "allocs", "*", "main", "local", name))
		return len(paths) > 0
	})
	return paths[0]
}

// keeping returns a script that writes a file of that many MiB to its local directory.
func keeping(name string, mebibytes int) string {
	return fmt.Sprintf("cd $NOMAD_TASK_DIR; head -c %dM /dev/zero > part; mv part %s; ", mebibytes, name)
}

func TestAnAgentOnAFullDiskStartsAndTakesAStop(t *testing.T) {
	t.Parallel()
	for name, setUp := range map[string]struct {
		others   int
		role     string
		giveDisk func(*rig.Node, int)
	}{
		"a cluster of one":         {giveDisk: (*rig.Node).OwnDisk},
		"a cluster of one on ext4": {giveDisk: (*rig.Node).OwnExt4Disk},
		"a member of three":        {others: 2, role: "member", giveDisk: (*rig.Node).OwnExt4Disk},
		"a worker":                 {others: 1, role: "worker", giveDisk: (*rig.Node).OwnDisk},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c := rig.Start(t, setUp.others)
			var flags []string
			if setUp.others > 0 {
				flags = []string{"--join", c.Token("--role", setUp.role)}
			}
			n := addWithDisk(c, setUp.giveDisk, flags...)
			if setUp.role == "member" {
				c.AwaitVoters(3)
			}
			pids := runOnEveryNode(c, len(c.Nodes))

			// A clean stop frees files, and a keeper that is killed must be replaced.
			n.FillDisk()
			n.Stop()
			n.FillDisk()
			n.UseUpInodes()
			n.Start()
			awaitPressure(c, n, true)
			n.Agent.Kill()
			expect.NoError(t, syscall.Kill(n.Keeper(), syscall.SIGKILL))
			n.FillDisk()
			n.UseUpInodes()
			n.Start()
			c.AwaitConnected(n)
			samePids(t, pids, rig.Pids(c.AwaitRunning("everywhere", len(c.Nodes))))

			n.FillDisk()
			c.Run("stop", "everywhere").Exits(0)
			allGone(t, pids)
			if setUp.role == "member" {
				c.AwaitVoters(3)
			}
		})
	}
}

func TestAnAgentStartsBesideATaskThatTakesWhateverComesFree(t *testing.T) {
	t.Parallel()
	c := rig.Empty(t)
	n := addWithDisk(c, (*rig.Node).OwnDisk)
	wait, open := gate(t)
	hog := wait + `; cd $NOMAD_TASK_DIR; exec timeout 120 sh -c 'while :; do cat /dev/zero >>hoard; : >full; done' 2>/dev/null`
	c.Submit(job{name: "hog", script: hog}.String()).Exits(0)

	n.Stop()
	open()
	awaitFile(t, n, "full")
	n.Start()
	c.AwaitConnected(n)
	awaitCause(c, "hog", "its node's disk was nearly full")
	c.Run("stop", "hog").Exits(0)
}

func TestAMemberThatStartedWithNoRoomForItsLogGoesOnOnceThereIsSome(t *testing.T) {
	t.Parallel()
	c := rig.Empty(t)
	n := addWithDisk(c, (*rig.Node).OwnDisk)
	expect.NoError(t, putLarge(t, n, 6))
	n.Stop()

	// A copy of a data directory has none of the room that was allocated ahead.
	log, _, _ := etcdFiles(n)
	files, _ := filepath.Glob(filepath.Join(log, "*"))
	for _, path := range files {
		info, err := os.Stat(path)
		expect.NoError(t, err)
		if filepath.Ext(path) == ".wal" {
			expect.NoError(t, os.Truncate(path, info.Size()))
		} else {
			expect.NoError(t, os.Remove(path))
		}
	}

	free := n.FillDisk()
	n.Start()
	c.AwaitConnected(n)
	free()
	expect.Eventually(t, "etcd to restart", func() bool { return strings.Contains(n.Log(), "restarting etcd") })
	expect.Eventually(t, "writes to be taken again", func() bool { return putLarge(t, n, 1) == nil })
	expect.NoError(t, putLarge(t, n, 10))
}

func TestALeaderThatRunsOutOfDiskKeepsWhatIsLeftForStops(t *testing.T) {
	t.Parallel()
	c := rig.Empty(t)
	n := addWithDisk(c, (*rig.Node).OwnDisk)
	pids := runOnEveryNode(c, 1)

	free := n.FillDisk()
	expect.Contains(t, fmt.Sprint(putLarge(t, n, smallDisk)), "the disk of the leader's data directory is full")
	c.Run("stop", "everywhere").Exits(0)
	allGone(t, pids)

	free()
	expect.Eventually(t, "writes to be taken again", func() bool { return putLarge(t, n, 1) == nil })
}

func TestOnlyUnderPressureTheAllocFurthestOverItsReservationIsStopped(t *testing.T) {
	t.Parallel()
	c := rig.Empty(t)
	// The agent is not root, and so has no cgroups to go by.
	n := c.Next()
	n.OwnDisk(smallDisk)
	n.User = &syscall.Credential{Uid: 65534, Gid: 65534}
	expect.NoError(t, os.Chown(n.Dir, 65534, 65534))
	n.Start()

	for _, j := range []job{
		{name: "within", script: keeping("within", 35) + sleep, group: "ephemeral_disk {\nsize = 40\n}"},
		{name: "over", script: keeping("over", 25) + sleep, group: "ephemeral_disk {\nsize = 20\n}"},
		{name: "furthest", script: keeping("furthest", 15) + "chmod 0 .; echo its last words; " + sleep, group: neverReplaced},
		{name: "small", script: sleep},
	} {
		c.Submit(j.String()).Exits(0)
	}
	c.Submit(job{name: "ended", script: keeping("ended", 12), job: `type = "batch"`}.String()).Exits(0)
	for _, name := range []string{"within", "over"} {
		awaitFile(t, n, name)
	}
	ended, furthest := awaitFile(t, n, "ended"), awaitFile(t, n, "furthest")
	pids := map[string]map[string]int{}
	for _, name := range []string{"within", "over", "furthest", "small"} {
		pids[name] = rig.Pids(c.AwaitRunning(name, 1))
	}
	awaitGone := func(path string) {
		awaitRemoval(t, path)
		awaitPressure(c, n, false)
	}

	// What an ended alloc has left is enough the first time.
	fillUnseen(n)
	awaitGone(ended)
	samePids(t, pids["furthest"], rig.Pids(c.AwaitRunning("furthest", 1)))

	fillUnseen(n)
	awaitCause(c, "furthest", "its node's disk was nearly full, and it used 15 MiB of disk with 0 MiB reserved")
	awaitGone(furthest)
	c.Run("logs", "furthest").Exits(0, "its last words")
	for _, name := range []string{"within", "over", "small"} {
		samePids(t, pids[name], rig.Pids(c.AwaitRunning(name, 1)))
	}
}

func TestAnAgentThatCannotMapItsDatabaseNamesTheLimit(t *testing.T) {
	t.Parallel()
	prlimit := requireProgram(t, "prlimit")
	expect.SkipUnless(t, os.Getenv("MUSTER_TEST_RACE") == "", "a binary without the race detector, which maps terabytes")
	n := rig.Start(t, 1).Nodes[0]
	n.Stop()

	cmd := n.Command("agent", "--listen", n.Address())
	cmd.Args = append([]string{prlimit, "--as=8589934592", cmd.Path}, cmd.Args[1:]...)
	cmd.Path = prlimit
	said := rig.Spawn(t, cmd).Wait().Exits(1, "address space", "8192 MiB", "LimitAS", "ulimit -v").Stderr
	if strings.Contains(said, "disk") || strings.Contains(said, "damaged") {
		t.Errorf("it blames its disk:\n%s", said)
	}
	n.Start()
}
