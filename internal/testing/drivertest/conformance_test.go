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

var allDrivers = []string{rawExec, exec, docker}

// conformance is what every driver must do.
var conformance = map[string]func(*testing.T, *rig.Cluster, string){
	"a result, output and environment": resultAndOutput,
	"a missing program":                missingProgram,
	"a restart":                        restart,
	"a stop":                           stop,
	"a signal":                         signal,
	"the memory limit":                 memoryLimit,
	"a user and cores":                 userAndCores,
	"directories":                      directories,
	"commands":                         commands,
	"a terminal":                       terminal,
	"script checks":                    scriptChecks,
	"a port and usage":                 portAndUsage,
	"hooks":                            hooks,
}

func TestConformance(t *testing.T) {
	t.Parallel()
	c := rig.StartWithEngine(t, 1)
	for name, test := range conformance {
		for _, driver := range allDrivers {
			parallel(t, name+"/"+driver, func(t *testing.T) { test(t, c, driver) })
		}
	}
}

func resultAndOutput(t *testing.T, c *rig.Cluster, driver string) {
	r := once(t, c, "", task{
		driver: driver, more: "env {\nGREETING = \"héllo ${NOMAD_TASK_NAME}\"\n}",
		script: `echo "$GREETING, $MUSTER_GROUP_NAME$DOCKER_HOST"; echo trouble >&2; printf 'no end'; exit 3`,
	}).Exits(3)
	if r.Stdout != "héllo main, app\nno end\n" || !strings.Contains(r.Stderr, "trouble\n") {
		t.Errorf("it printed %q and said %q", r.Stdout, r.Stderr)
	}
}

func missingProgram(t *testing.T, c *rig.Cluster, driver string) {
	once(t, c, "", task{driver: driver, config: `command = "no-such-program"`}).Exits(125, "no-such-program", "not found")
}

func restart(t *testing.T, c *rig.Cluster, driver string) {
	r := once(t, c, "restart {\nattempts = 2\ndelay = \"0s\"\n}", task{
		driver: driver, script: `echo $MUSTER_ATTEMPT >> $NOMAD_TASK_DIR/tries; [ $MUSTER_ATTEMPT = 3 ] && cat $NOMAD_TASK_DIR/tries`,
	}).Exits(0)
	if r.Stdout != "1\n2\n3\n" {
		t.Errorf("the attempts were %q", r.Stdout)
	}
}

func stop(t *testing.T, c *rig.Cluster, driver string) {
	j := serve(t, c, "", task{
		name: "deaf", driver: driver, more: `kill_timeout = "100ms"`, script: `trap '' INT TERM; echo deaf; sleep 900`,
	}, task{
		name: "polite", driver: driver, more: "kill_signal = \"SIGUSR2\"\nkill_timeout = \"30s\"",
		script: `trap 'echo farewell; exit' USR2; echo polite; sleep 900 & wait`,
	})
	j.awaitLog("deaf")
	j.awaitLog("polite")
	a := j.running()
	j.stop()
	expect.Contains(t, j.logs(), "farewell")
	for _, task := range a.Tasks {
		if rig.Alive(int(task.Pid)) {
			t.Errorf("task %s outlived its alloc", task.Name)
		}
	}
}

func signal(t *testing.T, c *rig.Cluster, driver string) {
	j := newJob(t, c, "service", "", task{
		driver: driver, script: `trap 'echo "told of $(cat $NOMAD_TASK_DIR/conf)"' HUP; trap exit INT TERM; echo ready; while :; do sleep 900 & wait; done`,
		more: "template {\ndata = <<E\n{{ with nomadVar (print \"nomad/jobs/\" (env \"NOMAD_JOB_NAME\")) }}{{ .word }}{{ end }}\nE\n" +
			"destination = \"local/conf\"\nchange_mode = \"signal\"\nchange_signal = \"SIGHUP\"\nsplay = \"0s\"\n}",
	})
	j.Run("var", "put", "nomad/jobs/"+j.name, "word=one").Exits(0)
	j.detach().awaitLog("ready")
	j.Run("var", "put", "nomad/jobs/"+j.name, "word=two").Exits(0)
	j.awaitLog("told of two")
	j.stop()
}

