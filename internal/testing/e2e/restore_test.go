package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
	"muster/pb"
)

// backUp takes a backup, and returns the arguments of the command that restores it.
func backUp(t *testing.T, c *rig.Cluster) []string {
	path := filepath.Join(rig.TempDir(t), "backup")
	phrase := rig.File(t, "phrase", "\ufeffcorrect horse\r\n")
	c.Run("cluster", "backup", path, "--passphrase-file", phrase).Exits(0, "keys backed up")
	return []string{"cluster", "restore", path, "--passphrase-file", rig.File(t, "phrase", "correct horse")}
}

func TestABackupBringsEverythingBackOnNewMachines(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 3)
	for _, edition := range []string{"1", "2"} {
		c.Submit(job{name: "web", script: sleep + edition}.String()).Exits(0)
	}
	c.Submit(batch{name: "once", script: "echo done"}.String()).Exits(0)
	c.Run("var", "put", "nomad/jobs/web", "password=hunter2").Exits(0)
	operator := tokenFor(c, "operator", "--name", "ci")
	join := c.Token()
	read := func() string {
		return c.Run("history", "web").Exits(0).Stdout +
			c.Run("runs", "once").Exits(0).Stdout +
			c.Run("token", "list").Exits(0).Stdout +
			c.Run("var", "get", "nomad/jobs/web").Exits(0, "hunter2").Stdout
	}
	before := read()
	restore := backUp(t, c)

	restored := c.Next()
	restored.Run(restore...).Exits(1, "the cluster is still up")
	for _, n := range c.Nodes[:3] {
		n.Crash()
	}
	restored.Run(append(restore, "--name", restored.Name)...).Exits(0, "restored as node d")
	restored.Start()
	if after := read(); after != before {
		t.Errorf("before the restore:\n%s\nafter it:\n%s", before, after)
	}
	runWithToken(t, operator, restored.Address(), "status").Exits(0, "web")
	c.Run("cluster", "status").Exits(0, "Restored")
	for _, old := range []string{"a", "b", "c"} {
		c.Run("node", "remove", old, "--force").Exits(0)
	}
	c.Add()
	c.Add()
	c.AwaitVoters(3)
	c.AwaitRunning("web", 1)
	// The old join token names only machines that are gone.
	rig.NewNode(t, "late", "--join", join).Launch().Wait().Exits(1, "cannot join")
}

