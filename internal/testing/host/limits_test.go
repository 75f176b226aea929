//go:build host

package host

import (
	"fmt"
	"strings"
	"sync/atomic"
	"testing"

	"muster/internal/testing/expect"
)

const (
	runOnce    = "restart {\nattempts = 0\n}\nreschedule {\nattempts = 0\n}"
	allocate64 = "dd if=/dev/zero of=/dev/null count=1 bs=64M"
)

// limitedJob returns a service whose process has the command line `sleep SECONDS`. wantLimits is what it must get.
func limitedJob(name, driver string, seconds int) job {
	return job{
		name: name, driver: driver, script: fmt.Sprint("exec sleep ", seconds),
		task: "resources {\ncpu = 500\nmemory = 32\nmemory_max = 48\n}",
	}
}

// wantLimits are memory.max, memory.low, its parent's memory.low, cpu.weight and oom_score_adj.
var wantLimits = fmt.Sprint(48<<20, 32<<20, 32<<20, 50, 900)

// findSleep is a script that sets pid and group to those of the process `sleep SECONDS`.
func findSleep(seconds int) string {
	return fmt.Sprintf(`pid=$(pgrep -fx 'sleep %d'); group=/sys/fs/cgroup$(cut -d: -f3 /proc/$pid/cgroup); `, seconds)
}

// expectLimits checks the only limitedJob of a node, and returns its pid and group.
func (m *machine) expectLimits(t *testing.T, seconds int) (place string) {
	t.Helper()
	return m.await(t, findSleep(seconds)+`
		got=$(echo $(cat $group/{memory.max,memory.low,../memory.low,cpu.weight} /proc/$pid/oom_score_adj))
		[ "$got" = "`+wantLimits+`" ] || { echo "$got"; false; }
		[ $(cat $group/pids.max) -lt $(cat $group/../pids.max) ]
		[ $(cat $group/../pids.max) -lt $(cat /proc/sys/kernel/threads-max) ]
		echo $pid $group`)
}

// lastPipeline gives each run a job of its own, since a job that is unchanged does not run again.
var lastPipeline atomic.Int32

// expectKillAtLimit checks that a pipeline fails for its first command's memory. muster is how the node's commands are run.
func (m *machine) expectKillAtLimit(t *testing.T, muster, driver string) {
	t.Helper()
	pipeline := job{
		name: fmt.Sprint("pipeline-", lastPipeline.Add(1)), driver: driver, job: `type = "batch"`, group: runOnce,
		task: "resources {\nmemory = 32\n}", script: allocate64 + " | cat",
	}
	output, code := m.try(t, muster+" run "+m.file(t, pipeline))
	if code == 0 {
		t.Error("the run has succeeded")
	}
	expect.Contains(t, output, "out of memory: killed at its limit of 32 MiB")
}

func expectUnchanged(t *testing.T, what, before, after string) {
	t.Helper()
	if after != before {
		t.Errorf("%s has changed from %q to %q", what, before, after)
	}
}

func TestLimits(t *testing.T) {
	m := boot(t)
	m.install(t, releasedPackage, "")
	t.Run("tasks of the last release stay where they are", func(t *testing.T) { testAdoptionInPlace(t, m) })
	t.Run("root", func(t *testing.T) { testLimitsAsRoot(t, m) })
	t.Run("the host runs short", func(t *testing.T) { testHostRunsShort(t, m) })
}

// Each subtest has a node of its own, and the packaged unit never starts.
func TestDelegation(t *testing.T) {
	m := boot(t)
	m.run(t, "dpkg --install "+currentPackage)
	t.Run("User and Delegate", func(t *testing.T) { testLimitsAsUser(t, m, "plain", 7600, "") })
	t.Run("User and DelegateSubgroup", func(t *testing.T) { testLimitsAsUser(t, m, "subgroup", 7700, "DelegateSubgroup=agent") })
	t.Run("a user's own systemd", func(t *testing.T) { testLimitsUnderUserManager(t, m) })
	t.Run("a container", func(t *testing.T) { testLimitsInContainer(t, m) })
}

func testAdoptionInPlace(t *testing.T, m *machine) {
	m.submit(t, limitedJob("old", "raw_exec", 7500))
	place := findSleep(7500) + "echo $pid $group $(cat $group/memory.max)"
	before := m.run(t, place)

	m.run(t, "dpkg --force-confold --install "+currentPackage)
	m.awaitNode(t)
	m.run(t, "muster exec old -- true")
	expectUnchanged(t, "the task", before, m.run(t, place))

	m.run(t, "muster stop old")
	m.await(t, `! ls -d /sys/fs/cgroup/muster-* | grep -v '\.scope$'`)
}

func testLimitsAsRoot(t *testing.T, m *machine) {
	m.expectKillAtLimit(t, "muster", "raw_exec")
	m.expectKillAtLimit(t, "muster", "exec")

	m.submit(t, limitedJob("limited", "exec", 7501))
	before := m.expectLimits(t, 7501)
	m.await(t, findSleep(7501)+fmt.Sprintf(`scope=$(basename $(realpath $group/../..))
		[ $(systemctl show --value -p Delegate $scope) = yes ]
		[ $(cat /sys/fs/cgroup/$scope/memory.low) = %d ]`, 32<<20))

	m.run(t, "systemctl daemon-reload; systemctl restart muster")
	m.awaitNode(t)
	expectUnchanged(t, "the task", before, m.expectLimits(t, 7501))

	// The next keeper joins the scope that the task has kept alive.
	const keeper = "$(pgrep -x muster-keeper)"
	m.run(t, "kill -9 "+keeper)
	m.expectKillAtLimit(t, "muster", "raw_exec")
	m.run(t, "grep '.scope/supervisor$' /proc/"+keeper+"/cgroup")
	expectUnchanged(t, "the task", before, m.expectLimits(t, 7501))
	m.run(t, "muster stop limited")
}

