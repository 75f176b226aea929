package drivertest

import (
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/creack/pty"

	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
	"muster/pb"
)

// conformance is what every driver must do. Each case is given the driver's name.
var conformance = map[string]func(*testing.T, *rig.Cluster, string){
	"a result, output and environment": testResultAndOutput,
	"a burst of output":                testBurstOfOutput,
	"a missing program":                testMissingProgram,
	"a restart":                        testRestart,
	"a stop":                           testStop,
	"a signal":                         testSignal,
	"the memory limit":                 testMemoryLimit,
	"a child out of memory":            testChildOutOfMemory,
	"shares of the host":               testShares,
	"the OOM score":                    testOOMScore,
	"a user and cores":                 testUserAndCores,
	"a login":                          testLogin,
	"optional meta":                    testOptionalMeta,
	"a command from a file":            testCommandIsMadeExecutable,
	"directories":                      testDirectories,
	"commands":                         testCommands,
	"a terminal":                       testTerminal,
	"script checks":                    testScriptChecks,
	"a port and usage":                 testPortAndUsage,
	"the lifecycle order":              testLifecycleOrder,
}

func TestConformance(t *testing.T) {
	t.Parallel()
	c := rig.StartWithEngine(t, 1)
	for _, driver := range drivers {
		for name, test := range conformance {
			parallel(t, driver.name+"/"+name, func(t *testing.T) { test(t, c, driver.name) })
		}
	}
}

func testResultAndOutput(t *testing.T, c *rig.Cluster, driver string) {
	r := runBatch(t, c, "", task{
		driver: driver, settings: "env {\nGREETING = \"héllo ${NOMAD_TASK_NAME}\"\n}",
		script: `echo "$GREETING, $MUSTER_GROUP_NAME$DOCKER_HOST"; echo trouble >&2; printf 'no end'; exit 3`,
	}).Exits(3)
	if r.Stdout != "héllo main, app\nno end\n" || !strings.Contains(r.Stderr, "trouble\n") {
		t.Errorf("it printed %q and said %q", r.Stdout, r.Stderr)
	}
}

func testMissingProgram(t *testing.T, c *rig.Cluster, driver string) {
	runBatch(t, c, "", task{driver: driver, config: `command = "no-such-program"`}).Exits(125, "no-such-program", "not found")
}

func testRestart(t *testing.T, c *rig.Cluster, driver string) {
	r := runBatch(t, c, "restart {\nattempts = 2\ndelay = \"0s\"\n}", task{
		driver: driver,
		script: `echo $MUSTER_ATTEMPT >> $NOMAD_TASK_DIR/tries; [ $MUSTER_ATTEMPT = 3 ] && cat $NOMAD_TASK_DIR/tries`,
	}).Exits(0)
	if r.Stdout != "1\n2\n3\n" {
		t.Errorf("the attempts were %q", r.Stdout)
	}
}

func testStop(t *testing.T, c *rig.Cluster, driver string) {
	j := runService(t, c, "", task{
		name: "deaf", driver: driver, settings: `kill_timeout = "100ms"`, script: `trap '' INT TERM; echo deaf; sleep 900`,
	}, task{
		name: "polite", driver: driver, settings: "kill_signal = \"SIGUSR2\"\nkill_timeout = \"30s\"",
		script: `trap 'echo farewell; exit' USR2; echo polite; sleep 900 & wait`,
	})
	j.awaitLog("deaf")
	j.awaitLog("polite")
	a := j.awaitRunning()
	j.stop()
	expect.Contains(t, j.logs(), "farewell")
	for _, task := range a.Tasks {
		if rig.Alive(int(task.Pid)) {
			t.Errorf("task %s outlived its alloc", task.Name)
		}
	}
}

func testSignal(t *testing.T, c *rig.Cluster, driver string) {
	j := newJob(t, c, "service", "", task{
		driver: driver,
		script: `trap 'echo "told of $(cat $NOMAD_TASK_DIR/conf)"' HUP; trap exit INT TERM
			echo ready; while :; do sleep 900 & wait; done`,
		settings: "template {\ndata = <<E\n{{ with nomadVar (print \"nomad/jobs/\" (env \"NOMAD_JOB_NAME\")) }}{{ .word }}{{ end }}\nE\n" +
			"destination = \"local/conf\"\nchange_mode = \"signal\"\nchange_signal = \"SIGHUP\"\nsplay = \"0s\"\n}",
	})
	j.Run("var", "put", "nomad/jobs/"+j.name, "word=one").Exits(0)
	j.submitDetached().awaitLog("ready")
	j.Run("var", "put", "nomad/jobs/"+j.name, "word=two").Exits(0)
	j.awaitLog("told of two")
	j.stop()
}

