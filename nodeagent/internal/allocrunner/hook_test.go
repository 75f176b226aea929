package allocrunner

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"testing"
	"time"

	"muster/internal/testing/expect"
	"muster/nodeagent/internal/driver"
	"muster/pb"
)

// journal holds the calls that recording hooks have had.
type journal struct {
	mu    sync.Mutex // guards calls
	calls []string
}

func (j *journal) add(call string) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.calls = append(j.calls, call)
}

// take returns the calls since it was last called.
func (j *journal) take() []string {
	j.mu.Lock()
	defer j.mu.Unlock()
	calls := j.calls
	j.calls = nil
	return calls
}

// recordingHook writes its calls to a journal.
type recordingHook struct {
	name    string
	journal *journal
	agent   *fakeAgent

	// These, if set, give the results of the calls that have one.
	onPrepareAlloc func() error
	onPrepareTask  func(context.Context, *attempt) error
	onRelease      func(context.Context)
}

func (h *recordingHook) restore(*Alloc) { h.journal.add(h.name + " restore") }

func (h *recordingHook) prepareAlloc(context.Context, *Alloc) error {
	h.journal.add(h.name + " alloc")
	if h.onPrepareAlloc == nil {
		return nil
	}
	return h.onPrepareAlloc()
}

func (h *recordingHook) prepareTask(ctx context.Context, a *attempt) error {
	h.journal.add(fmt.Sprintf("%s task#%d", h.name, a.number))
	if h.onPrepareTask == nil {
		return nil
	}
	return h.onPrepareTask(ctx, a)
}

func (h *recordingHook) taskStarted(*taskRunner) { h.journal.add(h.name + " started") }

func (h *recordingHook) release(ctx context.Context, alloc *Alloc) {
	h.journal.add(fmt.Sprintf("%s release reported=%t", h.name, h.agent.HasEnded(alloc.ID())))
	if h.onRelease != nil {
		h.onRelease(ctx)
	}
}

func (h *recordingHook) destroy(_ context.Context, alloc endedAlloc) {
	h.journal.add(fmt.Sprintf("%s destroy reported=%t", h.name, h.agent.HasEnded(alloc.ID())))
}

// recordingHooks returns the hooks "one" and "two", which share a journal.
func (n *node) recordingHooks() (one, two *recordingHook, j *journal) {
	j = &journal{}
	return &recordingHook{name: "one", journal: j, agent: n.agent}, &recordingHook{name: "two", journal: j, agent: n.agent}, j
}

// withHooks adds hooks after a runner's own.
func withHooks(r *Runner, hooks ...hook) *Runner {
	for _, h := range hooks {
		r.hooks.entries = append(r.hooks.entries, hookEntry{hook: h})
	}
	return r
}

var restartAfterOneSecond = block("restart", "attempts = 5", `delay = "1s"`)

// restartJitter is the most by which a restart after one second can be late.
const restartJitter = time.Second / 4

func TestHooksPrepareInOrderAndCleanUpInReverse(t *testing.T) {
	test(t, func(n *node) {
		one, two, j := n.recordingHooks()
		r := n.run(withHooks(New(n.config, n.alloc("service", restartAfterOneSecond, task("main"))), one, two))
		wantList(n.t, "the first attempt", j.take(), "one alloc", "one task#1", "two alloc", "two task#1", "one started", "two started")

		r.exit("main", 1)
		n.advance(time.Second + restartJitter)
		wantList(n.t, "the second attempt", j.take(), "one task#2", "two task#2", "one started", "two started")

		r.stop()
		wantList(n.t, "the end", j.take(),
			"two release reported=false", "one release reported=false", "two destroy reported=true", "one destroy reported=true")
	})
}

