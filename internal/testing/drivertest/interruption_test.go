package drivertest

import (
	"fmt"
	"net/http"
	"strings"
	"syscall"
	"testing"

	"github.com/moby/moby/client"

	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
	"muster/pb"
)

// interruption is a node with work for its engine to cut short, and work that ends before that.
type interruption struct {
	t        *testing.T
	engine   *rig.Engine
	node     *rig.Node
	cut      []*job // these exit when they are told to stop
	finished map[*job]int32
	service  *job
	allocs   map[*job]*pb.Alloc
}

func newInterruption(t *testing.T, engineFlags ...string) *interruption {
	e := rig.NewEngine(t)
	e.Flags = engineFlags
	e.Start()
	c := e.Cluster(1)
	s := &interruption{t: t, engine: e, node: c.Nodes[0], finished: map[*job]int32{}, allocs: map[*job]*pb.Alloc{}}
	submit := func(jobType, group, script string) *job {
		main := task{driver: docker, script: script}
		if jobType == "batch" {
			main.config = `network_mode = "none"` // which is quicker to start
		}
		j := newJob(t, c, jobType, group, main)
		s.allocs[j.submitDetached()] = nil
		return j
	}

	const retries = "restart {\nattempts = 5\ndelay = \"0s\"\n}"
	for _, code := range []int32{0, 143} {
		s.cut = append(s.cut, submit("batch", retries, fmt.Sprintf("trap 'exit %d' TERM; echo begun; sleep 900 & wait", code)))
	}
	for _, code := range []int32{0, 255} {
		s.finished[submit("batch", "", "echo begun; "+awaitFile("gate")+fmt.Sprint("exit ", code))] = code
	}
	const bridgeAndNoRetries = "network {\nmode = \"bridge\"\n}\nrestart {\nattempts = 0\nmode = \"fail\"\n}"
	s.service = submit("service", bridgeAndNoRetries, "trap 'exit 1' TERM; echo begun; sleep 900 & wait")
	for j := range s.allocs {
		j.awaitLog("begun")
		s.allocs[j] = j.awaitRunning()
	}
	return s
}

// finish lets the work that is to end by itself do so.
func (s *interruption) finish() {
	for j := range s.finished {
		touch(s.t, s.node, s.allocs[j], "gate")
		expect.Eventually(s.t, "the work to end", func() bool { return !rig.Alive(pid(s.allocs[j])) })
	}
}

// awaitNoticed waits until the engine lists the work that has ended by itself as ended.
func (s *interruption) awaitNoticed() {
	expect.Eventually(s.t, "the engine to notice", func() bool {
		running, err := s.engine.Client.ContainerList(s.t.Context(), client.ContainerListOptions{})
		return err == nil && len(running.Items) == len(s.cut)+2 // the service has two
	})
}

func (s *interruption) killKeeper() {
	keeper := s.node.Keeper()
	if keeper == 0 {
		s.t.Fatal("the keeper has not stayed for the containers")
	}
	expect.NoError(s.t, syscall.Kill(keeper, syscall.SIGKILL))
	expect.Eventually(s.t, "the keeper's end", func() bool { return !rig.Alive(keeper) })
}

// awaitEnd returns the job's first alloc once that has ended.
func (s *interruption) awaitEnd(j *job) *pb.Alloc {
	return j.awaitAlloc("its end", func(a *pb.Alloc) bool {
		return a.Id == s.allocs[j].Id && a.State != pb.Alloc_running
	})
}

func (s *interruption) expectLost() {
	for _, j := range s.cut {
		a := s.awaitEnd(j)
		status := j.AwaitJob(j.name, "the run's end", func(s *pb.JobStatus) bool { return !s.Runs[0].Live() })
		printed := strings.TrimSuffix(j.logs(), engineStoppedMark) // An engine that was killed may have held more.
		if a.State != pb.Alloc_lost || status.Runs[0].State != pb.Run_lost || printed != "begun\n" {
			s.t.Errorf("work that was cut short has printed %q, and is %s", j.logs(), status)
		}
	}
}