func TestWhatHappenedAfterABackupIsNeitherStoppedNorRepeated(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 1)
	member := c.Nodes[0]
	c.Run("node", "cordon", member.Name).Exits(0)
	c.Add("--join", tokenFor(c, "worker"))
	dir := rig.TempDir(t)
	wait, open := gate(t)
	c.Submit(job{name: "known", script: sleep}.String()).Exits(0)
	c.Submit(batch{name: "live", script: "echo live >> " + dir + "/live; " + wait}.String(), "--detach").Exits(0)
	c.Submit(batch{
		name:   "waiting",
		script: "echo waiting >> " + dir + "/waiting",
		job:    constraint("node.unique.name", "c"),
	}.String(), "--detach").Exits(0)
	c.Submit(batch{name: "tick", script: "echo $MUSTER_DUE >> " + dir + "/tick", job: everySecond("")}.String()).Exits(0)
	awaitRuns(t, c, "live", 1, pb.Run_running)
	known := rig.Pids(c.AwaitRunning("known", 1))
	restore := backUp(t, c)

	open()
	newcomer := c.Add("--join", tokenFor(c, "worker"))
	awaitRuns(t, c, "live", 1, pb.Run_succeeded)
	awaitRuns(t, c, "waiting", 1, pb.Run_succeeded)
	awaitRuns(t, c, "tick", len(runsOf(c, "tick"))+2, pb.Run_succeeded)
	c.Submit(job{name: "later", script: sleep, job: constraint("node.unique.name", "b")}.String()).Exits(0)
	orphan := c.AwaitRunning("later", 1)
	member.Stop()
	member.Run(restore...).Exits(0, "etcd data from before is in")
	member.Start()
	c.AwaitConnected(c.Nodes[1], newcomer)

	samePids(t, known, rig.Pids(c.AwaitRunning("known", 1)))
	awaitRuns(t, c, "live", 1, pb.Run_succeeded)
	expect.Contains(t, awaitRuns(t, c, "waiting", 1, pb.Run_lost)[0].Cause, "may have run")
	lost := awaitRuns(t, c, "tick", 1, pb.Run_lost)[0]
	expect.Eventually(t, "the schedule to go on", func() bool {
		return slices.ContainsFunc(linesIn(dir+"/tick"), func(due string) bool { return due > dueOf(&pb.Run{Due: lost.LastDue}) })
	})
	wantLines(t, dir+"/live", "live")
	wantLines(t, dir+"/waiting", "waiting")
	ticks := slices.Sorted(slices.Values(linesIn(dir + "/tick")))
	if len(slices.Compact(slices.Clone(ticks))) != len(ticks) {
		t.Errorf("a due time ran twice: %s", ticks)
	}

	id := orphan[0].Id[:8]
	expect.Eventually(t, "the orphan to be listed", func() bool {
		return strings.Contains(c.Run("cluster", "status").Stdout, id+" of later on b")
	})
	c.Nodes[1].Stop()
	c.Nodes[1].Start()
	c.AwaitConnected(c.Nodes[1])
	c.Run("node", "status", "b").Exits(0, "ORPHAN", id)
	samePids(t, rig.Pids(orphan), rig.Pids(orphan)) // This checks that the process is still alive.
	c.Run("alloc", "stop", id).Exits(0)
	expect.Eventually(t, "the orphan to go", func() bool {
		return !strings.Contains(c.Run("node", "status", "b").Stdout, "ORPHAN")
	})
	allGone(t, rig.Pids(orphan))
}

func TestTheClusterIsRecoveredFromOneSurvivingMember(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 3)
	survivor := c.Nodes[2]
	c.Submit(job{name: "web", script: sleep, count: 2, job: constraint("node.unique.name", survivor.Name)}.String()).Exits(0)
	pids := rig.Pids(c.AwaitRunning("web", 2))
	survivor.Run("cluster", "recover").Exits(1, "in use by another agent")
	survivor.Stop()
	survivor.Run("cluster", "recover").Exits(1, "the cluster is still up")
	survivor.Start()
	c.AwaitVoters(3)

	c.Nodes[0].Crash()
	c.Nodes[1].Crash()
	survivor.Run("status").Exits(1, "no quorum", "muster cluster recover")
	survivor.Stop()
	survivor.Run("cluster", "recover").Exits(0, "recovered as node c")
	survivor.Start()
	c.Add()
	c.Add()
	c.AwaitVoters(3)
	samePids(t, pids, rig.Pids(c.AwaitRunning("web", 2)))

	t.Log("a member from before the recovery comes back, and joins")
	c.Nodes[1].Start()
	expect.Eventually(t, "it to be a learner", func() bool {
		return strings.Contains(survivor.Run("node", "status", "b").Stdout, "learner")
	})
}