// The scope of the tasks and their keeper stands in for the host, whose memory would take minutes to fill.
func testHostRunsShort(t *testing.T, m *machine) {
	const limitScope = "systemctl set-property --runtime $(basename /sys/fs/cgroup/muster-*.scope) MemoryMax="
	m.run(t, limitScope+"100M")
	defer m.run(t, limitScope+"infinity")

	const helpers = "systemctl show -p MainPID muster; pgrep -x muster-keeper; pgrep -x dockerd"
	before := m.run(t, helpers)
	greedy := job{
		name: "greedy", driver: "raw_exec", job: `type = "batch"`, group: runOnce,
		task: "resources {\nmemory = 32\nmemory_max = 2000\n}", script: "tail /dev/zero | cat",
	}
	output, _ := m.try(t, "muster run "+m.file(t, greedy))
	expect.Contains(t, output, "out of memory: killed because the host ran short")
	expectUnchanged(t, "the agent, the keeper or the engine", before, m.run(t, helpers))
}

// agentArgs are those of a node of its own, which listens on port.
func agentArgs(port int) string {
	return fmt.Sprintf("agent --name other --allow raw_exec --disable-driver docker --listen 127.0.0.1:%d", port)
}

// expectWorkingLimits waits for a node, checks its limits, and leaves a limitedJob running, whose pid and group it returns.
func (m *machine) expectWorkingLimits(t *testing.T, muster string, seconds int) (place string) {
	t.Helper()
	if status := m.await(t, muster+" node status other | grep -z ready | tr -d '\\0' | grep ."); strings.Contains(status, "not enforced") {
		t.Fatal(status)
	}
	m.expectKillAtLimit(t, muster, "raw_exec")
	m.run(t, muster+" run "+m.file(t, limitedJob("limited", "raw_exec", seconds)))
	m.run(t, muster+" exec limited -- true")
	return m.expectLimits(t, seconds)
}

func testLimitsAsUser(t *testing.T, m *machine, unit string, port int, setting string) {
	m.write(t, "/etc/systemd/system/"+unit+".service", fmt.Sprintf(`[Service]
ExecStart=/usr/bin/muster %s --data-dir /var/lib/%[2]s
StateDirectory=%[2]s
User=daemon
Delegate=yes
KillMode=process
Restart=on-failure
RestartSec=2
%s
`, agentArgs(port), unit, setting))
	m.run(t, "systemctl daemon-reload; systemctl start "+unit)
	muster := "MUSTER_DATA_DIR=/var/lib/" + unit + " muster"
	defer func() {
		if t.Failed() {
			t.Log(m.run(t, "journalctl --no-pager -u "+unit+"; cat /var/lib/"+unit+"/keeper.log"))
		}
	}()
	before := m.expectWorkingLimits(t, muster, port)
	expect.Contains(t, before, "/system.slice/"+unit+".service/")

	for _, restart := range []string{"systemctl restart ", "systemctl kill --kill-whom=main --signal=KILL "} {
		m.run(t, restart+unit)
		m.await(t, muster+" exec limited -- true")
		expectUnchanged(t, "the task", before, m.expectLimits(t, port))
	}
	m.expectKillAtLimit(t, muster, "raw_exec")

	// Where systemd can start the agent beside the tasks, their limits never lapse.
	_, code := m.try(t, "systemctl stop "+unit+"; "+findSleep(port)+"cat $group/memory.max")
	if kept := code == 0; kept != (setting != "") {
		t.Errorf("with no agent, a task has its limits: %t", kept)
	}
	m.run(t, "systemctl start "+unit)
	m.await(t, muster+" stop limited")
	m.run(t, "systemctl stop "+unit)
}

func testLimitsUnderUserManager(t *testing.T, m *machine) {
	const port = 7800
	m.run(t, `useradd --uid 1500 --create-home someone; install -d -o someone /run/user/1500
		mkdir -p /etc/systemd/system/user@1500.service.d /home/someone/.config/systemd/user/default.target.wants
		printf '[Service]\nEnvironment=XDG_RUNTIME_DIR=/run/user/1500\n' > /etc/systemd/system/user@1500.service.d/runtime.conf`)
	m.write(t, "/home/someone/.config/systemd/user/node.service",
		"[Service]\nExecStart=/usr/bin/muster "+agentArgs(port)+" --data-dir /home/someone/data\n")
	m.run(t, `ln -s ../node.service /home/someone/.config/systemd/user/default.target.wants/
		systemctl daemon-reload; systemctl start user@1500`)

	const muster = "MUSTER_DATA_DIR=/home/someone/data muster"
	expect.Contains(t, m.expectWorkingLimits(t, muster, port), "/user@1500.service/muster-", ".scope/")
	m.run(t, muster+" stop limited; systemctl stop user@1500")
}

func testLimitsInContainer(t *testing.T, m *machine) {
	const port = 7900
	m.run(t, "tar -c -C /srv/busybox . | docker import - "+containerImage)
	m.run(t, "docker run --detach --name node --privileged --cgroupns private --memory 600m --env MUSTER_DATA_DIR=/data "+
		"--volume /root:/root --volume /usr/bin/muster:/muster "+containerImage+" /muster "+agentArgs(port))
	const muster = "docker exec -i node /muster"
	expect.Contains(t, m.expectWorkingLimits(t, muster, port), "/docker-")
	expect.Contains(t, m.run(t, muster+" node status other"), "/400 MiB")
	m.run(t, "docker rm --force node")
}
