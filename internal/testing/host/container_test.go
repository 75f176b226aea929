//go:build host

package host

import (
	"fmt"
	"testing"

	"muster/internal/testing/expect"
)

const awaitGate = "echo begun; until [ -e /local/gate ]; do sleep 0.5; done; "

func batchContainer(name, script string) job {
	return job{name: name, driver: "docker", job: `type = "batch"`, group: runOnce, script: script}
}

// begin submits jobs, and waits until each has printed "begun".
func (m *machine) begin(t *testing.T, jobs ...job) {
	t.Helper()
	for _, j := range jobs {
		m.run(t, "muster run --detach "+m.file(t, j))
	}
	for _, j := range jobs {
		m.await(t, "muster logs "+j.name+" | grep begun")
	}
}

// openGate lets a container that has come to awaitGate go on, and waits for its end. It needs no agent.
func (m *machine) openGate(t *testing.T, j job) {
	t.Helper()
	m.run(t, fmt.Sprintf(`id=$(docker ps -q -f label=muster.job=%s)
		touch /proc/$(docker inspect -f '{{.State.Pid}}' $id)/root/local/gate; docker wait $id`, j.name))
}

// awaitStatus waits until what `muster status` says of a job has that text.
func (m *machine) awaitStatus(t *testing.T, j job, text string) {
	t.Helper()
	m.await(t, fmt.Sprintf(`status=$(muster status %s); echo "$status"; grep -qF %q <<<"$status"`, j.name, text))
}

func TestContainers(t *testing.T) {
	m := boot(t)
	m.install(t, currentPackage, "")
	t.Run("memory", func(t *testing.T) { testContainerMemory(t, m) })
	t.Run("output", func(t *testing.T) { testContainerOutput(t, m) })

	t.Run("the engine restarts", func(t *testing.T) {
		testInterruption(t, m, "restart", func(finish func()) {
			finish()
			m.run(t, "systemctl restart docker")
		})
	})
	t.Run("the engine restarts with no agent", func(t *testing.T) {
		testInterruption(t, m, "alone", func(finish func()) {
			m.run(t, "systemctl stop muster")
			finish()
			m.run(t, "systemctl reset-failed docker; systemctl stop docker; systemctl start docker muster")
		})
	})
	t.Run("the engine crashes with no agent", func(t *testing.T) {
		testInterruption(t, m, "crash", func(finish func()) {
			m.run(t, "systemctl stop muster")
			finish()
			m.run(t, "systemctl reset-failed docker; kill -9 $(systemctl show --value -p MainPID docker)")
			m.await(t, "docker info")
			m.run(t, "systemctl start muster")
		})
	})
	t.Run("the power fails with no agent", func(t *testing.T) {
		testInterruption(t, m, "power", func(finish func()) {
			m.run(t, "systemctl stop muster")
			finish()
			m.run(t, "sync")
			m.cutPower()
			m.powerOn(t)
		})
	})
}

func testContainerMemory(t *testing.T, m *machine) {
	m.expectKillAtLimit(t, "muster", "docker")

	unwatched := batchContainer("unwatched", awaitGate+allocate64+" | cat")
	unwatched.task = "resources {\nmemory = 32\n}"
	// Its dd holds the most memory of any task, for as long as the pipe is not read.
	greedy := batchContainer("greedy", "dd if=/dev/zero bs=64M count=1 | (head -c 1 >/dev/null; "+awaitGate+")")
	greedy.task = "resources {\nmemory = 32\nmemory_max = 2000\n}"
	m.begin(t, unwatched, greedy)
	m.run(t, "systemctl stop muster")
	m.openGate(t, unwatched)
	// This calls the host's OOM killer. To fill an emulated machine's memory would take minutes.
	m.run(t, "echo f >/proc/sysrq-trigger")
	m.await(t, "dmesg | grep 'Out of memory: Killed process .* (dd)'")
	m.openGate(t, greedy)
	m.run(t, "systemctl start muster")
	m.awaitStatus(t, unwatched, "out of memory: killed at its limit of 32 MiB")
	m.awaitStatus(t, greedy, "out of memory: killed because the host ran short")

	service := job{name: "maimed", driver: "docker", group: "restart {\ndelay = \"1h\"\n}", task: unwatched.task}
	service.script = "echo begun; " + allocate64 + "; sleep 900"
	m.begin(t, service)
	m.awaitStatus(t, service, "out of memory: killed at its limit of 32 MiB")
	m.run(t, "muster stop maimed")
}

// The lines take up more than two of the engine's files.
func testContainerOutput(t *testing.T, m *machine) {
	numbers := batchContainer("numbers", `awk 'BEGIN { for (i = 1; i <= 40000; i++) printf "%d %01000d\n", i, 0 }'`)
	m.run(t, "muster run --detach "+m.file(t, numbers))
	m.awaitStatus(t, numbers, "succeeded")
	m.run(t, "cmp <(muster logs --raw numbers | cut -d' ' -f1) <(seq 40000)")
}

// testInterruption has interrupt end the containers. Before that, it must call finish, which lets one end by itself.
func testInterruption(t *testing.T, m *machine, name string, interrupt func(finish func())) {
	const untilStopped = "trap 'exit 0' TERM; echo begun; sleep 900 & wait"
	cut := batchContainer(name+"-cut", untilStopped)
	cut.group = ""
	done := batchContainer(name+"-done", awaitGate+"true")
	service := job{name: name + "-service", driver: "docker", script: untilStopped, group: "restart {\nattempts = 0\nmode = \"fail\"\n}"}
	m.begin(t, cut, done, service)

	interrupt(func() { m.openGate(t, done) })
	m.awaitStatus(t, cut, "lost")
	m.awaitStatus(t, done, "succeeded")
	expect.Contains(t, m.await(t, "docker ps -f label=muster.job="+service.name+" --format '{{.Names}}' | grep ."), "-main-2")
	want := "begun"
	if name == "crash" || name == "power" {
		want += "\n[muster: output may have been dropped here, because the Docker engine or its host stopped]"
	}
	expectUnchanged(t, "the output of the work that was cut short", want, m.run(t, "muster logs --raw "+cut.name))
	m.run(t, "muster stop "+service.name)
}