func memoryLimit(t *testing.T, c *rig.Cluster, driver string) {
	const takes = `dd if=/dev/zero of=/dev/null count=1 bs=%dM`
	limit := "resources {\nmemory = 16\nmemory_max = 64\n}"
	once(t, c, "", task{driver: driver, more: limit, script: fmt.Sprintf(takes, 32) + " && echo $NOMAD_MEMORY_MAX_LIMIT"}).Exits(0, "64\n")
	once(t, c, "", task{driver: driver, more: limit, script: "exec " + fmt.Sprintf(takes, 128)}).Exits(137, "out of memory: killed at its limit of 64 MiB")
}

func userAndCores(t *testing.T, c *rig.Cluster, driver string) {
	once(t, c, "", task{
		driver: driver, more: "user = \"1234:5678\"\nresources {\ncores = 1\n}",
		script: `touch $NOMAD_ALLOC_DIR/data/a $NOMAD_TASK_DIR/a $NOMAD_SECRETS_DIR/a && id -u && id -G &&
			grep -x "Cpus_allowed_list:.$NOMAD_CPU_CORES" /proc/self/status`,
	}).Exits(0, "1234\n5678\n")
}

// The first attempt leaves links where the agent is about to write, and where it reads.
func directories(t *testing.T, c *rig.Cluster, driver string) {
	outside := rig.TempDir(t)
	precious := filepath.Join(outside, "precious")
	expect.NoError(t, os.WriteFile(precious, []byte("not for tasks\n"), 0o600))
	j := newJob(t, c, "service", "", task{driver: driver, script: fmt.Sprintf(`cd $NOMAD_ALLOC_DIR
		if [ ! -L tmp.done ]; then
			ln -s %[1]s tmp.done; rmdir tmp; ln -s %[1]s tmp; ln -s %[2]s logs/main.stdout.0; ln -s %[2]s logs/other.stdout.0
			exit 1
		fi
		echo hush > $NOMAD_SECRETS_DIR/key; echo second; `+idle, outside, precious)})
	j.detach().awaitLog("second")
	dir := filepath.Join(c.Nodes[0].Dir, "allocs", j.running().Id)
	content, _ := os.ReadFile(precious)
	if info, err := os.Stat(outside); err != nil || info.Mode().Perm() != 0o755 || string(content) != "not for tasks\n" || strings.Contains(j.logs(), "not for") {
		t.Errorf("a link was followed: %v, %q, %q", info.Mode(), content, j.logs())
	}
	if info, err := os.Stat(dir); err != nil || info.Mode().Perm() != 0o700 {
		t.Errorf("the alloc's directory is open to others: %v, %v", info, err)
	}
	key := filepath.Join(dir, "main", "secrets", "key")
	_, err := os.Stat(key)
	expect.NoError(t, err)
	j.stop()
	expect.Eventually(t, "the secrets to go", func() bool {
		_, err := os.Stat(key)
		return err != nil
	})
}

