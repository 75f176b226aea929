//go:build host

package host

import (
	"bufio"
	"encoding/base64"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"muster/internal/testing/expect"
)

// timeout bounds a boot, a command and a wait. An emulated machine is slow.
const timeout = 5 * time.Minute

// machine is an emulated host with 3 GiB of memory and one core. With more, QEMU can run
// stale code on one while the kernel patches itself on another, and the kernel panics.
type machine struct {
	dir    string // holds its disk, and the output of its kernel's console
	args   []string
	qemu   *exec.Cmd // nil while the machine is off
	input  io.Writer
	output chan string // closed when the machine goes off
}

// boot starts a machine on which Muster has never been installed. It lasts as long as the test,
// which runs in parallel with the others.
func boot(t *testing.T) *machine {
	t.Helper()
	t.Parallel()
	if os.Geteuid() != 0 {
		t.Fatal("these tests need root")
	}
	for _, program := range []string{"qemu-system-x86_64", "mmdebstrap", "mke2fs"} {
		if _, err := exec.LookPath(program); err != nil {
			t.Fatalf("%v; install qemu-system-x86, mmdebstrap and e2fsprogs", err)
		}
	}
	base, err := image()
	expect.NoError(t, err)
	given, err := packageDisk()
	expect.NoError(t, err)

	m := &machine{dir: t.TempDir()}
	expect.NoError(t, shell(`cp --sparse=always "$1/disk" "$2"`, base, m.dir))
	m.args = []string{
		"-accel", "tcg", "-cpu", "max", "-smp", "1", "-m", "3072", "-nic", "none", "-display", "none", "-monitor", "none", "-no-reboot",
		"-kernel", base + "/kernel", "-initrd", base + "/initrd",
		// On a busy host, an emulated machine can take longer to find its disks than systemd would wait.
		"-append", "root=/dev/vda rw console=ttyS0 quiet mitigations=off systemd.default_device_timeout_sec=600",
		"-drive", "format=raw,if=virtio,cache=unsafe,file=" + m.dir + "/disk",
		"-drive", "format=raw,if=virtio,readonly=on,file=" + given,
		"-serial", "file:" + m.dir + "/serial",
		"-chardev", "stdio,id=console,signal=off", "-device", "virtio-serial", "-device", "virtserialport,chardev=console,name=console",
	}
	t.Cleanup(func() {
		defer m.cutPower()
		if t.Failed() && m.qemu != nil {
			journal, _ := m.try(t, `journalctl --no-pager --output short-precise --lines 150 --unit 'muster*'`)
			t.Logf("the journal ends:\n%s", journal)
		}
	})
	m.powerOn(t)
	return m
}

// powerOn starts the machine, and waits until it has booted.
func (m *machine) powerOn(t *testing.T) {
	t.Helper()
	qemu := exec.Command("qemu-system-x86_64", m.args...)
	qemu.Stderr = os.Stderr
	qemu.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	input, err := qemu.StdinPipe()
	expect.NoError(t, err)
	stdout, err := qemu.StdoutPipe()
	expect.NoError(t, err)
	expect.NoError(t, qemu.Start())

	output := make(chan string)
	m.qemu, m.input, m.output = qemu, input, output
	go func() {
		defer close(output)
		lines := bufio.NewScanner(stdout)
		lines.Buffer(nil, 16<<20)
		for lines.Scan() {
			output <- lines.Text()
		}
	}()
	if line, _ := m.readLine(t, "the boot"); line != "ready" {
		m.abandon(t, "the machine did not boot")
	}
}

// cutPower turns the machine off at once. What it has not written to its disk is lost.
func (m *machine) cutPower() {
	if m.qemu == nil {
		return
	}
	_ = m.qemu.Process.Kill()
	for open := true; open; {
		_, open = <-m.output
	}
	_ = m.qemu.Wait()
	m.qemu = nil
}

// reboot shuts the machine down as an operator would, and boots it again.
func (m *machine) reboot(t *testing.T) {
	t.Helper()
	m.send(t, "systemctl reboot")
	for on := true; on; {
		_, on = m.readLine(t, "the shutdown")
	}
	m.cutPower()
	m.powerOn(t)
}

func (m *machine) send(t *testing.T, script string) {
	t.Helper()
	if m.qemu == nil {
		t.Fatal("the machine is off")
	}
	_, err := fmt.Fprintln(m.input, base64.StdEncoding.EncodeToString([]byte(script)))
	expect.NoError(t, err)
}

// readLine returns the machine's next line, or false if it has gone off.
func (m *machine) readLine(t *testing.T, awaited string) (line string, on bool) {
	t.Helper()
	select {
	case line, on = <-m.output:
	case <-time.After(timeout):
		m.abandon(t, "timed out waiting for "+awaited)
	}
	return line, on
}

// abandon ends a test whose machine no longer answers.
func (m *machine) abandon(t *testing.T, why string) {
	t.Helper()
	m.cutPower()
	serial, _ := os.ReadFile(filepath.Join(m.dir, "serial"))
	t.Fatalf("%s\nthe machine's console has:\n%s", why, serial)
}

// try runs a script with `bash -e` as root, and returns its trimmed output and its exit code.
func (m *machine) try(t *testing.T, script string) (output string, code int) {
	t.Helper()
	m.send(t, script)
	line, on := m.readLine(t, script)
	if !on {
		m.abandon(t, "the machine went off during "+script)
	}
	status, encoded, _ := strings.Cut(line, " ")
	code, err := strconv.Atoi(status)
	expect.NoError(t, err)
	decoded, err := base64.StdEncoding.DecodeString(encoded)
	expect.NoError(t, err)
	return strings.TrimSpace(string(decoded)), code
}

// run is try for a script that must succeed.
func (m *machine) run(t *testing.T, script string) string {
	t.Helper()
	output, code := m.try(t, script)
	if code != 0 {
		t.Fatalf("%s\nexited with %d:\n%s", script, code, output)
	}
	return output
}

// await runs a script until it succeeds, and returns its output.
func (m *machine) await(t *testing.T, script string) string {
	t.Helper()
	deadline := time.Now().Add(timeout)
	for {
		output, code := m.try(t, script)
		if code == 0 {
			return output
		}
		if time.Now().After(deadline) {
			t.Fatalf("timed out waiting for %s\nwhich last said:\n%s", script, output)
		}
		time.Sleep(time.Second)
	}
}

// write makes a file on the machine, and the directories above it.
func (m *machine) write(t *testing.T, path, content string) {
	t.Helper()
	encoded := base64.StdEncoding.EncodeToString([]byte(content))
	m.run(t, fmt.Sprintf("mkdir -p %q; base64 -d <<<%q >%q", filepath.Dir(path), encoded, path))
}