func TestTasksThatStartTogetherPrepareTheAllocOnce(t *testing.T) {
	test(t, func(n *node) {
		one, _, j := n.recordingHooks()
		n.run(withHooks(New(n.config, n.alloc("service", task("a"), task("b"), task("c"))), one))

		calls := slices.DeleteFunc(j.take(), func(call string) bool { return call == "one started" })
		wantList(n.t, "the calls", calls, "one alloc", "one task#1", "one task#1", "one task#1")
	})
}

func TestARestoredAllocIsAdoptedAndNotPreparedAgain(t *testing.T) {
	test(t, func(n *node) {
		one, two, j := n.recordingHooks()
		r := n.run(withHooks(New(n.config, n.alloc("service", restartAfterOneSecond, task("main"))), one, two))
		pid := r.status().Tasks[0].Pid
		j.take()

		r = n.run(withHooks(r.restored(), one, two))
		wantList(n.t, "after the agent's restart", j.take(), "one restore", "two restore", "one started", "two started")
		n.wantCalls("start", "main#1")
		if got := r.status().Tasks[0].Pid; got != pid {
			n.t.Errorf("the task has pid %d, want %d", got, pid)
		}

		// The new agent cannot know how far the last one got, so the next attempt repeats all of it.
		r.exit("main", 1)
		n.advance(time.Second + restartJitter)
		wantList(n.t, "the next attempt", j.take(), "one alloc", "one task#2", "two alloc", "two task#2", "one started", "two started")
	})
}

func TestTheNextAgentRepeatsAReleaseThatWasCutShort(t *testing.T) {
	test(t, func(n *node) {
		one, _, j := n.recordingHooks()
		one.onRelease = func(ctx context.Context) { <-ctx.Done() }
		r := n.run(withHooks(New(n.config, n.alloc("batch", task("main"))), one))
		j.take()

		r.exit("main", 0)
		r.wantState(pb.Status_running)
		next := r.restored()
		wantList(n.t, "under the first agent", j.take(), "one release reported=false")

		one.onRelease = nil
		n.run(withHooks(next, one)).wantState(pb.Status_complete)
		wantList(n.t, "under the second", j.take(), "one restore", "one release reported=false", "one destroy reported=true")
		n.wantCalls("start", "main#1")
	})
}

func TestAHooksErrorCountsAgainstTheRestartPolicy(t *testing.T) {
	test(t, func(n *node) {
		one, two, j := n.recordingHooks()
		failures := 1
		one.onPrepareAlloc = func() error {
			if failures == 0 {
				return nil
			}
			failures--
			return errors.New("the volume is busy")
		}
		r := n.run(withHooks(New(n.config, n.alloc("service", restartAfterOneSecond, task("main"))), one, two))
		wantList(n.t, "the first attempt", j.take(), "one alloc")
		r.wantState(pb.Status_pending, "the volume is busy")
		r.wantRestartIn(time.Second)
		n.wantCalls("start")

		n.advance(time.Second + restartJitter)
		wantList(n.t, "the second attempt", j.take(), "one alloc", "one task#2", "two alloc", "two task#2", "one started", "two started")
		r.wantState(pb.Status_running)
	})
}

func TestAHooksFatalErrorFailsTheAllocAndAllHooksCleanUp(t *testing.T) {
	test(t, func(n *node) {
		one, two, j := n.recordingHooks()
		one.onPrepareTask = func(context.Context, *attempt) error { return fatalError{errors.New("this node has no such device")} }
		r := n.run(withHooks(New(n.config, n.alloc("service", restartAfterOneSecond, task("main"))), one, two))

		r.wantState(pb.Status_failed, "this node has no such device")
		if state := r.status().Tasks[0].State; state != pb.TaskStatus_unstartable {
			n.t.Errorf("the task is %s", state)
		}
		wantList(n.t, "the calls", j.take(), "one alloc", "one task#1",
			"two release reported=false", "one release reported=false", "two destroy reported=true", "one destroy reported=true")
		n.wantCalls("start")
	})
}

