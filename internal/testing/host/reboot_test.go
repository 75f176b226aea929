//go:build host

package host

import (
	"fmt"
	"testing"

	"muster/internal/testing/expect"
)

// networkUnit stands in for the network, which the machine lacks. It notes the tasks that outlive it.
const networkUnit = `[Unit]
DefaultDependencies=no
Wants=network.target
Before=network.target shutdown.target
Conflicts=shutdown.target
After=local-fs.target

[Service]
Type=oneshot
RemainAfterExit=yes
ExecStart=touch /srv/out/network
ExecStop=sh -c 'rm /srv/out/network; pgrep -af "sleep 700[3]" >/srv/out/survivors || true'

[Install]
WantedBy=multi-user.target
`

const (
	outVolume      = "volume \"out\" {\ntype = \"host\"\nsource = \"out\"\n}\n"
	noSecondChance = "restart {\nattempts = 0\nmode = \"fail\"\n}\nreschedule {\nattempts = 0\nunlimited = false\n}\n"
)

// withOutVolume gives a job the host's /srv/out, at that same path.
func withOutVolume(j job) job {
	j.group += "\n" + outVolume
	if j.driver != "raw_exec" {
		j.task += "\nvolume_mount {\nvolume = \"out\"\ndestination = \"/srv/out\"\n}"
	}
	return j
}

func TestReboot(t *testing.T) {
	m := boot(t)
	m.write(t, "/etc/systemd/system/fake-network.service", networkUnit)
	m.run(t, "mkdir -m 777 /srv/out; systemctl enable --now fake-network")
	m.install(t, currentPackage, `host_volume = ["out=/srv/out"]`)

	// This takes its time over its signal, notes when that came and whether the network lasted, and exits cleanly.
	const graceful = `log=/srv/out/$NOMAD_JOB_NAME
		trap 'date +%s >$log.signalled; sleep 2; ls /srv/out/network >$log.finished; exit 0' USR2
		echo up >>$log.starts; sleep 7003 & wait`
	const stop = "kill_signal = \"SIGUSR2\"\nkill_timeout = \"60s\"\nshutdown_delay = \"5s\""
	for _, driver := range drivers {
		m.submit(t, withOutVolume(job{name: jobName("graceful", driver), driver: driver, script: graceful, task: stop, group: noSecondChance}))
		m.submit(t, job{
			name: jobName("stubborn", driver), driver: driver, group: noSecondChance, task: `kill_timeout = "2s"`,
			script: `trap : INT TERM; while :; do sleep 7003 & wait; done`,
		})
	}

	for round, c := range []struct{ name, before string }{
		{name: "with the agent", before: "true"},
		{name: "with the unit stopped", before: "systemctl stop muster"},
		{name: "with no shutdown unit", before: "systemctl mask muster-shutdown"},
	} {
		t.Run(c.name, func(t *testing.T) {
			var runs, all []string
			for _, driver := range drivers {
				run := withOutVolume(job{name: jobName(fmt.Sprint("run", round), driver), driver: driver, script: graceful, task: stop, job: `type = "batch"`})
				m.run(t, "muster run --detach "+m.file(t, run))
				m.await(t, "cat /srv/out/"+run.name+".starts")
				runs = append(runs, run.name)
				all = append(all, run.name, jobName("graceful", driver))
			}

			asked := m.run(t, c.before+" >/dev/null 2>&1; rm -f /srv/out/*.signalled /srv/out/*.finished /srv/out/survivors; date +%s")
			m.reboot(t)
			if survivors := m.run(t, "cat /srv/out/survivors"); survivors != "" {
				t.Errorf("these outlived the network:\n%s", survivors)
			}
			for _, name := range all {
				m.run(t, fmt.Sprintf("cd /srv/out; grep network %[1]s.finished; [ $(cat %[1]s.signalled) -ge $((%s + 5)) ]", name, asked))
			}

			for _, driver := range drivers {
				m.await(t, fmt.Sprintf("[ $(wc -l </srv/out/%s.starts) = %d ]", jobName("graceful", driver), round+2))
				m.await(t, "muster exec "+jobName("stubborn", driver)+" -- /bin/sh -c true")
			}
			for _, name := range runs {
				expect.Contains(t, m.await(t, "muster runs "+name+" | grep -w lost"), "its host was shut down")
				m.run(t, "[ $(wc -l </srv/out/"+name+".starts) = 1 ]")
			}
		})
	}
}
