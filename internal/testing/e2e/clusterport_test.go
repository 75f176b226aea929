package e2e

import (
	"fmt"
	"net"
	"os/exec"
	"strings"
	"testing"
	"time"

	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
)

func clusterPort(static, to int, more string) string {
	return fmt.Sprintf("port \"p%d\" {\nstatic = %[1]d\nto = %d\npublish = \"cluster\"\n%s\n}\n", static, to, more)
}

func TestAClusterPortIsOpenOnEveryNodeAndPrefersALocalInstance(t *testing.T) {
	t.Parallel()
	w := rig.StartNetwork(t, 3)
	a, b, c := w.Nodes[0], w.Nodes[1], w.Nodes[2]
	outsider := w.NewNode()
	client := outsider.Sockets()
	web := privateJob{name: "web", node: "a|b", count: 2, network: clusterPort(8080, 8000, "")}
	instances := place(t, w, web)
	for _, r := range instances {
		greet(r.Sockets, "0.0.0.0:8000", r.alloc.NodeName)
	}

	for _, network := range []string{"tcp", "udp"} {
		awaitGreeting(t, client, network, c.Host+":8080", "greets 10.68.")
		for _, n := range []*rig.Node{a, b} {
			for range 10 {
				expect.Contains(t, greeting(client, network, n.Host+":8080"), n.Name+" greets "+outsider.Host)
			}
		}
	}
	awaitGreeting(t, c.Sockets(), "tcp", c.Host+":8080", "greets")
	awaitGreeting(t, instances[0].Sockets, "tcp", a.Host+":8080", "a greets")

	// It is open at the node's own address, and no other.
	a.Sockets().Run("ip address add 192.0.2.101/24 dev eth0")
	wantNoGreeting(t, client, "192.0.2.101:8080")
	wantNoGreeting(t, a.Sockets(), "127.0.0.1:8080")

	// A stream of datagrams that never pauses follows the instances too.
	stream, err := client.Dial("udp", a.Host+":8080", time.Second)
	expect.NoError(t, err)
	defer stream.Close()
	expect.Contains(t, greetingOn(stream, expect.Timeout), "a greets")
	w.Run("node", "drain", a.Name).Exits(0)
	for _, moved := range w.AwaitRunning("web", 2) {
		if moved.Id != instances[1].alloc.Id {
			greet(rig.SocketsOf(t, int(moved.Tasks[0].Pid)), "0.0.0.0:8000", moved.NodeName)
		}
	}
	expect.Eventually(t, "the stream to move", func() bool { return strings.HasPrefix(greetingOn(stream, 200*time.Millisecond), "b greets") })

	c.Stop()
	awaitGreeting(t, client, "tcp", c.Host+":8080", "b greets")
	c.Start()
	w.Run("network", "status").Exits(0, "8080", "web")

	other := privateJob{name: "other", network: "port \"http\" {\nstatic = 8080\n}"}
	w.Submit(other.String()).Exits(1, "port 8080 is open on every node for job web")
	w.Run("stop", "web").Exits(0)
	expect.Eventually(t, "the port to close", func() bool { return !strings.Contains(inHost(c, "nft list ruleset").Stdout, "8080") })
	w.Submit(other.String()).Exits(0)
	w.Run("start", "web").Exits(1, "port 8080 cannot be opened on every node, since job other has it")
}

func TestAClusterPortOfAHostNetworkIsOpenOnlyThere(t *testing.T) {
	t.Parallel()
	w := rig.StartNetwork(t, 1, "--host-network", "local=127.0.0.0/8")
	a := w.Nodes[0]
	greet(place(t, w, privateJob{name: "web", network: clusterPort(8080, 8000, `host_network = "local"`)})[0].Sockets, "0.0.0.0:8000", "web")
	awaitGreeting(t, a.Sockets(), "tcp", "127.0.0.1:8080", "web greets")
	wantNoGreeting(t, a.Sockets(), a.Host+":8080")
}

func TestNoRequestToAClusterPortFailsInARolloutThatChangesItsTarget(t *testing.T) {
	t.Parallel()
	w := rig.StartNetwork(t, 2)
	version := func(port int) string {
		return privateJob{
			name: "web", node: "a", count: 2, network: clusterPort(8080, port, ""),
			script: fmt.Sprintf("echo served > /local/index.html; exec busybox httpd -f -p %d -h /local", port),
			group:  "shutdown_delay = \"200ms\"\nservice {\nport = \"p8080\"\ncheck {\ntype = \"http\"\npath = \"/\"\ninterval = \"1s\"\n}\n}",
		}.String()
	}
	w.Submit(version(8000)).Exits(0)
	fetch := fmt.Sprintf("timeout 10 busybox wget -qO- http://%s:8080/ http://%s:8080/", w.Nodes[0].Host, w.Nodes[1].Host)
	outsider := w.NewNode()
	expect.Eventually(t, "both nodes to serve", func() bool { return outsider.Beside(exec.Command("sh", "-c", fetch)).Wait().Code == 0 })

	load := outsider.Beside(exec.Command("sh", "-c", "for i in $(seq 5000); do "+fetch+"; sleep 0.01; done"))
	w.Submit(version(9000)).Exits(0)
	before := len(load.Stdout())
	expect.Eventually(t, "requests after the rollout", func() bool { return len(load.Stdout()) > before+100 })
	if failures := load.Stderr(); failures != "" {
		t.Errorf("requests have failed:\n%s", failures)
	}
}

func TestAPortThatAProgramOnTheHostServesIsLeftToIt(t *testing.T) {
	t.Parallel()
	w := rig.StartNetwork(t, 2)
	a, b := w.Nodes[0], w.Nodes[1]
	own := b.Sockets().Serve("0.0.0.0:2222", func(conn net.Conn) { fmt.Fprint(conn, "the host greets") })

	static := privateJob{name: "static", node: b.Name, network: "port \"ssh\" {\nstatic = 2222\n}"}
	w.Submit(static.String(), "--detach").Exits(0)
	awaitCause(w.Cluster, "static", "another program holds port 2222")
	w.Run("stop", "static").Exits(0)

	greet(place(t, w, privateJob{name: "web", node: a.Name, network: clusterPort(2222, 22, "")})[0].Sockets, "0.0.0.0:22", "web")
	awaitGreeting(t, b.Sockets(), "tcp", a.Host+":2222", "web greets")
	const cause = "another program on its host has port 2222"
	expect.Eventually(t, "a problem", func() bool { return strings.Contains(w.Run("problems").Stdout, cause) })
	expect.Contains(t, greeting(a.Sockets(), "tcp", b.Host+":2222"), "the host greets")

	own.Close()
	awaitGreeting(t, a.Sockets(), "tcp", b.Host+":2222", "web greets")

	// A task on the host's network cannot take it back by binding it. The next cluster port has the node look again.
	squatter := privateJob{name: "squatter", node: b.Name, script: "exec busybox nc -ll -p 2222 -e echo the squatter greets"}
	w.Submit(strings.Replace(squatter.String(), `"bridge"`, `"host"`, 1)).Exits(0)
	awaitGreeting(t, b.Sockets(), "tcp", "127.0.0.1:2222", "the squatter greets")
	greet(place(t, w, privateJob{name: "next", node: b.Name, network: clusterPort(2223, 22, "")})[0].Sockets, "0.0.0.0:22", "next")
	awaitGreeting(t, a.Sockets(), "tcp", b.Host+":2223", "next greets")
	expect.Contains(t, greeting(a.Sockets(), "tcp", b.Host+":2222"), "web greets")
}
