//go:build host

package host

import (
	"os"
	"regexp"
	"testing"

	"muster/internal/testing/expect"
)

// nameServer knows the address of one name. Perl is the only language that every Debian has.
const nameServer = `
use IO::Socket::INET;
my $socket = IO::Socket::INET->new(LocalAddr => "192.0.2.1:53", Proto => "udp") or die $!;
while ($socket->recv(my $query, 1500)) {
	my $question = substr($query, 12, index($query, "\0", 12) + 5 - 12);
	my $known = $question =~ /^\x05known/i;
	my $answer = $known && $question =~ /\0\x01\0\x01$/ ? pack("nnnNnC4", 0xc00c, 1, 1, 0, 4, 192, 0, 2, 77) : "";
	my $header = pack("n5", $known ? 0x8180 : 0x8183, 1, $answer ? 1 : 0, 0, 0);
	$socket->send(substr($query, 0, 2) . $header . $question . $answer);
}`

// addLAN gives the host a name server at 192.0.2.1. That is in a namespace, as if on another machine.
func (m *machine) addLAN(t *testing.T) {
	m.write(t, "/root/nameserver.pl", nameServer)
	// After each start, resolved asks the link whether another host has its name, and counts the silence as timeouts.
	m.write(t, "/etc/systemd/resolved.conf.d/unicast.conf", "[Resolve]\nLLMNR=no\nMulticastDNS=no\n")
	m.run(t, `
		systemctl restart systemd-resolved
		ip netns add lan
		ip link add uplink type veth peer name eth0 netns lan
		ip address add 192.0.2.2/24 dev uplink; ip link set uplink up
		ip -n lan address add 192.0.2.1/24 dev eth0; ip -n lan link set eth0 up
		systemd-run --quiet ip netns exec lan perl /root/nameserver.pl
		resolvectl dns uplink 192.0.2.1`)
}

func TestResolver(t *testing.T) {
	m := boot(t)
	m.addLAN(t)
	m.install(t, currentPackage, `dns = "127.0.0.1:8600"`)
	m.submit(t, job{
		name: "web", driver: "docker", script: "exec sleep 7005",
		group: "network {\nport \"http\" {}\n}\nservice {\nname = \"web\"\nport = \"http\"\n}",
	})

	// resolved gives up on a server that waits for it, and its statistics count that.
	lookUp := func(t *testing.T) {
		m.await(t, "getent ahostsv4 web.service.muster; getent ahostsv4 web.service.consul")
		m.run(t, "resolvectl flush-caches; resolvectl reset-statistics")
		expect.Contains(t, m.run(t, "resolvectl query --type A known.example"), "192.0.2.77")
		output, _ := m.try(t, "resolvectl query --type A unknown.example")
		expect.Contains(t, output, "not found")
		expect.Contains(t, m.run(t, "muster exec web -- nslookup -type=a known.example"), "192.0.2.77")
		m.run(t, "resolvectl statistics | tee /dev/stderr | grep 'Total Timeouts: 0'")
	}

	t.Run("as a global server", func(t *testing.T) {
		m.write(t, "/etc/systemd/resolved.conf.d/muster.conf", "[Resolve]\nDNS=127.0.0.1:8600\nDomains=~muster ~consul\n")
		m.run(t, "systemctl restart systemd-resolved; resolvectl dns uplink 192.0.2.1")
		defer m.run(t, "rm /etc/systemd/resolved.conf.d/muster.conf; systemctl restart systemd-resolved; resolvectl dns uplink 192.0.2.1")
		lookUp(t)
	})

	t.Run("as the manual says", func(t *testing.T) {
		page, err := os.ReadFile("../../../docs/discovery.md")
		expect.NoError(t, err)
		unit := regexp.MustCompile("(?s)```ini\n(\\[Unit\\].*?)```").FindSubmatch(page)
		if unit == nil {
			t.Fatal("the manual has no such unit")
		}
		m.write(t, "/etc/systemd/system/muster-dns.service", string(unit[1]))
		m.run(t, "systemctl enable --now muster-dns")
		lookUp(t)
		m.run(t, "systemctl restart systemd-resolved; resolvectl dns uplink 192.0.2.1")
		lookUp(t)

		// No other name depends on the agent.
		m.run(t, "systemctl kill --kill-whom main --signal STOP muster; resolvectl flush-caches")
		defer m.run(t, "systemctl kill --kill-whom main --signal CONT muster")
		output, _ := m.try(t, "resolvectl query --type A unknown.example")
		expect.Contains(t, output, "not found")
	})
}
