//go:build host

package host

import (
	"fmt"
	"strconv"
	"strings"
	"testing"
)

// The packages that every machine can install.
const (
	currentPackage  = "/given/muster.deb"
	releasedPackage = "/given/released.deb"
)

// containerImage is the one image that a machine has, once install has run.
const containerImage = "busybox:1"

var drivers = []string{"raw_exec", "exec", "docker"}

// install follows the manual: it installs a package, founds a cluster of one, and waits
// until that has all drivers. settings are added to the config file, which allows raw_exec.
func (m *machine) install(t *testing.T, deb, settings string) {
	t.Helper()
	m.run(t, "tar -c -C /srv/busybox . | docker import - "+containerImage+"; dpkg --install "+deb)
	m.write(t, "/etc/muster/muster.hcl", "found = true\nallow = [\"raw_exec\"]\n"+settings+"\n")
	m.run(t, "systemctl enable --now muster")
	m.awaitNode(t)
	m.run(t, "sed -i /^found/d /etc/muster/muster.hcl")
}

// awaitNode waits until the node is ready, and has its Docker driver.
func (m *machine) awaitNode(t *testing.T) {
	t.Helper()
	m.await(t, `status=$(muster node status debian); echo "$status"; grep -qw ready <<<"$status"; grep -qw docker <<<"$status"`)
}

// job is a job file with one group and one task that runs a shell script. The
// last three fields are added to the blocks that they name.
type job struct {
	name, driver, script string
	job, group, task     string
}

// String returns the job file.
func (j job) String() string {
	image := ""
	if j.driver == "docker" {
		image = fmt.Sprintf("image = %q", containerImage)
	}
	if !strings.Contains(j.job, "batch") && !strings.Contains(j.group, "update {") {
		j.group += "\nupdate {\nmin_healthy_time = \"0s\"\n}"
	}
	if !strings.Contains(j.task, "resources") {
		j.task += "\nresources {\nmemory = 64\n}"
	}
	return fmt.Sprintf(`job %q {
%s
group "app" {
%s
task "main" {
driver = %q
config {
%s
command = "/bin/sh"
args = ["-c", %s]
}
%s
}
}
}
`, j.name, j.job, j.group, j.driver, image, strings.ReplaceAll(strconv.Quote(j.script), "${", "$${"), j.task)
}

// file writes the job's file on the machine, and returns its path.
func (m *machine) file(t *testing.T, j job) string {
	t.Helper()
	path := "/root/" + j.name + ".hcl"
	m.write(t, path, j.String())
	return path
}

// submit runs a job, and waits until it has rolled out, or its run has succeeded.
func (m *machine) submit(t *testing.T, j job) {
	t.Helper()
	m.run(t, "muster run "+m.file(t, j))
}

// jobName returns a name for the job that tests a driver, since a job's name has no underscore.
func jobName(prefix, driver string) string { return prefix + "-" + strings.ReplaceAll(driver, "_", "") }