func (s *interruption) expectResults() {
	for j, code := range s.finished {
		a := s.awaitEnd(j)
		if got := a.Tasks[0].ExitCode; got == nil || *got != code || a.State == pb.Alloc_lost {
			s.t.Errorf("work that exited with %d is %s", code, a)
		}
	}
}

// expectServiceBack relies on the service having no restarts to spend.
func (s *interruption) expectServiceBack() {
	before := s.allocs[s.service]
	a := s.service.awaitAlloc("a restart", func(a *pb.Alloc) bool {
		return a.Id == before.Id && (a.State == pb.Alloc_failed || pid(a) != 0 && pid(a) != pid(before))
	})
	if a.State != pb.Alloc_running {
		s.t.Errorf("the service is %s", a)
	}
}

func TestAContainerThatItsEngineEndsIsLost(t *testing.T) {
	t.Parallel()
	for name, story := range map[string]func(*interruption){
		"a shutdown": func(s *interruption) {
			s.finish()
			s.awaitNoticed()
			s.engine.Stop()
			s.expectLost()
			s.engine.Start()
		},
		"a shutdown with no agent": func(s *interruption) {
			s.node.Stop()
			s.finish()
			s.awaitNoticed()
			s.engine.Stop()
			s.engine.Start()
			s.node.Start()
		},
		"a crash": func(s *interruption) {
			s.finish()
			s.expectResults()
			s.engine.Daemon.Kill()
			s.engine.Start()
		},
		"a power cut with no agent": func(s *interruption) {
			s.node.Stop()
			s.finish()
			s.awaitNoticed()
			s.engine.CutPower()
			s.engine.Start()
			s.node.Start()
		},
		"docker stop with no agent and no keeper": func(s *interruption) {
			s.node.Stop()
			s.killKeeper()
			s.finish()
			s.awaitNoticed()
			for _, c := range s.engine.Containers() {
				_, err := s.engine.Client.ContainerStop(s.t.Context(), c.ID, client.ContainerStopOptions{})
				expect.NoError(s.t, err)
			}
			s.node.Start()
		},
	} {
		parallel(t, name, func(t *testing.T) {
			s := newInterruption(t)
			story(s)
			s.expectLost()
			s.expectResults()
			s.expectServiceBack()
		})
	}
}

func TestAContainerIsLostIfNothingSawWhetherItsEngineEndedIt(t *testing.T) {
	t.Parallel()
	s := newInterruption(t)
	s.node.Stop()
	s.killKeeper()
	s.finish()
	s.engine.Stop()
	s.engine.Start()
	s.node.Start()
	s.expectLost()
	s.expectServiceBack()
}

func TestAContainerThatOutlivesItsEngineKeepsItsResult(t *testing.T) {
	t.Parallel()
	s := newInterruption(t, "--live-restore")
	for j, code := range s.finished {
		if code != 0 { // An engine also makes that code up.
			delete(s.finished, j)
		}
	}
	s.engine.Stop()
	s.finish()
	s.engine.Start()
	s.expectResults()
	if now := s.service.awaitRunning(); pid(now) != pid(s.allocs[s.service]) {
		t.Errorf("the service was restarted: %s", now)
	}
}

func TestAContainerKeepsItsResultIfTheEngineForbidsItsEvents(t *testing.T) {
	t.Parallel()
	e := rig.NewEngine(t)
	e.Start()
	front := newVersionedEngine(e, "1.41")
	e.Interpose(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if strings.HasSuffix(r.URL.Path, "/events") {
			http.Error(w, "forbidden", http.StatusForbidden)
			return
		}
		front.ServeHTTP(w, r)
	}))
	c := e.Cluster(1)
	for _, script := range []string{"exit 3", "sleep 0.5; exit 3"} {
		runBatch(t, c, "", task{driver: docker, script: script}).Exits(3)
	}
}
