package drivertest

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
)

func mountsUnder(t *testing.T, dir string) int {
	t.Helper()
	table, err := os.ReadFile("/proc/self/mountinfo")
	expect.NoError(t, err)
	return strings.Count(string(table), " "+dir+"/")
}

func TestSecretsAreInMemoryAndGoWithTheAlloc(t *testing.T) {
	t.Parallel()
	c := rig.StartWithEngine(t, 1)
	const template = "template {\ndestination = \"secrets/password\"\ndata = \"hunter2\"\n}\n"
	const script = `cd $NOMAD_SECRETS_DIR && grep -q hunter2 password && echo own >mine && stat -f -c %T .`
	for _, driver := range drivers {
		runBatch(t, c, "", task{driver: driver.name, script: script, settings: template}).Exits(0, "tmpfs")
	}
	runBatch(t, c, "", task{driver: rawExec, script: script, settings: template + `user = "nobody"`}).Exits(0, "tmpfs")
	expect.Eventually(t, "the mounts to go", func() bool { return mountsUnder(t, c.Nodes[0].Dir) == 0 })
}

func TestASiblingCannotSwapAMountForALink(t *testing.T) {
	t.Parallel()
	c := rig.StartWithEngine(t, 1)
	host := rig.TempDir(t)
	expect.NoError(t, os.WriteFile(filepath.Join(host, "of-the-host"), nil, 0o644))

	// The engine takes far longer to get to the path than the sibling does to swap it, once the pin shows that it has been checked.
	swap := fmt.Sprintf(`cd $NOMAD_ALLOC_DIR; until [ -e ../.inputs/main/pin-0 ] && grep -q $NOMAD_ALLOC_ID/.inputs /proc/self/mountinfo; `+
		`do sleep 0.001; done; mv in moved; ln -s %s in; %s`, host, idleScript)
	text := fmt.Sprintf(`job "swap" {
	  type = "batch"
	  group "g" {
	    task "init" {
	      driver = "raw_exec"
	      lifecycle { hook = "prestart" }
	      config {
	        command = "sh"
	        args    = ["-c", "mkdir $NOMAD_ALLOC_DIR/in; touch $NOMAD_ALLOC_DIR/in/of-the-group"]
	      }
	    }
	    task "sibling" {
	      driver = "raw_exec"
	      lifecycle {
	        hook    = "prestart"
	        sidecar = true
	      }
	      config {
	        command = "sh"
	        args    = ["-c", %q]
	      }
	    }
	    task "main" {
	      driver = "docker"
	      config {
	        image   = %q
	        command = "sh"
	        args    = ["-c", "until [ -L /alloc/in ]; do sleep 0.01; done; ls /in"]
	        volumes = ["../alloc/in:/in"]
	      }
	    }
	  }
	}`, swap, rig.Image)
	c.Submit(text).Exits(0)
	c.Run("logs", "swap", "--task", "main").Exits(0, "of-the-group")
	expect.Eventually(t, "the mounts to go", func() bool { return mountsUnder(t, c.Nodes[0].Dir) == 0 })
}
