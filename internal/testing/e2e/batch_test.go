package e2e

import (
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
	"muster/pb"
)

func TestAFollowedRunGivesItsTasksOutputAndExitCode(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 2)
	command := func(name, script string, flags ...string) []string {
		return slices.Concat([]string{"run", "--type", "batch", "--name", name}, flags, []string{"--", "sh", "-c", script})
	}

	t.Log("output and exit code, with no retry")
	once := c.Run(command("once", "echo try $MUSTER_ATTEMPT; echo oops >&2; exit 7")...).Exits(7, "failed: exited with code 7")
	if once.Stdout != "try 1\n" || !strings.Contains(once.Stderr, "oops\n") {
		t.Errorf("it printed %q and said %q", once.Stdout, once.Stderr)
	}
	c.Run("trigger", "once").Exits(7, "try 1")
	c.Run("why", "once").Exits(0, "failed: exited with code 7")
	run := runsOf(c, "once")[0]
	r := run.Results[0]
	resultIsRight := r.Attempts == 1 && r.GetExitCode() == 7 && r.NodeName != "" && strings.Contains(r.Output, "oops")
	if !resultIsRight || run.Started == nil || run.Ended == nil {
		t.Errorf("the record is %v", run)
	}
	c.Run("runs", "once").Exits(0, run.Id[:8], "failed", "exited with code 7")
	c.Run("logs", run.Id[:8]).Exits(0, "| try 1", "| oops")
	c.Run("run", "--type", "batch", "--", "no-such-program").Exits(125, "was not found")

	t.Log("retries")
	tries := filepath.Join(rig.TempDir(t), "tries")
	c.Run(command("thrice", "echo $MUSTER_ATTEMPT >> "+tries+"; exit 3", "--retries", "2")...).Exits(3)
	wantLines(t, tries, "1", "2", "3")
	c.Run(command("twice", "test $MUSTER_ATTEMPT = 2", "--retries", "5")...).Exits(0, "succeeded")

	t.Log("output comes while the task runs")
	wait, open := gate(t)
	live := rig.Spawn(t, c.Nodes[1].Command(command("live", "echo early; "+wait+"; echo late")...))
	expect.Eventually(t, "the first line", func() bool { return live.Stdout() == "early\n" })
	open()
	live.Wait().Exits(0, "early\nlate\n")

	t.Log("every node")
	c.Run("run", "--type", "sysbatch", "--name", "each", "--", "echo", "on ${node.unique.name}").
		Exits(0, "| on a", "| on b", "succeeded")
	c.Run("run", "--type", "sysbatch", "--name", "some", "--", "test", "${node.unique.name}", "=", "a").
		Exits(1, "1 of 2 did not succeed; some[b]")

	t.Log("a time limit")
	c.Submit(batch{name: "endless", script: sleep, group: `max_run_duration = "200ms"`}.String()).
		Exits(125, "ran longer than the max_run_duration of 200ms")
}

func TestARunIsCancelledLiveOrWaiting(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 1, "--memory", "300")
	follower := rig.Spawn(t, c.Any().Command("run", "--type", "batch", "--name", "long", "--", "sleep", "900"))
	expect.Eventually(t, "the job", func() bool { return c.Run("status", "long").Code == 0 })
	pids := rig.Pids(c.AwaitRunning("long", 1))
	c.Run("trigger", "long", "--detach").Exits(0)
	waiting := awaitRuns(t, c, "long", 1, pb.Run_pending)[0]
	live := awaitRuns(t, c, "long", 1, pb.Run_running)[0]

	c.Run("cancel", "long").Exits(1, "long is a job, not a run")
	c.Run("cancel", waiting.Id[:8]).Exits(0, "cancelled")
	samePids(t, pids, rig.Pids(c.AwaitRunning("long", 1)))
	c.Run("cancel", live.Id).Exits(0, "cancelled")
	allGone(t, pids)
	follower.Wait().Exits(125, "was cancelled by tester")
}

func TestWaitingRunsGoByPriorityAndAge(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 1, "--memory", "300")
	order := filepath.Join(rig.TempDir(t), "order")
	wait, open := gate(t)
	c.Submit(batch{name: "first", script: wait}.String(), "--detach").Exits(0)
	c.AwaitRunning("first", 1)
	for _, name := range []string{"old", "young", "urgent"} {
		priority := fmt.Sprint("priority = ", 50+map[string]int{"urgent": 5}[name])
		c.Submit(batch{name: name, script: "echo " + name + " >> " + order, job: priority}.String(), "--detach").Exits(0)
	}
	open()
	expect.Eventually(t, "three runs", func() bool { return len(linesIn(order)) == 3 })
	wantLines(t, order, "urgent", "old", "young")
}