func commands(t *testing.T, c *rig.Cluster, driver string) {
	j := serve(t, c, "", task{driver: driver, script: "echo mine > $NOMAD_TASK_DIR/file; echo ready; " + idle})
	j.awaitLog("ready")
	if r := j.sh(`cat $NOMAD_TASK_DIR/file; echo aside >&2; exit 7`).Exits(7); r.Stdout != "mine\n" || r.Stderr != "aside\n" {
		t.Errorf("it printed %q and said %q", r.Stdout, r.Stderr)
	}
	if r := j.Run("exec", j.name, "--", "no-such-program"); r.Code < 125 || !strings.Contains(r.Stdout+r.Stderr, "not found") {
		t.Errorf("a missing program gave %+v", r)
	}

	input := strings.Repeat("\x00\xff0123456789\r\n", 200_000)
	cmd := c.Nodes[0].Command("exec", j.running().Id[:6], "--", "cat")
	cmd.Stdin = strings.NewReader(input)
	if got := rig.Spawn(t, cmd).Wait().Exits(0).Stdout; got != input {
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

func terminal(t *testing.T, c *rig.Cluster, driver string) {
	j := serve(t, c, "", task{driver: driver, script: idle})
	cmd := c.Nodes[0].Command("exec", j.name, "--", "sh")
	cmd.Env = append(cmd.Env, "TERM=vt220")
	screen, err := pty.StartWithSize(cmd, &pty.Winsize{Rows: 30, Cols: 100})
	expect.NoError(t, err)
	defer screen.Close()
	defer func() { _ = cmd.Process.Kill() }()
	var shown lockedText
	go func() { _, _ = io.Copy(&shown, screen) }()
	// It types again and again, as a shell drops what comes before it is ready.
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
	if _ = cmd.Wait(); cmd.ProcessState.ExitCode() != 9 {
		t.Errorf("it ended with %s:\n%s", cmd.ProcessState, shown.String())
	}
	j.stop()
}

type lockedText struct {
	mu   sync.Mutex
	text strings.Builder
}

func (l *lockedText) Write(p []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.Write(p)
}

func (l *lockedText) String() string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.String()
}

func scriptChecks(t *testing.T, c *rig.Cluster, driver string) {
	j := newJob(t, c, "service", "", task{driver: driver, script: idle, more: fmt.Sprintf(`service {
		check {
			type = "script"
			command = "sh"
			args = ["-c", %s]
			interval = "1s"
			timeout = "1s"
		}
	}`, quote(`cd $NOMAD_TASK_DIR; [ -e hang ] && { sleep 900 & echo $! > child; wait; }; [ -e good ] || { echo "not yet, $NOMAD_TASK_NAME"; exit 2; }`))})
	j.detach().awaitCause("exit status 2: not yet, main")
	j.sh("touch $NOMAD_TASK_DIR/good").Exits(0)
	j.await("health", func(a *pb.Alloc) bool { return a.Health == pb.Status_healthy })
	j.sh("touch $NOMAD_TASK_DIR/hang").Exits(0)
	j.awaitCause("no answer within 1s")
	child := strings.TrimSpace(j.sh("cd $NOMAD_TASK_DIR; rm hang; cat child").Exits(0).Stdout)
	expect.Eventually(t, "the script's child to be killed", func() bool { return j.sh("grep -q '^State:.S' /proc/"+child+"/status").Code != 0 })
	j.stop()
}

func portAndUsage(t *testing.T, c *rig.Cluster, driver string) {
	web := task{driver: driver, more: "resources {\nmemory = 100\n}", script: "dd if=/dev/zero of=/dev/null bs=20M count=100000 & " + web("$NOMAD_PORT_http", driver)}
	if driver == docker {
		web.config = `ports = ["http"]`
	}
	j := serve(t, c, "network {\nport \"http\" {}\n}", web)
	a := j.running()
	if got := fetch(t, c, a.Ports["http"]); got != driver {
		t.Errorf("the port answers %q", got)
	}
	expect.Eventually(t, "the task's usage to show", func() bool {
		var s pb.AllocStatus
		j.Read(&s, "alloc", "status", a.Id)
		return len(s.Usage) == 1 && s.Usage[0].CpuPercent > 0 && s.Usage[0].CpuMhz > 0 && s.Usage[0].MemoryMib >= 20 && s.Usage[0].MemoryMib < 100
	})
	j.Run("alloc", "status", a.Id).Exits(0, " of 100 MiB", " MHz)")
	j.stop()
}

func hooks(t *testing.T, c *rig.Cluster, driver string) {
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
	r := once(t, c, "",
		task{name: "last", driver: driver, more: hook("poststop", false), script: "cat " + story},
		task{name: "side", driver: driver, more: hook("prestart", true), script: stays("side")},
		task{name: "follower", driver: driver, script: stays("follower")},
		task{name: "boss", driver: driver, more: "leader = true", script: after("poststart") + tell("boss-ends")},
		task{name: "post", driver: driver, more: hook("poststart", false), script: after("follower") + tell("poststart")},
		task{name: "first", driver: driver, more: hook("prestart", false), script: after("side") + tell("prestart")},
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

// The rest of the suite kills the agent, so it has a node to itself.
func TestConformanceOverRestartsOfTheAgent(t *testing.T) {
	t.Parallel()
	c := rig.StartWithEngine(t, 1)
	n := c.Nodes[0]
	const count = `trap exit INT TERM; i=0; while :; do i=$((i+1)); echo $i; echo e$i >&2; echo $i > $NOMAD_TASK_DIR/at; [ $((i%20)) = 0 ] && sleep 0.05; done`
	const gated = `echo started; until [ -e $NOMAD_TASK_DIR/gate ]; do sleep 0.02; done; echo unseen; exit 4`
	var services, batches []*job
	var before, waiting []*pb.Alloc
	for _, driver := range allDrivers {
		services = append(services, serve(t, c, "", task{driver: driver, script: count}))
		batches = append(batches, newJob(t, c, "batch", "", task{driver: driver, script: gated}).detach())
	}
	for i := range allDrivers {
		before, waiting = append(before, services[i].running()), append(waiting, batches[i].running())
	}
	local := func(a *pb.Alloc, name string) string {
		return filepath.Join(n.Dir, "allocs", a.Id, "main", "local", name)
	}
	reached := func(a *pb.Alloc) int {
		content, _ := os.ReadFile(local(a, "at"))
		at, _ := strconv.Atoi(strings.TrimSpace(string(content)))
		return at
	}
	goOn := func() (at []int) {
		for _, a := range before {
			var from int
			expect.Eventually(t, "the task to count", func() bool { from = reached(a); return from > 0 })
			expect.Eventually(t, "the task to go on", func() bool { return reached(a) > from+30 })
			at = append(at, from+30)
		}
		return at
	}

	for round, end := range []func(){n.Agent.Kill, n.Stop, func() { n.Agent.Signal(syscall.SIGKILL); n.Agent.Wait() }} {
		end()
		for _, a := range waiting[:len(waiting)*(round/2)] {
			expect.NoError(t, os.WriteFile(local(a, "gate"), nil, 0o644))
			expect.Eventually(t, "the batch task to end", func() bool { return !rig.Alive(pid(a)) })
		}
		goOn()
		n.Start()
		goOn()
	}

	at := goOn()
	for i, driver := range allDrivers {
		if now := services[i].running(); pid(now) != pid(before[i]) || now.Tasks[0].Restarts > 0 {
			t.Errorf("%s: the task was restarted: %s", driver, now)
		}
		services[i].stop()
		next := map[bool]int{false: 1, true: 1}
		for line := range strings.FieldsSeq(strings.ReplaceAll(services[i].logs(), "Terminated", "")) { // as a shell says of its child
			number, stderr := strings.CutPrefix(line, "e")
			if number != strconv.Itoa(next[stderr]) {
				t.Fatalf("%s: %q came in place of %d", driver, line, next[stderr])
			}
			next[stderr]++
		}
		if min(next[false], next[true]) < at[i] {
			t.Errorf("%s: the logs end at %v, before %d", driver, next, at[i])
		}
		batches[i].awaitCause("exited with code 4")
		if got := batches[i].logs(); got != "started\nunseen\n" {
			t.Errorf("%s: the batch task's output is %q", driver, got)
		}
	}
}

// With the agent frozen, it is the keeper that stops them.
func TestConformanceOfTethers(t *testing.T) {
	t.Parallel()
	c := rig.StartWithEngine(t, 1)
	var all []*job
	var allocs []*pb.Alloc
	for _, driver := range allDrivers {
		all = append(all, newJob(t, c, "service", "disconnect {\nstop_on_client_after = \"5s\"\n}", task{driver: driver, script: idle}).detach())
	}
	for _, j := range all {
		allocs = append(allocs, j.running())
	}
	thaw := c.Engine.Freeze()
	c.Nodes[0].Agent.Signal(syscall.SIGSTOP)
	for _, a := range allocs {
		expect.Eventually(t, "the task to be stopped", func() bool { return !rig.Alive(pid(a)) })
	}
	thaw()
	c.Nodes[0].Agent.Signal(syscall.SIGCONT)
	for _, j := range all {
		j.awaitCause("stop_on_client_after")
	}
}
