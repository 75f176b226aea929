//go:build host

package host

import (
	"testing"

	"muster/internal/testing/expect"
)

func TestDrivers(t *testing.T) {
	m := boot(t)
	m.install(t, currentPackage, "")
	for _, driver := range drivers {
		t.Run(driver, func(t *testing.T) {
			batch := job{name: jobName("batch", driver), driver: driver, job: `type = "batch"`, script: "echo sum $((40+2))"}
			m.submit(t, batch)
			expect.Contains(t, m.run(t, "muster logs "+batch.name), "sum 42")

			service := job{name: jobName("service", driver), driver: driver, script: "exec sleep 7001"}
			m.submit(t, service)
			expect.Contains(t, m.run(t, "muster exec "+service.name+" -- /bin/sh -c 'echo in $NOMAD_JOB_NAME'"), "in "+service.name)
			m.run(t, "pgrep -fx 'sleep 7001'; muster stop "+service.name)
			m.await(t, "! pgrep -fx 'sleep 7001'")
		})
	}
}