func TestAParameterizedJobGetsMetaAndAPayload(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 1)
	c.Submit(batch{
		name: "report", script: "echo $NOMAD_META_month $NOMAD_META_format; cat $NOMAD_TASK_DIR/in/data",
		job: "meta { format = \"csv\" }\n" +
			"parameterized {\npayload = \"required\"\nmeta_required = [\"month\"]\nmeta_optional = [\"format\"]\n}",
		task: `dispatch_payload { file = "in/data" }`,
	}.String()).Exits(0, "nothing is due")
	payload := rig.File(t, "data", "any\x00\xffbytes")

	c.Run("trigger", "report", "--meta", "month=5").Exits(2, "needs a payload")
	c.Run("trigger", "report", "--payload", payload).Exits(2, "needs --meta month=VALUE")
	c.Run("trigger", "report", "--payload", payload, "--meta", "moth=5").Exits(2, `did you mean "month"?`)
	c.Run("trigger", "report", "--payload", rig.File(t, "big", strings.Repeat("x", 16<<10+1))).Exits(2, "at most 16 KiB")
	if runs := runsOf(c, "report"); len(runs) > 0 {
		t.Errorf("refused triggers left the runs %v", runs)
	}
	c.Run("trigger", "report", "--payload", payload, "--meta", "month=5,6").Exits(0, "5,6 csv\nany\x00\xffbytes")
	c.Run("trigger", "report", "--payload", payload, "--meta", "month=7", "--meta", "format=pdf").Exits(0, "7 pdf\n")
}

func TestJobsRunAfterOthers(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 1)
	order := filepath.Join(rig.TempDir(t), "order")
	step := func(name, after string) string {
		return batch{name: name, script: "echo " + name + " >> " + order, job: "after {\n" + after + "\n}"}.String()
	}
	c.Submit(step("load", `jobs = ["extract", "clean"]`)).Exits(0, `there is no job "extract" yet`)
	c.Submit(step("clean", `jobs = ["extract"]`)).Exits(0)
	c.Submit(step("alarm", "jobs = [\"extract\"]\non = \"failure\"")).Exits(0)
	c.Submit(step("extract", `jobs = ["load"]`)).Exits(1, "after itself: extract after load after clean after extract")
	c.Submit(batch{
		name:   "extract",
		script: "exit $NOMAD_META_code",
		job:    `parameterized { meta_required = ["code"] }`,
	}.String()).Exits(0)

	c.Run("trigger", "extract", "--meta", "code=9").Exits(9)
	awaitRuns(t, c, "alarm", 1, pb.Run_succeeded)
	c.Run("trigger", "extract", "--meta", "code=0").Exits(0)
	awaitRuns(t, c, "load", 1, pb.Run_succeeded)
	wantLines(t, order, "alarm", "clean", "load")
}

func TestAFinishedBatchJobIsNotRunAgain(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 1)
	ran := filepath.Join(rig.TempDir(t), "ran")
	version := func(word string) string {
		return batch{name: "migrate", script: "echo " + word + " | tee -a " + ran}.String()
	}
	c.Submit(version("one")).Exits(0)
	c.Submit(version("two")).Exits(0)
	c.Run("run", "--type", "sysbatch", "--name", "each", "--", "sh", "-c", "echo each >> "+ran).Exits(0)

	c.Submit(version("two")).Exits(0, "not run again")
	c.Run("stop", "migrate").Exits(0)
	c.Run("start", "migrate").Exits(0, "not run again")
	c.Run("stop", "migrate").Exits(0)
	c.Submit(version("two")).Exits(0, "not run again")
	c.Run("revert", "migrate", "0").Exits(0, "not run again")
	c.Nodes[0].Crash()
	c.Nodes[0].Start()
	c.AwaitConnected(c.Nodes...)
	c.Add()

	// By the end of a later run, any run that was launched by mistake has shown up too.
	c.Run("trigger", "migrate").Exits(0)
	wantLines(t, ran, "one", "two", "each", "one")
	migrate := runsOf(c, "migrate")
	each := runsOf(c, "each")
	if len(migrate) != 3 || len(each) != 1 || c.Job("each").Job.State != pb.Job_complete {
		t.Errorf("the runs are %v and %v", migrate, each)
	}
}

func TestARunsHistoryOutlivesItsAllocsAndIsBounded(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 1)
	c.Run("cluster", "set", "keep_runs=12").Exits(0)
	c.Run("run", "--type", "batch", "--name", "say", "--", "echo", "I am ${MUSTER_RUN_ID}").Exits(0)
	for range 13 {
		c.Run("trigger", "say").Exits(0)
	}
	c.AwaitJob("say", "collection", func(s *pb.JobStatus) bool { return len(s.Allocs) == 10 })
	runs := runsOf(c, "say")
	if len(runs) != 12 {
		t.Fatalf("%d runs are kept", len(runs))
	}
	c.Run("gc").Exits(0)
	c.Run("logs", runs[11].Id).Exits(0, "I am "+runs[11].Id, "as the run's history keeps it")
}
