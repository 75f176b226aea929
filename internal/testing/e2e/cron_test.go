package e2e

import (
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
	"muster/pb"
)

// everySecondJobs is a cluster with two jobs that are due every second, and write their due times to files.
type everySecondJobs struct {
	t     *testing.T
	c     *rig.Cluster
	files map[string]string // by job
}

func startEverySecondJobs(t *testing.T, c *rig.Cluster) *everySecondJobs {
	jobs := &everySecondJobs{t: t, c: c, files: map[string]string{}}
	jobs.c.Run("cluster", "set", "keep_runs=10000").Exits(0)
	// The slow one always has a task alive when something is killed.
	for name, rest := range map[string]string{"quick": "true", "slow": "sleep 1.2"} {
		jobs.files[name] = filepath.Join(rig.TempDir(t), name)
		// A start before its time leaves a line that no run accounts for.
		script := "test $(date +%s) -ge $(date -d $MUSTER_DUE +%s) || MUSTER_DUE=early; " +
			fmt.Sprintf("echo $MUSTER_DUE >> %s; %s", jobs.files[name], rest)
		jobs.c.Submit(batch{name: name, script: script, job: everySecond(`late_limit = "10m"`)}.String()).Exits(0, "next due")
	}
	return jobs
}

// awaitNextRun waits until a due time that is still to come has run.
func (jobs *everySecondJobs) awaitNextRun() {
	jobs.t.Helper()
	now := time.Now().UTC().Format(time.RFC3339)
	expect.Eventually(jobs.t, "a run after "+now, func() bool {
		return slices.ContainsFunc(linesIn(jobs.files["slow"]), func(due string) bool { return due > now })
	})
}

// checkRuns pauses the jobs. It checks that each due time has one record, and ran once unless the record
// says why not. It returns the runs that did not succeed.
func (jobs *everySecondJobs) checkRuns() (unsuccessful []*pb.Run) {
	jobs.t.Helper()
	for name := range jobs.files {
		jobs.c.Run("pause", name).Exits(0)
	}
	for name, file := range jobs.files {
		jobs.c.AwaitJob(name, "the end of its runs", func(s *pb.JobStatus) bool { return s.Job.RunsLive == 0 })
		starts := map[string]int{}
		for _, due := range linesIn(file) {
			starts[due]++
		}
		runs := runsOf(jobs.c, name)
		slices.Reverse(runs)
		for i, r := range runs {
			if want := runs[0].Due.AsTime().Add(time.Duration(i) * time.Second); !r.Due.AsTime().Equal(want) {
				jobs.t.Fatalf("%s has no record for %s; the next is %v", name, want, r)
			}
			n := starts[dueOf(r)]
			unexplained := n == 0 && r.Cause == ""
			if n > 1 || unexplained {
				jobs.t.Errorf("%s started %d times for %v", name, n, r)
			}
			delete(starts, dueOf(r))
			if r.State != pb.Run_succeeded {
				unsuccessful = append(unsuccessful, r)
			}
		}
		if len(starts) > 0 {
			jobs.t.Errorf("%s ran with no record at %v", name, starts)
		}
		jobs.t.Logf("%s had %d due times", name, len(runs))
	}
	return unsuccessful
}

func TestEveryDueTimeRunsOnceWhileAgentsAreKilled(t *testing.T) {
	t.Parallel()
	jobs := startEverySecondJobs(t, rig.Start(t, 3))
	for round := range 4 {
		jobs.awaitNextRun()
		leader := jobs.c.Leader()
		leader.Agent.Kill()
		jobs.awaitNextRun()
		leader.Start()
		jobs.c.AwaitConnected(jobs.c.Nodes...)

		other := jobs.c.Nodes[round%3]
		other.Agent.Kill()
		other.Start()
		jobs.c.AwaitConnected(jobs.c.Nodes...)
	}
	jobs.awaitNextRun()
	for _, r := range jobs.checkRuns() {
		t.Errorf("no task was killed, and yet: %v", r)
	}
}

func TestNoDueTimeRunsTwiceWhileLeadersDieWithTheirTasks(t *testing.T) {
	t.Parallel()
	jobs := startEverySecondJobs(t, rig.Start(t, 3))
	for range 3 {
		jobs.awaitNextRun()
		leader := jobs.c.Leader()
		leader.Crash()
		jobs.awaitNextRun()
		leader.Start()
		jobs.c.AwaitConnected(jobs.c.Nodes...)
	}
	jobs.awaitNextRun()
	t.Logf("%d runs did not succeed, each with its reason", len(jobs.checkRuns()))
}