func TestASlowHookShowsInTheStatusAndIsGivenUpOnAStop(t *testing.T) {
	test(t, func(n *node) {
		one, _, _ := n.recordingHooks()
		one.onPrepareTask = func(ctx context.Context, a *attempt) error {
			a.setWaiting("attaching the volume")
			<-ctx.Done()
			return ctx.Err()
		}
		r := n.run(withHooks(New(n.config, n.alloc("service", task("main"))), one))
		r.wantState(pb.Status_no_state)

		n.advance(slowStart)
		r.wantState(pb.Status_pending, "attaching the volume")

		r.stop()
		r.wantState(pb.Status_stopped)
		n.wantCalls("start")
	})
}

func TestANodeRefusesWhatItDoesNotOffer(t *testing.T) {
	for name, c := range map[string]struct{ task, cause string }{
		"a driver that it lacks": {
			block(`task "main"`, `driver = "exec"`, `config { command = "work" }`),
			"this node does not offer the exec driver",
		},
		"a privileged container": {
			block(`task "main"`, `driver = "docker"`, block("config", `image = "work"`, "privileged = true")),
			"privileged needs a node with --allow privileged",
		},
	} {
		t.Run(name, func(t *testing.T) {
			test(t, func(n *node) {
				// A restored runner also asks the driver for the task.
				n.run(Restore(n.config, n.alloc("service", c.task), nil)).wantState(pb.Status_failed, c.cause)
				n.wantCalls("prepare")
			})
		})
	}
}

// path returns a path in an alloc's directory.
func (n *node) path(allocID, name string) string {
	return filepath.Join(string(n.config.dir(allocID)), name)
}

// write writes a file in the directory of the alloc "aa".
func (n *node) write(name, content string) {
	n.t.Helper()
	expect.NoError(n.t, os.WriteFile(n.path("aa", name), []byte(content), 0o644))
}

// wantFile checks a file's content. An empty one stands for no file.
func (n *node) wantFile(allocID, name, want string) {
	n.t.Helper()
	if got, _ := os.ReadFile(n.path(allocID, name)); string(got) != want {
		n.t.Errorf("%s holds %q, want %q", name, got, want)
	}
}

func templateBlock(data, destination string, settings ...string) string {
	return block("template", append(settings, fmt.Sprintf("data = %q", data), fmt.Sprintf("destination = %q", destination))...)
}

func TestATasksFilesAreInPlaceBeforeItsDriverPrepares(t *testing.T) {
	test(t, func(n *node) {
		n.driver.OnPrepare = func(_ context.Context, given *driver.Task, _ func(string)) error {
			n.wantFile("aa", "main/local/input", "the payload")
			n.wantFile("aa", "main/secrets/env", "TOKEN=hush-hush")
			expect.Contains(n.t, given.Expand("TOKEN=${TOKEN}"), "TOKEN=hush-hush")
			return nil
		}
		alloc := n.alloc("batch", task("main", templateBlock("TOKEN=hush-hush", "secrets/env", "env = true")))
		alloc.Group.Tasks[0].PayloadFile = "input"
		alloc.Run = &pb.RunInput{Payload: []byte("the payload")}
		r := n.start(alloc)
		n.wantCalls("prepare", "main")

		// The secrets are still there when the output is read, and are gone after that.
		n.write("alloc/logs/main.stdout.0", "the token is hush-hush\n")
		r.exit("main", 0)
		expect.Contains(n.t, r.status().Output, "the token is ${TOKEN}")
		n.wantFile("aa", "main/secrets/env", "")
		n.wantFile("aa", "main/local/input", "the payload")
	})
}

func TestADriversErrorShowsNoSecret(t *testing.T) {
	test(t, func(n *node) {
		n.driver.OnPrepare = func(context.Context, *driver.Task, func(string)) error {
			return errors.New("the password hush-hush is wrong")
		}
		r := n.start(n.alloc("service", task("main", templateBlock("TOKEN=hush-hush", "secrets/env", "env = true"))))
		r.wantState(pb.Status_pending, "the password ${TOKEN} is wrong")
	})
}

