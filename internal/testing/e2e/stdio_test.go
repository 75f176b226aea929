package e2e

import (
	"os/exec"
	"strings"
	"syscall"
	"testing"

	"github.com/creack/pty"
	"golang.org/x/sys/unix"

	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
)

func TestCtrlCEndsAWaitForInput(t *testing.T) {
	t.Parallel()
	for prompt, args := range map[string][]string{
		"until Ctrl-D": {"validate", "-"},
		"Passphrase:":  {"cluster", "restore", rig.File(t, "backup", ""), "--data-dir", rig.TempDir(t)},
	} {
		keyboard, terminal, err := pty.Open()
		expect.NoError(t, err)
		defer keyboard.Close()
		defer terminal.Close()
		echoes := func() bool {
			state, err := unix.IoctlGetTermios(int(terminal.Fd()), unix.TCGETS)
			expect.NoError(t, err)
			return state.Lflag&unix.ECHO != 0
		}
		cmd := rig.Command(t, args...)
		cmd.Stdin = terminal
		p := rig.Spawn(t, cmd)
		wantEcho := args[0] == "validate" // A passphrase is read without it.
		expect.Eventually(t, prompt, func() bool { return strings.Contains(p.Stderr(), prompt) && echoes() == wantEcho })
		p.Signal(syscall.SIGINT)
		p.Wait().Exits(130)
		if !echoes() {
			t.Errorf("%s has left the terminal without its echo", args)
		}
	}
}

func TestAResultThatCannotBeWrittenIsAFailure(t *testing.T) {
	t.Parallel()
	cmd := exec.Command("sh", "-c", `"$0" validate ../../../examples/hello.hcl > /dev/full`, rig.Binary(t))
	rig.Spawn(t, cmd).Wait().Exits(1, "could not be written: no space left on device")
}
