package drivertest

import (
	"fmt"
	"os"
	"strings"
	"syscall"
	"testing"

	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
)

// describeProcess prints what a process inherits, and the modes of its task's files.
const describeProcess = `
	grep -E '^(Umask|Gid|Groups|SigBlk|SigIgn|CapAmb|Cpus_allowed_list|THP_enabled):' /proc/self/status
	cat /proc/self/limits /proc/self/oom_score_adj /proc/self/personality /proc/self/timerslack_ns /proc/self/coredump_filter
	ls /proc/self/fd; ionice; cut -d' ' -f7,19,41 /proc/self/stat
	cd $NOMAD_TASK_DIR; stat -c '%a %n' . .. sub sub/file ../secrets; cd $NOMAD_ALLOC_DIR; stat -c '%a %n' . data logs tmp
	echo described`

// Both start an agent in a state that differs in every way from a task's. The second does only what any user can undo.
const (
	oddStart     = oddUserStart + "nice -n 7 chrt --batch 0 setpriv --regid 77 --groups 78,79 "
	oddUserStart = "umask 077; echo 1000 > /proc/self/oom_score_adj; echo 0 > /proc/self/coredump_filter; " +
		"echo 7 > /proc/self/timerslack_ns; exec 7</dev/null 9>/dev/null; " +
		"exec env --ignore-signal=HUP,INT,QUIT,PIPE,USR1,TSTP,TTOU,RTMIN,RTMIN+3 --block-signal=USR2,ALRM,WINCH,RTMIN+1 " +
		"prlimit --nofile=300: --core=1000: --stack=4000000: --fsize=4000000000: --cpu=9000: --memlock=0: --nproc=9000: " +
		"ionice -c 3 taskset -c 0 setarch -R "
)

// describeTask returns the output of describeProcess as a task, and as a command that is run beside it.
func describeTask(t *testing.T, c *rig.Cluster, driver, settings string) string {
	settings += "\ntemplate {\ndata = \"text\"\ndestination = \"local/sub/file\"\n}"
	j := runService(t, c, "", task{driver: driver, settings: settings, script: "exec 2>&1;" + describeProcess + "; " + idleScript})
	j.awaitLog("described")
	description := j.logs() + j.sh(describeProcess).Exits(0).Stdout
	j.stop()
	return description
}

func expectSameLines(t *testing.T, got, want string) {
	t.Helper()
	gotLines, wantLines := strings.Split(got, "\n"), strings.Split(want, "\n")
	if len(gotLines) != len(wantLines) {
		t.Fatalf("got:\n%s\nwant:\n%s", got, want)
	}
	for i, line := range gotLines {
		if line != wantLines[i] {
			t.Errorf("line %d is %q, want %q", i+1, line, wantLines[i])
		}
	}
}

func TestATaskInheritsNothingFromWhoeverStartedTheAgent(t *testing.T) {
	t.Parallel()
	needRoot(t)
	const nobody = 65534
	for name, c := range map[string]struct {
		user  *syscall.Credential
		start string
		tasks []task
	}{
		"root": {
			start: oddStart,
			tasks: []task{{driver: rawExec}, {driver: rawExec, settings: `user = "1234"`}, {driver: exec}},
		},
		"another user": {
			user: &syscall.Credential{Uid: nobody, Gid: nobody}, start: oddUserStart, tasks: []task{{driver: rawExec}},
		},
	} {
		parallel(t, name, func(t *testing.T) {
			start := func(script string) *rig.Cluster {
				cluster := rig.Empty(t)
				n := cluster.Next()
				if c.user != nil {
					n.User = c.user
					expect.NoError(t, os.Chown(n.Dir, nobody, nobody))
				}
				n.StartThrough(script)
				cluster.AwaitConnected(n)
				return cluster
			}
			plain, odd := start("exec"), start(c.start)
			for _, task := range c.tasks {
				want := describeTask(t, plain, task.driver, task.settings)
				expect.Contains(t, want, "Umask:\t0022", fmt.Sprintf("SigIgn:\t%016d", 0), "\n900\n")
				expectSameLines(t, describeTask(t, odd, task.driver, task.settings), want)
			}
			n := odd.Nodes[0]
			if oomScore(t, n.Agent.Pid()) > 0 || oomScore(t, n.Keeper()) > 0 {
				t.Error("the OOM killer would take the agent or its keeper early")
			}
		})
	}
}
