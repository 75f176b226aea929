//go:build host

package host

import (
	"testing"

	"muster/internal/testing/expect"
)

func TestPrivateNetwork(t *testing.T) {
	m := boot(t)
	m.addLAN(t)
	m.install(t, currentPackage, "")
	m.submit(t, job{
		name: "web", driver: "exec", script: "echo served > /local/index.html; exec busybox httpd -f -p 80 -h /local",
		group: "network {\nmode = \"bridge\"\nport \"http\" {\nstatic = 8080\nto = 80\n}\n}\nservice {\nname = \"web\"\nport = 80\n}",
	})
	m.submit(t, job{name: "client", driver: "raw_exec", script: "exec sleep 7010", group: `network { mode = "bridge" }`})
	const byName = "muster exec client -- busybox wget -T 5 -qO- http://web/"

	t.Run("beside Docker's rules and systemd-resolved", func(t *testing.T) {
		expect.Contains(t, m.run(t, "iptables --list-rules FORWARD"), "-P FORWARD DROP")
		expect.Contains(t, m.run(t, byName), "served")
		expect.Contains(t, m.run(t, "busybox wget -T 5 -qO- http://127.0.0.1:8080/"), "served")
		m.run(t, "systemctl restart systemd-resolved; resolvectl dns uplink 192.0.2.1")
		expect.Contains(t, m.run(t, byName), "served")
		for _, name := range []string{"web", "client"} {
			expect.Contains(t, m.run(t, "muster exec "+name+" -- busybox nslookup -type=a known.example"), "192.0.2.77")
		}
	})

	t.Run("after the firewall is flushed", func(t *testing.T) {
		m.run(t, "iptables --flush FORWARD; nft delete table ip $(nft list tables | grep -o 'muster.*')")
		m.await(t, "muster exec client -- busybox nslookup -type=a known.example 192.0.2.1")
	})

	t.Run("with the unit stopped", func(t *testing.T) {
		m.run(t, "systemctl stop muster")
		expect.Contains(t, m.run(t, findSleep(7010)+"nsenter --net --mount --target $pid busybox wget -T 5 -qO- http://web/"), "served")
		m.run(t, "systemctl start muster")
		m.awaitNode(t)
		expect.Contains(t, m.await(t, byName), "served")
	})

	t.Run("after a reboot", func(t *testing.T) {
		m.reboot(t)
		expect.Contains(t, m.await(t, byName), "served")
	})
}
