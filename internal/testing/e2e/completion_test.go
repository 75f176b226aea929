package e2e

import (
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/creack/pty"

	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
)

// The test types into each shell through a terminal. There, muster is a shell function that writes
// its arguments to a file, which shows what Tab has made of a line.
func TestShellsCompleteNamesWithoutEvaluatingThem(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 1)
	const odd = "odd: $(touch x) `y` 'it' \"is\" \\ *!"
	for _, name := range []string{"website", odd} {
		c.Submit(job{name: name, script: sleep, job: `datacenters = ["none"]`}.String(), "--detach").Exits(0)
	}
	dir := " --data-dir " + c.Nodes[0].Dir
	lines := []struct{ typed, want string }{
		{"hist\t", "history"},
		{"node dra\t", "node drain"},
		{"status --js\t", "status --json"},
		{"token create --role view\t", "token create --role viewer"},
		{"gc" + dir + " \t", "gc" + dir + " a"},
		{"node status" + dir + " \t", "node status" + dir + " a"},
		{"stop --purge" + dir + " web\t", "stop --purge" + dir + " website"},
		{"logs" + dir + " od\t", "logs" + dir + " " + odd},
		{"logs" + dir + " odd:\t", "logs" + dir + " " + odd},
		{"logs" + dir + " 'od\t", "logs" + dir + " " + odd},
		{"run only\t", "run only.hcl"},
	}
	const posix = `muster() { printf '%s\n' "$*" >> noted; }`
	for shell, setup := range map[string]string{
		"bash --norc -i":      "source <(muster completion bash); " + posix,
		"zsh -f -i":           "autoload compinit; compinit -u -D; source <(muster completion zsh); " + posix,
		"fish --no-config -i": `muster completion fish | source; function muster; echo "$argv" >> noted; end`,
	} {
		argv := strings.Fields(shell)
		t.Run(argv[0], func(t *testing.T) {
			cmd := exec.Command(requireProgram(t, argv[0]), argv[1:]...)
			cmd.Dir = filepath.Dir(rig.File(t, "only.hcl", ""))
			cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
			cmd.Env = []string{
				"PATH=" + filepath.Dir(rig.Binary(t)) + ":" + os.Getenv("PATH"), "HOME=" + cmd.Dir, "TERM=dumb", "LANG=C.UTF-8",
			}
			terminal, err := pty.StartWithSize(cmd, &pty.Winsize{Rows: 50, Cols: 300})
			expect.NoError(t, err)
			defer terminal.Close()
			defer func() {
				_ = cmd.Process.Kill()
				_ = cmd.Wait()
			}()
			go func() { _, _ = io.Copy(io.Discard, terminal) }()

			noted := 0
			enter := func(keys string) string {
				_, err := io.WriteString(terminal, keys+"\n")
				expect.NoError(t, err)
				expect.Eventually(t, "the shell to run "+keys, func() bool { return len(linesIn(cmd.Dir+"/noted")) > noted })
				noted++
				return linesIn(cmd.Dir + "/noted")[noted-1]
			}
			enter(setup + "; muster ready")
			for _, line := range lines {
				if got := enter("muster " + line.typed); got != line.want {
					t.Errorf("%q became %q, want %q", line.typed, got, line.want)
				}
			}
		})
	}
	rig.Run(t, "completion", "bsh").Exits(2, `did you mean "bash"`)
}