func testMemoryLimit(t *testing.T, c *rig.Cluster, driver string) {
	const limit = "resources {\nmemory = 16\nmemory_max = 64\n}"

	within := task{driver: driver, settings: limit, script: allocate(32) + " && echo $NOMAD_MEMORY_MAX_LIMIT"}
	runBatch(t, c, "", within).Exits(0, "64\n")
	beyond := task{driver: driver, settings: limit, script: "exec " + allocate(128)}
	runBatch(t, c, "", beyond).Exits(137, "out of memory: killed at its limit of 64 MiB")
}

func testUserAndCores(t *testing.T, c *rig.Cluster, driver string) {
	runBatch(t, c, "", task{
		driver:   driver,
		settings: "user = \"1234:5678\"\nresources {\ncores = 1\n}",
		script: `touch $NOMAD_ALLOC_DIR/data/a $NOMAD_TASK_DIR/a $NOMAD_SECRETS_DIR/a && id -u && id -G &&
			grep -x "Cpus_allowed_list:.$NOMAD_CPU_CORES" /proc/self/status`,
	}).Exits(0, "1234\n5678\n")
}

// The first attempt leaves links where the agent is about to write, and where it reads.
func testDirectories(t *testing.T, c *rig.Cluster, driver string) {
	outside := rig.TempDir(t)
	precious := filepath.Join(outside, "precious")
	expect.NoError(t, os.WriteFile(precious, []byte("not for tasks\n"), 0o600))
	j := newJob(t, c, "service", "", task{driver: driver, script: fmt.Sprintf(`cd $NOMAD_ALLOC_DIR
		if [ ! -L tmp.done ]; then
			ln -s %[1]s tmp.done; rmdir tmp; ln -s %[1]s tmp; ln -s %[2]s logs/main.stdout.0; ln -s %[2]s logs/other.stdout.0
			exit 1
		fi
		echo hush > $NOMAD_SECRETS_DIR/key; echo second; `+idleScript, outside, precious)})
	j.submitDetached().awaitLog("second")
	dir := filepath.Join(c.Nodes[0].Dir, "allocs", j.awaitRunning().Id)

	info, err := os.Stat(outside)
	expect.NoError(t, err)
	content, _ := os.ReadFile(precious)
	if info.Mode().Perm() != 0o755 || string(content) != "not for tasks\n" || strings.Contains(j.logs(), "not for") {
		t.Errorf("a link was followed: %v, %q, %q", info.Mode(), content, j.logs())
	}
	if info, err := os.Stat(dir); err != nil || info.Mode().Perm() != 0o700 {
		t.Errorf("the alloc's directory is open to others: %v, %v", info, err)
	}

	key := filepath.Join(dir, "main", "secrets", "key")
	_, err = os.Stat(key)
	expect.NoError(t, err)
	j.stop()
	expect.Eventually(t, "the secrets to go", func() bool {
		_, err := os.Stat(key)
		return err != nil
	})
}

