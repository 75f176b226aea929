//go:build host

package host

import (
	"fmt"
	"testing"

	"muster/internal/testing/expect"
)

// startIdlers runs a service with each driver, and returns the pids of their tasks.
func (m *machine) startIdlers(t *testing.T) string {
	t.Helper()
	for _, driver := range drivers {
		m.submit(t, job{name: jobName("idle", driver), driver: driver, script: "echo up; exec sleep 7002"})
	}
	return m.await(t, fmt.Sprintf(`[ $(pgrep -cfx 'sleep 7002') = %d ]; pgrep -fx 'sleep 7002'`, len(drivers)))
}

// expectIdlers checks that the agent has the tasks of startIdlers, and that those are the same processes.
func (m *machine) expectIdlers(t *testing.T, pids string) {
	t.Helper()
	m.awaitNode(t)
	for _, driver := range drivers {
		name := jobName("idle", driver)
		m.await(t, "muster exec "+name+" -- /bin/sh -c true")
		if logs := m.run(t, "muster logs --raw "+name); logs != "up" {
			t.Errorf("%s has written %q", name, logs)
		}
	}
	if now := m.run(t, `pgrep -fx 'sleep 7002'`); now != pids {
		t.Errorf("the tasks were %q, and are %q", pids, now)
	}
}

func TestUnit(t *testing.T) {
	m := boot(t)
	m.install(t, currentPackage, "")
	pids := m.startIdlers(t)

	for _, signal := range []string{"SEGV", "KILL", "HUP"} {
		t.Run("a crash by "+signal, func(t *testing.T) {
			agent := m.run(t, "systemctl show --value --property MainPID muster")
			m.run(t, "kill -"+signal+" "+agent)
			m.await(t, "systemctl is-active muster; [ $(systemctl show --value --property MainPID muster) != "+agent+" ]")
			m.expectIdlers(t, pids)
		})
	}
	t.Run("a restart and a stop", func(t *testing.T) {
		m.run(t, "systemctl restart muster")
		m.awaitNode(t)
		m.run(t, "systemctl stop muster; systemctl start muster")
		m.expectIdlers(t, pids)
	})
	t.Run("a bad config", func(t *testing.T) {
		m.run(t, `echo 'typo = 1' >>/etc/muster/muster.hcl; systemctl restart muster`)
		m.await(t, "systemctl is-failed muster")
		expect.Contains(t, m.run(t, "systemctl show --property ExecMainStatus muster"), "ExecMainStatus=2")
		m.run(t, "sed -i /^typo/d /etc/muster/muster.hcl; systemctl start muster")
		m.expectIdlers(t, pids)
	})
	t.Run("a removal", func(t *testing.T) {
		m.run(t, "dpkg --remove muster; dpkg --install "+currentPackage+"; systemctl enable --now muster")
		m.expectIdlers(t, pids)
	})
}

func TestUpgrade(t *testing.T) {
	m := boot(t)
	m.install(t, releasedPackage, "")
	pids := m.startIdlers(t)

	m.run(t, "dpkg --force-confold --install "+currentPackage)
	m.expectIdlers(t, pids)
	m.run(t, "cmp /proc/$(systemctl show --value --property MainPID muster)/exe /usr/bin/muster")
	m.run(t, "cmp /proc/$(pgrep -x muster-keeper)/exe /usr/bin/muster")
	m.submit(t, job{name: "new", driver: "exec", job: `type = "batch"`, script: "true"})

	// The upgrade has also readied the host for a shutdown.
	m.run(t, "systemctl is-active muster-shutdown")
	m.reboot(t)
	for _, driver := range drivers {
		name := jobName("idle", driver)
		m.await(t, "muster exec "+name+" -- /bin/sh -c true")
		expect.Contains(t, m.run(t, "muster status --json "+name), "its host was shut down")
	}
}
