package drivertest

import (
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"

	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
	"muster/pb"
)

// noSecondChance is the policy of a group whose first failure fails its deployment.
const noSecondChance = "restart {\nattempts = 0\nmode = \"fail\"\n}\nreschedule {\nattempts = 0\nunlimited = false\n}\n"

// wildcardOf returns the alloc's port "http" on every address.
func wildcardOf(a *pb.Alloc) string {
	_, port, _ := net.SplitHostPort(a.Ports["http"])
	return ":" + port
}

// awaitSuccessor waits until an alloc has been declined for its port, and another runs its first task.
func (j *job) awaitSuccessor(old *pb.Alloc) {
	j.t.Helper()
	next := j.awaitAlloc("another alloc", func(a *pb.Alloc) bool { return a.Id != old.Id && a.Tasks != nil && a.Tasks[0].Pid != 0 })
	if next.Ports["http"] == old.Ports["http"] {
		j.t.Errorf("it was given %s again", next.Ports["http"])
	}
	j.Run("alloc", "status", old.Id).Exits(0, "stopped", "another program holds port "+wildcardOf(old)[1:])
}

func (j *job) awaitDeployed() {
	j.t.Helper()
	j.AwaitJob(j.name, "its deployment to succeed", func(s *pb.JobStatus) bool { return s.Deployment.GetState() == pb.Deployment_succeeded })
}

func testPortTakenBeforeStart(t *testing.T, c *rig.Cluster, driver string) {
	server := webTask(driver, checkedService("http", onHTTPPort))
	server.script = "echo started; " + server.script
	prestart := task{name: "init", driver: rawExec, script: untilTold("go"), settings: `lifecycle { hook = "prestart" }`}
	j := newJob(t, c, "service", httpPort+noSecondChance, prestart, server).submitDetached()

	first := j.awaitRunning()
	c.Engine.Hold("udp", first.Ports["http"])
	j.tell("init", "go")
	j.awaitSuccessor(first)
	if logs := j.Run("logs", first.Id, "--raw").Exits(0).Stdout; logs != "" {
		t.Errorf("the task was handed the port, and said %q", logs)
	}
	j.tell("init", "go")
	j.awaitDeployed()
	j.stop()
}

// hostNetwork has a task use the host's network, where no driver holds its ports for it.
func hostNetwork(t task) task {
	if t.driver == docker {
		t.config = `network_mode = "host"`
	}
	return t
}

// testPortTakenAfterStart has a task that runs on with no listener, so that only its check can tell.
func testPortTakenAfterStart(t *testing.T, c *rig.Cluster, driver string) {
	script := "trap exit TERM; " + untilTold("listen") + httpScript("$NOMAD_ADDR_http", "hello")
	server := hostNetwork(task{driver: driver, script: script, settings: checkedService("tcp", onHTTPPort)})
	j := newJob(t, c, "service", httpPort+noSecondChance, server).submitDetached()

	first := j.awaitRunning()
	if c.Engine != nil {
		c.Engine.Hold("tcp", wildcardOf(first))
	} else {
		listener, err := net.Listen("tcp", first.Ports["http"])
		expect.NoError(t, err)
		defer listener.Close()
	}
	j.awaitSuccessor(first)
	if state := j.Job(j.name).Deployment.GetState(); state != pb.Deployment_running {
		t.Fatalf("with no task listening, the deployment is %s", state)
	}
	j.tell("main", "listen")
	j.awaitDeployed()
	j.stop()
}

var staticPortsTaken atomic.Int32

func nextStaticPort() int32 { return 9000 + staticPortsTaken.Add(1) }

func testStaticPortHeld(t *testing.T, c *rig.Cluster, driver string) {
	port := nextStaticPort()
	holder := c.Engine.Hold("tcp", fmt.Sprint(":", port))
	group := fmt.Sprintf("network {\nport \"http\" { static = %d }\n}\n", port)
	cause := fmt.Sprintf("another program holds port %d (http)", port)

	exits := task{driver: driver, script: "busybox httpd -f -p $NOMAD_PORT_http", config: profileOf(driver).portConfig}
	j := newJob(t, c, "service", group+noSecondChance+checkedService("tcp", onHTTPPort), exits).submitDetached()
	j.awaitAlloc("a failure", func(a *pb.Alloc) bool { return a.State == pb.Alloc_failed && strings.Contains(a.Cause, cause) })
	j.stop()

	stays := hostNetwork(webTask(driver, checkedService("tcp", onHTTPPort)))
	stays.script = untilTold("listen") + stays.script
	j = newJob(t, c, "service", group, stays).submitDetached()
	j.awaitCause(cause)
	if j.instance().Healthy {
		t.Error("the other program has passed its check")
	}
	expect.NoError(t, holder.Close())
	j.tell("main", "listen")
	j.awaitDeployed()
	j.stop()
}

