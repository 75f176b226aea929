package e2e

import (
	"fmt"
	"os"
	"strconv"
	"strings"
	"testing"

	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
)

// batch is like job, but for work that ends. Unless group says otherwise, it is tried once.
type batch struct {
	name, script     string
	job, group, task string
}

func (b batch) String() string {
	if !strings.Contains(b.group, "reschedule {") {
		b.group += "\nreschedule {\nattempts = 0\n}"
	}
	return fmt.Sprintf(`job %q {
type = "batch"
%s
group "app" {
restart {
attempts = 0
}
%s
task "main" {
driver = "raw_exec"
config {
command = "sh"
args = ["-c", %s]
}
%s
}
}
}
`, b.name, b.job, b.group, strings.ReplaceAll(strconv.Quote(b.script), "${", "$${"), b.task)
}

// constraint returns a block that requires an attribute to have a value.
func constraint(attribute, value string) string {
	return fmt.Sprintf("constraint {\nattribute = \"${%s}\"\nvalue = %q\n}\n", attribute, value)
}

// everySecond returns a periodic block that is due every second.
func everySecond(settings string) string {
	return "periodic {\ncrons = [\"* * * * * * *\"]\n" + settings + "\n}"
}

// templateBlock returns a template with no splay. In settings, "; " stands for a new line.
func templateBlock(destination, data, settings string) string {
	settings = strings.ReplaceAll(settings, "; ", "\n")
	return fmt.Sprintf("template {\ndestination = %q\ndata = %q\nsplay = \"0s\"\n%s\n}\n", destination, data, settings)
}

// webItem returns a template action that prints an item of the variable of the job web.
func webItem(name string) string {
	return `{{ with nomadVar "nomad/jobs/web" }}{{ .` + name + ` }}{{ end }}`
}

// httpCheck gives a group the port http, and a service with a check on it.
const httpCheck = `network {
  port "http" {}
}
service {
  port = "http"
  check {
    type     = "http"
    path     = "/"
    interval = "200ms"
    timeout  = "10s"
  }
}
`

// serverJob returns the file of an HTTP service that gives the answer, and has a health check.
func serverJob(t *testing.T, j job, answer string) string {
	t.Helper()
	j.group += "\n" + httpCheck
	j.task += fmt.Sprintf("\nenv { ANSWER = %q }", answer)
	return j.with(rig.ServerConfig(t))
}

// announcingServerJob is like serverJob, but each replica first adds its address to a file.
func announcingServerJob(t *testing.T, j job, answer, addresses string) string {
	t.Helper()
	self, err := os.Executable()
	expect.NoError(t, err)
	j.script = fmt.Sprintf("echo $NOMAD_ADDR_http >> %s; ANSWER=%s exec '%s' %s", addresses, answer, self, rig.ServeArgument)
	j.group += "\n" + httpCheck
	return j.String()
}
