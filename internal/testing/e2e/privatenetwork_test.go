package e2e

import (
	"cmp"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"syscall"
	"testing"

	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
	"muster/pb"
)

// redisJob is a Redis that offers its usual port as the service db. service has more settings of that block.
func redisJob(t *testing.T, service string) privateJob {
	// This program is the server when it is given that name, and its package, unlike the server's, starts nothing on the host.
	server := requireProgram(t, "redis-check-rdb")
	return privateJob{
		name:   "db",
		script: "ln -sf " + server + " $NOMAD_TASK_DIR/redis-server; exec $NOMAD_TASK_DIR/redis-server --protected-mode no --save ''",
		group: fmt.Sprintf(`service {
			name = "db"
			port = 6379
			%s
			check {
				type = "tcp"
				interval = "1s"
				timeout = "1s"
			}
		}`, service),
	}
}

// redis runs the client in a job's task, for a second at most.
func redis(t *testing.T, w *rig.Network, from privateJob, host string, command ...string) rig.Result {
	t.Helper()
	args := []string{"exec", "--namespace", cmp.Or(from.namespace, "default"), from.name, "--", "timeout", "3", requireProgram(t, "redis-cli"), "-h", host}
	return w.Run(append(args, command...)...)
}

// captureLink records what passes a host's link for Redis or the tunnel. It returns a function that ends that, and looks for a text.
func captureLink(t *testing.T, n *rig.Node, text string) (showedIt func() bool) {
	capture := rig.TempDir(t) + "/capture"
	dump := n.Beside(exec.Command(requireProgram(t, "tcpdump"), "-i", "eth0", "-Z", "root", "--immediate-mode", "-U", "-w", capture, "udp or port 6379"))
	expect.Eventually(t, "the capture", func() bool { return strings.Contains(dump.Stderr(), "listening on") })
	return func() bool {
		var seen []byte
		expect.Eventually(t, "the capture to have the packets", func() bool {
			seen, _ = os.ReadFile(capture)
			return len(seen) > 2000
		})
		dump.Signal(syscall.SIGINT)
		dump.Wait()
		seen, _ = os.ReadFile(capture)
		return strings.Contains(string(seen), text)
	}
}

func TestAServiceIsReachedByNameFromAnotherHostAndNothingShowsOnTheWire(t *testing.T) {
	t.Parallel()
	w := rig.StartNetwork(t, 2)
	db := redisJob(t, "")
	db.node = "a"
	w.Submit(db.String()).Exits(0)

	const payload = "a-value-that-nobody-may-overhear"
	showedPayload := captureLink(t, w.Node("b"), payload)
	for _, client := range []privateJob{
		{name: "far", node: "b"},
		{name: "raw", node: "b", driver: "raw_exec"},
		{name: "near", node: "a"},
	} {
		client.script = sleep
		w.Submit(client.String()).Exits(0)
		redis(t, w, client, "db", "set", client.name, payload).Exits(0, "OK")
		for _, name := range []string{"db.svc.muster", "db.default.svc.muster", "0.db.all.muster", "db.service.muster"} {
			redis(t, w, client, name, "get", client.name).Exits(0, payload)
		}
	}
	redis(t, w, db, "db", "ping").Exits(0, "PONG")
	w.Submit(w.Run("inspect", "db").Exits(0).Stdout).Exits(0, "unchanged")

	if showedPayload() {
		t.Error("the link between the hosts has shown the payload")
	}
}

func TestANamespaceReachesOnlyWhatIsOpenToIt(t *testing.T) {
	t.Parallel()
	w := rig.StartNetwork(t, 2)
	db := redisJob(t, `open_to = ["partners"]`)
	db.node = "a"
	w.Submit(db.String()).Exits(0)
	addressOf := func(name string) string {
		return strings.Fields(w.Run("exec", "db", "--", requireProgram(t, "getent"), "ahostsv4", name).Exits(0).Stdout)[0]
	}
	ways := []string{"db.default.svc.muster", addressOf("db"), addressOf("db.all.muster")}

	for _, node := range []string{"a", "b"} {
		partner := privateJob{name: "partner-" + node, namespace: "partners", node: node, script: sleep}
		stranger := privateJob{name: "stranger-" + node, namespace: "strangers", node: node, script: sleep}
		w.Submit(partner.String()).Exits(0)
		w.Submit(stranger.String()).Exits(0)
		for _, host := range ways {
			redis(t, w, partner, host, "ping").Exits(0, "PONG")
			if got := redis(t, w, stranger, host, "ping"); got.Code == 0 {
				t.Errorf("a stranger on %s has reached %s: %s", node, host, got.Stdout)
			}
		}
	}

	// Nor does the host's own network lead there.
	fromHost := exec.Command("timeout", "1", requireProgram(t, "redis-cli"), "-h", ways[2], "ping")
	if got := w.Node("a").Beside(fromHost).Wait(); got.Code == 0 {
		t.Errorf("the host has reached the alloc: %s", got.Stdout)
	}
}

