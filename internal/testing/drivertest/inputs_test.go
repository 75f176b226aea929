package drivertest

import (
	"archive/tar"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/user"
	"path/filepath"
	"strings"
	"testing"

	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
)

func testLogin(t *testing.T, c *rig.Cluster, driver string) {
	nobody, err := user.Lookup("nobody")
	expect.NoError(t, err)
	home := nobody.HomeDir
	if driver == docker {
		home = "/" // as the image has it
	}
	const script = `echo "$HOME $USER $LOGNAME"`
	for settings, want := range map[string]string{
		`user = "nobody"`: home + " nobody nobody\n",
		"user = \"nobody\"\nenv {\nHOME = \"/home/${USER}\"\n}": "/home/nobody nobody nobody\n",
	} {
		if got := runBatch(t, c, "", task{driver: driver, settings: settings, script: script}).Exits(0).Stdout; got != want {
			t.Errorf("with %s it printed %q, want %q", settings, got, want)
		}
	}

	if driver != docker {
		name := map[string]string{rawExec: "root", exec: "nobody"}[driver]
		runBatch(t, c, "", task{driver: driver, script: script}).Exits(0, fmt.Sprintf(" %s %[1]s\n", name))
	}
}

func testOptionalMeta(t *testing.T, c *rig.Cluster, driver string) {
	j := newJob(t, c, "batch", "", task{
		driver: driver, settings: `env { FLAGS = "${NOMAD_META_flags}" }`,
		script: `echo '[${NOMAD_META_flags}]' "[$FLAGS]" '[${meta.rack}]'`,
	})
	j.Submit(strings.Replace(j.file, "\n", "\nparameterized { meta_optional = [\"flags\"] }\n", 1)).Exits(0)
	j.Run("trigger", j.name).Exits(0, "[] [] []\n")
	j.Run("trigger", j.name, "--meta", "flags=-v").Exits(0, "[-v] [-v] []\n")
}

const greeting = "#!/bin/sh\necho ran\n"

func testCommandIsMadeExecutable(t *testing.T, c *rig.Cluster, driver string) {
	template := func(destination string) string {
		return fmt.Sprintf("template {\ndestination = %q\ndata = %q\n}", destination, greeting)
	}
	runBatch(t, c, "", task{driver: driver, settings: template("local/run"), config: `command = "local/run"`}).Exits(0, "ran")
	runBatch(t, c, "", task{driver: driver, settings: template("alloc/run"), config: `command = "${NOMAD_ALLOC_DIR}/run"`}).Exits(0, "ran")

	// A file does not take the place of a program that has its name.
	runBatch(t, c, "", task{driver: driver, settings: template("local/echo"), config: "command = \"echo\"\nargs = [\"real\"]"}).Exits(0, "real")

	address := rig.NewHost() + ":8080"
	c.Engine.Serve(address, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		archive := tar.NewWriter(w)
		defer archive.Close()
		_ = archive.WriteHeader(&tar.Header{Name: "bin/run", Mode: 0o644, Size: int64(len(greeting))})
		_, _ = io.WriteString(archive, greeting)
	}))
	artifact := fmt.Sprintf(`artifact { source = "http://%s/app.tar" }`, address)
	runBatch(t, c, "", task{driver: driver, settings: artifact, config: `command = "${NOMAD_TASK_DIR}/bin/run"`}).Exits(0, "ran")

	j := newJob(t, c, "batch", "", task{driver: driver, settings: `dispatch_payload { file = "run" }`, config: `command = "local/run"`})
	j.Submit(strings.Replace(j.file, "\n", "\nparameterized {}\n", 1)).Exits(0)
	j.Run("trigger", j.name, "--payload", rig.File(t, "run", greeting)).Exits(0, "ran")

	if driver == docker {
		mounted := "entrypoint = [\"/entry\"]\nvolumes = [\"local/run:/entry\"]"
		runBatch(t, c, "", task{driver: driver, settings: template("local/run"), config: mounted}).Exits(0, "ran")
	}
}

func TestAHostsFileIsNeverMadeExecutable(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 1)
	file := filepath.Join(rig.TempDir(t), "run")
	expect.NoError(t, os.WriteFile(file, []byte(greeting), 0o644))

	for link, command := range map[string]string{"true": file, "ln -s": "${NOMAD_ALLOC_DIR}/run", "ln": "${NOMAD_ALLOC_DIR}/run"} {
		runBatch(t, c, "", task{
			name: "link", driver: rawExec, settings: `lifecycle { hook = "prestart" }`, script: link + " " + file + " $NOMAD_ALLOC_DIR/run",
		}, task{
			driver: rawExec, config: fmt.Sprintf("command = %q", command), settings: "template {\ndestination = \"local/x\"\ndata = \"x\"\n}",
		}).Exits(125, "not executable")
	}
	if info, err := os.Stat(file); err != nil || info.Mode()&0o111 != 0 {
		t.Errorf("the host's file is now %v, %v", info, err)
	}
}