func testCommands(t *testing.T, c *rig.Cluster, driver string) {
	j := runService(t, c, "", task{driver: driver, script: "echo mine > $NOMAD_TASK_DIR/file; echo ready; " + idleScript})
	j.awaitLog("ready")
	r := j.sh(`cat $NOMAD_TASK_DIR/file; echo aside >&2; exit 7`).Exits(7)
	if r.Stdout != "mine\n" || r.Stderr != "aside\n" {
		t.Errorf("it printed %q and said %q", r.Stdout, r.Stderr)
	}
	r = j.Run("exec", j.name, "--", "no-such-program")
	if r.Code < 125 || !strings.Contains(r.Stdout+r.Stderr, "not found") {
		t.Errorf("a missing program gave %+v", r)
	}

	input := strings.Repeat("\x00\xff0123456789\r\n", 200_000)
	cmd := c.Nodes[0].Command("exec", j.awaitRunning().Id[:6], "--", "cat")
	cmd.Stdin = strings.NewReader(input)
	got := rig.Spawn(t, cmd).Wait().Exits(0).Stdout
	if got != input {
		t.Errorf("%d bytes went in, and %d came back", len(input), len(got))
	}

	// A command whose user has gone is ended.
	abandoned := rig.Spawn(t, c.Nodes[0].Command("exec", j.name, "--", "sh", "-c", "echo $$; exec sleep 900"))
	expect.Eventually(t, "the command to start", func() bool { return strings.HasSuffix(abandoned.Stdout(), "\n") })
	abandoned.Kill()
	expect.Eventually(t, "the command to end", func() bool { return j.sh("kill -0 "+abandoned.Stdout()).Code != 0 })
	j.stop()
	j.sh("true").Exits(1, "has no running alloc")
}

func testTerminal(t *testing.T, c *rig.Cluster, driver string) {
	j := runService(t, c, "", task{driver: driver, script: idleScript})
	cmd := c.Nodes[0].Command("exec", j.name, "--", "sh")
	cmd.Env = append(cmd.Env, "TERM=vt220")
	screen, err := pty.StartWithSize(cmd, &pty.Winsize{Rows: 30, Cols: 100})
	expect.NoError(t, err)
	defer screen.Close()
	defer func() { _ = cmd.Process.Kill() }()

	var shown syncBuffer
	go func() { _, _ = io.Copy(&shown, screen) }()
	// converse types again and again until the answer shows, because a shell drops what comes before it is ready.
	converse := func(typed, answer string) {
		t.Helper()
		expect.Eventually(t, "the terminal to show "+answer, func() bool {
			_, _ = screen.WriteString(typed)
			return strings.Contains(shown.String(), answer)
		})
	}

	converse("", "task main, on a")
	converse("echo $TERM $(stty size)\r", "vt220 30 100")
	expect.NoError(t, pty.Setsize(screen, &pty.Winsize{Rows: 40, Cols: 120}))
	converse("stty size\r", "40 120")
	converse(`sh -c 'trap "echo inter\"\"rupted; exit" INT; echo wait""ing; while read -r _; do :; done'`+"\r", "waiting")
	converse("\x03", "interrupted")
	converse("exit 9\r", "exit 9")
	expect.Eventually(t, "the shell to exit", func() bool {
		_, _ = screen.WriteString("exit 9\r")
		return !rig.Alive(cmd.Process.Pid)
	})
	_ = cmd.Wait() // its state says how it ended
	if cmd.ProcessState.ExitCode() != 9 {
		t.Errorf("it ended with %s:\n%s", cmd.ProcessState, shown.String())
	}
	j.stop()
}

// syncBuffer is text that one goroutine writes while another reads.
type syncBuffer struct {
	mu   sync.Mutex
	text strings.Builder
}

func (l *syncBuffer) Write(p []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.Write(p)
}

func (l *syncBuffer) String() string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.String()
}

func testScriptChecks(t *testing.T, c *rig.Cluster, driver string) {
	// What the check does depends on files that the test makes.
	const check = `cd $NOMAD_TASK_DIR
		[ -e hang ] && { sleep 900 & echo $! > child; wait; }
		[ -e good ] || { echo "not yet, $NOMAD_TASK_NAME"; exit 2; }`
	j := newJob(t, c, "service", "", task{driver: driver, script: idleScript, settings: fmt.Sprintf(`service {
		check {
			type = "script"
			command = "sh"
			args = ["-c", %s]
			interval = "1s"
			timeout = "1s"
		}
	}`, quote(check))})
	j.submitDetached().awaitCause("exit status 2: not yet, main")

	j.sh("touch $NOMAD_TASK_DIR/good").Exits(0)
	j.awaitAlloc("health", func(a *pb.Alloc) bool { return a.Health == pb.Status_healthy })

	j.sh("touch $NOMAD_TASK_DIR/hang").Exits(0)
	j.awaitCause("no answer within 1s")
	child := strings.TrimSpace(j.sh("cd $NOMAD_TASK_DIR; rm hang; cat child").Exits(0).Stdout)
	expect.Eventually(t, "the script's child to be killed", func() bool {
		return j.sh("grep -q '^State:.S' /proc/"+child+"/status").Code != 0
	})
	j.stop()
}