func TestInputsAreNotFetchedOrRenderedAgainAfterARestore(t *testing.T) {
	test(t, func(n *node) {
		alloc := n.alloc("service", restartAfterOneSecond, task("main",
			templateBlock("rendered", "local/conf", "once = true"),
			block("artifact", `source = "http://127.0.0.1:1/file"`)))
		// With this note from an earlier agent, the artifact's source is never asked.
		notes := n.config.dir("aa").Notes("main")
		expect.NoError(n.t, errors.Join(notes.Create(), notes.Mark(fetchedNote, 0)))
		r := n.start(alloc)
		n.wantFile("aa", "main/local/conf", "rendered")
		n.write("main/local/conf", "edited by the task")

		r = r.restartAgent()
		r.exit("main", 1)
		n.advance(time.Second + restartJitter)
		n.wantCalls("start", "main#1", "main#2")
		n.wantFile("aa", "main/local/conf", "edited by the task")
	})
}

func TestAStickyDiskPassesThroughAnAllocThatNeverStarts(t *testing.T) {
	test(t, func(n *node) {
		successor := func(id, previous string) *Alloc {
			alloc := n.alloc("service", task("main"))
			alloc.Alloc = id
			alloc.Placed.Previous = previous
			return alloc
		}
		first := n.start(successor("aa", ""))
		n.write("alloc/data/db", "shared")
		n.write("main/local/cache", "own")
		first.stop()

		second := successor("bb", "aa")
		second.Stopping = true
		n.start(second).wantState(pb.Status_stopped)

		n.start(successor("cc", "bb"))
		n.wantFile("cc", "alloc/data/db", "shared")
		n.wantFile("cc", "main/local/cache", "own")
		n.wantFile("aa", "alloc/data/db", "")
	})
}

func TestAHostVolumeIsMountedOnlyWhileTheNodeOffersIt(t *testing.T) {
	group := []string{
		block(`volume "v"`, `type = "host"`, `source = "store"`),
		container("main", block("volume_mount", `volume = "v"`, `destination = "data/${NOMAD_TASK_NAME}"`)),
	}
	test(t, func(n *node) {
		store := n.t.TempDir()
		n.offerVolume(&pb.HostVolume{Path: store, ReadOnly: true})
		r := n.start(n.alloc("service", group...))
		mounts := n.driver.Given(r.key("main")).Volumes
		if len(mounts) != 1 || mounts[0].Source != store || mounts[0].Target != "/data/main" || !mounts[0].Readonly {
			n.t.Errorf("the mounts are %v", mounts)
		}
	})
	test(t, func(n *node) {
		n.start(n.alloc("service", group...)).wantState(pb.Status_pending, `this node has no host volume "store" any more`)
	})
}

func TestABridgeComesAfterTheImageAndGoesBeforeTheRecords(t *testing.T) {
	test(t, func(n *node) {
		r := n.start(n.alloc("batch", block("network", `mode = "bridge"`), container("main")))
		r.exit("main", 0)
		calls := n.driver.Calls("prepare", "create-network", "start", "destroy-network", "forget")
		wantList(n.t, "the calls", calls, "prepare main", "create-network aa", "start main#1", "destroy-network aa", "forget main")
	})
}

func TestADriverKeepsItsRecordOfAnEndThatCouldNotBeSaved(t *testing.T) {
	test(t, func(n *node) {
		r := n.start(n.alloc("batch", container("main")))
		n.agent.locked(func() { n.agent.saveErr = errors.New("the disk is full") })
		r.exit("main", 0)
		r.wantState(pb.Status_complete)
		n.wantCalls("forget")

		r.restartAgent().wantState(pb.Status_complete)
		n.wantCalls("start", "main#1")
	})
}
