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

func everySecond(settings string) string {
	return "periodic {\ncrons = [\"* * * * * * *\"]\n" + settings + "\n}"
}

func dueOf(r *pb.Run) string { return r.Due.AsTime().Format(time.RFC3339) }

// clockwork is some jobs that are due every second, and write their due times to files.
type clockwork struct {
	t     *testing.T
	c     *rig.Cluster
	files map[string]string // by job
}

func startClockwork(t *testing.T, flags ...string) *clockwork {
	w := &clockwork{t, rig.Start(t, 3, flags...), map[string]string{}}
	w.c.Run("cluster", "set", "keep_runs=10000").Exits(0)
	// The slow one always has a task alive when something is killed.
	for name, rest := range map[string]string{"quick": "true", "slow": "sleep 1.2"} {
		w.files[name] = filepath.Join(rig.TempDir(t), name)
		// A start before its time leaves a line that no run accounts for.
		script := fmt.Sprintf("test $(date +%%s) -ge $(date -d $MUSTER_DUE +%%s) || MUSTER_DUE=early; echo $MUSTER_DUE >> %s; %s", w.files[name], rest)
		w.c.Submit(batch{name: name, script: script, job: everySecond(`late_limit = "10m"`)}.String()).Exits(0, "next due")
	}
	return w
}

// tick waits until a due time that is still to come has run.
func (w *clockwork) tick() {
	w.t.Helper()
	now := time.Now().UTC().Format(time.RFC3339)
	expect.Eventually(w.t, "a run after "+now, func() bool {
		return slices.ContainsFunc(linesIn(w.files["slow"]), func(due string) bool { return due > now })
	})
}

// audit checks that each due time has one record, and ran once unless that says
// why not. It returns the runs that did not succeed.
func (w *clockwork) audit() (others []*pb.Run) {
	w.t.Helper()
	for name := range w.files {
		w.c.Run("pause", name).Exits(0)
	}
	for name, file := range w.files {
		w.c.AwaitJob(name, "the end of its runs", func(s *pb.JobStatus) bool { return s.Job.RunsLive == 0 })
		starts := map[string]int{}
		for _, due := range linesIn(file) {
			starts[due]++
		}
		runs := runsOf(w.c, name)
		slices.Reverse(runs)
		for i, r := range runs {
			if want := runs[0].Due.AsTime().Add(time.Duration(i) * time.Second); !r.Due.AsTime().Equal(want) {
				w.t.Fatalf("%s has no record for %s; the next is %v", name, want, r)
			}
			if n := starts[dueOf(r)]; n > 1 || n == 0 && r.Cause == "" {
				w.t.Errorf("%s started %d times for %v", name, n, r)
			}
			if delete(starts, dueOf(r)); r.State != pb.Run_succeeded {
				others = append(others, r)
			}
		}
		if len(starts) > 0 {
			w.t.Errorf("%s ran with no record at %v", name, starts)
		}
		w.t.Logf("%s had %d due times", name, len(runs))
	}
	return others
}

func TestEveryDueTimeRunsOnceWhileAgentsAreKilled(t *testing.T) {
	t.Parallel()
	w := startClockwork(t)
	for round := range 4 {
		w.tick()
		leader := w.c.Leader()
		leader.Agent.Kill()
		w.tick()
		leader.Start()
		w.c.AwaitConnected(w.c.Nodes...)

		other := w.c.Nodes[round%3]
		other.Agent.Kill()
		other.Start()
		w.c.AwaitConnected(w.c.Nodes...)
	}
	w.tick()
	for _, r := range w.audit() {
		t.Errorf("no task was killed, and yet: %v", r)
	}
}

func TestNoDueTimeRunsTwiceWhileLeadersDieWithTheirTasks(t *testing.T) {
	t.Parallel()
	w := startClockwork(t)
	for range 3 {
		w.tick()
		leader := w.c.Leader()
		leader.Crash()
		w.tick()
		leader.Start()
		w.c.AwaitConnected(w.c.Nodes...)
	}
	w.tick()
	t.Logf("%d runs did not succeed, each with its reason", len(w.audit()))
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
	retried := rig.Spawn(t, follower.Command("run", "--name", "retried", "--retries", "3", "--", "sh", "-c", "echo $MUSTER_ATTEMPT >> "+dir+"/tries; exit 5"))
	expect.Eventually(t, "the second attempt", func() bool { return len(linesIn(dir+"/tries")) >= 2 })

	leader.Agent.Kill()
	c.Leader()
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

func TestAPausedOrStoppedJobOwesNoRuns(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 1)
	c.Run("cluster", "set", "keep_runs=10000").Exits(0)
	for _, name := range []string{"tick", "witness"} {
		c.Run("run", "--name", name, "--cron", "@every 1s", "--", "true").Exits(0, "next due")
	}
	c.Run("resume", "tick").Exits(0, "not paused")
	for _, commands := range [][2]string{{"pause", "resume"}, {"stop", "start"}} {
		c.Run(commands[0], "tick").Exits(0)
		from := time.Now()
		awaitRuns(t, c, "witness", len(runsOf(c, "witness"))+2, pb.Run_succeeded)
		until := time.Now()
		c.Run(commands[1], "tick").Exits(0, "next due")
		expect.Eventually(t, "a run after "+commands[1], func() bool {
			return slices.ContainsFunc(runsOf(c, "tick"), func(r *pb.Run) bool { return r.Due.AsTime().After(until) })
		})
		for _, r := range runsOf(c, "tick") {
			if due := r.Due.AsTime(); due.After(from) && due.Before(until) {
				t.Errorf("after %s there is the run %v", commands[0], r)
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
	good, due := scheduled("cron = \"0 0 0 1 1 * 2090\"\ntime_zone = \"Asia/Tokyo\""), "Sun 2090-01-01 00:00:00 JST"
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