func testPortAndUsage(t *testing.T, c *rig.Cluster, driver string) {
	j := runService(t, c, "network {\nport \"http\" {}\n}", task{
		driver:   driver,
		config:   profileOf(driver).portConfig,
		settings: "resources {\nmemory = 100\n}",
		script:   "dd if=/dev/zero of=/dev/null bs=20M count=100000 & " + httpScript("$NOMAD_PORT_http", driver),
	})
	a := j.awaitRunning()
	if got := httpGet(t, c, a.Ports["http"]); got != driver {
		t.Errorf("the port answers %q", got)
	}
	expect.Eventually(t, "the task's usage to show", func() bool {
		var s pb.AllocStatus
		j.Read(&s, "alloc", "status", a.Id)
		if len(s.Usage) != 1 {
			return false
		}
		usage := s.Usage[0]
		return usage.CpuPercent > 0 && usage.CpuMhz > 0 && usage.MemoryMib >= 20 && usage.MemoryMib < 100
	})
	j.Run("alloc", "status", a.Id).Exits(0, " of 100 MiB", " MHz)")
	j.stop()
}

// Each task adds words to one file, which the last one prints.
func testLifecycleOrder(t *testing.T, c *rig.Cluster, driver string) {
	const story = "$NOMAD_ALLOC_DIR/data/story"
	tell := func(word string) string { return fmt.Sprintf("(umask 0; echo %s >> %s); ", word, story) }
	after := func(word string) string {
		return fmt.Sprintf("until grep -qs %s %s; do sleep 0.02; done; ", word, story)
	}
	stays := func(name string) string {
		return fmt.Sprintf("trap '%sexit' INT TERM; %ssleep 900 & wait", tell(name+"-stops"), tell(name))
	}
	hook := func(name string, sidecar bool) string {
		return fmt.Sprintf("lifecycle {\nhook = %q\nsidecar = %t\n}", name, sidecar)
	}
	r := runBatch(t, c, "",
		task{name: "last", driver: driver, settings: hook("poststop", false), script: "cat " + story},
		task{name: "side", driver: driver, settings: hook("prestart", true), script: stays("side")},
		task{name: "follower", driver: driver, script: stays("follower")},
		task{name: "boss", driver: driver, settings: "leader = true", script: after("poststart") + tell("boss-ends")},
		task{name: "post", driver: driver, settings: hook("poststart", false), script: after("follower") + tell("poststart")},
		task{name: "first", driver: driver, settings: hook("prestart", false), script: after("side") + tell("prestart")},
	).Exits(0)
	var told []string
	for line := range strings.Lines(r.Stdout) {
		fields := strings.Fields(line)
		told = append(told, fields[len(fields)-1])
	}
	if got, want := strings.Join(told, " "), "side prestart follower poststart boss-ends follower-stops side-stops"; got != want {
		t.Errorf("the order was %q, want %q", got, want)
	}
}

// localFile returns the path of a file in the local directory of an alloc's task.
func localFile(n *rig.Node, a *pb.Alloc, name string) string {
	return filepath.Join(n.Dir, "allocs", a.Id, "main", "local", name)
}

const (
	// countScript prints each number on both outputs, and keeps the latest in a file.
	countScript = `trap exit INT TERM; i=0
		while :; do i=$((i+1)); echo $i; echo e$i >&2; echo $i > $NOMAD_TASK_DIR/at; [ $((i%20)) = 0 ] && sleep 0.05; done`
	// gatedScript exits once the test has made a file.
	gatedScript = `echo started; until [ -e $NOMAD_TASK_DIR/gate ]; do sleep 0.02; done; echo unseen; exit 4`
)

// awaitCounting waits until a task with countScript has gone on for a while, and returns a number that it has passed.
func awaitCounting(t *testing.T, n *rig.Node, a *pb.Alloc) int {
	t.Helper()
	latest := func() int {
		content, _ := os.ReadFile(localFile(n, a, "at"))
		number, _ := strconv.Atoi(strings.TrimSpace(string(content)))
		return number
	}

	var from int
	expect.Eventually(t, "the task to count", func() bool {
		from = latest()
		return from > 0
	})
	expect.Eventually(t, "the task to go on", func() bool { return latest() > from+30 })
	return from + 30
}

