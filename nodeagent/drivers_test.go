package nodeagent_test

import (
	"errors"
	"slices"
	"testing"

	"github.com/jonboulle/clockwork"

	"muster/internal/testing/expect"
	"muster/nodeagent"
	"muster/nodeagent/internal/driver"
	"muster/nodeagent/internal/driver/fake"
	"muster/nodeagent/internal/driver/process"
	"muster/pb"
)

// A job file can name only the drivers that pb.Task has a config for, so the fake one takes the name docker.
const fakeDriverJob = `job "web" {
	group "app" {
		task "main" {
			driver = "docker"
			config { image = "web" }
		}
	}
}`

func TestARegisteredDriverSaysWhereItWorks(t *testing.T) {
	noHypervisor := errors.New("this host has no hypervisor")
	kind := driver.Kind{Name: "a-vm", Unconfined: true, Supported: func() error { return noHypervisor }}
	registry := driver.Registry{process.Plugin, fake.New(clockwork.NewRealClock()).Plugin(kind)}

	drivers := nodeagent.DescribeDrivers(registry)
	want := nodeagent.DriverInfo{Name: "a-vm", Unconfined: true, Unsupported: noHypervisor}
	if len(drivers) != 3 || drivers[0] != want {
		t.Errorf("the drivers are %v, want %v first of three", drivers, want)
	}
}

// The agent knows nothing of this driver but its line in the registry.
func TestARegisteredDriverIsOfferedRunAdoptedAndCleanedUp(t *testing.T) {
	leader := newFakeLeader(t)
	d := fake.New(clockwork.NewRealClock())
	registry := driver.Registry{
		process.Plugin,
		d.Plugin(driver.Kind{Name: "docker", Capabilities: driver.Capabilities{Filesystem: driver.ImageFilesystem}}),
	}
	offers := func(s *session) bool {
		info := s.hello.Info
		listed := slices.Contains(info.Drivers, "docker")
		if hasAttribute := info.Attributes["driver.docker"] != ""; hasAttribute != listed {
			t.Errorf("the node has the drivers %v, and the attributes %v", info.Drivers, info.Attributes)
		}
		return listed
	}

	// The node offers the driver only while that is available, and opens a new session to say so.
	d.SetAvailable(false)
	stop := runAgentWith(t, leader.config, leader.conn, registry, "docker")
	if offers(leader.accept()) {
		t.Error("it offers a driver that is not available")
	}
	d.SetAvailable(true)
	s := leader.accept()
	if !offers(s) {
		t.Error("it does not offer a driver that has become available")
	}

	// The task sees its directories as the driver's capabilities say.
	s.send(setOf(t, stamp(1, 1), "aa", fakeDriverJob))
	pid := s.await("aa", running).Tasks[0].Pid
	if env := d.Given(driver.Key{Alloc: "aa", Task: "main"}).Env; !slices.Contains(env, "NOMAD_TASK_DIR=/local") {
		t.Errorf("the task's variables are %q", env)
	}

	// The next agent no longer offers the driver, but still adopts and stops its task.
	stop()
	stop = runAgentWith(t, leader.config, leader.conn, registry, "raw_exec")
	s = leader.accept()
	if status := s.statuses["aa"]; offers(s) || !running(status) || status.Tasks[0].Pid != pid {
		t.Errorf("the next agent has the drivers %v, and reports %v", s.hello.Info.Drivers, status)
	}
	s.send(&pb.SetUpdate{Number: 1, Stamp: stamp(1, 2), Forget: []string{"aa"}})
	s.await("aa", (*pb.Status).Ended)
	expect.Eventually(t, "the task to be forgotten", func() bool { return len(d.Calls("forget")) > 0 })

	// With no tasks left, the driver is not opened again.
	stop()
	runAgentWith(t, leader.config, leader.conn, registry, "raw_exec")
	leader.accept()
	expect.NoError(t, registry.Sweep(leader.config.DataDir, ""))

	want := []string{"open", "start main#1", "close", "open", "forget main", "close", "sweep"}
	if got := d.Calls("open", "start", "forget", "close", "sweep"); !slices.Equal(got, want) {
		t.Errorf("the driver had the calls %q, want %q", got, want)
	}
}

func TestAPluginNeedsNoMoreThanItsKindsAndOpen(t *testing.T) {
	full := fake.New(clockwork.NewRealClock()).Plugin(driver.Kind{Name: "docker"})
	registry := driver.Registry{{Kinds: full.Kinds, Open: full.Open}}
	for _, offered := range [][]string{nil, {"docker"}} {
		set, err := registry.Open(driver.Config{DataDir: t.TempDir()}, offered)
		expect.NoError(t, err)
		set.Close()
	}
	expect.NoError(t, registry.Sweep(t.TempDir(), ""))
}