func TestAfterARestoreTheOtherMembersJoinTheRestoredCluster(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 1)
	first := c.Nodes[0]
	worker := c.Add("--join", tokenFor(c, "worker"))
	restore := backUp(t, c)
	others := []*rig.Node{c.Add(), c.Add()}
	c.AwaitVoters(3)
	wait, open := gate(t)
	ticks := filepath.Join(rig.TempDir(t), "ticks")
	onWorker := constraint("node.unique.name", worker.Name)
	c.Submit(batch{
		name:   "tick",
		script: "echo $MUSTER_DUE >> " + ticks + "; " + wait,
		job:    everySecond(`overlap = "skip"`) + "\n" + onWorker,
	}.String()).Exits(0)
	web := job{name: "web", script: sleep, job: onWorker, group: "network {\nport \"http\" { static = 28777 }\n}"}.String()
	c.Submit(web).Exits(0)
	orphan := c.AwaitRunning("web", 1)[0]
	awaitRuns(t, c, "tick", 1, pb.Run_running)

	first.Stop()
	c.Nodes = slices.Concat(others, []*rig.Node{worker, first}) // Commands go to the first node that runs, which must be a member.
	c.Leader()                                                  // This waits for the election.
	first.Run(restore...).Exits(1, "the cluster is still up")   // It is up at addresses that the backup does not have.
	for _, n := range others {
		n.Stop()
	}
	rig.NewNode(t, "x").Run(append(restore, "--name", worker.Name)...).Exits(1, `node "b" is up`, "--name")
	config := rig.File(t, "muster.hcl", fmt.Sprintf("data_dir = %q\nlisten = \"x\"", first.Dir))
	rig.Run(t, append(restore, "--config", config)...).Exits(0, first.Dir)
	first.Start()
	c.Nodes = slices.Concat([]*rig.Node{first, worker}, others)
	c.AwaitConnected(worker)
	for _, n := range others {
		n.Start()
	}
	c.AwaitVoters(3)
	for _, n := range others {
		n.Run("status", "web").Exits(1, "there is no job")
	}

	t.Log("jobs that are submitted again keep clear of trestored orphans")
	expect.Eventually(t, "the orphans", func() bool { return strings.Contains(c.Run("cluster", "status").Stdout, "2 orphans") })
	c.Submit(web, "--detach").Exits(0)
	c.AwaitJob("web", "a wait for the port", func(s *pb.JobStatus) bool {
		return len(s.Allocs) > 0 && strings.Contains(s.Allocs[0].Cause, orphan.Id)
	})
	c.Run("alloc", "stop", orphan.Id).Exits(0)
	c.AwaitRunning("web", 1)
	c.Submit(batch{name: "tick", script: "true", job: everySecond(`overlap = "skip"`)}.String()).Exits(0)
	c.Run("trigger", "tick").Exits(125, "a run from before the restore was still live")
	open()
}

func TestABadBackupChangesNothing(t *testing.T) {
	t.Parallel()
	c, other := rig.Start(t, 1), rig.Start(t, 1)
	c.Submit(job{name: "web", script: sleep}.String()).Exits(0)
	restore, foreign := backUp(t, c), backUp(t, other)
	const backupArg, passphraseArg = 2, 4 // These are positions in restore.
	c.Run("cluster", "backup", restore[backupArg]).Exits(2, "is in the way")
	c.Run("cluster", "backup", restore[backupArg]+".2").Exits(2, "--passphrase-file")
	n := c.Nodes[0]
	n.Stop()
	listing := func() string {
		entries, _ := os.ReadDir(n.Dir)
		isSocket := func(e os.DirEntry) bool { return strings.HasSuffix(e.Name(), ".sock") }
		return fmt.Sprint(slices.DeleteFunc(entries, isSocket), identityOf(t, n))
	}
	before := listing()
	whole, err := os.ReadFile(restore[backupArg])
	expect.NoError(t, err)
	with := func(i int, value string) []string { return slices.Replace(slices.Clone(restore), i, i+1, value) }

	n.Run(foreign...).Exits(1, "another cluster", "empty directory")
	n.Run(with(backupArg, rig.File(t, "cut", string(whole[:len(whole)-30])))...).Exits(1, "cut short")
	n.Run(with(backupArg, rig.File(t, "text", "hello"))...).Exits(1, "not a Muster backup")
	n.Run(with(passphraseArg, rig.File(t, "phrase", "battery staple"))...).Exits(1, "passphrase is wrong")
	rig.NewNode(t, "empty").Run("cluster", "recover").Exits(1, "holds no etcd data")
	if after := listing(); after != before {
		t.Errorf("the data directory was\n%s\nand is\n%s", before, after)
	}
	n.Start()
	c.Run("status", "web").Exits(0)
	c.Run("cluster", "status").Exits(0)
}