// expectEachNumberOnce checks that the logs of countScript have no gap and no repeat, and go at least as far as last.
func expectEachNumberOnce(t *testing.T, driver, logs string, last int) {
	t.Helper()
	logs = strings.ReplaceAll(logs, "Terminated", "") // a shell says this of its child
	nextOut, nextErr := 1, 1
	for line := range strings.FieldsSeq(logs) {
		next := &nextOut
		number, onStderr := strings.CutPrefix(line, "e")
		if onStderr {
			next = &nextErr
		}
		if number != strconv.Itoa(*next) {
			t.Fatalf("%s: %q came in place of %d", driver, line, *next)
		}
		*next++
	}
	if min(nextOut, nextErr) < last {
		t.Errorf("%s: the logs end at %d and %d, before %d", driver, nextOut, nextErr, last)
	}
}

// This test kills the agent, so it has a node to itself.
func TestConformanceOverRestartsOfTheAgent(t *testing.T) {
	t.Parallel()
	c := rig.StartWithEngine(t, 1)
	n := c.Nodes[0]

	type subject struct {
		driver                   string
		service, batch           *job
		serviceAlloc, batchAlloc *pb.Alloc
		counted                  int
	}
	var subjects []*subject
	for _, driver := range drivers {
		subjects = append(subjects, &subject{
			driver:  driver.name,
			service: runService(t, c, "", task{driver: driver.name, script: countScript}),
			batch:   newJob(t, c, "batch", "", task{driver: driver.name, script: gatedScript}).submitDetached(),
		})
	}
	for _, s := range subjects {
		s.serviceAlloc = s.service.awaitRunning()
		s.batchAlloc = s.batch.awaitRunning()
	}
	awaitAllCounting := func() {
		for _, s := range subjects {
			s.counted = awaitCounting(t, n, s.serviceAlloc)
		}
	}

	// The last of these ways to end the agent also ends the batch work while there is none.
	killAndEndBatches := func() {
		n.Agent.Signal(syscall.SIGKILL)
		n.Agent.Wait()
		for _, s := range subjects {
			expect.NoError(t, os.WriteFile(localFile(n, s.batchAlloc, "gate"), nil, 0o644))
			expect.Eventually(t, "the batch task to end", func() bool { return !rig.Alive(pid(s.batchAlloc)) })
		}
	}
	for _, endAgent := range []func(){n.Agent.Kill, n.Stop, killAndEndBatches} {
		endAgent()
		awaitAllCounting()
		n.Start()
		awaitAllCounting()
	}

	awaitAllCounting()
	for _, s := range subjects {
		if now := s.service.awaitRunning(); pid(now) != pid(s.serviceAlloc) || now.Tasks[0].Restarts > 0 {
			t.Errorf("%s: the task was restarted: %s", s.driver, now)
		}
		s.service.stop()
		expectEachNumberOnce(t, s.driver, s.service.logs(), s.counted)

		s.batch.awaitCause("exited with code 4")
		if got := s.batch.logs(); got != "started\nunseen\n" {
			t.Errorf("%s: the batch task's output is %q", s.driver, got)
		}
	}
}

// With the agent and the engine frozen, it is the keeper that must stop the tasks.
func TestConformanceOfStopOnClientAfter(t *testing.T) {
	t.Parallel()
	c := rig.StartWithEngine(t, 1)
	const disconnect = "disconnect {\nstop_on_client_after = \"5s\"\n}"
	var jobs []*job
	for _, driver := range drivers {
		jobs = append(jobs, newJob(t, c, "service", disconnect, task{driver: driver.name, script: idleScript}).submitDetached())
	}
	var allocs []*pb.Alloc
	for _, j := range jobs {
		allocs = append(allocs, j.awaitRunning())
	}

	thaw := c.Engine.Freeze()
	c.Nodes[0].Agent.Signal(syscall.SIGSTOP)
	for _, a := range allocs {
		expect.Eventually(t, "the task to be stopped", func() bool { return !rig.Alive(pid(a)) })
	}

	thaw()
	c.Nodes[0].Agent.Signal(syscall.SIGCONT)
	for _, j := range jobs {
		j.awaitCause("stop_on_client_after")
	}
}