func TestOverlapAndRetriesHoldAcrossAnElection(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 3, "--node-timeout", "1m")
	c.Run("cluster", "set", "keep_runs=10000").Exits(0)
	dir := rig.TempDir(t)
	wait, open := gate(t)
	for _, overlap := range []string{"skip", "queue"} {
		script := fmt.Sprintf("echo start >> %s/%s; %s; echo end >> %[1]s/%[2]s", dir, overlap, wait)
		c.Submit(batch{name: overlap, script: script, job: everySecond(fmt.Sprintf("overlap = %q", overlap))}.String()).Exits(0)
	}
	live := awaitRuns(t, c, "skip", 1, pb.Run_running)[0]
	leader := c.Leader()
	follower := c.Nodes[(slices.Index(c.Nodes, leader)+1)%3]
	failing := "echo $MUSTER_ATTEMPT >> " + dir + "/tries; exit 5"
	retried := rig.Spawn(t, follower.Command("run", "--name", "retried", "--retries", "3", "--", "sh", "-c", failing))
	expect.Eventually(t, "the second attempt", func() bool { return len(linesIn(dir+"/tries")) >= 2 })

	leader.Agent.Kill()
	c.Leader() // This waits for the election.
	leader.Start()
	c.AwaitConnected(c.Nodes...)
	retried.Wait().Exits(5)
	wantLines(t, dir+"/tries", "1", "2", "3", "4")

	awaitRuns(t, c, "skip", len(runsOf(c, "skip"))+1, pb.Run_skipped)
	c.Run("trigger", "skip").Exits(125, "was skipped: run "+live.Id[:8]+" was still live")
	wantLines(t, dir+"/skip", "start")
	wantLines(t, dir+"/queue", "start")

	c.Run("pause", "queue").Exits(0)
	queued := len(runsOf(c, "queue"))
	open()
	awaitRuns(t, c, "skip", 2, pb.Run_succeeded)
	awaitRuns(t, c, "queue", queued, pb.Run_succeeded)
	wantLines(t, dir+"/queue", strings.Fields(strings.Repeat("start end ", queued))...)
}

func TestAPausedOrStoppedJobDoesNotCatchUp(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 1)
	c.Run("cluster", "set", "keep_runs=10000").Exits(0)
	for _, name := range []string{"tick", "witness"} {
		c.Run("run", "--name", name, "--cron", "@every 1s", "--", "true").Exits(0, "next due")
	}
	c.Run("resume", "tick").Exits(0, "not paused")
	// The job witness runs on, to show that due times have passed.
	for _, commands := range []struct{ halt, resume string }{{"pause", "resume"}, {"stop", "start"}} {
		c.Run(commands.halt, "tick").Exits(0)
		from := time.Now()
		awaitRuns(t, c, "witness", len(runsOf(c, "witness"))+2, pb.Run_succeeded)
		until := time.Now()
		c.Run(commands.resume, "tick").Exits(0, "next due")
		expect.Eventually(t, "a run after "+commands.resume, func() bool {
			return slices.ContainsFunc(runsOf(c, "tick"), func(r *pb.Run) bool { return r.Due.AsTime().After(until) })
		})
		for _, r := range runsOf(c, "tick") {
			if due := r.Due.AsTime(); due.After(from) && due.Before(until) {
				t.Errorf("after %s there is the run %v", commands.halt, r)
			}
		}
	}
}

func TestDueTimesThatPassWhileTheClusterIsDownAreOnRecord(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 1)
	c.Submit(batch{name: "tick", script: "true", job: everySecond("late_limit = \"1s\"\ncatch_up = \"none\"")}.String()).Exits(0)
	c.Nodes[0].Stop()
	down := time.Now()
	expect.Eventually(t, "some due times to pass", func() bool { return time.Since(down) > 3*time.Second })
	c.Nodes[0].Start()
	c.AwaitConnected(c.Nodes...)
	awaitRuns(t, c, "tick", 1, pb.Run_missed)
	c.Run("runs", "tick", "--all").Exits(0, "passed more than the late_limit of 1s ago")
	awaitRuns(t, c, "tick", len(inState(runsOf(c, "tick"), pb.Run_succeeded))+1, pb.Run_succeeded)
}

func TestSchedulesAreShownAndBadOnesRefused(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 1)
	scheduled := func(settings string) string {
		return rig.File(t, "job.hcl", batch{name: "new-year", script: "true", job: "periodic {\n" + settings + "\n}"}.String())
	}
	good := scheduled("cron = \"0 0 0 1 1 * 2090\"\ntime_zone = \"Asia/Tokyo\"")
	due := "Sun 2090-01-01 00:00:00 JST"
	c.Run("validate", good).Exits(0, due)
	c.Run("run", good).Exits(0, due)
	c.Run("status", "new-year").Exits(0, due)

	for settings, want := range map[string]string{
		`cron = "0 25 * * *"`:                            `job.hcl:4: hour field "25"`,
		`cron = "0 0 31 4 *"`:                            "job.hcl:4: it is never due",
		`cron = "@at 2020-01-01T00:00:00Z"`:              "job.hcl:4: the schedule never fires again",
		"cron = \"@daily\"\nexpires_at = \"2020-01-01\"": "job.hcl:5: the schedule never fires again",
		"cron = \"@daily\"\ntime_zone = \"Asia/Tokio\"":  "job.hcl:5: time_zone",
	} {
		for _, command := range []string{"validate", "run"} {
			c.Run(command, scheduled(settings)).Exits(2, want)
		}
	}
}