func TestNoConnectionFailsThroughARolloutADrainARestartAndALeadersDeath(t *testing.T) {
	t.Parallel()
	w := rig.StartNetwork(t, 3)
	home := w.Add()
	db := redisJob(t, "")
	db.count = 2
	db.group += "\nshutdown_delay = \"200ms\"\nconstraint {\ndistinct_hosts = true\n}"
	w.Submit(db.String()).Exits(0)

	tries := rig.TempDir(t) + "/tries"
	script := fmt.Sprintf(`for i in $(seq 20000); do timeout 10 %s -h db ping || echo failed; sleep 0.02; done >> %s 2>&1`, requireProgram(t, "redis-cli"), tries)
	w.Submit(privateJob{name: "client", node: home.Name, driver: "raw_exec", script: script}.String()).Exits(0)
	goesOn := func(after string) {
		t.Helper()
		answers := func() []string {
			text, _ := os.ReadFile(tries)
			return strings.Fields(string(text))
		}
		before := len(answers())
		expect.Eventually(t, "connections after "+after, func() bool { return len(answers()) > before+10 })
		if other := slices.DeleteFunc(answers(), func(answer string) bool { return answer == "PONG" }); len(other) > 0 {
			t.Fatalf("after %s, the client has printed %s", after, other)
		}
	}
	goesOn("the start")

	db.script += " --databases 2"
	w.Submit(db.String()).Exits(0)
	goesOn("a rollout")

	away := w.AwaitRunning("db", 2)
	drained := away[slices.IndexFunc(away, func(a *pb.Alloc) bool { return a.NodeName != home.Name })].NodeName
	w.Run("node", "drain", drained).Exits(0)
	goesOn("a drain")

	home.Stop()
	goesOn("its agent's stop")
	home.Start()
	w.AwaitConnected(home)
	goesOn("its agent's start")

	leader := w.Leader()
	leader.Agent.Kill()
	goesOn("the leader's death")
	leader.Start()
	w.AwaitConnected(leader)
	goesOn("its return")
}

func TestAPrivateGroupPublishesItsPortsReachesOutAndLeavesNothingBehind(t *testing.T) {
	t.Parallel()
	w := rig.StartNetwork(t, 2)
	a, b := w.Node("a"), w.Node("b")
	db := redisJob(t, "")
	db.node = "a"
	inHost(a, "echo 0 > /proc/sys/net/ipv4/ip_forward").Exits(0)
	db.network = "port \"redis\" {\nstatic = 7000\nto = 6379\n}"
	w.Submit(db.String()).Exits(0)

	for _, n := range w.Nodes {
		n.Beside(exec.Command(requireProgram(t, "redis-cli"), "-h", a.Host, "-p", "7000", "ping")).Wait().Exits(0, "PONG")
	}
	client := privateJob{name: "client", namespace: "other", node: b.Name, script: sleep}
	w.Submit(client.String()).Exits(0)
	redis(t, w, client, a.Host, "-p", "7000", "ping").Exits(0, "PONG")
	w.Run("cluster", "set", "network_range=10.200.0.0/16").Exits(1, "cannot change while allocs are on the private network")

	a.Beside(a.Command("shutdown")).Wait().Exits(0)
	left := inHost(a, "ip link; nft list ruleset; cat /proc/sys/net/ipv4/conf/eth0/forwarding").Exits(0).Stdout
	if strings.Contains(left, "muster") || !strings.HasSuffix(left, "\n0\n") {
		t.Errorf("after a shutdown, the links, the rules and the forwarding are:\n%s", left)
	}
}

func TestANodeDoesNotBecomeARouterForItsNeighbours(t *testing.T) {
	t.Parallel()
	w := rig.StartNetwork(t, 3)
	router, client, server := w.Nodes[0], w.Nodes[1], w.Nodes[2]
	inHost(router, "cd /proc/sys/net/ipv4; echo 0 | tee ip_forward conf/all/send_redirects conf/eth0/send_redirects").Exits(0)
	inHost(client, fmt.Sprintf("ip route add %s via %s", server.Host, router.Host)).Exits(0)
	db := redisJob(t, "")
	db.node = router.Name
	w.Submit(db.String()).Exits(0)

	connect := fmt.Sprintf("timeout 1 bash -c ': > /dev/tcp/%s'", strings.Replace(server.Address(), ":", "/", 1))
	if inHost(client, connect).Code == 0 {
		t.Error("the node has forwarded a connection between two others")
	}

	// Once the host is told to forward, as by Docker, the node stands aside.
	inHost(router, "echo 1 > /proc/sys/net/ipv4/ip_forward").Exits(0)
	w.Run("restart", "db").Exits(0)
	expect.Eventually(t, "the host to forward", func() bool { return inHost(client, connect).Code == 0 })
}