func testRunLosesPort(t *testing.T, c *rig.Cluster) {
	policy := "restart {\nattempts = 1\ndelay = \"1h\"\ninterval = \"24h\"\n}\nreschedule {\nattempts = 0\nunlimited = false\n}"
	j := newJob(t, c, "batch", httpPort+policy, task{driver: rawExec, script: untilTold("bind") + "busybox httpd -p $NOMAD_PORT_http"})
	first := j.submitDetached().awaitRunning()
	c.Engine.Hold("tcp", first.Ports["http"])
	j.tell("main", "bind")
	j.awaitSuccessor(first)
	j.tell("main", "bind")
	expect.Eventually(t, "the run to succeed", func() bool { return strings.Contains(j.Run("runs", j.name).Stdout, "succeeded") })
}

// testDelegatedListener plays the daemon that a task asks to listen for it, as `docker run -p` does.
func testDelegatedListener(t *testing.T, c *rig.Cluster) {
	dir := rig.TempDir(t)
	script := "cd " + dir + `; trap 'touch stop; until [ -e stopped ]; do sleep 0.1; done; exit' TERM
		if [ -e stopped ]; then echo again; else echo first; fi; sleep 900 & wait`
	client := task{driver: rawExec, script: script, settings: `kill_timeout = "30s"` + checkedService("tcp", onHTTPPort)}
	j := newJob(t, c, "service", httpPort+noSecondChance, client).submitDetached()

	first := j.awaitRunning()
	j.awaitLog("first")
	listener := c.Engine.Hold("tcp", first.Ports["http"])
	expect.Eventually(t, "the task to be stopped", func() bool {
		_, err := os.Stat(filepath.Join(dir, "stop"))
		return err == nil
	})
	expect.NoError(t, listener.Close())
	expect.NoError(t, os.WriteFile(filepath.Join(dir, "stopped"), nil, 0o644))
	j.awaitLog("again")
	c.Engine.Hold("tcp", first.Ports["http"])
	if a := j.awaitHealthy(); a.Id != first.Id {
		t.Errorf("it has moved to alloc %s", a.Id)
	}
	j.stop()
}

func TestANodeWithFewFreePorts(t *testing.T) {
	t.Parallel()
	c := rig.StartWithEngine(t, 1)
	var free []string
	for port := pb.FirstDynamicPort; port <= pb.LastDynamicPort; port++ {
		switch {
		case port%2000 == 7:
			free = append(free, fmt.Sprint(":", port))
		case port%2 == 0:
			c.Engine.Hold("tcp", fmt.Sprint(":", port))
		default:
			c.Engine.Hold("udp", fmt.Sprint(c.Nodes[0].Host, ":", port))
		}
	}

	runBatch(t, c, httpPort, task{driver: rawExec, script: "true"}).Exits(0)
	for _, driver := range drivers {
		j := runService(t, c, httpPort+noSecondChance, webTask(driver.name, checkedService("http", onHTTPPort)))
		if a := j.awaitRunning(); !slices.Contains(free, wildcardOf(a)) {
			t.Errorf("%s was given %s", driver.name, a.Ports["http"])
		}
	}
}

func TestAnOrdinaryUsersNodeTellsItsListenersFromOthers(t *testing.T) {
	t.Parallel()
	needRoot(t)
	const nobody = 65534
	c := rig.Empty(t)
	n := c.Next()
	n.User = &syscall.Credential{Uid: nobody, Gid: nobody}
	expect.NoError(t, os.Chown(n.Dir, nobody, nobody))
	n.Start()

	// This server leaves the task's session and its parent.
	daemon := task{driver: rawExec, script: "busybox httpd -p $NOMAD_ADDR_http; " + idleScript, settings: checkedService("tcp", onHTTPPort)}
	if a := runService(t, c, httpPort, daemon).awaitRunning(); a.Tasks[0].Restarts > 0 {
		t.Errorf("its own listener was taken for another's: %v", a.Tasks)
	}
	testPortTakenAfterStart(t, c, rawExec)
}
