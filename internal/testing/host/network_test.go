//go:build host

package host

import (
	"testing"

	"muster/internal/testing/expect"
)

func TestPrivateNetwork(t *testing.T) {
	m := boot(t)
	m.addLAN(t)
	m.install(t, currentPackage, `listen = "192.0.2.2:7460"`)
	m.submit(t, job{
		name: "web", driver: "exec", script: "echo served > /local/index.html; exec busybox httpd -f -p 80 -h /local",
		group: "network {\nmode = \"bridge\"\nport \"http\" {\nstatic = 8080\nto = 80\n}\n}\nservice {\nname = \"web\"\nport = 80\n}",
	})
	m.submit(t, job{name: "client", driver: "raw_exec", script: "exec sleep 7010", group: `network { mode = "bridge" }`})
	const byName = "muster exec client -- busybox wget -T 5 -qO- http://web/"

	t.Run("beside Docker's rules and systemd-resolved", func(t *testing.T) {
		expect.Contains(t, m.run(t, "iptables --list-rules FORWARD"), "-P FORWARD DROP")
		expect.Contains(t, m.run(t, byName), "served")
		expect.Contains(t, m.run(t, "busybox wget -T 5 -qO- http://192.0.2.2:8080/"), "served")
		m.run(t, "systemctl restart systemd-resolved; resolvectl dns uplink 192.0.2.1")
		expect.Contains(t, m.run(t, byName), "served")
		for _, name := range []string{"web", "client"} {
			expect.Contains(t, m.run(t, "muster exec "+name+" -- busybox nslookup -type=a known.example"), "192.0.2.77")
		}
	})

	t.Run("from a container", func(t *testing.T) {
		m.submit(t, job{name: "container", driver: "docker", script: "exec sleep 7011", group: `network { mode = "bridge" }`})
		expect.Contains(t, m.run(t, "muster exec container -- sh -c 'wget -qO- http://web/; nslookup -type=a known.example'"), "served", "192.0.2.77")
	})

	t.Run("through the kernel's WireGuard", func(t *testing.T) {
		m.run(t, `systemd-run --quiet --unit far --property Delegate=yes --property KillMode=process nsenter --net=/run/netns/lan \
			muster agent --name far --data-dir /var/lib/far --listen 192.0.2.1:7460 --join "$(muster token create --role worker)"`)
		m.await(t, "muster node status far | grep -w ready")
		m.submit(t, job{
			name: "far", driver: "exec", script: "exec sleep 7012", group: `network { mode = "bridge" }`,
			job: "constraint {\nattribute = \"${node.unique.name}\"\nvalue = \"far\"\n}",
		})
		expect.Contains(t, m.run(t, "muster exec far -- busybox wget -qO- http://web/"), "served")
		for _, dir := range []string{"/var/lib/muster", "/var/lib/far"} {
			expect.Contains(t, m.run(t, "nsenter --net="+dir+"/network/router ip -details link"), "wireguard")
		}
		m.await(t, "muster network status far | grep -w up")

		m.run(t, "muster stop far; nsenter --net=/run/netns/lan muster shutdown --data-dir /var/lib/far; muster node remove --force far")
	})

	t.Run("after a DHCP client has replaced resolv.conf", func(t *testing.T) {
		const replace = "echo nameserver 192.0.2.1 > /etc/resolv.conf.new; mv /etc/resolv.conf.new /etc/resolv.conf"
		m.run(t, "cp -a /etc/resolv.conf /root; "+replace+"; muster restart client; "+replace)
		expect.Contains(t, m.run(t, byName), "served")
		m.run(t, "mv /root/resolv.conf /etc; muster restart client")
	})

	t.Run("after the firewall is flushed", func(t *testing.T) {
		m.run(t, "iptables --flush FORWARD; nft delete table ip $(nft list tables | grep -o 'muster.*')")
		m.await(t, "muster exec client -- busybox nslookup -type=a known.example 192.0.2.1")
	})

	t.Run("with the unit stopped", func(t *testing.T) {
		m.run(t, byName+"; systemctl stop muster")
		expect.Contains(t, m.run(t, findSleep(7010)+"nsenter --net --mount --target $pid busybox wget -T 5 -qO- http://web/"), "served")
		m.run(t, "systemctl start muster")
		m.awaitNode(t)
		expect.Contains(t, m.await(t, byName), "served")
	})

	t.Run("after a reboot", func(t *testing.T) {
		m.write(t, "/etc/systemd/system/muster.service.d/address.conf", "[Service]\nExecStartPre=ip address replace 192.0.2.2/32 dev lo\n")
		m.reboot(t)
		m.await(t, "muster exec container -- wget -qO- http://web/")
		expect.Contains(t, m.await(t, byName), "served")
	})
}