func TestATaskCannotSendAsAnother(t *testing.T) {
	t.Parallel()
	w := rig.StartNetwork(t, 1)
	w.Submit(redisJob(t, "").String()).Exits(0)
	friend := privateJob{name: "friend", script: sleep}
	forger := privateJob{name: "forger", namespace: "strangers", driver: "raw_exec", script: sleep}
	w.Submit(friend.String()).Exits(0)
	w.Submit(forger.String()).Exits(0)
	own := func(job string) string {
		return strings.Fields(w.Run("exec", job, "--", "hostname", "-I").Exits(0).Stdout)[0]
	}

	// The server's kernel counts each datagram that reaches it for a port which nobody has.
	arrived := func() string {
		return w.Run("exec", "db", "--", "awk", "/^Udp: [0-9]/ { print $3 }", "/proc/net/snmp").Exits(0).Stdout
	}
	send := fmt.Sprintf("echo hello > /dev/udp/%s/9", own("db"))
	forge := fmt.Sprintf("ip address add %[1]s dev eth0; ip route change $(ip route show default) src %[1]s; %[2]s", own("friend"), send)
	w.Run("exec", "--namespace", "strangers", "forger", "--", "bash", "-ec", "PATH=$PATH:/usr/sbin; "+forge).Exits(0)
	w.Run("exec", "friend", "--", "bash", "-c", send).Exits(0)
	if got := strings.TrimSpace(arrived()); got != "1" {
		t.Errorf("%s datagrams have arrived, and only the friend's should have", got)
	}
}

func TestARangeThatClashesLeavesTheHostItsRouteAndCanBeChanged(t *testing.T) {
	t.Parallel()
	w := rig.StartNetwork(t, 1)
	a := w.Nodes[0]
	const clash = "10.64.0.0/10 clashes with"
	for _, verb := range []string{"add", "delete", "add"} {
		inHost(a, "ip route "+verb+" 10.100.0.0/16 dev eth0").Exits(0)
		expect.Eventually(t, "the leader to know", func() bool { return strings.Contains(w.Run("network", "status").Stdout, clash) == (verb == "add") })
	}
	db := redisJob(t, "")
	w.Submit(db.String(), "--detach")
	expect.Eventually(t, "the clash", func() bool { return strings.Contains(w.Run("why", "db").Stdout, clash+" a route to 10.100.0.0/16") })

	w.Run("cluster", "set", "network_range=172.28.0.0/16").Exits(0)
	w.AwaitRunning("db", 1)
	w.Run("exec", "db", "--", "hostname", "-I").Exits(0, "172.28.16.2")

	// A route that comes later stops nothing.
	inHost(a, "ip route add 172.28.200.0/24 dev eth0").Exits(0)
	expect.Eventually(t, "a problem", func() bool { return strings.Contains(w.Run("problems").Stdout, "route to 172.28.200.0/24") })
	redis(t, w, db, "db", "ping").Exits(0, "PONG")

	w.Run("stop", "db").Exits(0)
	w.Run("cluster", "set", "network_range=172.29.0.0/16").Exits(0)
	w.Run("start", "db").Exits(0)
	w.Run("exec", "db", "--", "hostname", "-I").Exits(0, "172.29.16.2")
	redis(t, w, db, "db", "ping").Exits(0, "PONG")
}

func TestTheNetworkComesBackAfterARebootAndADamagedFileStopsNoOtherWork(t *testing.T) {
	t.Parallel()
	w := rig.StartNetwork(t, 1)
	a := w.Nodes[0]
	db := redisJob(t, "")
	w.Submit(db.String()).Exits(0)
	redis(t, w, db, "db", "ping").Exits(0, "PONG")
	a.Reboot()
	expect.Eventually(t, "the service", func() bool { return strings.Contains(redis(t, w, db, "db", "ping").Stdout, "PONG") })

	a.Stop()
	expect.NoError(t, os.WriteFile(a.Dir+"/network/state.json", []byte("{"), 0o600))
	a.Start()
	w.Submit(job{name: "plain", script: sleep}.String()).Exits(0)
	expect.Eventually(t, "the log to name the file", func() bool { return strings.Contains(a.Log(), "state.json is damaged") })
}
